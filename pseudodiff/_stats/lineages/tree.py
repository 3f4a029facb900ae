"""A lineage tree with its uncertainty."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import shortest_path

from pseudodiff._preprocessing.graph import get_edge_rows

NO_PARENT = -1
NO_NODE = -1  # the node index of a cell outside the tree


@dataclass(frozen=True)
class Tree:
    """A rooted tree or forest whose nodes are the user's groups, or the segments between branch points."""

    names: list[str]
    is_root: np.ndarray  # [nodes] bool
    parent: np.ndarray  # [nodes] in the most probable tree; NO_PARENT for roots and for disconnected nodes
    edge_probability: np.ndarray  # [nodes + 1, nodes] that the row is the column's parent; the last row is no parent
    branch_times: np.ndarray  # [nodes, 3] pseudotime of divergence from the parent: estimate, lower and upper bound
    is_terminal: np.ndarray  # [nodes] bool
    is_substate: np.ndarray  # [nodes] bool: a leaf that is a variant of its parent's state, and not terminal
    is_converging: np.ndarray  # [nodes, nodes] bool: the row is an additional parent of the column

    @property
    def is_ancestor(self) -> np.ndarray:
        """[nodes, nodes] bool: the row is the column or one of its ancestors."""
        return compute_ancestor_matrix(self.parent, self.is_converging)

    @property
    def is_unrelated(self) -> np.ndarray:
        """[nodes] bool: the node descends from no root."""
        return ~self.is_ancestor[self.is_root].any(0)

    @property
    def representative_node(self) -> np.ndarray:
        """[nodes] the node whose fates each node takes: the parent for a substate, and otherwise the node itself."""
        return np.where(self.is_substate, self.parent, np.arange(len(self.parent)))

    def find_sibling_terminals(self, terminal_node: int) -> np.ndarray:
        """The terminal nodes that diverge last from `terminal_node`, or all others if none shares an ancestor."""
        is_ancestor = self.is_ancestor
        is_candidate = self.is_terminal & (np.arange(len(self.parent)) != terminal_node)
        node = terminal_node
        while node != NO_PARENT and not (is_ancestor[node] & is_candidate).any():
            node = self.parent[node]
        return np.flatnonzero(is_candidate if node == NO_PARENT else is_ancestor[node] & is_candidate)


class NodeAssignment(NamedTuple):
    """The position of cells on a tree, as node indices or NO_NODE."""

    node: np.ndarray  # [cells]
    initial_state: np.ndarray  # [cells] the root, for the cells of an initial state
    terminal_state: np.ndarray  # [cells] the terminal node, for the cells of a terminal state
    fates: np.ndarray  # [cells, terminal nodes] probabilities


def restrict_graph_to_tree(graph: sp.csr_matrix, tree: Tree, node_index: np.ndarray) -> sp.csr_matrix:
    """A copy of `graph` [cells, cells] without the edges between diverged lineages. `node_index` is [cells]."""
    is_ancestor = tree.is_ancestor[tree.representative_node][:, tree.representative_node]
    is_same_path = np.pad(is_ancestor | is_ancestor.T, (0, 1))
    is_same_path[NO_NODE, NO_NODE] = True  # cells outside the tree stay connected to each other
    rows = get_edge_rows(graph)
    is_allowed = is_same_path[node_index[rows], node_index[graph.indices]]
    # A cell whose neighbors all belong to other lineages may be mislabeled, so it keeps its edges.
    is_isolated = np.bincount(rows, is_allowed, len(node_index)) == 0
    restricted = graph.copy()
    restricted.data *= is_allowed | is_isolated[rows]
    restricted.eliminate_zeros()
    return restricted


def compute_ancestor_matrix(parent: np.ndarray, is_extra_edge: np.ndarray | bool = False) -> np.ndarray:
    """[nodes, nodes] bool: the row is the column or one of its ancestors.

    The edges are those of `parent` [nodes] and of `is_extra_edge` [nodes, nodes].
    """
    is_edge = (np.arange(len(parent))[:, None] == parent) | is_extra_edge
    return np.isfinite(shortest_path(sp.csr_matrix(is_edge), unweighted=True))
