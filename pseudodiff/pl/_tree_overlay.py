"""Draw the lineage tree and the labels of groups on an embedding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patheffects import Normal, Stroke, withStroke

from pseudodiff._results.fates import get_lineage_label_column, read_node_labels, read_nodes, read_tree
from pseudodiff._results.pseudotime import PseudotimeResult
from pseudodiff._stats.lineages.tree import NO_PARENT, Tree
from pseudodiff.pl._figure import LITERAL_TEXT
from pseudodiff.pl._tree_style import CONVERGING_STYLE, LINE_STYLE, ROOT_STYLE, TERMINAL_STYLE, get_edge_style

_WAYPOINTS_PER_BRANCH = 4
_INACTIVE_ALPHA = 0.3  # of the edges that do not lead to the panel's fate
_OUTLINE = [Stroke(linewidth=2.8, foreground="white"), Normal()]
_LABEL_FONT_SIZE = 8  # points
_LABEL_OFFSETS = (9, -9, 19, -19, 29, -29)  # points above the labeled position, in order of preference


class TreeOverlay(NamedTuple):
    """A tree with the path of each node through an embedding."""

    tree: Tree
    labels: list[str]
    waypoints: list[np.ndarray]  # per node [points, 2] by increasing pseudotime; empty for a node without cells

    @classmethod
    def from_result(cls, adata: AnnData, result: PseudotimeResult, xy: np.ndarray) -> TreeOverlay:
        """A group is one point of the embedding `xy` [cells, 2]. An inferred branch is a path through its cells."""
        key = result.keys.key
        tree = read_tree(adata, key)
        has_groups = get_lineage_label_column(adata, key) != result.keys.branch
        cell_indices = result.valid_cell_indices[np.argsort(result.mean[result.valid_cell_indices])]
        cell_nodes = read_nodes(adata, key, tree)[cell_indices]
        waypoints = []
        for node in range(len(tree.names)):
            bins = np.array_split(xy[cell_indices[cell_nodes == node]], 1 if has_groups else _WAYPOINTS_PER_BRANCH)
            centers = np.array([find_central_point(points) for points in bins])
            waypoints.append(centers[np.isfinite(centers).all(1)])
        return cls(tree, list(read_node_labels(adata, key).values()), waypoints)

    @property
    def node_positions(self) -> np.ndarray:
        """[nodes, 2] the first waypoint of a root, and the last one of any other node; NaN for a node without cells."""
        positions = np.full((len(self.waypoints), 2), np.nan)
        for node, points in enumerate(self.waypoints):
            if len(points):
                positions[node] = points[0 if self.tree.is_root[node] else -1]
        return positions

    def draw(self, ax: Axes, fate: str | None) -> None:
        """Draw the tree. If `fate` is given, the edges that do not lead to that terminal state are translucent."""
        tree = self.tree
        is_active = np.ones(len(tree.names), bool) if fate is None else tree.is_ancestor[:, tree.names.index(fate)]
        alpha = np.where(is_active, 1, _INACTIVE_ALPHA)

        def draw_path(points: np.ndarray, node: int, style: dict[str, Any]) -> None:
            ax.plot(*points.T, alpha=alpha[node], path_effects=_OUTLINE, **style)

        for node, points in enumerate(self.waypoints):
            style = LINE_STYLE if tree.parent[node] == NO_PARENT else get_edge_style(tree, node)
            draw_path(np.r_[self._find_end_point(tree.parent[node]), points], node, style)
            if len(points) and not tree.is_root[node] and not tree.is_terminal[node]:
                draw_path(points[-1:], node, LINE_STYLE | {"marker": "o", "markersize": 3})
            if tree.is_terminal[node]:
                ax.plot(*points[-1:].T, **TERMINAL_STYLE)
            if tree.is_root[node]:
                ax.plot(*points[:1].T, **ROOT_STYLE)
        for source, target in np.argwhere(tree.is_converging):
            draw_path(np.r_[self._find_end_point(source), self.waypoints[target][:1]], target, CONVERGING_STYLE)

    def _find_end_point(self, node: int) -> np.ndarray:
        """The last waypoint [1, 2] of `node` or of its nearest ancestor with cells; [0, 2] if there is none."""
        while node != NO_PARENT and not len(self.waypoints[node]):
            node = self.tree.parent[node]
        return np.empty((0, 2)) if node == NO_PARENT else self.waypoints[node][-1:]


def find_central_point(points: np.ndarray) -> np.ndarray:
    """Return the finite row of `points` [points, 2] nearest to their median, which may itself lie between clusters."""
    points = points[np.isfinite(points).all(1)]
    if not len(points):
        return np.full(2, np.nan)
    return points[np.linalg.norm(points - np.median(points, axis=0), axis=1).argmin()]


def draw_labels(ax: Axes, labels: Sequence[Any], positions: np.ndarray) -> None:
    """Draw each label above or below its position [labels, 2], at the first offset that overlaps no earlier label."""
    ax.autoscale_view()
    anchors = ax.transData.transform(positions) * 72 / ax.figure.dpi  # points
    boxes = np.empty((0, 3))  # center x, center y, half width
    for index in np.flatnonzero(np.isfinite(positions).all(1)).tolist():
        text = str(labels[index])
        x, y = anchors[index]
        half_width = 0.3 * _LABEL_FONT_SIZE * len(text)
        occupied_y = boxes[np.abs(boxes[:, 0] - x) < boxes[:, 2] + half_width, 1]
        overlap_counts = [(np.abs(occupied_y - y - offset) < _LABEL_FONT_SIZE + 1).sum() for offset in _LABEL_OFFSETS]
        offset = _LABEL_OFFSETS[np.argmin(overlap_counts)]
        boxes = np.r_[boxes, [[x, y + offset, half_width]]]
        ax.annotate(
            text,
            positions[index],
            xytext=(0, offset),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=_LABEL_FONT_SIZE,
            path_effects=[withStroke(linewidth=2.5, foreground="white")],
            zorder=5,
            **LITERAL_TEXT,
        )
