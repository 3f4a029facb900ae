"""Compressed sparse row (CSR) matrices with NumPy and torch alone."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class CSRArrays(NamedTuple):
    """A matrix [cells, genes] without explicit zeros. SciPy's CSR matrix has the same attributes."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def from_dense(cls, dense: np.ndarray) -> CSRArrays:
        """Convert `dense` to float32 CSR. This is several times faster than SciPy's conversion through COO."""
        n_rows, n_columns = dense.shape
        flat_indices = np.flatnonzero(dense != 0)
        indptr = flat_indices.searchsorted(np.arange(n_rows + 1) * n_columns)
        column_indices = flat_indices - np.repeat(np.arange(n_rows) * n_columns, np.diff(indptr))
        return cls(dense.ravel()[flat_indices].astype(np.float32), column_indices, indptr, (n_rows, n_columns))


def with_data(matrix: Any, data: np.ndarray) -> CSRArrays:
    """Return a matrix with the sparsity pattern of the CSR `matrix` and the values `data`."""
    return CSRArrays(data, matrix.indices, matrix.indptr, matrix.shape)


def broadcast_to_entries(matrix: Any, row_values: np.ndarray) -> np.ndarray:
    """Repeat each of `row_values` [rows] once per stored entry in that row of the CSR `matrix`."""
    return np.repeat(row_values, np.diff(matrix.indptr))


def multiply_csr(matrix: Any, dense: Tensor) -> Tensor:
    """Return `matrix @ dense` in float32 on the CPU. The kernel is parallel, and several times faster than SciPy's."""
    import torch  # deferred: it is slow to import, and most plots read counts without it

    indices = torch.from_numpy(np.require(matrix.indices, None, ["C", "W"]))
    offsets = torch.from_numpy(np.require(matrix.indptr, matrix.indices.dtype, ["C", "W"]))
    values = torch.from_numpy(np.require(matrix.data, np.float32, ["C", "W"]))
    return torch.nn.functional.embedding_bag(
        indices, dense.cpu().contiguous(), offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )
