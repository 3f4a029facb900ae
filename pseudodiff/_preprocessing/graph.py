"""The k-nearest-neighbor graph as a sparse adjacency matrix, and operators on it."""

import numpy as np
import scipy.sparse as sp

from pseudodiff._preprocessing.sparse import broadcast_to_entries


def build_csr_graph(indices: np.ndarray, values: np.ndarray) -> sp.csr_matrix:
    """Return the adjacency matrix [cells, cells] with neighbor `indices` and edge `values`, both [cells, k]."""
    n_cells, n_neighbors = indices.shape
    indptr = np.arange(n_cells + 1) * n_neighbors
    return sp.csr_matrix((values.ravel(), indices.ravel(), indptr), (n_cells, n_cells))


def build_knn_graph(points: np.ndarray) -> sp.csr_matrix:
    """Return the symmetrized kNN graph [cells, cells]: weight 1 for mutual neighbors, and 0.5 for one-sided ones."""
    from pseudodiff._preprocessing.neighbors import find_nearest_neighbors  # deferred: imports torch

    n_neighbors = int(np.clip(len(points) // 30, 10, 30))  # includes the cell itself
    indices = find_nearest_neighbors(points, n_neighbors).indices
    directed = build_csr_graph(indices, np.full(indices.shape, 0.5, np.float32))
    graph = directed + directed.T
    return graph - sp.diags(graph.diagonal())


def normalize_rows(matrix: sp.csr_matrix) -> sp.csr_matrix:
    """Return `matrix` with each row scaled to sum to 1."""
    return sp.csr_matrix(sp.diags(1 / np.ravel(matrix.sum(1))) @ matrix)


def build_averaging_operator(graph: sp.csr_matrix) -> sp.csr_matrix:
    """Return the matrix [cells, cells] that takes the unweighted mean over each cell and its neighbors."""
    return normalize_rows((graph > 0).astype(np.float32) + sp.identity(graph.shape[0], np.float32))


def get_edge_rows(graph: sp.csr_matrix) -> np.ndarray:
    """Return the row index of each stored entry. `graph.indices` holds the matching column index."""
    return broadcast_to_entries(graph, np.arange(graph.shape[0]))
