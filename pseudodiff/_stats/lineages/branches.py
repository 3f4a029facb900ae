"""The posterior over trees for cells without groups: the terminal states, and the branch time of each pair of them.

The network scores an ensemble of random k-means partitions. The prediction for two clusters of the ensemble is the mean
over all partitions of the predictions for their cells.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from pseudodiff._models.lineage.features import extract_tree_features
from pseudodiff._models.lineage.network import LineageNetwork
from pseudodiff._models.lineage.partition import Partition
from pseudodiff._models.lineage.subsample import LineageSubsample, cluster_cells
from pseudodiff._stats.lineages.consensus import LineagePosterior, build_consensus_tree
from pseudodiff._stats.lineages.tree import NO_NODE, Tree

N_PARTITIONS = 12


class EnsembleClusters(NamedTuple):
    """The clusters of all partitions, with their averaged predictions."""

    membership: sp.csr_matrix  # [clusters, cells] indicator matrix
    terminal_probability: np.ndarray  # [clusters]
    disconnected_probability: np.ndarray  # [clusters]
    same_path_probability: np.ndarray  # [clusters, clusters]
    branch_time: np.ndarray  # [clusters, clusters]
    branch_time_scale: np.ndarray  # [clusters, clusters]

    def average_by_cell(self, values: np.ndarray) -> np.ndarray:
        """The mean [cells, ...] of `values` [clusters, ...] over the clusters that contain each cell."""
        return self.membership.T @ values / N_PARTITIONS


class BranchTree(NamedTuple):
    """A tree of numbered branches, with the lineage of each cell of the subsample."""

    tree: Tree
    terminal_node: np.ndarray  # [cells] the end of the path that fits the cell best; NO_NODE for disconnected cells
    is_in_terminal_cluster: np.ndarray  # [cells] bool

    def assign_nodes(self, nearest_indices: np.ndarray, pseudotime: np.ndarray) -> np.ndarray:
        """The node of any cells, from their `pseudotime` and the index of their nearest cell in the subsample."""
        node = self.terminal_node[nearest_indices]
        is_movable = ~self.is_in_terminal_cluster[nearest_indices]
        while True:
            precedes_node = is_movable & (node != NO_NODE) & (pseudotime < self.tree.branch_times[node, 0])
            if not precedes_node.any():
                return node
            node[precedes_node] = self.tree.parent[node[precedes_node]]


def infer_branch_tree(network: LineageNetwork, subsample: LineageSubsample, confidence_level: float) -> BranchTree:
    """The tree of the lineages in `subsample`, which are numbered by decreasing count of committed cells."""
    rng = np.random.default_rng(0)
    clusters = score_clusters(network, subsample, rng)
    lineage_weights = find_lineages(clusters)  # [lineages, clusters]
    n_lineages = len(lineage_weights)
    path_probability = clusters.average_by_cell(clusters.same_path_probability @ lineage_weights.T)  # [cells, lineages]
    is_disconnected = clusters.average_by_cell(clusters.disconnected_probability) > 0.5
    lineage_index = np.where(is_disconnected, NO_NODE, path_probability.argmax(1))

    # Each lineage gets the cells of its top cluster, so that it is not empty.
    is_in_terminal_cluster = np.zeros(len(lineage_index), bool)
    for lineage, weights in enumerate(lineage_weights):
        cell_indices = clusters.membership[weights.argmax()].indices
        lineage_index[cell_indices] = lineage
        is_in_terminal_cluster[cell_indices] = n_lineages > 1

    retained = np.unique(lineage_index[is_in_terminal_cluster]) if n_lineages > 1 else np.arange(1)
    is_committed = path_probability.min(1) < 0.5
    committed_counts = np.bincount(lineage_index + 1, is_committed)[retained + 1]
    sorted_lineages = retained[np.argsort(-committed_counts, kind="stable")]
    lineage_to_node = np.full(n_lineages + 1, NO_NODE)  # the last entry maps NO_NODE to itself
    lineage_to_node[sorted_lineages] = np.arange(len(sorted_lineages))

    min_branch_time = np.quantile(subsample.pseudotime_samples.mean(1)[lineage_index != NO_NODE], 0.01)
    posterior = _aggregate_by_lineage(clusters, lineage_weights[sorted_lineages])
    tree = build_consensus_tree(posterior, min_branch_time, confidence_level, rng)
    return BranchTree(tree, lineage_to_node[lineage_index], is_in_terminal_cluster)


def score_clusters(network: LineageNetwork, subsample: LineageSubsample, rng: np.random.Generator) -> EnsembleClusters:
    """Draw `N_PARTITIONS` partitions, and average the network's predictions for each cluster and pair of clusters."""
    partitions = []
    for _ in range(N_PARTITIONS):
        pseudotime = subsample.sample_pseudotime(rng)
        partitions.append(Partition(subsample, cluster_cells(subsample.coordinates, pseudotime, rng), pseudotime))
    membership = sp.csr_matrix(sp.vstack([partition.membership for partition in partitions]))
    normalized_membership = sp.diags(1 / membership.getnnz(axis=1)) @ membership

    n_clusters = membership.shape[0]
    cluster_means = np.zeros((2, n_clusters))
    pair_means = np.zeros((3, n_clusters, n_clusters))
    for partition in partitions:
        predictions = network.predict_pairs(extract_tree_features(partition, is_clustering=True))
        overlap = (normalized_membership @ partition.membership.T).toarray()  # [clusters, nodes of this partition]
        node_values = expit([predictions.terminal_logit.numpy(), predictions.disconnected_logit.numpy()])
        cluster_means += node_values @ overlap.T / N_PARTITIONS
        # A branch time is conditional on divergence, so it is weighted by the probability of divergence.
        divergence = (-predictions.same_path_logit).sigmoid().numpy() + 1e-6
        branch_time = divergence * predictions.branch_time.numpy()
        scale = divergence * predictions.branch_time_scale.numpy()
        pair_means += overlap @ np.stack([divergence, branch_time, scale]) @ overlap.T / N_PARTITIONS

    terminal, disconnected = cluster_means
    divergence, branch_time, scale = pair_means
    return EnsembleClusters(
        membership, terminal, disconnected, 1 - divergence, branch_time / divergence, scale / divergence
    )


def find_lineages(clusters: EnsembleClusters) -> np.ndarray:
    """Weights [lineages, clusters] of the clusters that represent each lineage's terminal state. Rows sum to 1.

    Clusters are visited by decreasing terminal probability. One defines a new lineage if it is terminal and lies on the
    path of no earlier lineage.
    """
    first_cluster, *candidates = np.argsort(-clusters.terminal_probability)
    terminal_clusters = [first_cluster]
    for cluster in candidates:
        is_terminal = clusters.terminal_probability[cluster] > 0.5
        if is_terminal and clusters.same_path_probability[cluster, terminal_clusters].max() < 0.5:
            terminal_clusters.append(cluster)

    path_probability = clusters.same_path_probability[terminal_clusters]
    max_other_probability = np.array(
        [np.delete(path_probability, lineage, 0).max(0, initial=0) for lineage in range(len(terminal_clusters))]
    )
    specificity = (path_probability - max_other_probability).clip(min=0)
    weights = (specificity * clusters.terminal_probability) ** 4 + 1e-12
    return weights / weights.sum(1, keepdims=True)


def _aggregate_by_lineage(clusters: EnsembleClusters, weights: np.ndarray) -> LineagePosterior:
    """Average the predictions with `weights` [lineages, clusters]."""
    same_path_probability = weights @ clusters.same_path_probability @ weights.T
    # A lineage is spurious if its last cluster is not terminal, or if it is part of another lineage.
    duplicate_probability = (same_path_probability * (1 - np.eye(len(weights)))).max(1)
    return LineagePosterior(
        support=np.minimum(weights @ clusters.terminal_probability, 1 - duplicate_probability),
        branch_time=weights @ clusters.branch_time @ weights.T,
        branch_time_scale=weights @ clusters.branch_time_scale @ weights.T,
    )
