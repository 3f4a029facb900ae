"""A scan statistic for a change in abundance in any interval of consecutive pseudotime windows.

Each replicate's relative density deviates from its condition's by sampling noise plus a Gaussian process over the
windows. The amplitude and length scale of that process are estimated from all windows and marginalized on a grid, so a
smooth variation between replicates does not mask a local change.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space
from scipy.special import ndtr, softmax

from pseudodiff._stats.contrasts.counts import COUNT_FEATURE_WEIGHT
from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.contrasts.moderated import (
    REPLICATE_SD_GRID,
    ReplicateSummary,
    compute_log_hyperprior,
    fit_variance_grid,
)
from pseudodiff._stats.contrasts.table import combine_p_values

_LENGTH_SCALES = (0.05, 0.25, 1.5)  # of the exponential kernel, as fractions of the pseudotime range
_MAX_INTERIOR_FRACTION = 0.75  # of the cells, for an interval with windows on both sides; the rest is its baseline
_EVEN_ODDS_P_VALUE = 0.15  # the global p-value at which a change and no change have equal weight


class IntervalScan(NamedTuple):
    p_value: float  # for the global null hypothesis that no window differs
    null_probability: np.ndarray  # [windows] that the window is outside the changed interval


def scan_intervals(design: Design, counts: np.ndarray, edges: np.ndarray) -> IntervalScan:
    """Test each interval against its complement, from `counts` [replicates, windows] and `edges` [windows + 1]."""
    null_probability = np.ones(counts.shape[1])
    has_cells = counts.any(0)
    if has_cells.sum() < 2:
        return IntervalScan(1.0, null_probability)
    counts = counts[:, has_cells]
    centers = ((edges[1:] + edges[:-1]) / 2)[has_cells]
    distance = np.abs(centers - centers[:, None]) / np.ptp(centers)
    proportions = counts.sum(0) / counts.sum()
    in_interval = _list_intervals(proportions)  # [intervals, windows]
    fits = [_fit_intervals(design, counts, np.exp(-distance / scale), in_interval) for scale in _LENGTH_SCALES]
    z_scores, log_posterior = (np.concatenate(values) for values in zip(*fits, strict=True))
    posterior = softmax(log_posterior)  # [length scales * grid]

    # An interval with few cells, or with few outside it, has little power, and takes less of the error budget.
    cell_fraction = in_interval @ proportions
    prior_weights = np.minimum(cell_fraction, 1 - cell_fraction)
    p_value = float(combine_p_values(posterior @ (2 * ndtr(-np.abs(z_scores))), prior_weights))
    interval_probability = softmax(posterior @ z_scores**2 / 2 + np.log(prior_weights))
    change_probability = 1 / (1 + (p_value / _EVEN_ODDS_P_VALUE) ** 2)
    null_probability[has_cells] = np.clip(1 - change_probability * interval_probability @ in_interval, 0, 1)
    return IntervalScan(p_value, null_probability)


def _list_intervals(proportions: np.ndarray) -> np.ndarray:
    """Window masks [intervals, windows] of the candidate intervals, from the pooled `proportions` [windows]."""
    n_windows = len(proportions)
    window_index = np.arange(n_windows)
    first_window, last_window = np.triu_indices(n_windows)
    in_interval = (window_index >= first_window[:, None]) & (window_index <= last_window[:, None])
    # The complement of an interval at either end is also an interval. A change is attributed to the smaller one.
    is_interior = (first_window > 0) & (last_window < n_windows - 1)
    return in_interval[in_interval @ proportions <= np.where(is_interior, _MAX_INTERIOR_FRACTION, 0.5)]


def _fit_intervals(
    design: Design, counts: np.ndarray, kernel: np.ndarray, in_interval: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Generalized least squares z-scores [grid, intervals], and the log posterior [grid] of the kernel's amplitude."""
    n_cells = counts.sum(1, keepdims=True)
    proportions = counts.sum(0) / counts.sum()
    # In the basis `components` [windows, windows - 1], the multinomial covariance and the kernel are both diagonal.
    contrasts = np.sqrt(proportions)[:, None] * null_space(np.sqrt(proportions)[None])
    eigenvalues, rotation = np.linalg.eigh(contrasts.T @ kernel @ contrasts)
    eigenvalues /= eigenvalues.sum()
    components = contrasts @ rotation / np.sqrt(eigenvalues)
    relative_density = counts / n_cells / proportions
    sampling_variance = 1 / (n_cells * eigenvalues)
    summary = ReplicateSummary(relative_density @ components, sampling_variance, sampling_variance)
    fit = fit_variance_grid(design, summary)
    loadings = (in_interval @ components).T  # [components, intervals]
    z_scores = (fit.estimate / fit.variance) @ loadings / np.sqrt(1 / fit.variance @ loadings**2)
    residual_dof = len(counts) - design.matrix.shape[1]
    log_jacobian = -residual_dof / 2 * np.log(eigenvalues).sum()
    # The likelihood is tempered, because the components are independent only if the kernel is exactly right.
    log_likelihood = COUNT_FEATURE_WEIGHT * (fit.log_likelihood.sum(1) + log_jacobian)
    return z_scores, log_likelihood + compute_log_hyperprior(REPLICATE_SD_GRID)
