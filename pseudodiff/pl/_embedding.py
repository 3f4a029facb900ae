from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Colormap

from pseudodiff._errors import InputError
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._input.lookup import get_obs_column, has_gene, to_list
from pseudodiff._results.cycle import CycleResult, is_phase_column, read_plotted_result
from pseudodiff._results.fates import has_tree, read_fates, read_node_labels
from pseudodiff._results.pseudotime import PseudotimeResult
from pseudodiff.pl._colors import PSEUDOTIME_COLOR_MAP, Palette
from pseudodiff.pl._figure import LITERAL_TEXT, AxesLike, SaveTarget, create_panels, finalize_plot, get_legend_panel
from pseudodiff.pl._scatter import (
    CellColors,
    SizeScale,
    add_scatter_legends,
    draw_points,
    get_embedding_coordinates,
    label_embedding_axes,
    map_annotation_to_colors,
    map_values_to_colors,
)
from pseudodiff.pl._tree_overlay import TreeOverlay, draw_labels, find_central_point
from pseudodiff.pl._tree_style import build_tree_legend

PHASE_COLOR_MAP = "twilight"  # cyclic, so that phases 0 and 1 have the same color
LEGEND_LOCATIONS = ("right margin", "on data")


def embedding(
    adata: AnnData,
    basis: str = "umap",
    *,
    color: str | Sequence[str | None] | None = None,
    tree: bool = False,
    legend_loc: Literal["right margin", "on data"] = "right margin",
    color_map: str | Colormap = PSEUDOTIME_COLOR_MAP,
    palette: Palette | None = None,
    size: float | None = None,
    ncols: int = 3,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
    ax: AxesLike | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot cells on an embedding. Color encodes mean pseudotime, and marker area its posterior variance.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`.
    basis
        Key of the embedding in `obsm`, with or without the prefix `X_`.
    color
        Columns of `obs`, genes or terminal states to color by, one panel each. `None` selects mean pseudotime. A
        terminal state selects its fate probability, and `"fates"` selects all terminal states.
    tree
        Draw the lineage tree from :func:`~pseudodiff.tl.lineages`. A fate's panel highlights the path to that fate.
    legend_loc
        `"on data"` labels the categories on the cells. In a panel without categories, it labels the nodes of `tree`.
    color_map, palette
        Colors for continuous and for categorical values.
    size
        Marker area at zero variance, in square points.
    ncols
        Number of panels per row.
    gene_symbols
        The column of `var` with the symbols that select and label genes. By default common names are detected.
    key
        The `key_added` of the run, or of :func:`~pseudodiff.tl.circular_pseudotime`.
    ax, show, save
        Axes to draw on, whether to show the figure, and where to save it.

    Returns
    -------
    The axes, or a list of axes for several panels. `None` if the figure is shown.
    """
    if legend_loc not in LEGEND_LOCATIONS:
        raise InputError(f"`legend_loc` must be one of {LEGEND_LOCATIONS}, got {legend_loc!r}.")
    result = read_plotted_result(adata, key)
    xy = get_embedding_coordinates(adata, basis)
    panel_colors = [
        cell_colors
        for name in to_list(color) or [None]
        for cell_colors in _resolve_panel_colors(adata, result, name, color_map, palette, gene_symbols)
    ]
    size_scale = SizeScale.fit(result.var, size)
    overlay = TreeOverlay.from_result(adata, result, xy) if tree else None
    has_fate_panel = any(cell_colors.fate is not None for cell_colors in panel_colors)
    node_labels = read_node_labels(adata, key) if has_fate_panel and has_tree(adata, key) else {}

    axes = create_panels(len(panel_colors), ax, ncols, panel_size=(4.4, 3.6))
    for panel, cell_colors in zip(axes, panel_colors, strict=True):
        draw_points(panel, xy, cell_colors.rgba, size_scale.compute_areas(result.var))
        if overlay is not None:
            overlay.draw(panel, cell_colors.fate)
        legend_colors = cell_colors
        if legend_loc == "on data":
            _label_data(panel, xy, cell_colors, overlay)
            legend_colors = replace(cell_colors, categories=[])
        if panel is get_legend_panel(axes):
            tree_entries = [] if overlay is None else build_tree_legend(overlay.tree)
            add_scatter_legends(panel, legend_colors, size_scale, tree_entries)
        else:
            add_scatter_legends(panel, legend_colors, None)
        label_embedding_axes(panel, basis)
        title = cell_colors.label if cell_colors.fate is None else node_labels.get(cell_colors.fate, cell_colors.fate)
        panel.set_title(title, **LITERAL_TEXT)
    return finalize_plot(axes, "embedding", result.diagnostic_warning, show, save)


def _resolve_panel_colors(
    adata: AnnData,
    result: PseudotimeResult,
    name: str | None,
    color_map: str | Colormap,
    palette: Palette | None,
    gene_symbols: str | None,
) -> list[CellColors]:
    """Return the colors of each panel that `name` selects. Columns of `obs` and genes take precedence over fates."""
    key = result.keys.key
    if name is None and isinstance(result, CycleResult):
        name = result.keys.mean
    if isinstance(name, str) and is_phase_column(adata, name):
        phase_color_map = PHASE_COLOR_MAP if color_map == PSEUDOTIME_COLOR_MAP else color_map
        return [map_values_to_colors(get_obs_column(adata, name).to_numpy(float), "mean phase", phase_color_map)]
    if name is None:
        return [map_values_to_colors(result.mean, "mean pseudotime", color_map)]
    is_annotation = name in adata.obs.columns or has_gene(adata, name, gene_symbols)
    if not is_annotation and (name == "fates" or result.keys.fates in adata.obsm):
        fates = read_fates(adata, key)
        if selected_fates := [fate for fate in fates if name == "fates" or fate == str(name)]:
            return [
                replace(map_values_to_colors(fates[fate].to_numpy(), "fate probability", color_map), fate=fate)
                for fate in selected_fates
            ]
    config = ExpressionConfig.from_result(adata, result)
    return [map_annotation_to_colors(adata, name, key, config, color_map, palette, gene_symbols)]


def _label_data(panel: Axes, xy: np.ndarray, cell_colors: CellColors, overlay: TreeOverlay | None) -> None:
    """Label the panel's categories, or else the nodes of `overlay`."""
    if cell_colors.categories:
        labels = [label for label, _ in cell_colors.categories]
        positions = [find_central_point(xy[cell_colors.category_codes == code]) for code in range(len(labels))]
        draw_labels(panel, labels, np.array(positions))
    elif overlay is not None:
        draw_labels(panel, overlay.labels, overlay.node_positions)
