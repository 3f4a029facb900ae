"""A moderated linear model for many features (genes, windows or fates) measured in the same replicates.

A replicate's value has two variance components. The sampling variance is estimated from its cells. The
between-replicate variance is poorly determined by a few replicates, so, as in limma, it has a scaled inverse
chi-squared prior that is estimated from all features. The marginal over the sum of both components has no closed form,
so it is integrated on a grid.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space
from scipy.special import ndtr, softmax, stdtrit

from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.intervals import get_interval_quantiles

REPLICATE_SD_GRID = np.geomspace(0.01, 3, 22)  # between-replicate standard deviations, relative to the feature's mean
DEFAULT_REPLICATE_SD = 0.1  # only sets weights, so a misspecified value does not invalidate a test
_PRIOR_DOF_GRID = np.array([2, 4, 8, 16, 40])  # degrees of freedom of the prior
_HYPERPRIOR_SCALE = 0.3  # of the half-Cauchy hyperprior on the scale of the prior
_FEATURES_PER_PRIOR = 400
_MAX_PRIORS = 4


class ReplicateSummary(NamedTuple):
    """Each replicate's relative deviation from the expectation pooled over both conditions."""

    values: np.ndarray  # [replicates, features]
    pooled_variance: np.ndarray  # [replicates, features] sampling variance of `values`, estimated from all cells
    unpooled_variance: np.ndarray  # [replicates, features] the same, estimated from that replicate's cells only


class GridFit(NamedTuple):
    """The treatment effect conditional on each value of `REPLICATE_SD_GRID`. All fields are [grid, features]."""

    estimate: np.ndarray
    variance: np.ndarray
    log_likelihood: np.ndarray  # restricted (REML), up to a constant


class ModeratedEffect(NamedTuple):
    """The treatment effect, marginalized over the between-replicate variance. All fields are [features]."""

    estimate: np.ndarray
    standard_error: np.ndarray  # scale of the Student's t distribution that approximates the marginal
    dof: np.ndarray  # degrees of freedom of that distribution
    p_value: np.ndarray


def fit_variance_grid(design: Design, summary: ReplicateSummary, extra_variance: np.ndarray | float = 0) -> GridFit:
    """Generalized least squares fit for each value of `REPLICATE_SD_GRID`.

    `extra_variance` [features] is a variance of the effect that the residuals do not reflect. The sampling variance is
    approximated as a replicate factor times a feature factor, so that one rotation diagonalizes every fit.
    """
    replicate_factor = estimate_replicate_factors(summary)
    contrast = design.compute_contrast(replicate_factor)
    pooled_variance = contrast**2 @ summary.pooled_variance
    feature_factor = pooled_variance / (contrast**2 @ replicate_factor)
    # An outlier cell or a low sequencing depth in the smaller group makes the pooled variance an underestimate.
    sampling_variance = np.maximum(pooled_variance, contrast**2 @ summary.unpooled_variance)

    whitening = replicate_factor[:, None] ** -0.5
    residual_basis = whitening * null_space((whitening * design.matrix).T)  # [replicates, residuals]
    eigenvalues, rotation = np.linalg.eigh(residual_basis.T @ residual_basis)
    residuals = (residual_basis @ rotation).T @ summary.values  # [residuals, features]
    contrast_loading = contrast @ residual_basis @ rotation  # [residuals]
    fixed_effect = contrast @ summary.values
    fits = []
    for replicate_variance in REPLICATE_SD_GRID**2:
        residual_variance = feature_factor + replicate_variance * eigenvalues[:, None]  # [residuals, features]
        weighted_residuals = residuals / residual_variance
        covariance = replicate_variance * contrast_loading  # between `fixed_effect` and the residuals
        estimate = fixed_effect - covariance @ weighted_residuals
        total_variance = sampling_variance + extra_variance + replicate_variance * contrast @ contrast
        variance = total_variance - covariance**2 @ (1 / residual_variance)
        log_likelihood = -0.5 * (np.log(residual_variance) + residuals * weighted_residuals).sum(0)
        fits.append((estimate, variance, log_likelihood))
    return GridFit(*np.stack(fits, 1))


def estimate_replicate_factors(summary: ReplicateSummary) -> np.ndarray:
    """[replicates]: each replicate's sampling variance relative to the mean replicate's, averaged over features."""
    return (summary.pooled_variance / summary.pooled_variance.mean(0)).mean(1)


def compute_moderated_effect(fit: GridFit, *, feature_weight: float = 1) -> ModeratedEffect:
    """Average `fit` over the posterior of the between-replicate variance.

    `feature_weight` scales each feature's log-likelihood when the prior is estimated. It is below 1 for correlated
    features.
    """
    likelihood = softmax(fit.log_likelihood, axis=0)
    posterior = np.empty_like(likelihood)
    # Lowly expressed features have a higher between-replicate variance, so each precision stratum has its own prior.
    n_priors = np.clip(likelihood.shape[1] // _FEATURES_PER_PRIOR, 1, _MAX_PRIORS)
    for features in np.array_split(np.argsort(fit.variance[0]), n_priors):
        posterior[:, features] = _compute_variance_posterior(likelihood[:, features], feature_weight)
    precision = (posterior / fit.variance).sum(0)
    # The squared coefficient of variation of the precision is 2 / degrees of freedom for Student's t.
    squared_variation = (posterior * (1 / (fit.variance * precision) - 1) ** 2).sum(0)
    tail_probability = ndtr(-np.abs(fit.estimate) / np.sqrt(fit.variance))
    return ModeratedEffect(
        estimate=(posterior * fit.estimate).sum(0),
        standard_error=precision**-0.5,
        dof=2 / np.clip(squared_variation, 1e-6, 2),
        p_value=(posterior * 2 * tail_probability).sum(0).clip(0, 1),
    )


def _compute_variance_posterior(likelihood: np.ndarray, feature_weight: float) -> np.ndarray:
    """Posterior [grid, features], marginalized over the prior's scale and degrees of freedom."""
    scale_grid, dof_grid = np.meshgrid(REPLICATE_SD_GRID, _PRIOR_DOF_GRID)
    scale = scale_grid.reshape(-1, 1)
    dof = dof_grid.reshape(-1, 1)
    variance_ratio = (scale / REPLICATE_SD_GRID) ** 2
    priors = softmax(dof / 2 * (np.log(variance_ratio) - variance_ratio), axis=1)  # [priors, grid]
    evidence = priors @ likelihood + 1e-300  # [priors, features]
    log_hyperposterior = compute_log_hyperprior(scale[:, 0]) + feature_weight * np.log(evidence).sum(1)
    return likelihood * (priors.T @ (softmax(log_hyperposterior)[:, None] / evidence))


def compute_log_hyperprior(scale: np.ndarray) -> np.ndarray:
    """Unnormalized half-Cauchy log probability of between-replicate standard deviations on a logarithmic grid."""
    return np.log(scale / (1 + (scale / _HYPERPRIOR_SCALE) ** 2))


def compute_effect_interval(effect: ModeratedEffect, confidence_level: float) -> np.ndarray:
    """[3, features]: the estimate, and the lower and upper bound of its Student's t interval."""
    half_width = stdtrit(effect.dof, get_interval_quantiles(confidence_level)[1]) * effect.standard_error
    return effect.estimate + np.outer([0, -1, 1], half_width)


def compute_log_fold_change(
    design: Design, summary: ReplicateSummary, effect: ModeratedEffect, confidence_level: float
) -> np.ndarray:
    """Log2 fold change [3, features]: the estimate, and the lower and upper bound of its interval."""
    group_indicator = np.array([design.is_treated, ~design.is_treated], float)  # [2, replicates]
    precision = 1 / (summary.pooled_variance + DEFAULT_REPLICATE_SD**2)
    group_precision = group_indicator @ precision
    group_means = group_indicator @ (precision * summary.values) / group_precision
    midpoint = np.maximum(1 + group_means.mean(0), 0)
    # About half a count, so that the fold change is finite if one group has no counts.
    pseudocount = 0.5 * (group_indicator @ (precision**2 * summary.pooled_variance) / group_precision**2).mean(0)
    half_difference = compute_effect_interval(effect, confidence_level) / 2
    # An estimate that implies a negative mean moves to the limit with its interval, which would otherwise collapse.
    excess = half_difference[0] - half_difference[0].clip(-midpoint, midpoint)
    half_difference = (half_difference - excess).clip(-midpoint, midpoint)
    return np.log2((midpoint + half_difference + pseudocount) / (midpoint - half_difference + pseudocount))
