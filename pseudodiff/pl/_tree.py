from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._results.fates import get_lineage_label_column, read_node_labels, read_nodes, read_tree
from pseudodiff._results.pseudotime import read_result
from pseudodiff._stats.lineages.tree import NO_PARENT, Tree
from pseudodiff._stats.trends import subsample_cells
from pseudodiff.pl._colors import MISSING_COLOR, PSEUDOTIME_COLOR_MAP, Palette, get_group_colors
from pseudodiff.pl._figure import LITERAL_TEXT, SaveTarget, create_panels, finalize_plot
from pseudodiff.pl._scatter import CellColors, add_scatter_legends, draw_points, map_annotation_to_colors
from pseudodiff.pl._tree_style import (
    CONVERGING_STYLE,
    LINE_STYLE,
    ROOT_STYLE,
    TERMINAL_STYLE,
    build_tree_legend,
    get_edge_style,
)

_INTERVAL_COLOR = "0.82"
_CELL_OFFSET_RANGE = (0.17, 0.49)  # rows below the line of the cell's node
_PROBABILITY_X = 1.11


def tree(
    adata: AnnData,
    *,
    color: str | None = None,
    palette: Palette | None = None,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
    ax: Axes | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot the lineage tree from :func:`~pseudodiff.tl.lineages` along pseudotime, with one row of cells per node.

    A vertical edge joins each node to its parent, and is dashed if its probability, which is listed on the right, is
    below 0.9. The gray bar in a node's row is the interval of the pseudotime at which it diverges from its parent.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.lineages`.
    color
        A column of `obs` or a gene to color the cells by. By default they are colored by node.
    palette
        Colors of the groups.
    gene_symbols
        The column of `var` with the symbols that select genes. By default common names are detected.
    key
        The `key_added` of the run.
    ax, show, save
        Axes to draw on, whether to show the figure, and where to save it.

    Returns
    -------
    The axes. `None` if the figure is shown.
    """
    result = read_result(adata, key)
    lineage_tree = read_tree(adata, key)
    cell_nodes = read_nodes(adata, key, lineage_tree)  # [cells], -1 for cells outside the tree
    node_rows = _assign_rows(lineage_tree)
    n_nodes = len(node_rows)
    rows = np.r_[node_rows, n_nodes]  # node -1 indexes an extra row at the bottom
    node_colors = get_group_colors(adata, get_lineage_label_column(adata, key), lineage_tree.names, palette)
    cell_colors = CellColors(to_rgba_array([*node_colors, MISSING_COLOR])[cell_nodes], "")
    if color is not None:
        config = ExpressionConfig.from_result(adata, result)
        cell_colors = map_annotation_to_colors(adata, color, key, config, PSEUDOTIME_COLOR_MAP, palette, gene_symbols)

    (panel,) = create_panels(1, ax, panel_size=(7.2, 0.9 + min(0.42 * n_nodes, 30)))
    cell_indices = result.valid_cell_indices[subsample_cells(len(result.valid_cell_indices))]
    jitter = np.random.default_rng(0).uniform(*_CELL_OFFSET_RANGE, len(cell_indices))
    xy = np.c_[result.mean[cell_indices], rows[cell_nodes[cell_indices]] + jitter]
    areas = np.full(len(cell_indices), np.clip(250 / len(cell_indices) ** 0.5, 2, 12))
    draw_points(panel, xy, cell_colors.rgba[cell_indices], areas)
    spans = np.array([_compute_span(lineage_tree, node, result.mean[cell_nodes == node]) for node in range(n_nodes)])
    _draw_tree(panel, lineage_tree, node_rows, spans)

    node_labels = list(read_node_labels(adata, key).values())
    _label_rows(panel, lineage_tree, node_labels, rows, has_unassigned_cells=(cell_nodes[cell_indices] < 0).any())
    panel.set(xlabel="pseudotime", xlim=(-0.03, _PROBABILITY_X + 0.08), xticks=np.linspace(0, 1, 6))
    panel.spines["bottom"].set_bounds(0, 1)
    entries = build_tree_legend(lineage_tree)
    if (lineage_tree.parent != NO_PARENT).any():
        _draw_edge_estimates(panel, lineage_tree, node_rows)
        entries.append((Patch(color=_INTERVAL_COLOR), "interval of the branch time"))
    add_scatter_legends(panel, cell_colors, None, entries)
    return finalize_plot([panel], "tree", result.diagnostic_warning, show, save)


def _assign_rows(lineage_tree: Tree) -> np.ndarray:
    """Return the row of each node, [nodes].

    Rows are in depth-first order. The child that diverges last is visited first, so that no edge crosses a sibling.
    """
    branch_times = lineage_tree.branch_times[:, 0]
    parentless_nodes = np.flatnonzero(lineage_tree.parent == NO_PARENT)
    stack = sorted(parentless_nodes, key=lambda node: lineage_tree.is_root[node])
    visit_order = []
    while stack:
        node = stack.pop()
        visit_order.append(node)
        children = np.flatnonzero(lineage_tree.parent == node)
        stack += sorted(children, key=lambda child: branch_times[child])
    return np.argsort(visit_order)


def _compute_span(lineage_tree: Tree, node: int, cell_pseudotime: np.ndarray) -> tuple[float, float]:
    """Return the pseudotime range of the node's branch points and cells; NaN if it has neither."""
    branch_times = np.r_[lineage_tree.branch_times[node, 0], lineage_tree.branch_times[lineage_tree.parent == node, 0]]
    cell_pseudotime = cell_pseudotime[np.isfinite(cell_pseudotime)]
    cell_range = np.quantile(cell_pseudotime, [0.02, 0.98]) if cell_pseudotime.size else np.empty(0)
    spanned_times = np.r_[branch_times, cell_range]
    start = np.fmin.reduce(spanned_times if lineage_tree.parent[node] == NO_PARENT else branch_times)
    return start, np.fmax.reduce(spanned_times)


def _draw_tree(panel: Axes, lineage_tree: Tree, node_rows: np.ndarray, spans: np.ndarray) -> None:
    """Draw each node as a horizontal line over its span in `spans` [nodes, 2], and each edge as a vertical line."""
    start, end = spans.T
    panel.hlines(node_rows, start, end, **LINE_STYLE)
    for node in np.flatnonzero(lineage_tree.parent != NO_PARENT).tolist():
        edge_rows = node_rows[[lineage_tree.parent[node], node]]
        panel.plot([lineage_tree.branch_times[node, 0]] * 2, edge_rows, **get_edge_style(lineage_tree, node))
    for source, target in np.argwhere(lineage_tree.is_converging):
        panel.plot([end[source], start[target]], node_rows[[source, target]], **CONVERGING_STYLE)
    panel.plot(start[lineage_tree.is_root], node_rows[lineage_tree.is_root], **ROOT_STYLE)
    panel.plot(end[lineage_tree.is_terminal], node_rows[lineage_tree.is_terminal], **TERMINAL_STYLE)


def _draw_edge_estimates(panel: Axes, lineage_tree: Tree, node_rows: np.ndarray) -> None:
    """Draw the interval of each edge's branch time, and its probability, in the row of its child."""
    children = np.flatnonzero(lineage_tree.parent != NO_PARENT)
    _, lower, upper = lineage_tree.branch_times[children].T
    panel.barh(node_rows[children], upper - lower, height=0.22, left=lower, color=_INTERVAL_COLOR, zorder=0)
    text_style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": "small"}
    panel.text(_PROBABILITY_X, 0, "edge\nprobability", **text_style)  # row 0 is a root, which has no edge
    for child in children:
        probability = lineage_tree.edge_probability[lineage_tree.parent[child], child]
        panel.text(_PROBABILITY_X, node_rows[child], f"{probability:.2f}", **text_style)


def _label_rows(
    panel: Axes, lineage_tree: Tree, node_labels: list[str], rows: np.ndarray, has_unassigned_cells: bool | np.bool_
) -> None:
    """Label `rows` [nodes + 1]. The last row is shown only if some cells belong to no node."""
    is_disconnected = lineage_tree.is_unrelated & (lineage_tree.parent == NO_PARENT)
    labels = [f"{name} (disconnected)" if is_disconnected[node] else name for node, name in enumerate(node_labels)]
    if has_unassigned_cells:
        labels.append("disconnected")
    panel.set_yticks(rows[: len(labels)], labels, **LITERAL_TEXT)
    panel.set_ylim(len(labels) - 0.3, -0.5)
    panel.tick_params(left=False)
    panel.spines["left"].set_visible(False)
