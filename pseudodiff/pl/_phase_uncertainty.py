from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.lines import Line2D

from pseudodiff._errors import InputError
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.moments import compute_moments
from pseudodiff._input.lookup import get_gene_indices, get_gene_labels
from pseudodiff._results.gene_pseudotime import N_STORED_SAMPLES, format_gene_pseudotime_call, read_gene_result
from pseudodiff._results.pseudotime import DIRECTION_CONFIDENCE_THRESHOLD, PseudotimeResult, read_result
from pseudodiff.pl._colors import PSEUDOTIME_COLOR_MAP, WARNING_COLOR, Palette
from pseudodiff.pl._figure import LITERAL_TEXT, AxesLike, SaveTarget, create_panels, finalize_plot, get_legend_panel
from pseudodiff.pl._scatter import (
    SizeScale,
    add_scatter_legends,
    draw_points,
    map_annotation_to_colors,
    map_values_to_colors,
)
from pseudodiff.pl._zoom import Box, create_zoom_panels, draw_zoom_boxes, find_extreme_variance_boxes, validate_boxes

_STEADY_STATE_QUANTILE = 0.05  # fraction of cells at each end of a phase portrait that is assumed at steady state
_STEADY_STATE_STYLE: dict[str, Any] = {"color": "0.15", "linestyle": "--", "linewidth": 1}


class _PanelPosterior(NamedTuple):
    """The pseudotime posterior that one panel shows."""

    mean: np.ndarray  # [cells]
    variance: np.ndarray  # [cells]
    samples: np.ndarray  # [cells, at most N_STORED_SAMPLES]
    config: ExpressionConfig
    direction_confidence: float = np.nan  # only for gene pseudotime


class _PhasePortrait(NamedTuple):
    cell_indices: np.ndarray  # [plotted cells]
    xy: np.ndarray  # [plotted cells, 2]: (spliced, unspliced), or (pseudotime, expression) without unspliced counts


def phase_uncertainty(
    adata: AnnData,
    genes: str | Sequence[str],
    *,
    per_gene: bool = False,
    zoom: bool | Sequence[Box] = False,
    color: str | None = None,
    color_map: str | Colormap = PSEUDOTIME_COLOR_MAP,
    palette: Palette | None = None,
    size: float | None = None,
    ncols: int = 4,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
    ax: AxesLike | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot phase portraits. Color encodes mean pseudotime, and marker area its posterior variance.

    A phase portrait shows the smoothed unspliced against the smoothed spliced counts of one gene. The dashed line is
    the steady state: cells lie above it during induction, and below it during repression. For a run without unspliced
    counts, the plot shows smoothed expression against pseudotime instead.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`, or, for `per_gene=True`, of
        :func:`~pseudodiff.tl.gene_pseudotime`.
    genes
        Genes to plot, one panel each.
    per_gene
        Whether to show each gene's pseudotime and direction confidence from :func:`~pseudodiff.tl.gene_pseudotime`
        instead of the pseudotime that all genes share.
    zoom
        Regions to enlarge, with one tile per posterior sample. `True` selects the regions of lowest and highest
        variance. Otherwise a list of `(x_min, x_max, y_min, y_max)` in the panel's data coordinates. Cannot be
        combined with `ax`.
    color
        A column of `obs` or a gene to color by instead of pseudotime.
    color_map, palette
        Colors for continuous and for categorical values.
    size
        Marker area at zero variance, in square points.
    ncols
        Number of panels per row.
    gene_symbols
        The column of `var` with the symbols that select and label genes. By default common names are detected.
    key
        The `key_added` of the run.
    ax, show, save
        Axes to draw on, whether to show the figure, and where to save it.

    Returns
    -------
    The axes of the phase portrait, or a list of axes for several genes. `None` if the figure is shown.
    """
    var_indices = get_gene_indices(adata, genes, gene_symbols)
    gene_names = list(adata.var_names[var_indices])
    titles = get_gene_labels(adata, gene_symbols)[var_indices]
    if per_gene:
        posteriors = _read_gene_posteriors(adata, gene_names, key)
        warning = None
    else:
        result = read_result(adata, key)
        posteriors = [_build_joint_posterior(adata, result)] * len(gene_names)
        warning = result.diagnostic_warning
    if zoom is not False and ax is not None:
        raise InputError("`zoom` creates a new figure, so it cannot be combined with `ax`. Omit one of them.")
    boxes = None if isinstance(zoom, bool) else validate_boxes(zoom)
    portraits = _compute_portraits(adata, var_indices, posteriors, per_gene)
    config = posteriors[0].config
    annotation_colors = None
    if color is not None:
        annotation_colors = map_annotation_to_colors(adata, color, key, config, color_map, palette, gene_symbols)
    size_scale = SizeScale.fit(np.stack([posterior.variance for posterior in posteriors], 1), size)
    color_label = "mean gene\npseudotime" if per_gene else "mean pseudotime"
    line_entries = [(Line2D([], [], **_STEADY_STATE_STYLE), "steady state")] if config.has_unspliced else []

    tile_grids: list[np.ndarray] = []
    if zoom is False:
        axes = create_panels(len(gene_names), ax, ncols)
        legend_panel = get_legend_panel(axes)
    else:
        axes, tile_grids = create_zoom_panels(len(gene_names), len(boxes) if boxes else 2, N_STORED_SAMPLES)
        legend_panel = axes[0]
    for index, (panel, posterior) in enumerate(zip(axes, posteriors, strict=True)):
        cell_indices, xy = portraits[index]
        variance = posterior.variance[cell_indices]
        cell_colors = annotation_colors or map_values_to_colors(posterior.mean, color_label, color_map)
        draw_points(panel, xy, cell_colors.rgba[cell_indices], size_scale.compute_areas(variance))
        _set_title(panel, titles[index], posterior.direction_confidence)
        if config.has_unspliced:
            _draw_steady_state(panel, xy)
            panel.set(xlabel="spliced", ylabel="unspliced")
        else:
            panel.set(xlabel="mean pseudotime", ylabel="expression")
        if panel is legend_panel:
            add_scatter_legends(panel, cell_colors, size_scale, line_entries)
        elif tile_grids:
            add_scatter_legends(panel, cell_colors, None)
        if tile_grids:
            panel_boxes = boxes or find_extreme_variance_boxes(xy, variance)
            draw_zoom_boxes(panel, tile_grids[index], panel_boxes, xy, posterior.samples[cell_indices], color_map)
    return finalize_plot(axes, "phase_uncertainty", warning, show, save)


def _set_title(panel: Axes, gene_name: str, direction_confidence: float) -> None:
    """Set the gene name as the title, with `direction_confidence` below it unless that is NaN."""
    if np.isnan(direction_confidence):
        panel.set_title(gene_name, **LITERAL_TEXT)
        return
    panel.set_title(gene_name, pad=17, **LITERAL_TEXT)
    # Rounded down, so that 0.897 does not appear to reach a threshold of 0.9.
    rounded_confidence = np.floor(round(100 * direction_confidence, 3)) / 100
    subtitle = f"direction confidence {rounded_confidence:.2f}"
    color = "0.3"
    if direction_confidence < DIRECTION_CONFIDENCE_THRESHOLD:
        subtitle = f"low {subtitle}"
        color = WARNING_COLOR
    panel.text(0.5, 1.02, subtitle, transform=panel.transAxes, ha="center", size="small", color=color)


def _draw_steady_state(panel: Axes, xy: np.ndarray) -> None:
    """Draw velocyto's steady-state line: a least-squares fit through the origin to the extreme quantiles of `xy`."""
    xy = xy.astype(float)
    maxima = xy.max(0)
    total_expression = (xy / np.where(maxima > 0, maxima, 1)).sum(1)
    lower, upper = np.quantile(total_expression, [_STEADY_STATE_QUANTILE, 1 - _STEADY_STATE_QUANTILE])
    spliced, unspliced = xy[(total_expression <= lower) | (total_expression >= upper)].T
    if spliced @ unspliced > 0:
        slope = spliced @ unspliced / (spliced @ spliced)
        x_range = np.array([xy[:, 0].min(), xy[:, 0].max()])
        # Unlike `plot`, `add_artist` does not change the axis limits.
        panel.add_artist(Line2D(x_range, slope * x_range, **_STEADY_STATE_STYLE))


def _compute_portraits(
    adata: AnnData, var_indices: np.ndarray, posteriors: list[_PanelPosterior], per_gene: bool
) -> dict[int, _PhasePortrait]:
    """Return the phase portraits by panel index. Panels with the same cells and settings are smoothed together."""
    # Masked cells are omitted for gene pseudotime, because they were not part of the gene model's input.
    plotted_cells = [np.flatnonzero(np.isfinite(posterior.mean) | (not per_gene)) for posterior in posteriors]
    panel_groups = defaultdict(list)
    for panel_index, posterior in enumerate(posteriors):
        panel_groups[posterior.config, plotted_cells[panel_index].tobytes()].append(panel_index)

    portraits = {}
    for (config, _), panel_indices in panel_groups.items():
        cell_indices = plotted_cells[panel_indices[0]]
        layers = compute_moments(adata, var_indices[panel_indices], config, cell_indices)
        moments = np.stack(layers, -1)  # [cells, genes, 2]
        for column, panel_index in enumerate(panel_indices):
            xy = moments[:, column]
            if not config.has_unspliced:
                xy = np.c_[posteriors[panel_index].mean[cell_indices], xy[:, 0]]
            portraits[panel_index] = _PhasePortrait(cell_indices, xy)
    return portraits


def _build_joint_posterior(adata: AnnData, result: PseudotimeResult) -> _PanelPosterior:
    samples = result.get_retained_samples(np.arange(len(result.mean)), N_STORED_SAMPLES)
    return _PanelPosterior(result.mean, result.var, samples, ExpressionConfig.from_result(adata, result))


def _read_gene_posteriors(adata: AnnData, gene_names: list[str], key: str) -> list[_PanelPosterior]:
    gene_result = read_gene_result(adata, key)
    posteriors = []
    for name in gene_names:
        index = gene_result.names.index(name) if name in gene_result.names else None
        if index is None or np.isnan(gene_result.mean[:, index]).all():
            raise InputError(
                f"No gene pseudotime is stored for {name!r} in these cells. "
                f"Run {format_gene_pseudotime_call(key)} on this gene first."
            )
        is_stored_sample = ~np.isnan(gene_result.samples[:, index]).all(0)
        posterior = _PanelPosterior(
            mean=gene_result.mean[:, index],
            variance=gene_result.var[:, index],
            samples=gene_result.samples[:, index, is_stored_sample],
            config=ExpressionConfig.from_params(gene_result.runs[index]["params"]),
            direction_confidence=gene_result.confidence[index],
        )
        posteriors.append(posterior)
    return posteriors
