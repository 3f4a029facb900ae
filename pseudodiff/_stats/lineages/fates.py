"""Fate probabilities: the absorption probabilities of a Markov chain on the cells.

The chain moves to neighbors with a higher pseudotime, within a node or along an edge of the tree. The cells of the
terminal nodes are its absorbing states.
"""

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import spsolve_triangular

from pseudodiff._models.lineage.subsample import N_NEIGHBORS
from pseudodiff._preprocessing.graph import normalize_rows
from pseudodiff._preprocessing.neighbors import find_nearest_index
from pseudodiff._stats.lineages.tree import NO_NODE, Tree

TERMINAL_STATE_FRACTION = 0.5  # this fraction of a terminal node's cells, the latest, form its terminal state
N_INITIAL_CELLS = 30
_N_SCALING_ITERATIONS = 50


def compute_fate_probabilities(
    tree: Tree,
    node_index: np.ndarray,
    coordinates: np.ndarray,
    pseudotime: np.ndarray,
    subsample_indices: np.ndarray,
    graph: sp.csr_matrix,
) -> np.ndarray:
    """The fate probabilities [cells, terminal nodes] in float32; NaN for cells that reach no terminal node.

    `node_index` [cells] is NO_NODE for cells outside the tree. The chain is solved on the cells at `subsample_indices`,
    and every other cell takes the result of the nearest of them in its node. `graph` [cells, cells] links neighbors.
    """
    terminal_nodes = np.flatnonzero(tree.is_terminal)
    is_reachable = tree.is_ancestor[:, terminal_nodes]  # [nodes, terminal nodes]
    cell_node = np.where(node_index == NO_NODE, NO_NODE, tree.representative_node[node_index])
    cell_node[~is_reachable[cell_node].any(1)] = NO_NODE
    has_fate = cell_node != NO_NODE

    chain_cells = subsample_indices[has_fate[subsample_indices]]
    chain_node = cell_node[chain_cells]
    chain_fates = _solve_absorption(tree, chain_node, coordinates[chain_cells], pseudotime[chain_cells])
    cell_reachability = is_reachable[cell_node[has_fate]]
    committed_counts = cell_reachability[cell_reachability.sum(1) == 1].sum(0)
    initial_cells = np.flatnonzero(label_initial_states(tree, chain_node, pseudotime[chain_cells]) != NO_NODE)
    chain_fates = _rescale_fates(chain_fates, initial_cells, chain_node[initial_cells], committed_counts)

    fates = (cell_node[:, None] == terminal_nodes).astype(np.float32)
    for node in np.setdiff1d(cell_node, [NO_NODE, *terminal_nodes]):
        cell_mask = cell_node == node
        chain_mask = chain_node == node
        if chain_mask.any():
            nearest_indices = find_nearest_index(coordinates[cell_mask], coordinates[chain_cells[chain_mask]])
            fates[cell_mask] = chain_fates[chain_mask][nearest_indices]
        else:
            fates[cell_mask] = is_reachable[node] / is_reachable[node].sum()

    # Labels are unreliable at the boundary of a node, so a cell's neighbors together get the same weight as the cell.
    fates += sp.diags(1 / (np.ravel(graph.sum(1)) + 1e-12)) @ (graph @ fates)
    return fates / np.where(has_fate[:, None], fates.sum(1, keepdims=True), np.float32("nan"))


def _solve_absorption(
    tree: Tree, node_index: np.ndarray, coordinates: np.ndarray, pseudotime: np.ndarray
) -> np.ndarray:
    """The absorption probabilities [cells, terminal nodes].

    The chain is acyclic, so the linear system is triangular once the cells are sorted by node depth and pseudotime.
    """
    node_depth = tree.is_ancestor.sum(0)
    order = np.lexsort((pseudotime, node_depth[node_index]))
    sorted_nodes = node_index[order]
    transitions = _build_transitions(tree, sorted_nodes, coordinates[order] - coordinates.mean(0))
    is_absorbing = (sorted_nodes[:, None] == np.flatnonzero(tree.is_terminal)).astype(float)
    system = sp.csr_matrix(sp.identity(len(order)) - transitions)
    return spsolve_triangular(system, is_absorbing, lower=False)[order.argsort()]


def _build_transitions(tree: Tree, node_index: np.ndarray, coordinates: np.ndarray) -> sp.csr_matrix:
    """The upper triangular transition matrix [cells, cells] of topologically sorted cells."""
    n_nodes = len(tree.parent)
    is_same_node = np.eye(n_nodes, dtype=bool)
    has_cells = np.isin(np.arange(n_nodes), node_index)
    is_descendant = tree.is_ancestor & ~is_same_node & has_cells[:, None]
    is_successor = is_descendant & ~(is_descendant @ is_descendant)  # skips nodes without cells
    is_allowed = np.triu((is_successor | is_same_node)[node_index][:, node_index], 1)

    points = torch.from_numpy(np.asarray(coordinates, np.float32))
    distances = torch.cdist(points, points).masked_fill_(torch.from_numpy(~is_allowed), torch.inf)
    # Cells select predecessors as well as successors. Otherwise no edge would cross the gap before a distant lineage.
    is_neighbor = torch.zeros(distances.shape, dtype=torch.bool)
    for axis in (0, 1):
        neighbor_indices = distances.topk(min(N_NEIGHBORS, len(node_index)), axis, largest=False).indices
        is_neighbor.scatter_(axis, neighbor_indices, True)
    adjacency = sp.csr_matrix(is_neighbor.numpy() & is_allowed & ~tree.is_terminal[node_index, None], dtype=float)
    return sp.diags(1 / adjacency.getnnz(axis=1).clip(min=1)) @ adjacency


def _rescale_fates(
    fates: np.ndarray, initial_cells: np.ndarray, initial_roots: np.ndarray, committed_counts: np.ndarray
) -> np.ndarray:
    """Reweight `fates` [cells, terminal nodes] by iterative proportional fitting.

    The mean fate of the `initial_cells` is then proportional to `committed_counts` [terminal nodes], and does not favor
    the lineage that is nearest to the root. `initial_roots` has the root of each of them, and the proportions apply to
    the fates that each root reaches.
    """
    initial_fates = fates[initial_cells]
    has_same_root = initial_roots[:, None] == initial_roots
    reached_counts = committed_counts * (has_same_root @ initial_fates > 0)  # [initial cells, terminal nodes]
    is_reached = reached_counts.any(0)
    target_totals = (reached_counts / reached_counts.sum(1, keepdims=True)).sum(0)[is_reached]
    weights = np.ones(len(committed_counts))
    for _ in range(_N_SCALING_ITERATIONS):
        weighted = initial_fates * weights
        totals = (weighted / weighted.sum(1, keepdims=True)).sum(0)
        weights[is_reached] *= target_totals
        weights[is_reached] /= totals[is_reached]
    return normalize_rows(sp.csr_matrix(fates * weights)).toarray()


def label_initial_states(tree: Tree, node_index: np.ndarray, pseudotime: np.ndarray) -> np.ndarray:
    """[cells] each root's index for its `N_INITIAL_CELLS` earliest cells, and NO_NODE elsewhere."""
    labels = np.full(len(node_index), NO_NODE)
    for root in np.flatnonzero(tree.is_root):
        cell_indices = np.flatnonzero(node_index == root)
        labels[cell_indices[np.argsort(pseudotime[cell_indices], kind="stable")[:N_INITIAL_CELLS]]] = root
    return labels


def label_terminal_states(tree: Tree, node_index: np.ndarray, pseudotime: np.ndarray) -> np.ndarray:
    """[cells] each terminal node's index for its latest cells, and NO_NODE elsewhere."""
    labels = np.full(len(node_index), NO_NODE)
    for node in np.flatnonzero(tree.is_terminal):
        is_in_node = node_index == node
        threshold = np.quantile(pseudotime[is_in_node], 1 - TERMINAL_STATE_FRACTION)
        labels[is_in_node & (pseudotime >= threshold)] = node
    return labels
