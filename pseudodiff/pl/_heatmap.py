from collections.abc import Sequence
from math import ceil

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.patches import Patch

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.trends import read_trend_inputs
from pseudodiff._input.lookup import CellSpec, get_gene_indices, get_gene_labels
from pseudodiff._input.missing import check_missing_genes, warn_missing_genes
from pseudodiff._options import validate_integer
from pseudodiff._results.curves import LineageSpec, resolve_lineage_names, resolve_module_lineages
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.selection import MAX_CELLS, get_group_labels
from pseudodiff._stats.effects import estimate_trend_statistics
from pseudodiff._stats.trend_inputs import TrendInputs
from pseudodiff._stats.trends import Smoother, make_smoother
from pseudodiff.pl._colors import Palette, get_group_colors
from pseudodiff.pl._figure import SaveTarget, add_colorbar, add_legend, create_panels, finalize_plot
from pseudodiff.pl._gene_modules import resolve_module_table
from pseudodiff.pl._heatmap_annotations import (
    draw_group_proportions,
    draw_module_bar,
    label_rows,
    label_selected_rows,
    layout_lineages,
)

_DEFAULT_N_GENES = 40
_MAX_GENE_LABELS = 80
_UNLABELED_HEIGHT_ROWS = 36  # the height, in labeled rows, of a heatmap that labels only selected rows


def heatmap(
    adata: AnnData,
    genes: str | Sequence[str] | None = None,
    *,
    n_genes: int | None = None,
    lineage: LineageSpec = None,
    modules: bool | pd.DataFrame = False,
    labels: str | Sequence[str] | None = None,
    groupby: str | None = None,
    mask_obs: CellSpec | None = None,
    sort: bool = True,
    color_map: str | Colormap = "magma",
    palette: Palette | None = None,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
    ax: Axes | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot gene trends along pseudotime as a heatmap.

    Each row is the trend of one gene, averaged over the posterior samples that have the reported direction, and
    min-max scaled.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`.
    genes, n_genes
        Genes to plot. By default the top `n_genes`, or 40, of :func:`~pseudodiff.tl.rank_genes`, or, for several
        lineages, those most specific to one lineage at late pseudotime. With `modules`, all of their genes, or
        `n_genes` taken equally from the top of each module.
    lineage
        Fates from :func:`~pseudodiff.tl.lineages`, side by side, whose probabilities weight the cells. `True` selects
        all fates, as does the default with `modules`. With two fates, pseudotime increases from the center: to the
        left for the first, and to the right for the second.
    modules
        Group the rows by module: `True`, or a table of :func:`~pseudodiff.tl.gene_modules`.
    labels
        Label only these genes. They are added to the heatmap if necessary.
    groupby
        Column of `obs`. A bar above the heatmap shows the proportion of each group along pseudotime.
    mask_obs
        Cells to use: names, a boolean mask, or a mapping such as `{"clusters": "Beta"}`.
    sort
        Whether to sort genes by the pseudotime of their peak, within each module.
    color_map, palette
        Colors of the scaled expression, and of the groups.
    gene_symbols
        The column of `var` with the symbols that select and label genes. By default common names are detected.
    key
        The `key_added` of the run.
    ax, show, save
        Axes to draw on, whether to show the figure, and where to save it.

    Returns
    -------
    The axes. `None` if the figure is shown.
    """
    result = read_result(adata, key)
    if n_genes is not None:
        n_genes = validate_integer("n_genes", n_genes, 1, 10**6)
    var_indices = None if genes is None else get_gene_indices(adata, genes, gene_symbols)
    labeled_indices = np.empty(0, int) if labels is None else get_gene_indices(adata, labels, gene_symbols)
    module_by_gene = pd.Series([], dtype=int)  # indexed by position in `adata.var`
    if modules is False or modules is None:
        fate_names = resolve_lineage_names(adata, result, lineage)
    else:
        fate_names = resolve_module_lineages(adata, result, lineage, mask_obs)
        table = resolve_module_table(adata, result, None if modules is True else modules, lineage, None, mask_obs)
        module_by_gene = table["module"].set_axis(get_gene_indices(adata, table.index))
    config = ExpressionConfig.from_result(adata, result)
    inputs, is_missing = read_trend_inputs(adata, result, config, fate_names, mask_obs, MAX_CELLS)
    groups = None if groupby is None else get_group_labels(adata, groupby, inputs.cells)
    lineages = inputs.select_lineages()

    if var_indices is None and len(module_by_gene):
        rank_in_module = module_by_gene.groupby(module_by_gene, observed=True).cumcount()
        var_indices = rank_in_module.sort_values(kind="stable").index.to_numpy()[:n_genes]
    elif var_indices is None:
        warn_missing_genes(adata, is_missing)
        ranking = np.argsort(-_score_genes(lineages), kind="stable")
        var_indices = ranking[~is_missing[ranking]][: n_genes or _DEFAULT_N_GENES]
    var_indices = np.r_[var_indices, np.setdiff1d(labeled_indices, var_indices)]
    check_missing_genes(adata, var_indices[is_missing[var_indices]])

    smoothers = [
        make_smoother(data.samples[:, data.is_dominant_mode], data.weights[0], bootstrap=False) for data in lineages
    ]
    trends = _fit_scaled_trends(lineages, smoothers, var_indices)
    n_rows = len(var_indices)
    row_order = _sort_by_peak(trends) if sort else np.arange(n_rows)
    row_modules = module_by_gene.astype("category").reindex(var_indices[row_order]).reset_index(drop=True)
    row_modules = row_modules.sort_values(kind="stable")  # genes without a module are last
    row_order = row_order[row_modules.index]
    row_genes = var_indices[row_order]

    has_row_labels = labels is None and (n_rows <= _MAX_GENE_LABELS or not len(module_by_gene))
    height_rows = min(n_rows, _MAX_GENE_LABELS if has_row_labels else max(_UNLABELED_HEIGHT_ROWS, len(labeled_indices)))
    (panel,) = create_panels(1, ax, panel_size=(3 + 1.5 * len(lineages), 1.2 + 0.14 * height_rows))
    bin_edges = layout_lineages(panel, smoothers, fate_names)
    for edges, lineage_trends in zip(bin_edges, trends, strict=True):
        extent = (edges[0], edges[-1], n_rows - 0.5, -0.5)
        image = panel.imshow(
            lineage_trends[row_order], color_map, vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="nearest"
        )
    panel.set_xlim(np.min(bin_edges), np.max(bin_edges))
    row_labels = get_gene_labels(adata, gene_symbols)[row_genes]
    if has_row_labels:
        label_rows(panel, row_labels, step=ceil(n_rows / _MAX_GENE_LABELS))
    else:
        # Without `labels`, the first gene of each module represents it.
        selected_genes = module_by_gene.drop_duplicates().index if labels is None else labeled_indices
        label_selected_rows(panel, row_labels, np.flatnonzero(np.isin(row_genes, selected_genes)), n_rows / height_rows)
    if len(module_by_gene):
        draw_module_bar(panel, row_modules.array)

    colorbar_bottom = max(0, 1 - 15 / height_rows) if groups is None else 0.65
    add_colorbar(panel, image, "scaled expression", bottom=colorbar_bottom)
    if groups is not None:
        colors = get_group_colors(adata, groupby, list(groups.categories), palette)
        for edges, data, smoother in zip(bin_edges, lineages, smoothers, strict=True):
            lineage_groups = groups[inputs.cells.searchsorted(data.cells)]
            draw_group_proportions(panel, edges, smoother, lineage_groups, colors, n_rows)
        entries = [(Patch(color=color), label) for color, label in zip(colors, groups.categories, strict=True)]
        add_legend(panel, entries, top=colorbar_bottom - 0.05)
    return finalize_plot([panel], "heatmap", result.diagnostic_warning, show, save)


def _score_genes(lineages: list[TrendInputs]) -> np.ndarray:
    """Return a ranking score, [all genes].

    For one lineage it is the effect size of the trend. For several it is the standardized difference in log expression
    between the two highest lineages, in their last pseudotime quartiles.
    """
    if len(lineages) == 1:
        (data,) = lineages
        return estimate_trend_statistics(data.make_mean_smoother(), data.spliced, data.unspliced)["effect_size"]
    moments = []
    for data in lineages:
        late_weights = data.weights[0] * (data.pseudotime >= np.quantile(data.pseudotime, 0.75))
        log_spliced = data.spliced.log1p()
        moments.append([late_weights @ values / late_weights.sum() for values in (log_spliced, log_spliced.power(2))])
    all_moments = np.swapaxes(moments, 0, 1)  # [2, lineages, all genes]
    mean, second_moment = np.take_along_axis(all_moments, all_moments[:1].argsort(1)[:, -2:], 1)
    summed_variance = (second_moment - mean**2).sum(0)
    return (mean[1] - mean[0]) / np.sqrt(summed_variance + 0.1)


def _fit_scaled_trends(lineages: list[TrendInputs], smoothers: list[Smoother], var_indices: np.ndarray) -> np.ndarray:
    """Return the mean trends [lineages, genes, bins] over the samples, min-max scaled jointly over the lineages."""
    curves = [
        smoother.fit_curves(data.spliced[:, var_indices]).mean(0).T
        for data, smoother in zip(lineages, smoothers, strict=True)
    ]
    trends = np.clip(curves, 0, None)
    value_range = np.ptp(trends, axis=(0, 2), keepdims=True)
    return (trends - trends.min((0, 2), keepdims=True)) / np.where(value_range > 0, value_range, 1)


def _sort_by_peak(trends: np.ndarray) -> np.ndarray:
    """Return the indices that sort the genes of `trends` [lineages, genes, bins] by peak position, left to right."""
    rows = np.hstack([trends[0, :, ::-1], trends[1]] if len(trends) == 2 else list(trends))  # as drawn
    center_of_mass = rows @ np.linspace(0, 1, rows.shape[1]) / np.maximum(rows.sum(1), 1)
    return np.lexsort((center_of_mass, rows.argmax(1)))
