"""A partition of the subsampled cells into nodes, which are the user's groups or small clusters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from pseudodiff._models.lineage.subsample import LineageSubsample


@dataclass(frozen=True)
class Partition:
    """The node of each cell, with one sample of the cells' pseudotime."""

    subsample: LineageSubsample
    node_index: np.ndarray  # [cells] from 0; no node is empty
    pseudotime: np.ndarray  # [cells]
    known_root: int | None = None

    @cached_property
    def node_sizes(self) -> np.ndarray:
        """[nodes] cell counts."""
        return np.bincount(self.node_index)

    @cached_property
    def membership(self) -> sp.csr_matrix:
        """[nodes, cells] indicator matrix."""
        n_cells = len(self.node_index)
        return sp.csr_matrix((np.ones(n_cells), (self.node_index, np.arange(n_cells))))

    @cached_property
    def normalized_weights(self) -> np.ndarray:
        """[cells] weights that sum to 1 within each node."""
        node_weights = self.membership @ self.subsample.weights
        return self.subsample.weights / node_weights[self.node_index]

    def select_nodes(self, is_selected: np.ndarray) -> Partition:
        """The partition of the cells of some nodes, from the mask `is_selected` [nodes]."""
        if is_selected.all():
            return self
        cell_mask = is_selected[self.node_index]
        cells = self.subsample
        subsample = LineageSubsample.from_cells(
            cells.coordinates[cell_mask], cells.pseudotime_samples[cell_mask], cells.expression[cell_mask]
        )
        return Partition(subsample, (is_selected.cumsum() - 1)[self.node_index[cell_mask]], self.pseudotime[cell_mask])

    def average_by_node(self, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """The weighted mean [nodes, ...] of `values` [cells, ...]. `weights` multiply those of the subsample."""
        weights = self.subsample.weights * (1 if weights is None else weights)
        weighted_sums = self.membership @ (values.T * weights).T
        return (weighted_sums.T / (self.membership @ weights)).T

    @cached_property
    def pseudotime_quantile(self) -> np.ndarray:
        """[cells] weighted rank of the pseudotime within the cell's node, between 0 and 1."""
        order = np.lexsort((self.pseudotime, self.node_index))
        cumulative_weights = self.normalized_weights[order].cumsum()[order.argsort()]
        return cumulative_weights - self.normalized_weights / 2 - self.node_index

    @cached_property
    def start_weights(self) -> np.ndarray:
        """[cells] weights concentrated on the earliest cells of each node."""
        return (1 - self.pseudotime_quantile) ** 4

    @cached_property
    def end_weights(self) -> np.ndarray:
        """[cells] weights concentrated on the latest cells of each node."""
        return self.pseudotime_quantile**4

    def average_at_start(self, values: np.ndarray) -> np.ndarray:
        return self.average_by_node(values, self.start_weights)

    def average_at_end(self, values: np.ndarray) -> np.ndarray:
        return self.average_by_node(values, self.end_weights)

    @cached_property
    def node_pseudotime(self) -> np.ndarray:
        """[nodes] mean pseudotime, with low weight on each node's extremes."""
        return self.average_by_node(self.pseudotime, self.pseudotime_quantile * (1 - self.pseudotime_quantile))

    @cached_property
    def root(self) -> int:
        """`known_root`, or else the index of the node with the lowest pseudotime."""
        return int(self.node_pseudotime.argmin()) if self.known_root is None else self.known_root

    @cached_property
    def centroids(self) -> np.ndarray:
        """[nodes, dims]."""
        return self.average_by_node(self.subsample.coordinates)

    @cached_property
    def residuals(self) -> np.ndarray:
        """[cells, dims] coordinates relative to the centroid of the cell's node."""
        return self.subsample.coordinates - self.centroids[self.node_index]

    @cached_property
    def neighbor_fractions(self) -> np.ndarray:
        """[cells, nodes] fraction of each cell's neighbors that belong to each node."""
        n_cells, n_neighbors = self.subsample.neighbor_indices.shape
        n_nodes = len(self.node_sizes)
        flat_indices = np.arange(n_cells)[:, None] * n_nodes + self.node_index[self.subsample.neighbor_indices]
        counts = np.bincount(flat_indices.ravel(), minlength=n_cells * n_nodes)
        return counts.reshape(n_cells, n_nodes) / n_neighbors
