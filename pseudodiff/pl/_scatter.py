"""Scatter plots of cells: color encodes mean pseudotime or an annotation, and marker area encodes the variance."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, Normalize, to_rgba, to_rgba_array
from matplotlib.lines import Line2D

from pseudodiff._errors import InputError
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.moments import compute_moments
from pseudodiff._input.lookup import build_not_found_error, get_gene_indices, get_gene_labels, get_obs_column, has_gene
from pseudodiff._results.keys import Keys
from pseudodiff._results.selection import get_group_labels
from pseudodiff.pl._colors import MISSING_COLOR, Palette, get_group_colors
from pseudodiff.pl._figure import LITERAL_TEXT, LegendEntry, add_colorbar, add_legend

DEFAULT_BASES = ("X_umap", "X_tsne", "X_draw_graph_fa", "X_pca")  # in order of preference
_MAX_AREA_RATIO = 10  # largest marker over smallest
_EDGE_WIDTH_FRACTION = 0.06  # of the marker diameter; without an edge, overlapping markers merge and hide their size
_MAX_CELLS_WITH_EDGES = 30_000  # with more cells, markers are too small to show an edge
_MAX_VECTOR_CELLS = 1000  # more are rasterized


@dataclass(frozen=True)
class CellColors:
    """The color of each cell, with either a continuous color scale or a list of categories."""

    rgba: np.ndarray  # [cells, 4]
    label: str
    mappable: ScalarMappable | None = None
    categories: list[tuple[Any, Any]] = field(default_factory=list)  # label, color
    category_codes: np.ndarray | None = None  # [cells] indices into `categories`
    fate: str | None = None  # the terminal state, if the colors are its probability


@dataclass(frozen=True)
class SizeScale:
    """A linear map from pseudotime variance to marker area, which saturates at `max_variance`."""

    min_area: float  # square points
    max_variance: float

    @classmethod
    def fit(cls, variance: np.ndarray, min_area: float | None) -> SizeScale:
        """Fit to `variance` [cells, ...]. It saturates at a quantile, so that outliers do not compress the scale."""
        finite_variance = variance[np.isfinite(variance)]
        max_variance = float(np.quantile(finite_variance, 0.99)) if finite_variance.size else 0.0
        if min_area is None:
            min_area = float(np.clip(250 / len(variance) ** 0.55, 0.5, 10))
        return cls(min_area, max_variance or 1.0)

    def compute_areas(self, variance: np.ndarray | float) -> np.ndarray:
        relative_variance = np.minimum(np.nan_to_num(variance) / self.max_variance, 1)
        return self.min_area * (1 + (_MAX_AREA_RATIO - 1) * relative_variance)


def map_values_to_colors(
    values: np.ndarray, label: str, color_map: str | Colormap, limits: tuple[float, float] = (0, 1)
) -> CellColors:
    """Color cells by `values` [cells]. Values that are not finite get `MISSING_COLOR`."""
    mappable = ScalarMappable(Normalize(*limits), color_map)
    rgba = np.where(np.isfinite(values)[:, None], mappable.to_rgba(values), to_rgba(MISSING_COLOR))
    return CellColors(rgba, label, mappable)


def map_annotation_to_colors(
    adata: AnnData,
    name: str,
    key: str,
    config: ExpressionConfig,
    color_map: str | Colormap,
    palette: Palette | None,
    gene_symbols: str | None = None,
) -> CellColors:
    """Color cells by the `obs` column `name`, or by the smoothed spliced expression of the gene `name`."""
    if name in adata.obs.columns:
        column = get_obs_column(adata, name)
        if not pd.api.types.is_numeric_dtype(column) or pd.api.types.is_bool_dtype(column):
            return _map_categories_to_colors(adata, name, key, palette)
        values = column.to_numpy(float, na_value=np.nan)
        label = name
    elif name in adata.var_names or has_gene(adata, name, gene_symbols):
        gene_indices = get_gene_indices(adata, name, gene_symbols)
        spliced = compute_moments(adata, gene_indices, config)[0]
        values = spliced[:, 0]
        label = get_gene_labels(adata, gene_symbols)[gene_indices[0]]
    else:
        raise build_not_found_error("adata.obs column or gene", name, [*adata.obs.columns, *adata.var_names])
    finite_values = values[np.isfinite(values)]
    limits = (finite_values.min(), finite_values.max()) if finite_values.size else (0, 1)
    return map_values_to_colors(values, label, color_map, limits)


def _map_categories_to_colors(adata: AnnData, column: str, key: str, palette: Palette | None) -> CellColors:
    groups = get_group_labels(adata, column, np.arange(adata.n_obs))
    palette_column = _resolve_palette_column(adata, column, Keys(key))
    colors = get_group_colors(adata, palette_column, list(groups.categories), palette)
    rgba = to_rgba_array([*colors, MISSING_COLOR])[groups.codes]  # a missing label has code -1
    return CellColors(
        rgba, column, categories=list(zip(groups.categories, colors, strict=True)), category_codes=groups.codes
    )


def _resolve_palette_column(adata: AnnData, column: str, keys: Keys) -> str:
    """Return the `obs` column whose colors apply to `column`.

    Branches and states are named after groups, so they use the groups' colors unless colors are stored for them.
    """
    is_lineage_column = column in (keys.branch, keys.initial_states, keys.terminal_states)
    if is_lineage_column and f"{column}_colors" not in adata.uns:
        return adata.uns.get(keys.lineages, {}).get("groupby", keys.branch)
    return column


def find_default_basis(adata: AnnData) -> str | None:
    """Return the first of `DEFAULT_BASES` that is in `obsm` with at least two dimensions."""
    for basis in DEFAULT_BASES:
        if basis in adata.obsm and adata.obsm[basis].shape[1:2] >= (2,):
            return basis
    return None


def get_embedding_coordinates(adata: AnnData, basis: str) -> np.ndarray:
    """Return the first two dimensions of an embedding, [cells, 2]."""
    for obsm_key in (f"X_{basis}", basis):
        embedding: Any = adata.obsm.get(obsm_key)
        if embedding is not None and embedding.ndim == 2 and embedding.shape[1] >= 2:
            return np.asarray(embedding, float)[:, :2]
    raise InputError(
        f"No embedding {basis!r} with at least 2 dimensions; adata.obsm has {list(adata.obsm)}. "
        "Pass one of these as `basis`, or run scanpy.tl.umap first."
    )


def label_embedding_axes(ax: Axes, basis: str) -> None:
    name = basis.removeprefix("X_").upper()
    ax.set(xticks=[], yticks=[])
    ax.set_xlabel(f"{name} 1", **LITERAL_TEXT)
    ax.set_ylabel(f"{name} 2", **LITERAL_TEXT)


def draw_points(ax: Axes, xy: np.ndarray, rgba: np.ndarray, areas: np.ndarray) -> None:
    """Draw one marker per cell, from `xy` [cells, 2], `rgba` [cells, 4] and `areas` [cells]."""
    # A seeded permutation keeps the row order from hiding one group under another. Missing values are drawn first.
    order = np.random.default_rng(0).permutation(len(xy))
    has_value = (rgba[order] != to_rgba(MISSING_COLOR)).any(1)
    order = order[np.argsort(has_value, kind="stable")]
    edge_style: dict[str, Any] = {"linewidths": 0}
    if len(xy) <= _MAX_CELLS_WITH_EDGES:
        edge_style = {"edgecolors": "white", "linewidths": _EDGE_WIDTH_FRACTION * np.sqrt(areas[order])}
    x, y = xy[order].T
    ax.scatter(x, y, s=areas[order], c=rgba[order], rasterized=len(xy) > _MAX_VECTOR_CELLS, **edge_style)


def add_scatter_legends(
    ax: Axes, cell_colors: CellColors, size_scale: SizeScale | None, extra_entries: Sequence[LegendEntry] = ()
) -> None:
    """Add a color bar or category legend. Pass `size_scale` and `extra_entries` for only one panel of a figure."""
    entries: list[LegendEntry] = [(_create_marker(color, 36), label) for label, color in cell_colors.categories]
    if size_scale is not None:
        if entries:
            entries.append((_create_marker("none", 0), ""))  # a blank row between the two sections
        entries += _build_size_entries(size_scale)
    if entries and extra_entries:
        entries.append((_create_marker("none", 0), ""))
    entries += extra_entries
    if cell_colors.mappable is not None:
        add_colorbar(ax, cell_colors.mappable, cell_colors.label, bottom=0.48)
    if entries:
        add_legend(ax, entries, top=1 if cell_colors.mappable is None else 0.4)


def _build_size_entries(size_scale: SizeScale) -> list[LegendEntry]:
    """Build a heading and three example markers."""
    entries: list[LegendEntry] = [(_create_marker("none", 0), "pseudotime variance")]
    for divisor, prefix in ((10, ""), (2, ""), (1, "≥ ")):
        variance = size_scale.max_variance / divisor
        marker = _create_marker("0.3", float(size_scale.compute_areas(variance)))
        entries.append((marker, f"{prefix}{variance:.2g}"))
    return entries


def _create_marker(color: Any, area: float) -> Line2D:
    return Line2D([], [], linestyle="", marker="o", color=color, markersize=area**0.5, markeredgewidth=0)
