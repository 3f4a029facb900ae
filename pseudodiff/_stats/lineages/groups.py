"""The posterior over trees whose nodes are the user's groups."""

from dataclasses import replace

import numpy as np
import torch

from pseudodiff._models.lineage.features import extract_tree_features
from pseudodiff._models.lineage.network import LineageNetwork
from pseudodiff._models.lineage.partition import Partition
from pseudodiff._models.lineage.spanning_trees import compute_edge_marginals, compute_edge_weights
from pseudodiff._stats.intervals import get_interval_quantiles
from pseudodiff._stats.lineages.connectivity import GroupConnectivity
from pseudodiff._stats.lineages.constraints import TreeConstraints
from pseudodiff._stats.lineages.roots import split_by_root
from pseudodiff._stats.lineages.topology import GroupPosterior, select_topology
from pseudodiff._stats.lineages.tree import NO_PARENT, Tree

N_PSEUDOTIME_SAMPLES = 8
_N_BOOTSTRAP_SAMPLES = 200
_BOUNDARY_QUANTILE = 0.05  # this quantile of a group's pseudotime is its start, and the complement is its end
_GAP_PRIOR_ODDS = 0.1  # of an edge across a gap, or of no parent, against an edge between connected groups


def infer_group_tree(
    network: LineageNetwork,
    partition: Partition,
    names: list[str],
    constraints: TreeConstraints,
    connectivity: GroupConnectivity,
    confidence_level: float,
) -> Tree:
    """The tree over the nodes of `partition`, which are named `names`."""
    rng = np.random.default_rng(0)
    n_groups = len(names)
    posterior = GroupPosterior(
        np.zeros((n_groups + 1, n_groups)), np.zeros(n_groups), np.zeros(n_groups), np.zeros(n_groups, bool)
    )
    is_linked = connectivity.is_connected | constraints.is_given
    for is_member in split_by_root(partition, constraints.is_root, is_linked):
        is_supported = connectivity.is_supported[np.ix_(is_member, is_member)]
        part = _estimate_posterior(
            network, partition.select_nodes(is_member), constraints.select_groups(is_member), is_supported, rng
        )
        posterior.edge_probability[np.ix_(np.append(is_member, True), is_member)] = part.edge_probability
        posterior.terminal_probability[is_member] = part.terminal_probability
        posterior.excluded_child_count[is_member] = part.excluded_child_count
        posterior.is_root[is_member] = part.is_root

    topology = select_topology(posterior, constraints, connectivity, partition.node_pseudotime)
    samples = partition.subsample.pseudotime_samples
    branch_times = _bootstrap_branch_times(samples, partition.node_index, topology.parent, confidence_level, rng)
    return Tree(names=names, is_root=posterior.is_root, branch_times=branch_times, **topology._asdict())


def _estimate_posterior(
    network: LineageNetwork,
    partition: Partition,
    constraints: TreeConstraints,
    is_supported: np.ndarray,
    rng: np.random.Generator,
) -> GroupPosterior:
    """The network's predictions, conditioned on `constraints` and averaged over samples of pseudotime."""
    n_groups = len(is_supported)
    groups = np.arange(n_groups)
    is_candidate_parent = constraints.is_candidate_parent
    prior_odds = np.where(np.pad(is_supported, ((0, 1), (0, 0))), 1, _GAP_PRIOR_ODDS)
    prior_odds[NO_PARENT, constraints.is_terminal] = 1e-6  # a terminal state is the end of a lineage

    edge_probability = np.zeros((n_groups + 1, n_groups))
    terminal_probability = np.zeros(n_groups)
    excluded_child_count = np.zeros(n_groups)
    root_counts = np.zeros(n_groups)
    for _ in range(N_PSEUDOTIME_SAMPLES):
        sample = replace(partition, pseudotime=partition.subsample.sample_pseudotime(rng))
        root = constraints.select_root(sample.node_pseudotime)
        is_root = constraints.is_root | (groups == root)
        features = extract_tree_features(replace(sample, known_root=root), is_clustering=False)
        predictions = network.predict_pairs(features)
        weights = compute_edge_weights(predictions, torch.from_numpy(is_root)).numpy() * prior_odds
        # A probable terminal state is an improbable parent.
        weights[:-1] *= (-predictions.terminal_logit).sigmoid().square().numpy()[:, None] + 1e-6
        excluded_child_count += (weights / weights.sum(0) * ~is_candidate_parent)[:-1].sum(1) / N_PSEUDOTIME_SAMPLES
        weights *= is_candidate_parent
        weights /= weights.sum(0)
        weights += 1e-10 * (weights > 0)  # bounds the condition number of the Laplacian
        edge_probability += compute_edge_marginals(torch.from_numpy(weights)).numpy() / N_PSEUDOTIME_SAMPLES
        terminal_probability += predictions.terminal_logit.sigmoid().numpy() / N_PSEUDOTIME_SAMPLES
        root_counts[root] += 1
    is_root = constraints.is_root | (groups == root_counts.argmax())
    return GroupPosterior(edge_probability, terminal_probability, excluded_child_count, is_root)


def _bootstrap_branch_times(
    pseudotime_samples: np.ndarray,
    group_index: np.ndarray,
    parent: np.ndarray,
    confidence_level: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The median and the interval [nodes, 3] of each branch time; NaN for nodes without a parent.

    The branch time is the start of the group. If its parent ends earlier, it is uniform on the gap between them.
    """
    sample_indices = rng.integers(pseudotime_samples.shape[1], size=_N_BOOTSTRAP_SAMPLES)
    boundaries = []
    for node in range(len(parent)):
        group_samples = pseudotime_samples[group_index == node]
        n_cells = len(group_samples)
        resampled = group_samples[rng.integers(n_cells, size=(n_cells, _N_BOOTSTRAP_SAMPLES)), sample_indices]
        boundaries.append(np.quantile(resampled, [_BOUNDARY_QUANTILE, 1 - _BOUNDARY_QUANTILE], axis=0))
    start, end = np.stack(boundaries, 1)  # each [nodes, bootstrap samples]
    gap = (start - end[parent]).clip(min=0)
    branch_times = start - rng.random(start.shape) * gap
    quantiles = np.quantile(branch_times, [0.5, *get_interval_quantiles(confidence_level)], axis=1).T
    return np.where(parent[:, None] == NO_PARENT, np.nan, quantiles)
