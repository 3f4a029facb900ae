"""Estimate the part of an expression difference that is due to misaligned states and to normalization.

Pseudotime and fates are estimates, so within a state the treated cells can have a residual offset in either. The offset
shifts every gene along its gradient. A change in a few abundant genes scales all other genes by a common factor
(composition bias). Both are fitted across genes, under the assumption that most genes are unchanged.
"""

import numpy as np

from pseudodiff._stats.contrasts.moderated import DEFAULT_REPLICATE_SD

_MAX_GENES = 1000  # the genes with the highest precision determine the fit
_PRIOR_SD = 0.3  # of the common factor, and of the offset in pseudotime or fate
_PSEUDOTIME_BANDWIDTH = 0.12  # of the kernel that smooths the residuals to detect changed genes
_N_ITERATIONS = 8
_NORMAL_MAD = 0.6745  # median absolute deviation of the standard normal distribution


def fit_misalignment(
    difference: np.ndarray, variance: np.ndarray, gradients: np.ndarray, pseudotime: np.ndarray
) -> np.ndarray:
    """Coefficients [states, 1 + coordinates]: the common factor, then the offset along each state coordinate.

    They are fitted by iteratively reweighted least squares. `difference` and its `variance` are [states, genes], and
    `gradients` is [states, coordinates, genes], all relative to the gene's state mean. `pseudotime` is [states].
    """
    total_precision = (1 / (variance + DEFAULT_REPLICATE_SD**2)).sum(0)
    genes = np.argsort(-total_precision)[:_MAX_GENES]
    difference = difference[:, genes]
    precision = 1 / (variance[:, genes] + DEFAULT_REPLICATE_SD**2)
    intercept = np.ones_like(difference)[:, None]
    regressors = np.concatenate([intercept, gradients[..., genes]], 1)  # [states, terms, genes]
    kernel = np.exp(-0.5 * ((pseudotime - pseudotime[:, None]) / _PSEUDOTIME_BANDWIDTH) ** 2)
    smoothed_precision = kernel @ precision + 1e-9
    standard_error = np.sqrt(kernel**2 @ precision / smoothed_precision**2 + DEFAULT_REPLICATE_SD**2)
    ridge = np.eye(regressors.shape[1]) / _PRIOR_SD**2
    residual = difference
    for _ in range(_N_ITERATIONS):
        standardized_residual = np.abs(kernel @ (precision * residual)) / smoothed_precision / standard_error
        robust_scale = np.maximum(np.median(standardized_residual, axis=1, keepdims=True) / _NORMAL_MAD, 1)
        robust_weights = precision / (1 + (standardized_residual / robust_scale / 2) ** 4)
        weighted_regressors = regressors * robust_weights[:, None]
        gram_matrix = weighted_regressors @ regressors.transpose(0, 2, 1) + ridge
        coefficients = np.linalg.solve(gram_matrix, weighted_regressors @ difference[..., None])
        residual = difference - (coefficients.transpose(0, 2, 1) @ regressors)[:, 0]
    return coefficients[..., 0]
