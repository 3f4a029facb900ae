"""Test whether a query as a whole resembles the reference.

Batch factors can fit any difference in mean expression, so the cells of an unrelated tissue may each appear similar to
a landmark after the correction. This test therefore compares uncorrected mean expression with that of the landmarks.
"""

import numpy as np
import scipy.sparse as sp

from pseudodiff._preprocessing.pca import MEAN_COUNT_OFFSET

# Of the observed on the expected log mean counts of the genes. A batch effect lowers the correlation, but not the
# slope; a small number of cells lowers the slope, but not the correlation. In an unrelated tissue both are low, though
# above zero, because housekeeping genes are abundant everywhere.
MIN_CORRELATION = 0.7
MIN_SLOPE = 0.8


def is_unrelated_query(counts: sp.csr_matrix, expected_counts: np.ndarray) -> bool:
    """Return whether the query's `counts` [cells, genes] contradict the mean `expected_counts` [genes] per cell."""
    gene_weights = 1 / (1 + expected_counts)  # so that no single abundant gene determines the depth
    relative_depth = counts @ gene_weights / (expected_counts @ gene_weights)
    cells = np.flatnonzero(relative_depth)
    if len(cells) < 2:
        return False
    half_means = [np.ravel(counts[half].sum(0)) / relative_depth[half].sum() for half in (cells[::2], cells[1::2])]
    covariance = np.cov(np.log(np.stack([expected_counts, *half_means]) + MEAN_COUNT_OFFSET))
    cross_covariance = covariance[0, 1:].mean()
    expected_variance = covariance[0, 0]
    observed_variance = covariance[1, 2]  # the covariance of the halves excludes their sampling noise
    if observed_variance <= 0:
        return False
    has_low_correlation = cross_covariance < MIN_CORRELATION * np.sqrt(expected_variance * observed_variance)
    return bool(has_low_correlation and cross_covariance < MIN_SLOPE * expected_variance)
