"""A negative binomial GLM for cell counts, fitted at each dispersion of the moderated model's grid."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.contrasts.moderated import REPLICATE_SD_GRID, GridFit

_DISPERSION = REPLICATE_SD_GRID[:, None, None] ** 2  # [grid, 1, 1]
_MAX_ITERATIONS = 50
_TOLERANCE = 1e-4  # on the change in the log mean


class _GLMFit(NamedTuple):
    coefficients: np.ndarray  # [grid, features, terms]
    information: np.ndarray  # [grid, features, terms, terms] Fisher information
    log_likelihood: np.ndarray  # [grid, features]


def fit_dispersion_grid(design: Design, counts: np.ndarray, exposure: np.ndarray) -> tuple[GridFit, np.ndarray]:
    """The treatment effect on the natural log scale, and its likelihood ratio statistic [grid, features].

    `counts` and `exposure` are [replicates, features], and both must be positive.
    """
    design_matrix = design.matrix
    full_fit = _fit_glm(design_matrix, counts.T, exposure.T)
    null_fit = _fit_glm(design_matrix[:, :-1], counts.T, exposure.T)
    cox_reid_adjustment = np.linalg.slogdet(full_fit.information).logabsdet / 2
    fit = GridFit(
        estimate=full_fit.coefficients[..., -1],
        variance=np.linalg.inv(full_fit.information)[..., -1, -1],
        log_likelihood=full_fit.log_likelihood - cox_reid_adjustment,
    )
    return fit, 2 * (full_fit.log_likelihood - null_fit.log_likelihood).clip(min=0)


def _fit_glm(design_matrix: np.ndarray, counts: np.ndarray, exposure: np.ndarray) -> _GLMFit:
    """Maximum likelihood by damped Newton iterations. `counts` and `exposure` are [features, replicates]."""

    def compute_gram_matrix(weights: np.ndarray) -> np.ndarray:
        return (design_matrix.T * weights[..., None, :]) @ design_matrix

    coefficients = np.zeros((len(_DISPERSION), len(counts), design_matrix.shape[1]))
    mean = np.broadcast_to(exposure, (len(_DISPERSION), *exposure.shape))
    for _ in range(_MAX_ITERATIONS):
        variance_inflation = 1 + _DISPERSION * mean
        gradient = ((counts - mean) / variance_inflation) @ design_matrix
        hessian = compute_gram_matrix(mean * (1 + _DISPERSION * counts) / variance_inflation**2)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        step_size = np.abs(step @ design_matrix.T).max(-1, keepdims=True)
        coefficients += step / np.maximum(step_size, 1)
        mean = exposure * np.exp(coefficients @ design_matrix.T)
        if step_size.max() < _TOLERANCE:
            break
    shape = 1 / _DISPERSION
    log_normalizer = gammaln(counts + shape) - gammaln(shape)  # without the term that depends on `counts` alone
    log_likelihood = log_normalizer + counts * np.log(mean / (mean + shape)) - shape * np.log1p(mean / shape)
    return _GLMFit(coefficients, compute_gram_matrix(mean / (1 + _DISPERSION * mean)), log_likelihood.sum(-1))
