"""Infer a lineage tree from coordinates and pseudotime samples, and assign each cell to one of its nodes."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pseudodiff._models.lineage.network import LineageNetwork
from pseudodiff._models.lineage.partition import Partition
from pseudodiff._models.lineage.subsample import LineageSubsample, cluster_cells
from pseudodiff._preprocessing.neighbors import find_nearest_index
from pseudodiff._preprocessing.subsampling import subsample_stratified, subsample_uniform
from pseudodiff._stats.lineages.branches import infer_branch_tree
from pseudodiff._stats.lineages.connectivity import GroupConnectivity, compute_connectivity, discount_gap_edges
from pseudodiff._stats.lineages.consensus import concatenate_trees
from pseudodiff._stats.lineages.constraints import TreeConstraints
from pseudodiff._stats.lineages.fates import compute_fate_probabilities, label_initial_states, label_terminal_states
from pseudodiff._stats.lineages.groups import infer_group_tree
from pseudodiff._stats.lineages.roots import find_root_groups, split_by_root
from pseudodiff._stats.lineages.tree import NO_NODE, NodeAssignment, Tree

MAX_SUBSAMPLE_CELLS = 2000
_MAX_CLUSTERED_CELLS = 20_000  # includes 100 cells of a lineage that has 0.5% of all cells
_MAX_UNREACHABLE_FRACTION = 0.5  # above it, the tree as a whole is unsupported


class LineageInputs(NamedTuple):
    coordinates: np.ndarray  # [cells, dims]
    pseudotime: np.ndarray  # [cells] posterior mean
    pseudotime_samples: np.ndarray  # [cells, samples] of the dominant mode
    direction_confidence: float  # the probability that the dominant mode has the correct direction
    graph: sp.csr_matrix  # [cells, cells] neighbor graph
    is_root_cell: np.ndarray  # [cells] bool: the run's `root`
    timepoints: np.ndarray | None  # [cells] ranks of the collection times
    # Row indices -> normalized total and unspliced expression [rows, genes]. The latter is None on expression alone.
    read_expression: Callable[[np.ndarray], tuple[sp.csr_matrix, sp.csr_matrix | None]]

    def build_partition(self, indices: np.ndarray, node_index: np.ndarray) -> tuple[Partition, GroupConnectivity]:
        """The partition of the cells at `indices` by their `node_index`, and the connectivity of its nodes."""
        expression, unspliced = self.read_expression(indices)
        subsample = LineageSubsample.from_cells(self.coordinates[indices], self.pseudotime_samples[indices], expression)
        partition = Partition(subsample, node_index, self.pseudotime[indices])
        timepoints = None if self.timepoints is None else self.timepoints[indices]
        return partition, compute_connectivity(partition, unspliced, timepoints)


class LineageResult(NamedTuple):
    tree: Tree
    assignment: NodeAssignment
    is_supported: bool  # supported edges connect most of the groups and cells to a root


def infer_with_groups(
    network: LineageNetwork,
    inputs: LineageInputs,
    group_index: np.ndarray,
    names: list[str],
    constraints: TreeConstraints,
    confidence_level: float,
) -> LineageResult:
    """`group_index` [cells] indexes into `names`. Unlabeled cells have the index -1."""
    is_unlabeled = group_index < 0
    labeled_indices = np.flatnonzero(~is_unlabeled)
    rng = np.random.default_rng(0)
    indices = labeled_indices[subsample_stratified(group_index[labeled_indices], rng, MAX_SUBSAMPLE_CELLS)]
    partition, connectivity = inputs.build_partition(indices, group_index[indices])
    connectivity = connectivity._replace(is_supported=connectivity.is_supported | constraints.is_given)

    nearest_indices = find_nearest_index(inputs.coordinates[is_unlabeled], inputs.coordinates[indices])
    node_index = group_index.copy()
    node_index[is_unlabeled] = group_index[indices[nearest_indices]]
    if not constraints.is_root.any():
        is_root = find_root_groups(partition, node_index, inputs.is_root_cell, connectivity.is_connected)
        constraints = replace(constraints, is_root=constraints.find_top_ancestors(is_root & ~constraints.is_terminal))
    tree = infer_group_tree(network, partition, names, constraints, connectivity, confidence_level)

    is_reachable = connectivity.find_reachable(tree.is_root)
    is_supported = _is_mostly_reachable(is_reachable, tree.is_root, node_index)
    is_gap = ~connectivity.is_supported | (not is_supported)
    edge_probability = discount_gap_edges(tree.edge_probability, is_gap)
    # The tree is conditional on the root of the dominant mode, so no inferred edge is more probable than that mode.
    edge_probability *= inputs.direction_confidence
    has_given_parent = constraints.is_given.any(0)
    edge_probability[:, has_given_parent] = constraints.is_candidate_parent[:, has_given_parent]
    tree = replace(tree, edge_probability=edge_probability)
    return LineageResult(tree, _assign_cells(inputs, tree, node_index, indices), is_supported)


def infer_without_groups(network: LineageNetwork, inputs: LineageInputs, confidence_level: float) -> LineageResult:
    """The nodes of this tree are the segments between its branch points."""
    rng = np.random.default_rng(0)
    indices = _subsample_by_cluster(inputs.coordinates, inputs.pseudotime, rng)
    nearest_indices = find_nearest_index(inputs.coordinates, inputs.coordinates[indices])
    nearest_indices[indices] = np.arange(len(indices))
    clusters = cluster_cells(inputs.coordinates[indices], inputs.pseudotime[indices], rng)
    partition, connectivity = inputs.build_partition(indices, clusters)
    cluster_index = clusters[nearest_indices]
    is_root = find_root_groups(partition, cluster_index, inputs.is_root_cell, connectivity.is_connected)
    is_root[partition.root] |= not is_root.any()

    trees: list[Tree] = []
    node_index = np.full(len(cluster_index), NO_NODE)
    for is_member in split_by_root(partition, is_root, connectivity.is_connected):
        branches = infer_branch_tree(network, partition.select_nodes(is_member).subsample, confidence_level)
        cell_mask = is_member[cluster_index]
        member_indices = is_member[clusters].cumsum() - 1
        nodes = branches.assign_nodes(member_indices[nearest_indices[cell_mask]], inputs.pseudotime[cell_mask])
        node_offset = sum(len(tree.names) for tree in trees)
        node_index[cell_mask] = np.where(nodes == NO_NODE, NO_NODE, nodes + node_offset)
        trees.append(branches.tree)
    tree = concatenate_trees(trees)

    is_reachable = connectivity.find_reachable(is_root)
    is_supported = _is_mostly_reachable(is_reachable, is_root, cluster_index)
    # Each cell adds 1 to its node if it is reachable, and -1 otherwise. The first bin is that of NO_NODE.
    reachable_margin = np.bincount(node_index + 1, 2 * is_reachable[cluster_index] - 1, len(tree.names) + 1)[1:]
    edge_probability = discount_gap_edges(tree.edge_probability, (reachable_margin < 0) | (not is_supported))
    tree = replace(tree, edge_probability=edge_probability * inputs.direction_confidence)
    return LineageResult(tree, _assign_cells(inputs, tree, node_index, indices), is_supported)


def _subsample_by_cluster(coordinates: np.ndarray, pseudotime: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sorted indices of a subsample that covers every cell state, with k-means clusters as its strata."""
    candidates = subsample_uniform(len(coordinates), _MAX_CLUSTERED_CELLS, rng)
    if len(candidates) <= MAX_SUBSAMPLE_CELLS:
        return candidates
    cluster_index = cluster_cells(coordinates[candidates], pseudotime[candidates], rng)
    return candidates[subsample_stratified(cluster_index, rng, MAX_SUBSAMPLE_CELLS)]


def _is_mostly_reachable(is_reachable: np.ndarray, is_root: np.ndarray, group_index: np.ndarray) -> bool:
    """Whether `is_reachable` [groups] includes most of the groups that are not roots, and most of their cells."""
    if is_root.all():
        return True
    is_unreachable = ~is_reachable[~is_root]
    cell_fraction = np.average(is_unreachable, weights=np.bincount(group_index)[~is_root])
    return bool(max(is_unreachable.mean(), cell_fraction) <= _MAX_UNREACHABLE_FRACTION)


def _assign_cells(
    inputs: LineageInputs, tree: Tree, node_index: np.ndarray, subsample_indices: np.ndarray
) -> NodeAssignment:
    """Compute the states and fates of the cells from their `node_index` [cells]."""
    pseudotime = inputs.pseudotime
    return NodeAssignment(
        node=node_index,
        initial_state=label_initial_states(tree, node_index, pseudotime),
        terminal_state=label_terminal_states(tree, node_index, pseudotime),
        fates=compute_fate_probabilities(
            tree, node_index, inputs.coordinates, pseudotime, subsample_indices, inputs.graph
        ),
    )
