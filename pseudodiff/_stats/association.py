"""Test whether expression depends on a pseudotime that was inferred from the same counts.

It is Neyman's smooth test against the cross-fitted pseudotime: a score test for the leading cosine terms of its rank.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pseudodiff._stats.cross_fitting import N_FOLDS, split_gene_folds
from pseudodiff._stats.trend_inputs import TrendInputs

FDR_THRESHOLD = 0.05
# Standard deviation of a trend over its mean, under the null hypothesis. It is that of a linear change by 0.25 in
# log2, which normalization alone can cause.
NULL_RELATIVE_SD = 0.05
_TERM_COUNTS = np.array([2, 4, 8])  # nested tests, for broad to narrow changes
_MAX_NONCENTRALITY = 1e6


class CrossFit(NamedTuple):
    fold_index: np.ndarray  # [genes]
    cells: np.ndarray  # [cells] sorted indices into adata.obs
    pseudotime: np.ndarray  # [folds, cells] predicted without the fold's genes

    def get_pseudotime(self, lineage: TrendInputs) -> np.ndarray:
        """Return the cross-fitted pseudotime [folds, the lineage's cells]."""
        return self.pseudotime[:, self.cells.searchsorted(lineage.cells)]


def compute_cross_fit(inputs: TrendInputs) -> CrossFit:
    folds = split_gene_folds((inputs.spliced + inputs.unspliced).tocsc())
    return CrossFit(folds.fold_index, inputs.cells, folds.predict_out_of_fold(inputs.pseudotime))


def compute_gene_p_values(lineage: TrendInputs, cross_fit: CrossFit) -> np.ndarray:
    """Return the p-values [genes] of the spliced plus unspliced expression in one `lineage`."""
    expression = lineage.spliced + lineage.unspliced
    weights = lineage.weights[0]
    mean = weights @ expression / weights.sum()
    pseudotime = cross_fit.get_pseudotime(lineage)
    p_values = np.empty(len(mean))
    for fold in range(N_FOLDS):
        genes = np.flatnonzero(cross_fit.fold_index == fold)
        p_values[genes] = compute_trend_p_values(expression[:, genes], mean[genes], pseudotime[fold], weights)
    return p_values


def compute_trend_p_values(
    values: sp.csr_matrix, baseline: np.ndarray, pseudotime: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Test each column of `values` [cells, columns] against an independent `pseudotime` [cells].

    The null hypothesis is a trend whose standard deviation is at most `NULL_RELATIVE_SD` times `baseline` [columns].
    """
    from scipy.stats import ncx2  # deferred: slow to import

    weights = weights / weights.sum()
    values = values.astype(np.float64)
    basis = _build_cosine_basis(pseudotime, weights)
    scores = ((basis * weights) @ values).T  # [columns, terms]
    covariance, pooled_variance = _estimate_score_covariance(values, basis, weights)
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), scores[..., None])[..., 0]
    statistics = np.square(whitened).cumsum(1)[:, _TERM_COUNTS - 1]
    noncentrality = np.minimum((NULL_RELATIVE_SD * baseline) ** 2 / pooled_variance, _MAX_NONCENTRALITY)
    # Below the noncentrality the p-value exceeds 0.5, and SciPy's series can overflow.
    is_extreme = statistics > noncentrality[:, None]
    p_values = np.ones_like(statistics)
    columns, tests = np.nonzero(is_extreme)
    p_values[is_extreme] = ncx2.sf(statistics[is_extreme], _TERM_COUNTS[tests], noncentrality[columns])
    return combine_p_values(p_values.T)


def combine_p_values(p_values: np.ndarray) -> np.ndarray:
    """Combine `p_values` [tests, columns] by Simes's method, which allows for positively dependent tests."""
    n_tests = len(p_values)
    return (np.sort(p_values, 0) * n_tests / np.arange(1, n_tests + 1)[:, None]).min(0)


def compute_q_values(p_values: np.ndarray, is_tested: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return the Benjamini-Hochberg adjustment of `p_values` [tests], and 1 outside the mask `is_tested`."""
    from scipy.stats import false_discovery_control  # deferred: slow to import

    q_values = np.ones(len(p_values))
    q_values[is_tested] = false_discovery_control(p_values[is_tested])
    return q_values


def _build_cosine_basis(pseudotime: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return centered, nearly orthonormal terms [terms, cells]. Ranks bound the leverage of any cell."""
    tie_index = np.unique(pseudotime, return_inverse=True)[1]
    tie_weights = np.bincount(tie_index, weights)
    mid_rank = (tie_weights.cumsum() - tie_weights / 2)[tie_index]
    basis = np.sqrt(2) * np.cos(np.pi * np.arange(1, _TERM_COUNTS[-1] + 1)[:, None] * mid_rank)
    return basis - (basis @ weights)[:, None]


def _estimate_score_covariance(
    values: sp.csr_matrix, basis: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the null covariance [columns, terms, terms] of the scores, and their pooled variance [columns].

    It is the mean of the sandwich estimate, which allows for rare counts and unequal depth, and the pooled estimate,
    which allows for a pseudotime range in which a gene has only zeros.
    """
    n_terms = len(basis)
    first, second = np.triu_indices(n_terms)
    products = np.vstack([basis[first] * basis[second], np.ones(len(weights))]) * weights**2
    mean = weights @ values
    # The sum of `products` times the squared residuals, expanded so that `values` stays sparse.
    sums = products @ values.power(2) - 2 * mean * (products @ values) + products.sum(1, keepdims=True) * mean**2
    pooled_variance = sums[-1] + 1e-10 * mean**2 + 1e-30  # positive for a constant column too
    sandwich = np.empty((len(mean), n_terms, n_terms))
    sandwich[:, first, second] = sums[:-1].T
    sandwich[:, second, first] = sums[:-1].T
    return (sandwich + pooled_variance[:, None, None] * np.eye(n_terms)) / 2, pooled_variance
