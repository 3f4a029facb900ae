"""Detect smoothed or imputed expression, whose noise is shared between cells and therefore cannot be estimated."""

import numpy as np
from scipy.sparse import csr_matrix

from pseudodiff._input.counts import CountReader
from pseudodiff._preprocessing.normalization import normalize_total
from pseudodiff._preprocessing.subsampling import subsample_uniform

_N_QUERY_CELLS = 300
_MAX_CANDIDATE_CELLS = 10_000
_MAX_GENES = 400
_MIN_MATRIX_SIZE = 40  # cells and genes; a smaller matrix has too few residual dimensions
_MIN_DETECTION_RATE = 0.1
_N_REMOVED_COMPONENTS = 10
_MAX_NOISE_CORRELATION = 0.15  # it is near 0 in measured data, and above 0.2 after one round of neighbor averaging


def is_smoothed(reader: CountReader, cells: np.ndarray) -> bool:
    """Return whether the spliced values of the sorted `cells` are not raw counts, and neighbors share their noise."""
    stored_values = reader.read_values(cells[subsample_uniform(len(cells), _N_QUERY_CELLS)])
    values = np.concatenate([stored_values[name].data for name in reader.choice.spliced])
    if 2 * np.count_nonzero(values == np.rint(values)) >= len(values):
        return False
    counts = reader.read(cells[subsample_uniform(len(cells), _MAX_CANDIDATE_CELLS)])[0]
    return _compute_noise_correlation(counts) > _MAX_NOISE_CORRELATION


def _compute_noise_correlation(counts: csr_matrix) -> float:
    """Return the median over genes of the correlation between the PCA residuals of cells and their nearest neighbors.

    Components and neighbors come from half of the genes of `counts` [cells, genes]; the other half is correlated.
    """
    n_cells = counts.shape[0]
    detected_genes = np.flatnonzero(counts.getnnz(axis=0) > _MIN_DETECTION_RATE * n_cells)
    if min(len(detected_genes), n_cells) < _MIN_MATRIX_SIZE:
        return 0.0
    genes = detected_genes[subsample_uniform(len(detected_genes), _MAX_GENES)]
    expression = _standardize_columns(np.log1p(normalize_total(counts[:, genes], np.ravel(counts.sum(1))).toarray()))
    axes = np.linalg.eigh(expression[:, ::2].T @ expression[:, ::2]).eigenvectors[:, -_N_REMOVED_COMPONENTS:]
    components = np.linalg.qr(expression[:, ::2] @ axes).Q  # [cells, components]
    residuals = expression - components @ (components.T @ expression)
    search_values = _standardize_columns(residuals[:, ::2])
    queries = subsample_uniform(n_cells, _N_QUERY_CELLS)
    similarity = search_values[queries] @ search_values.T / (np.linalg.norm(search_values, axis=1) + 1e-9)
    similarity[np.arange(len(queries)), queries] = -np.inf
    query_residuals = _standardize_columns(residuals[queries, 1::2])
    neighbor_residuals = _standardize_columns(residuals[similarity.argmax(1), 1::2])
    return float(np.median((query_residuals * neighbor_residuals).mean(0)))


def _standardize_columns(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / (values.std(0) + 1e-9)
