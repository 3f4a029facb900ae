"""Read rows of a layer in any storage format: dense or sparse; in memory, on disk or as a Dask array."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata.abc import CSCDataset, CSRDataset

from pseudodiff._errors import InputError
from pseudodiff._preprocessing.sparse import CSRArrays

_MAX_ZERO_CHUNK_SIZE = 64  # a final chunk with at most this many values can plausibly be all zero


def is_dask(matrix: Any) -> bool:
    return hasattr(matrix, "__dask_graph__")


def prepare_row_access(matrix: Any, layer_name: str) -> Any:
    """Validate the dtype and structure of `matrix`, and return it in a format with efficient row slicing."""
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"Layer {layer_name!r} has dtype {matrix.dtype}. Counts must be real numbers.")
    for dataset in _find_backing_datasets(matrix):
        check_zarr_chunks(dataset.group)
    if is_dask(matrix):
        return matrix.map_blocks(to_csr, dtype=np.float32, meta=sp.csr_matrix((0, 0), dtype=np.float32))
    if isinstance(matrix, CSCDataset):  # every row slice would read the entire file
        matrix = matrix.to_memory()
    if not sp.issparse(matrix):
        return matrix
    if _has_invalid_indices(matrix):  # SciPy would crash on them
        raise InputError(
            f"Layer {layer_name!r} is damaged: its sparse indices are invalid, as after reading an incomplete Zarr "
            "store. Copy the file again."
        )
    return sp.csr_matrix(matrix)


def read_rows(matrix: Any, rows: slice | np.ndarray) -> Any:
    """Load `rows` of a matrix from `prepare_row_access` into memory."""
    return matrix[rows].compute() if is_dask(matrix) else matrix[rows]


def to_dense(matrix: Any) -> np.ndarray:
    """Load a matrix with few columns, such as an embedding, as a dense float32 array."""
    values = read_rows(matrix, slice(None))
    return np.asarray(values.toarray() if sp.issparse(values) else values, np.float32)


def to_csr(matrix: Any) -> sp.csr_matrix:
    """Return a float32 CSR copy without duplicate entries."""
    if sp.issparse(matrix):
        copy = sp.csr_matrix(matrix, dtype=np.float32, copy=True)
        copy.sum_duplicates()
        return copy
    arrays = CSRArrays.from_dense(np.asarray(matrix))
    return sp.csr_matrix((arrays.data, arrays.indices, arrays.indptr), arrays.shape)


def check_zarr_chunks(group: Any) -> None:
    """Raise `InputError` if a sparse matrix in a local Zarr store lacks chunks, which Zarr silently reads as zeros.

    Zarr also omits all-zero chunks when it writes. The start of `indptr` and a short final chunk can be all zero.
    """
    if type(getattr(group, "store", None)).__name__ != "LocalStore" or "shape" not in group.attrs:
        return
    for name in ("indptr", "indices", "data"):
        array = group[name]
        values_per_file = (array.shards or array.chunks)[0]
        n_files = -(-array.size // values_per_file)
        n_missing = n_files - array.nchunks_initialized * array.chunks[0] // values_per_file
        if n_missing <= 0:
            continue
        if name == "indptr":
            is_complete = _has_consistent_indptr(group)
        else:
            final_chunk = array[(n_files - 1) * values_per_file :]
            is_complete = n_missing == 1 and len(final_chunk) <= _MAX_ZERO_CHUNK_SIZE and not final_chunk.any()
        if not is_complete:
            raise InputError(
                f"The Zarr store {group.store.root} is incomplete: {array.path} lacks {n_missing:,} of its "
                f"{n_files:,} files. Copy the store again. If the matrix stores explicit zeros, call its "
                "eliminate_zeros() and save it again."
            )


def _has_consistent_indptr(group: Any) -> bool:
    """Return whether `indptr` agrees with the shape and the number of entries of the sparse matrix in a Zarr group."""
    lengths = np.diff(group["indptr"][:])
    minor_axis = 1 if group.attrs["encoding-type"] == "csr_matrix" else 0
    is_in_range = (lengths >= 0) & (lengths <= group.attrs["shape"][minor_axis])
    return bool(lengths.sum() == group["data"].size and is_in_range.all())


def _has_invalid_indices(matrix: Any) -> bool:
    if matrix.format not in ("csr", "csc"):
        return False
    minor_axis = 1 if matrix.format == "csr" else 0
    is_out_of_bounds = matrix.indices.max(initial=-1) >= matrix.shape[minor_axis] or matrix.indices.min(initial=0) < 0
    return bool(is_out_of_bounds or (np.diff(matrix.indptr) < 0).any())


def _find_backing_datasets(matrix: Any) -> list[Any]:
    """Find on-disk sparse datasets: `matrix` itself, or those that anndata's lazy readers bind to its Dask tasks."""
    candidates = [matrix]
    graph_layers = matrix.dask.layers.values() if is_dask(matrix) else ()
    for graph_layer in graph_layers:
        for argument, _ in getattr(graph_layer, "indices", ()):
            function = getattr(argument, "value", argument)
            candidates += getattr(function, "args", ())
    return [candidate for candidate in candidates if isinstance(candidate, CSRDataset | CSCDataset)]
