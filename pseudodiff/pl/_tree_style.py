"""The line and marker styles that all drawings of the lineage tree share, and their legend."""

from typing import Any

from matplotlib.lines import Line2D

from pseudodiff._stats.lineages.tree import NO_PARENT, Tree
from pseudodiff.pl._figure import LegendEntry

SOLID_EDGE_THRESHOLD = 0.9  # an edge with a lower probability is dashed
LINE_COLOR = "0.1"
LINE_STYLE: dict[str, Any] = {"color": LINE_COLOR, "linewidth": 1.2}
CONVERGING_STYLE: dict[str, Any] = LINE_STYLE | {"linestyle": ":"}
_MARKER_STYLE: dict[str, Any] = {"linestyle": "", "markersize": 6, "zorder": 4}
ROOT_STYLE: dict[str, Any] = _MARKER_STYLE | {"marker": "o", "color": "white", "markeredgecolor": LINE_COLOR}
TERMINAL_STYLE: dict[str, Any] = _MARKER_STYLE | {"marker": "s", "color": LINE_COLOR, "markeredgecolor": "white"}
_SOLID_STYLE: dict[str, Any] = LINE_STYLE | {"linestyle": "-"}
_DASHED_STYLE: dict[str, Any] = LINE_STYLE | {"linestyle": (0, (3, 1.5))}


def get_edge_style(tree: Tree, node: int) -> dict[str, Any]:
    """Return the line style of the edge from the parent of `node`."""
    is_confident = tree.edge_probability[tree.parent[node], node] >= SOLID_EDGE_THRESHOLD
    return _SOLID_STYLE if is_confident else _DASHED_STYLE


def build_tree_legend(tree: Tree) -> list[LegendEntry]:
    """Build one legend entry for each style that the drawing of `tree` uses."""
    styles = {"root": ROOT_STYLE, "terminal state": TERMINAL_STYLE}
    if (tree.parent != NO_PARENT).any():
        styles[f"edge probability ≥ {SOLID_EDGE_THRESHOLD}"] = _SOLID_STYLE
        styles[f"edge probability < {SOLID_EDGE_THRESHOLD}"] = _DASHED_STYLE
    if tree.is_converging.any():
        styles["converging edge"] = CONVERGING_STYLE
    return [(Line2D([], [], **style), label) for label, style in styles.items()]
