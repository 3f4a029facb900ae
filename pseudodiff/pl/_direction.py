from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.normalization import read_normalized_expression
from pseudodiff._input.lookup import get_gene_labels, get_obs_column
from pseudodiff._options import validate_integer
from pseudodiff._results.pseudotime import PseudotimeResult, read_result
from pseudodiff._stats.effects import MIN_SIGNAL_TO_NOISE, compute_detrended_effects
from pseudodiff._stats.trends import MIN_CELLS, make_smoother, subsample_cells
from pseudodiff.pl._colors import DEFAULT_PALETTE, WARNING_COLOR
from pseudodiff.pl._figure import LITERAL_TEXT, AxesLike, SaveTarget, add_legend, create_panels, finalize_plot
from pseudodiff.pl._scatter import (
    SizeScale,
    add_scatter_legends,
    draw_points,
    find_default_basis,
    get_embedding_coordinates,
    label_embedding_axes,
    map_values_to_colors,
)

# By key of `uns[key]["evidence"]`.
_EVIDENCE_LABELS = {
    "splicing": "splicing kinetics",
    "shape": "trajectory shape",
    "proliferation": "cell cycle",
    "hints": "prior information\n(e.g. root cells)",
}
_LAYER_COLORS = {"spliced": DEFAULT_PALETTE[0], "unspliced": DEFAULT_PALETTE[1]}
_ROOT_COLOR_MAP = LinearSegmentedColormap.from_list("root_probability", ["0.78", "#C0109A"])
_MIN_LEAD = 0.005  # a smaller value would be formatted as 0.00
_NOT_STORED_MESSAGE = "Not stored with this run.\nRun tl.pseudotime again."


class _GeneTrend(NamedTuple):
    title: str
    pseudotime: np.ndarray  # [grid points]
    curves: np.ndarray  # [layers, grid points], spliced first


class _GeneRow(NamedTuple):
    """The gene panels of one row of the figure."""

    trends: list[_GeneTrend]
    placeholder: str  # shown if `trends` is empty


def direction(
    adata: AnnData,
    *,
    basis: str | None = None,
    n_genes: int = 3,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
    ax: AxesLike | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot the evidence for the direction of pseudotime: log odds by source, root probability and example genes.

    A gene supports the direction if its unspliced counts change before its spliced counts, and opposes it if they
    change after. Its score is the absolute value of `lead` in :func:`~pseudodiff.tl.rank_genes`. For a run without
    unspliced counts, the plot shows the most strongly decreasing and increasing genes instead, for comparison with
    known markers.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`. Genes are ranked on at most 10,000 cells.
    basis
        Key of the embedding in `obsm` on which to show the root probability. By default a UMAP, t-SNE, force-directed
        layout or PCA. Without any of these, the root probability is plotted against pseudotime.
    n_genes
        Number of genes per row.
    gene_symbols
        The column of `var` with the symbols that label genes. It is detected if `var_names` are IDs.
    key
        The `key_added` of the run.
    ax, show, save
        Axes to draw on, whether to show the figure, and where to save it. There are two rows of `1 + n_genes` panels.

    Returns
    -------
    A list of axes: the evidence, the supporting genes, the root probability and the opposing genes. `None` if the
    figure is shown.
    """
    n_genes = validate_integer("n_genes", n_genes, 0, 20)
    result = read_result(adata, key)
    config = ExpressionConfig.from_result(adata, result)
    basis = basis or find_default_basis(adata)
    xy = None if basis is None else get_embedding_coordinates(adata, basis)
    gene_rows = _select_informative_genes(adata, result, config, n_genes, gene_symbols) if n_genes else []

    ncols = 1 + n_genes
    axes = create_panels(2 * ncols, ax, ncols, panel_size=(2.9, 2.6))
    top_row = axes[:ncols]
    bottom_row = axes[ncols:]
    _draw_evidence(top_row[0], result)
    _draw_root_probability(bottom_row[0], adata, result, basis, xy)
    for panels, gene_row in zip((top_row, bottom_row), gene_rows, strict=False):
        _draw_gene_row(panels[1:], gene_row)
    if config.has_unspliced and any(gene_row.trends for gene_row in gene_rows):
        add_legend(top_row[-1], [(Line2D([], [], color=color), layer) for layer, color in _LAYER_COLORS.items()])
    return finalize_plot(axes, "direction", result.diagnostic_warning, show, save)


def _select_informative_genes(
    adata: AnnData, result: PseudotimeResult, config: ExpressionConfig, n_genes: int, gene_symbols: str | None
) -> list[_GeneRow]:
    """Select up to `n_genes` genes for the top row and for the bottom row, and fit their trends."""
    cell_indices = result.valid_cell_indices[subsample_cells(len(result.valid_cell_indices))]
    if len(cell_indices) < MIN_CELLS:
        return [_GeneRow([], f"Gene trends need {MIN_CELLS} cells."), _GeneRow([], "")]
    pseudotime = result.mean[cell_indices]
    weights = np.ones(len(cell_indices))
    spliced, unspliced, _ = read_normalized_expression(adata, config, cell_indices)
    layers, statistics = compute_detrended_effects([spliced, unspliced], pseudotime, weights)
    plotted_layers = layers if config.has_unspliced else layers[:1]
    smoother = make_smoother(pseudotime[:, None], weights, bootstrap=False)
    lead = statistics["lead"]
    gene_labels = get_gene_labels(adata, gene_symbols)

    def fit_top_genes(scores: np.ndarray, min_score: float, label: str) -> list[_GeneTrend]:
        top_indices = np.argsort(-scores, kind="stable")[:n_genes]
        trends = []
        for gene_index in top_indices[scores[top_indices] > min_score]:
            title = f"{gene_labels[gene_index]}: {label}"
            if config.has_unspliced:
                first_layer = "unspliced" if lead[gene_index] > 0 else "spliced"
                title += f"\n{first_layer} first, score {abs(lead[gene_index]):.2f}/1"
            curves = [smoother.fit_curves(layer[:, [gene_index]]).ravel().clip(0) for layer in plotted_layers]
            trends.append(_GeneTrend(title, smoother.grid[0], np.array(curves)))
        return trends

    if config.has_unspliced:
        return [
            _GeneRow(fit_top_genes(lead, _MIN_LEAD, "supports"), "No gene's splicing\nsupports this direction."),
            _GeneRow(fit_top_genes(-lead, _MIN_LEAD, "opposes"), "No gene's splicing\nopposes this direction."),
        ]
    effect_size = statistics["effect_size"] * (statistics["signal"] >= MIN_SIGNAL_TO_NOISE)
    decrease_scores = effect_size * (statistics["change"] < -0.5)
    increase_scores = effect_size * (statistics["change"] > 0.5)
    return [
        _GeneRow(fit_top_genes(decrease_scores, 0, "decreasing"), "No gene decreases\nby more than noise."),
        _GeneRow(fit_top_genes(increase_scores, 0, "increasing"), "No gene increases\nby more than noise."),
    ]


def _draw_evidence(panel: Axes, result: PseudotimeResult) -> None:
    """Draw one bar per source of evidence, with its log odds for the reported direction."""
    panel.set_title("Evidence for this direction", fontsize="medium")
    if not result.evidence:
        _draw_placeholder_text(panel, _NOT_STORED_MESSAGE)
        return
    log_odds = np.array([result.evidence.get(source, 0) for source in _EVIDENCE_LABELS])
    bar_colors = [WARNING_COLOR if value < 0 else "0.35" for value in log_odds]
    panel.barh(list(_EVIDENCE_LABELS.values()), log_odds, 0.6, color=bar_colors)
    for row, value in enumerate(log_odds):
        rounded_value = round(value, 1) + 0  # adding 0 turns -0.0 into 0.0
        panel.annotate(
            f"{rounded_value:+.1f}" if value else "none",
            (max(value, 0), row),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            size="small",
            color="black" if value else "0.45",
        )
    panel.axvline(0, color="black", linewidth=0.8)
    panel.set_xlim(min(-1, 1.1 * log_odds.min()), max(5, 1.35 * abs(log_odds).max()))
    panel.set_ylim(len(log_odds) - 0.5, -0.5)
    panel.set_xlabel("log odds, this direction vs. reverse")
    panel.tick_params(left=False)
    panel.spines["left"].set_visible(False)


def _draw_root_probability(
    panel: Axes, adata: AnnData, result: PseudotimeResult, basis: str | None, xy: np.ndarray | None
) -> None:
    """Draw the root probability on the embedding `xy` [cells, 2], or against pseudotime if there is none."""
    panel.set_title("Candidate root cells", fontsize="medium")
    if result.keys.root_probability not in adata.obs.columns:
        _draw_placeholder_text(panel, _NOT_STORED_MESSAGE)
        return
    label = "root probability"
    cell_indices = result.valid_cell_indices
    root_probability = get_obs_column(adata, result.keys.root_probability).to_numpy(float)[cell_indices]
    cell_colors = map_values_to_colors(root_probability, label, _ROOT_COLOR_MAP)
    areas = np.full(len(cell_indices), 3 * SizeScale.fit(root_probability, None).min_area)
    positions = np.c_[result.mean[cell_indices], root_probability] if xy is None else xy[cell_indices]
    draw_points(panel, positions, cell_colors.rgba, areas)
    if basis is None:
        panel.set(xlabel="mean pseudotime", ylabel=label, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    else:
        label_embedding_axes(panel, basis)
        add_scatter_legends(panel, cell_colors, None)


def _draw_gene_row(panels: Sequence[Axes], gene_row: _GeneRow) -> None:
    for panel, trend in zip(panels, gene_row.trends, strict=False):
        _draw_gene_trend(panel, trend)
    for unused_panel in panels[len(gene_row.trends) :]:
        unused_panel.set_axis_off()
    if not gene_row.trends:
        _draw_placeholder_text(panels[0], gene_row.placeholder)


def _draw_gene_trend(panel: Axes, trend: _GeneTrend) -> None:
    """Draw one curve per layer. Two layers are each divided by their maximum, so that the delay between them shows."""
    has_unspliced = len(trend.curves) == 2
    for curve, (layer, color) in zip(trend.curves, _LAYER_COLORS.items(), strict=False):
        if has_unspliced:
            panel.plot(trend.pseudotime, curve / (curve.max() or 1), color=color, label=layer)
        else:
            panel.plot(trend.pseudotime, curve, color=color)
    panel.set_title(trend.title, fontsize="medium", **LITERAL_TEXT)
    y_label = "expression / maximum" if has_unspliced else "expression"
    panel.set(xlabel="mean pseudotime", ylabel=y_label, ylim=(0, None))


def _draw_placeholder_text(panel: Axes, text: str) -> None:
    panel.text(0.5, 0.5, text, ha="center", va="center", color="0.35", transform=panel.transAxes)
    panel.set_axis_off()
