"""Estimate velocity by local linear regression of expression on pseudotime among each cell's neighbors."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from pseudodiff._preprocessing.graph import build_averaging_operator, get_edge_rows
from pseudodiff._preprocessing.neighbors import order_by_locality
from pseudodiff._progress import create_progress_bar
from pseudodiff._stats.products import COLUMN_CHUNK_SIZE, densify_columns, multiply_sparse_dense

_CELL_CHUNK_SIZE = 8192
_N_LOCALITY_DIMENSIONS = 16
_N_LOCALITY_SMOOTHING_STEPS = 8
_MIN_ATTENUATION = 0.25


def iter_local_slopes(
    graph: sp.csr_matrix, samples: np.ndarray, expression: Any, expression_rows: np.ndarray, is_smoothed: bool
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield chunks of the slopes as `(gene_slice, cell_indices, slopes)`, where `slopes` is [chunk cells, chunk genes].

    `graph` is [cells, cells] and the pseudotime `samples` are [cells, samples]. `expression_rows` [cells] is the row
    of each cell in `expression`. Unless `is_smoothed`, the expression is first averaged over the neighbors.
    """
    averaging = build_averaging_operator(graph)
    order = _order_for_cache_locality(averaging)
    averaging = averaging[order][:, order]
    slope_operator, attenuation = _build_slope_operator(averaging, samples[order])
    rescaled_averaging = sp.csr_matrix(sp.diags(1 / attenuation) @ averaging, dtype=np.float32)
    operators = [slope_operator, rescaled_averaging]
    if not is_smoothed:
        operators.insert(0, averaging)

    n_cells = len(order)
    n_genes = expression.shape[1]
    # Allocating large arrays costs more than the arithmetic, so two buffers are reused and filled in chunks.
    buffers = np.empty((2, n_cells * COLUMN_CHUNK_SIZE), np.float32)
    cell_slices = [slice(start, start + _CELL_CHUNK_SIZE) for start in range(0, n_cells, _CELL_CHUNK_SIZE)]
    *intermediate_operators, final_operator = ([operator[cells] for cells in cell_slices] for operator in operators)
    read_chunks = _create_chunk_reader(expression, [expression_rows[order[cells]] for cells in cell_slices])

    for start in create_progress_bar(range(0, n_genes, COLUMN_CHUNK_SIZE), desc="Velocities", unit="block"):
        stop = min(start + COLUMN_CHUNK_SIZE, n_genes)
        genes = slice(start, stop)
        values, output = (buffer[: n_cells * (stop - start)].reshape(n_cells, -1) for buffer in buffers)
        for cells, chunk in zip(cell_slices, read_chunks(genes), strict=True):
            values[cells] = chunk
        for operator_chunks in intermediate_operators:
            for cells, operator_chunk in zip(cell_slices, operator_chunks, strict=True):
                output[cells] = multiply_sparse_dense(operator_chunk, values)
            values, output = output, values
        for cells, operator_chunk in zip(cell_slices, final_operator, strict=True):
            yield genes, order[cells], multiply_sparse_dense(operator_chunk, values)


def _create_chunk_reader(expression: Any, row_chunks: list[np.ndarray]) -> Callable[[slice], Iterator[np.ndarray]]:
    """Return a function that yields the dense values of a slice of genes for each of the `row_chunks`."""
    if sp.issparse(expression):
        csr_expression = expression.tocsr()
        csc_chunks = [csr_expression[rows].tocsc() for rows in row_chunks]
        return lambda genes: (densify_columns(chunk, genes) for chunk in csc_chunks)

    def read_dense_chunks(genes: slice) -> Iterator[np.ndarray]:
        columns = np.asarray(expression[:, genes])  # a view, unless `expression` is on disk
        return (densify_columns(columns[rows]) for rows in row_chunks)

    return read_dense_chunks


def _order_for_cache_locality(averaging: sp.csr_matrix) -> np.ndarray:
    """Return a permutation [cells] that puts neighbors close in memory, by smoothing random vectors over the graph."""
    embedding = np.random.default_rng(0).standard_normal((averaging.shape[0], _N_LOCALITY_DIMENSIONS), np.float32)
    for _ in range(_N_LOCALITY_SMOOTHING_STEPS):
        embedding = multiply_sparse_dense(averaging, embedding)
    return order_by_locality(embedding)


def _build_slope_operator(averaging: sp.csr_matrix, samples: np.ndarray) -> tuple[sp.csr_matrix, np.ndarray]:
    """Build the operator [cells, cells] that gives the slope of a line through each cell, fitted to its neighbors.

    `averaging` is the row-stochastic graph, and `samples` is [cells, samples]. Also returns the attenuation [cells]:
    the fraction of a true slope that remains after smoothing, measured by smoothing the pseudotime itself.
    """
    pseudotime = samples.mean(1)
    smoothed_pseudotime = averaging @ pseudotime
    sources = get_edge_rows(averaging)
    targets = averaging.indices
    differences = pseudotime[targets] - pseudotime[sources]  # [edges]
    smoothed_differences = smoothed_pseudotime[targets] - smoothed_pseudotime[sources]
    sum_of_squares = np.bincount(sources, averaging.data * differences * differences)  # [cells]
    sum_of_products = np.bincount(sources, averaging.data * differences * smoothed_differences)
    attenuation = np.clip(averaging @ sum_of_products / (averaging @ sum_of_squares + 1e-12), _MIN_ATTENUATION, 1)

    # Posterior variance of the differences shrinks the slope (regression dilution).
    sum_of_squares += _compute_difference_variance(averaging, samples - pseudotime[:, None]) / attenuation
    ridge_penalty = 0.05 * np.median(sum_of_squares)
    operator = averaging.copy()
    operator.data *= differences / (sum_of_squares + ridge_penalty + 1e-8)[sources]
    return operator - sp.diags(np.ravel(operator.sum(1))), attenuation


def _compute_difference_variance(averaging: sp.csr_matrix, residuals: np.ndarray) -> np.ndarray:
    """Return the posterior variance [cells] of the pseudotime difference to a neighbor, averaged over the neighbors.

    `residuals` [cells, samples] are deviations from the posterior mean. Smoothing removes their independent noise.
    """
    smoothed = multiply_sparse_dense(averaging, residuals)
    variance = np.square(smoothed).mean(1)
    neighbor_covariance = (smoothed * multiply_sparse_dense(averaging, smoothed)).mean(1)
    return (averaging @ variance - 2 * neighbor_covariance + variance).clip(0)
