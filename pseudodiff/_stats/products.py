"""Products of sparse matrices, with dense float32 results."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from pseudodiff._preprocessing.sparse import multiply_csr

COLUMN_CHUNK_SIZE = 128  # of the right operand, so that the rows in use stay in the CPU cache


def multiply_sparse_dense(weights: sp.csr_matrix, values: np.ndarray) -> np.ndarray:
    """Return `weights @ values` [m, k] for `weights` [m, n] and `values` [n, k]."""
    import torch  # deferred: it is slow to import, and most plots do not need it

    return multiply_csr(weights, torch.from_numpy(np.require(values, np.float32, ["C", "W"]))).numpy()


def multiply_sparse_sparse(weights: sp.csr_matrix, values: sp.csr_matrix) -> np.ndarray:
    """Return `weights @ values` [m, k], densifying `COLUMN_CHUNK_SIZE` columns of `values` [n, k] at a time."""
    values_csc = values.tocsc()
    product = np.empty((weights.shape[0], values.shape[1]), np.float32)
    for start in range(0, values.shape[1], COLUMN_CHUNK_SIZE):
        columns = slice(start, start + COLUMN_CHUNK_SIZE)
        product[:, columns] = multiply_sparse_dense(weights, values_csc[:, columns].toarray(order="C"))
    return product


def densify_columns(matrix: Any, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return a float32 copy of `matrix[:, columns]`. NaN is kept, and infinity is clipped to the float32 range."""
    values = matrix.tocsc()[:, columns].toarray(order="C") if sp.issparse(matrix) else matrix[:, columns]
    max_float = np.finfo(np.float32).max
    return np.clip(np.asarray(values, np.float32), -max_float, max_float, order="C")
