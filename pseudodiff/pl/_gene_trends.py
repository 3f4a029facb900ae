from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from scipy.sparse import csr_matrix

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.trends import FeatureSpec, compute_trends
from pseudodiff._input.gene_sets import is_gene_set_spec
from pseudodiff._input.lookup import CellSpec, get_gene_labels, to_list
from pseudodiff._results.curves import select_trend_cells
from pseudodiff._results.cycle import read_plotted_result
from pseudodiff._results.fates import get_lineage_label_column
from pseudodiff._stats.curves import PseudotimeSamples, TrendCellSet, TrendOptions
from pseudodiff._stats.trends import subsample_cells
from pseudodiff.pl._colors import Palette, get_group_colors
from pseudodiff.pl._figure import (
    LITERAL_TEXT,
    AxesLike,
    SaveTarget,
    add_legend,
    check_panel_count,
    create_panels,
    finalize_plot,
    get_legend_panel,
)
from pseudodiff.pl._scatter import draw_points

_REPLICATE_LINE_WIDTH = 0.6


def gene_trends(
    adata: AnnData,
    genes: FeatureSpec,
    *,
    lineage: str | Sequence[str] | bool | None = None,
    groupby: str | None = None,
    sample_key: str | None = None,
    mask_obs: CellSpec | None = None,
    x: str | None = None,
    period: float | None = None,
    cells: bool = False,
    bands: Literal["shape", "time"] | bool | None = "shape",
    level: float = 0.95,
    palette: Palette | None = None,
    ncols: int = 4,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
    ax: AxesLike | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot normalized expression along pseudotime, with an uncertainty band around each curve.

    :func:`pseudodiff.get.gene_trends` returns the same curves as a table.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`.
    genes
        Genes to plot, one panel each. Gene sets in any format of :func:`~pseudodiff.tl.gene_set_trends`, or the table
        of :func:`~pseudodiff.tl.gene_modules`, give one panel for the activity of each set or module.
    lineage
        Fates from :func:`~pseudodiff.tl.lineages`, one curve each. `True` selects all fates.
    groupby
        Column of `obs`, such as a condition. Each group with at least 10 cells gets one curve.
    sample_key
        Column of `obs` with the replicates. Each replicate gets a thin curve, and the curve and band of a group are
        computed from its replicates' curves.
    mask_obs
        Cells to use: names, a boolean mask, or a mapping such as `{"clusters": "Beta"}`.
    x
        Numeric column of `obs` to use as the x axis in place of pseudotime, such as `"pseudotime_real"` or a phase.
        The bands then cover only the sampling variability of the cells.
    period
        The period of a circular `x`. The curves then run from 0 to `period`, and their ends meet.
    cells
        Whether to also draw the cells as points.
    bands
        `"shape"` covers the uncertainty of the cell order and the sampling variability of the cells. `"time"` adds the
        uncertainty of the scale and direction of pseudotime, which affects all genes together. `False` hides the bands.
    level
        Pointwise coverage of the bands.
    palette
        Colors of the curves.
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
    The axes, or a list of axes for several genes. `None` if the figure is shown.
    """
    result = read_plotted_result(adata, key)
    x, period = result.resolve_axis(x, period)
    options = TrendOptions("shape" if bands is None or isinstance(bands, bool) else bands, level, period)
    if not is_gene_set_spec(genes):
        check_panel_count(len(to_list(genes)))
    pseudotime, cell_sets = select_trend_cells(adata, result, lineage, groupby, sample_key, mask_obs, x)
    titles, gene_indices, trends, expression = compute_trends(
        adata, result, genes, pseudotime, cell_sets, options, gene_symbols
    )
    if gene_indices is not None:
        titles = list(get_gene_labels(adata, gene_symbols)[gene_indices])
    if period is not None:
        pseudotime = pseudotime._replace(mean=pseudotime.mean % period)
    labels = list(dict.fromkeys(_format_curve_label(cell_set.lineage, cell_set.group) for cell_set in cell_sets))
    palette_column = groupby if cell_sets[0].lineage is None else get_lineage_label_column(adata, key)
    colors = dict(zip(labels, get_group_colors(adata, palette_column, labels, palette), strict=True))
    has_unspliced = ExpressionConfig.from_result(adata, result).has_unspliced
    y_label = "normalized spliced counts" if has_unspliced else "normalized expression"
    line_width = 1.5 if sample_key is None else 2.2

    axes = create_panels(len(titles), ax, ncols, panel_size=(3.2, 2.5))
    for gene_index, panel in enumerate(axes):
        for trend in trends:
            grid = trend.pseudotime
            color = colors[_format_curve_label(trend.labels["lineage"], trend.labels["group"])]
            estimate, lower, upper = trend.values[:, :, gene_index]
            if trend.labels["sample"] is not None:
                panel.plot(grid, estimate, color=color, linewidth=_REPLICATE_LINE_WIDTH, alpha=0.8)
                continue
            if bands:
                panel.fill_between(grid, lower, upper, color=color, alpha=0.25, linewidth=0, zorder=1.5)
            panel.plot(grid, estimate, color=color, linewidth=line_width, zorder=3)
        if cells:
            gene_expression = {name: matrix[:, gene_index] for name, matrix in expression.items()}
            _draw_cells(panel, pseudotime, cell_sets, gene_expression, colors)
        panel.set_title(titles[gene_index], **LITERAL_TEXT)
        panel.set_xlabel(x or "pseudotime", **LITERAL_TEXT)
        if gene_indices is None:
            panel.set_ylabel("activity (mean z-score)")
        else:
            panel.set(ylabel=y_label, ylim=(0, None))
    entries = [(Line2D([], [], color=color), label) for label, color in colors.items() if label is not None]
    if sample_key is not None:
        entries.append((Line2D([], [], color="0.3", linewidth=_REPLICATE_LINE_WIDTH), f"each {sample_key}"))
    if entries:
        add_legend(get_legend_panel(axes), entries)
    return finalize_plot(axes, "gene_trends", result.diagnostic_warning, show, save)


def _format_curve_label(lineage: str | None, group: Any) -> Any:
    if lineage is None:
        return group
    return lineage if group is None else f"{lineage}, {group}"


def _draw_cells(
    panel: Axes,
    pseudotime: PseudotimeSamples,
    cell_sets: list[TrendCellSet],
    expression: dict[str | None, csr_matrix],
    colors: dict[Any, Any],
) -> None:
    """Draw each cell once, in the color of one curve, which is sampled in proportion to the cell's weight in it.

    `expression` maps each lineage to a [cells, 1] matrix.
    """
    rng = np.random.default_rng(0)
    n_cells = len(pseudotime.mean)
    max_priority = np.zeros(n_cells)
    cell_expression = np.zeros(n_cells)
    rgba = np.zeros((n_cells, 4))
    for cell_set in cell_sets:
        # Weighted sampling: the curve with the largest weight / Exp(1) is selected.
        priority = cell_set.weights / rng.standard_exponential(len(cell_set.rows))
        selected_rows = cell_set.rows[priority > max_priority[cell_set.rows]]
        max_priority[cell_set.rows] = np.maximum(priority, max_priority[cell_set.rows])
        cell_expression[selected_rows] = expression[cell_set.lineage][selected_rows].toarray()[:, 0]
        color = colors[_format_curve_label(cell_set.lineage, cell_set.group)]
        rgba[selected_rows] = to_rgba_array([color], alpha=0.3)
    rows = np.flatnonzero(max_priority)
    rows = rows[subsample_cells(len(rows))]
    # The axis ends at a quantile, because outliers would compress the curves.
    y_max = max(panel.get_ylim()[1], 1.05 * np.quantile(cell_expression[rows], 0.99))
    draw_points(panel, np.c_[pseudotime.mean[rows], cell_expression[rows]], rgba[rows], np.full(len(rows), 4.0))
    panel.set_ylim(top=y_max)
