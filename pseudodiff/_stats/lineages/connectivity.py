"""The evidence that two groups of cells belong to one process: neighboring cells, splicing, or collection times."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.csgraph import dijkstra

from pseudodiff._models.lineage.partition import Partition
from pseudodiff._models.lineage.subsample import N_NEIGHBORS

_MIN_CONNECTIVITY = 0.05
_GAP_EDGE_PROBABILITY = 0.5  # expression alone cannot distinguish an unsampled transition from two stable cell types
_MIN_NEIGHBOR_EDGES = N_NEIGHBORS // 2
_MIN_BOUNDARY_EDGES = 2 * N_NEIGHBORS  # a cut through a noise-free curve crosses about 3 * N_NEIGHBORS edges
_MIN_OWN_NEIGHBOR_FRACTION = 0.3  # a cell with fewer neighbors in its own group may be mislabeled
_MIN_SPLICING_CORRELATION = 0.15
_MIN_SPLICING_Z_SCORE = 3
_MAX_SPLICING_GENES = 1000


class GroupConnectivity(NamedTuple):
    """Matrices [groups, groups], in which the row is the parent and the column is the child."""

    strength: np.ndarray  # PAGA connectivity, not clipped at 1; 0 where `is_connected` is false
    is_connected: np.ndarray  # neighboring cells connect the groups
    is_supported: np.ndarray  # connected, or else supported by splicing or by collection times

    def find_reachable(self, is_root: np.ndarray) -> np.ndarray:
        """[groups] bool: a path of supported edges leads from a root to the group."""
        return np.isfinite(dijkstra(self.is_supported, indices=np.flatnonzero(is_root), min_only=True))


def compute_connectivity(
    partition: Partition, unspliced: sp.csr_matrix | None, timepoints: np.ndarray | None
) -> GroupConnectivity:
    """`unspliced` [cells, genes] is part of the partition's expression. `timepoints` [cells] may contain NaN."""
    strength = _compute_paga_connectivity(partition)
    is_connected = strength > 0
    is_supported = is_connected.copy()
    if timepoints is not None:
        median_timepoint = pd.Series(timepoints).groupby(partition.node_index).median().to_numpy()
        is_supported |= median_timepoint[:, None] < median_timepoint
    if unspliced is not None:
        is_later = partition.node_pseudotime[:, None] < partition.node_pseudotime
        is_supported |= is_later & _test_splicing_lag(partition, unspliced)
    return GroupConnectivity(strength, is_connected, is_supported)


def discount_gap_edges(edge_probability: np.ndarray, is_gap: np.ndarray) -> np.ndarray:
    """Move part of the probability [nodes + 1, nodes] of the edges in `is_gap` [nodes, nodes] to having no parent."""
    discount = edge_probability[:-1] * is_gap * (1 - _GAP_EDGE_PROBABILITY)
    return edge_probability + np.vstack([-discount, discount.sum(0)])


def _compute_paga_connectivity(partition: Partition) -> np.ndarray:
    """The count of kNN edges between two groups over its expectation in a random graph (Wolf et al. 2019).

    The result [groups, groups] is 0 for groups that are not connected.
    """
    sizes = partition.node_sizes
    n_neighbors = partition.subsample.neighbor_indices.shape[1]
    edge_counts = n_neighbors * (partition.membership @ partition.neighbor_fractions)
    # The cells of a group that is smaller than the neighborhood have neighbors elsewhere, however distant they are.
    is_mutual = (edge_counts > 0) & (edge_counts.T > 0)
    edge_counts = (edge_counts + edge_counts.T).round()
    connectivity = edge_counts / (2 * n_neighbors * np.outer(sizes, sizes) / (sizes.sum() - 1))
    is_connected = is_mutual & (connectivity >= _MIN_CONNECTIVITY) & (edge_counts >= _MIN_NEIGHBOR_EDGES)
    # The expectation grows with the product of the sizes, so long segments of one curve have a low connectivity.
    is_connected |= _count_boundary_edges(partition) >= _MIN_BOUNDARY_EDGES
    np.fill_diagonal(is_connected, False)
    return connectivity * is_connected


def _count_boundary_edges(partition: Partition) -> np.ndarray:
    """The count [groups, groups] of kNN edges in either direction, without those of possibly mislabeled cells."""
    group_index = partition.node_index
    neighbor_indices = partition.subsample.neighbor_indices
    own_fraction = partition.neighbor_fractions[np.arange(len(group_index)), group_index]
    is_reliable = own_fraction >= _MIN_OWN_NEIGHBOR_FRACTION
    counts = np.zeros((len(partition.node_sizes),) * 2)
    is_counted = is_reliable[:, None] & is_reliable[neighbor_indices]
    np.add.at(counts, (group_index[:, None], group_index[neighbor_indices]), is_counted)
    return counts + counts.T


def _test_splicing_lag(partition: Partition, unspliced: sp.csr_matrix) -> np.ndarray:
    """[groups, groups] bool: genes that are higher in the column have a higher unspliced fraction in the row.

    Between two steady states, a gene's unspliced fraction does not depend on its change in expression.
    """
    gene_indices = np.argsort(-np.ravel(unspliced.sum(0)))[:_MAX_SPLICING_GENES]
    unspliced_sums = (partition.membership @ unspliced[:, gene_indices]).toarray()  # [groups, genes]
    total_sums = (partition.membership @ partition.subsample.expression[:, gene_indices]).toarray()
    # One pseudocount is split by the gene's overall unspliced fraction, so that undetected genes show no lag.
    unspliced_sums += (unspliced_sums.sum(0) + 1) / (total_sums.sum(0) + 2)
    total_sums += 1
    spliced_sums = (total_sums - unspliced_sums).clip(min=1e-3)
    log_ratio = np.log(unspliced_sums / spliced_sums)
    log_total = np.log(total_sums)
    variance = 1 / unspliced_sums + 1 / spliced_sums + 0.05  # Poisson noise, plus biological variation

    is_significant = np.zeros((len(log_ratio),) * 2, bool)
    for parent in range(len(log_ratio)):
        weights = 1 / (variance[parent] + variance)
        weights /= weights.sum(1, keepdims=True)
        lag = _standardize_rows(log_ratio[parent] - log_ratio, weights)
        change = _standardize_rows(log_total - log_total[parent], weights)
        terms = weights * lag * change
        correlation = terms.sum(1)
        standard_error = np.linalg.norm(terms, axis=1)
        threshold = np.maximum(_MIN_SPLICING_CORRELATION, _MIN_SPLICING_Z_SCORE * standard_error)
        is_significant[parent] = correlation > threshold
    return is_significant


def _standardize_rows(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Give each row of `values` mean 0 and variance 1 under `weights`, whose rows sum to 1."""
    centered = values - (weights * values).sum(1, keepdims=True)
    return centered / np.sqrt((weights * centered**2).sum(1, keepdims=True) + 1e-12)
