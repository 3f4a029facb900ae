"""Correction of composition bias: after normalization to one total, constant genes decrease when others increase."""

import numpy as np
import scipy.sparse as sp

from pseudodiff._preprocessing.sparse import broadcast_to_entries
from pseudodiff._stats.trends import make_smoother, subsample_cells

MIN_GENES = 50
MIN_DETECTED_CELLS = 20


def remove_common_trend(
    expression: sp.csr_matrix, pseudotime: np.ndarray, weights: np.ndarray, genes: np.ndarray | None = None
) -> sp.csr_matrix:
    """Return the columns `genes`, or all, of `expression` [cells, genes], divided by the common trend.

    The common trend is a robust mean of all genes' relative trends along `pseudotime` [cells], fitted with the cell
    `weights` [cells]. With fewer than `MIN_GENES` informative genes, the values are returned unchanged.
    """
    corrected = expression.copy() if genes is None else expression[:, genes]
    rows = subsample_cells(len(pseudotime))
    sample = expression[rows]
    smoother = make_smoother(pseudotime[rows, None], weights[rows], bootstrap=False)
    (mean,), (variance,) = smoother.compute_moments(sample)
    is_informative = (variance > 0) & (sample.getnnz(axis=0) >= MIN_DETECTED_CELLS)
    if is_informative.sum() < MIN_GENES:
        return corrected
    relative_trends = smoother.fit_curves(sample)[0][:, is_informative] / mean[is_informative]  # [bins, genes]
    noise_variance = variance[is_informative] / mean[is_informative] ** 2 * smoother.null_explained_variance[0]

    # Iteratively reweighted least squares with Cauchy weights, which down-weight genes with a trend of their own.
    common_trend = np.ones(len(relative_trends))
    for _ in range(10):
        squared_error = smoother.bin_weights[0] @ (relative_trends / common_trend[:, None] - 1) ** 2
        gene_weights = 1 / (squared_error + 2 * noise_variance)
        common_trend = np.clip(relative_trends @ gene_weights / gene_weights.sum(), 0.1, 10)
    cell_factors = np.interp(pseudotime, smoother.grid[0], common_trend).astype(np.float32)
    corrected.data /= broadcast_to_entries(corrected, cell_factors)
    return corrected
