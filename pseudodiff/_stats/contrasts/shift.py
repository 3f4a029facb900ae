"""The difference in mean pseudotime between a treatment and the control."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.intervals import get_interval_quantiles


class PseudotimeShift(NamedTuple):
    """Treatment minus control. The interval bounds are NaN if the design is not testable."""

    estimate: float
    low: float
    high: float


def estimate_pseudotime_shift(
    design: Design, replicate_means: np.ndarray, posterior_samples: np.ndarray, confidence_level: float
) -> PseudotimeShift:
    """The t interval for `replicate_means` [replicates], widened by the posterior variance of the shift.

    `posterior_samples` [replicates, samples] holds the replicate means in each posterior sample. The interval is
    Welch's for a design without covariates, and that of ordinary least squares otherwise.
    """
    contrast = design.compute_contrast(np.ones(len(replicate_means)))
    shift = contrast @ replicate_means
    if not design.is_testable:
        return PseudotimeShift(shift, np.nan, np.nan)
    matrix = design.matrix
    if matrix.shape[1] == 2:
        groups = (replicate_means[design.is_treated], replicate_means[~design.is_treated])
        components = [(means.var(ddof=1) / len(means), len(means) - 1) for means in groups]
    else:
        residuals = replicate_means - matrix @ np.linalg.lstsq(matrix, replicate_means)[0]
        residual_dof = len(matrix) - matrix.shape[1]
        components = [(contrast @ contrast * (residuals @ residuals) / residual_dof, residual_dof)]
    components.append((np.square(contrast @ posterior_samples - shift).mean(), posterior_samples.shape[1]))
    standard_error, dof = pool_variance_components(*np.transpose(components))
    return PseudotimeShift(*compute_welch_interval(shift, standard_error, dof, confidence_level))


def pool_variance_components(variances: np.ndarray, dofs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard error, and its Welch-Satterthwaite degrees of freedom, of independent components along axis 0."""
    variances = np.maximum(variances, 1e-30)
    return np.sqrt(variances.sum(0)), variances.sum(0) ** 2 / (variances**2 / dofs).sum(0)


def compute_welch_interval(
    estimate: np.ndarray, standard_error: np.ndarray, dof: np.ndarray, confidence_level: float
) -> np.ndarray:
    """The estimate, and the lower and upper bound of its t interval, [3, ...]."""
    half_width = stdtrit(dof, get_interval_quantiles(confidence_level)[1]) * standard_error
    return np.array([estimate, estimate - half_width, estimate + half_width])
