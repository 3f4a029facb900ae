"""Select the edges and the terminal states of a tree of groups from their posterior probabilities."""

from typing import NamedTuple

import numpy as np

from pseudodiff._stats.lineages.connectivity import GroupConnectivity
from pseudodiff._stats.lineages.constraints import TreeConstraints
from pseudodiff._stats.lineages.tree import NO_PARENT, compute_ancestor_matrix

# A leaf is transient if its terminal probability, given that it has no child, is lower. Chosen on simulations.
_MIN_TERMINAL_PROBABILITY = 0.25
_PSEUDOTIME_TOLERANCE = 0.05  # a child may precede its parent by this much if connectivity selects the edge


class GroupPosterior(NamedTuple):
    edge_probability: np.ndarray  # [groups + 1, groups] as in `Tree`
    terminal_probability: np.ndarray  # [groups]
    excluded_child_count: np.ndarray  # [groups] expected count of the children that the constraints exclude
    is_root: np.ndarray  # [groups] bool


class Topology(NamedTuple):
    """The fields of the same names in `Tree`."""

    parent: np.ndarray
    edge_probability: np.ndarray
    is_terminal: np.ndarray
    is_substate: np.ndarray
    is_converging: np.ndarray


def select_topology(
    posterior: GroupPosterior, constraints: TreeConstraints, connectivity: GroupConnectivity, pseudotime: np.ndarray
) -> Topology:
    """`pseudotime` [groups] is the mean of each group."""
    nodes = np.arange(len(pseudotime))
    is_root = posterior.is_root
    is_forward = pseudotime[:, None] < pseudotime + _PSEUDOTIME_TOLERANCE
    is_forward |= constraints.is_terminal
    edge_score = connectivity.strength * (constraints.is_permitted & is_forward & ~is_root)
    most_probable_parent = _select_parents(posterior.edge_probability, is_root, constraints.is_candidate_parent)
    parent = _extend_to_terminal_states(most_probable_parent, is_root, constraints, connectivity.strength, edge_score)
    # The network and the connectivity disagree about a reassigned parent, and are given equal weight.
    edge_probability = posterior.edge_probability.copy()
    reassigned = np.flatnonzero(parent != most_probable_parent)
    edge_probability[parent[reassigned], reassigned] += 1
    edge_probability[:, reassigned] /= 2
    parent = _detach_unrelated_groups(parent, edge_probability, is_root, constraints, connectivity)

    # Fine clusters may split one state in two. One of them then has no child, although its cells are transient.
    leaf_probability = np.prod(1 - posterior.edge_probability[:-1], axis=1)
    is_transient = posterior.terminal_probability < _MIN_TERMINAL_PROBABILITY * leaf_probability
    # The terminal probability is not valid for a group that has no child only because of the constraints.
    is_transient &= (posterior.excluded_child_count < 0.5) & (constraints.parent == NO_PARENT)
    is_transient &= ~constraints.is_terminal

    is_converging = constraints.is_given & (nodes[:, None] != parent)
    is_childless = ~np.isin(nodes, parent) & ~is_converging.any(1)
    is_source = is_childless & (is_transient | is_root)
    is_converging = _add_converging_edges(parent, is_converging, is_root, edge_score * is_source[:, None])

    has_parent = parent != NO_PARENT
    is_leaf = is_childless & ~is_converging.any(1) & (has_parent | is_root | constraints.is_terminal)
    parent_reaches_terminal = compute_ancestor_matrix(parent, is_converging)[parent] @ (is_leaf & ~is_transient)
    is_substate = is_leaf & is_transient & parent_reaches_terminal & has_parent
    return Topology(parent, edge_probability, is_leaf & ~is_substate, is_substate, is_converging)


def _select_parents(edge_probability: np.ndarray, is_root: np.ndarray, is_candidate_parent: np.ndarray) -> np.ndarray:
    """The parents [nodes] in a spanning forest that is grown greedily from the roots, as in Prim's algorithm.

    Each node gets its most probable parent in `is_candidate_parent` [nodes + 1, nodes], unless that creates a cycle.
    """
    n_nodes = edge_probability.shape[1]
    virtual_parent = n_nodes
    edge_score = edge_probability.copy()
    # A group is disconnected only if that is more probable than all of its parents together.
    edge_score[virtual_parent, edge_score[virtual_parent] < 0.5] = 0
    edge_score /= edge_score.max(0)
    edge_score[:-1][edge_probability[:-1] == 0] = -1  # an edge between the groups of disconnected roots
    edge_score[~is_candidate_parent] = -np.inf

    parent = np.full(n_nodes, NO_PARENT)
    is_attached = np.append(is_root, True)
    while not is_attached.all():
        is_candidate = is_attached[:, None] & ~is_attached[:-1]
        source, target = divmod(np.where(is_candidate, edge_score, -np.inf).argmax(), n_nodes)
        parent[target] = NO_PARENT if source == virtual_parent else source
        is_attached[target] = True
    return parent


def _extend_to_terminal_states(
    parent: np.ndarray,
    is_root: np.ndarray,
    constraints: TreeConstraints,
    connectivity: np.ndarray,
    edge_score: np.ndarray,
) -> np.ndarray:
    """A copy of `parent` [nodes] in which paths that reach no given terminal state continue into one that does.

    A node is reassigned only to a parent whose `edge_score` [nodes, nodes] exceeds the `connectivity` of its own.
    """
    parent = parent.copy()
    nodes = np.arange(len(parent))
    while True:
        is_ancestor = compute_ancestor_matrix(parent, constraints.is_given)
        terminal_counts = is_ancestor[:, constraints.is_terminal].sum(1)
        has_parent = parent != NO_PARENT
        is_movable = (terminal_counts > 0) & (constraints.parent == NO_PARENT)
        # The previous parent must still reach a terminal state: another one, or the same one through the new parent.
        preserves_paths = ~has_parent | (terminal_counts[parent] > terminal_counts) | is_ancestor[parent].T
        lacks_terminal = (terminal_counts == 0) & is_ancestor[is_root].any(0)
        is_candidate = lacks_terminal[:, None] & is_movable & preserves_paths & ~is_ancestor.T
        gain = is_candidate * (edge_score - connectivity[parent, nodes] * has_parent)
        if gain.max() <= 0:
            return parent
        source, target = divmod(gain.argmax(), len(parent))
        parent[target] = source


def _detach_unrelated_groups(
    parent: np.ndarray,
    edge_probability: np.ndarray,
    is_root: np.ndarray,
    constraints: TreeConstraints,
    connectivity: GroupConnectivity,
) -> np.ndarray:
    """A copy of `parent` [nodes] without the edges across gaps that join unrelated populations."""
    nodes = np.arange(len(parent))
    is_gap = ~connectivity.is_supported[parent, nodes] & ~constraints.is_terminal
    is_reachable = connectivity.find_reachable(is_root)
    # If the process is mostly sampled without gaps, a separate population needs one probable parent to be part of it.
    if is_reachable.mean() > 0.5:
        parent = np.where(is_gap & ~is_reachable & (edge_probability[parent, nodes] < 0.5), NO_PARENT, parent)
    # Outside the trees of the roots, pseudotime is no evidence that one population precedes another.
    is_rooted = compute_ancestor_matrix(parent, constraints.is_given)[is_root].any(0)
    return np.where(is_gap & ~is_rooted, NO_PARENT, parent)


def _add_converging_edges(
    parent: np.ndarray, is_converging: np.ndarray, is_root: np.ndarray, edge_score: np.ndarray
) -> np.ndarray:
    """A copy of `is_converging` with each node's edge of the highest positive `edge_score` into another root's tree."""
    is_converging = is_converging.copy()
    root_membership = compute_ancestor_matrix(parent)[is_root]  # [roots, nodes]
    is_rooted = root_membership.any(0)
    is_other_tree = is_rooted[:, None] & is_rooted & ~(root_membership.T @ root_membership)
    for source in np.flatnonzero(edge_score.any(1)):
        is_ancestor = compute_ancestor_matrix(parent, is_converging)[:, source]
        scores = edge_score[source] * (is_other_tree[source] & ~is_ancestor)
        is_converging[source, scores.argmax()] |= scores.max() > 0
    return is_converging
