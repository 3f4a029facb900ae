"""Mean expression of a lineage and of its pseudotime-matched background, in pseudotime windows."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

N_WINDOWS = 6
_MATCHING_BINS_PER_WINDOW = 5
_MIN_MATCHED_WEIGHT = 8  # total background weight that is matched to each bin


class LineageContrast(NamedTuple):
    """Each cell's pseudotime and group membership in the comparison of a lineage with background lineages."""

    pseudotime: np.ndarray  # [cells]
    fate_bias: np.ndarray  # [cells] 1 if committed to the lineage, -1 if to the background, 0 if to neither
    shift_sd: float  # posterior standard deviation of the pseudotime offset between the two groups


class WindowMeans(NamedTuple):
    """Mean expression in windows that contain equal weights of lineage cells."""

    lineage: np.ndarray  # [windows, genes]
    background: np.ndarray  # [windows, genes] reweighted to the lineage's pseudotime distribution
    pooled: np.ndarray  # [windows, genes] mean of both groups, weighted by their sequencing depth
    variance: np.ndarray  # [windows, genes] of their difference
    overall_variance: np.ndarray  # [1, genes] of the mean difference over the windows, which may share cells


class _WeightedGroup(NamedTuple):
    weights: np.ndarray  # [windows, cells]; each row sums to 1
    mean: np.ndarray  # [windows, genes]

    def average_windows(self) -> _WeightedGroup:
        return _WeightedGroup(self.weights.mean(0, keepdims=True), self.mean.mean(0, keepdims=True))


def compute_weighted_quantiles(values: np.ndarray, weights: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Weighted quantiles with linear interpolation. `np.quantile` supports weights only without interpolation."""
    order = np.flatnonzero(weights)[np.argsort(values[weights > 0])]
    midpoint_cdf = (weights[order].cumsum() - weights[order] / 2) / weights.sum()
    return np.interp(quantiles, midpoint_cdf, values[order])


def compute_window_means(expression: sp.csc_matrix, count_units: np.ndarray, contrast: LineageContrast) -> WindowMeans:
    """Weighted means of `expression` [cells, genes] in both groups, and the variance of their difference.

    `count_units` [cells] is the value of one count in `expression`.
    """
    values = expression.astype(np.float64)
    squares = values.power(2)
    groups = [_WeightedGroup(weights, weights @ values) for weights in compute_matching_weights(contrast)]

    def pool_groups(groups: list[_WeightedGroup]) -> tuple[np.ndarray, np.ndarray]:
        # The sample variance of a shallow or small group is often 0, so the Poisson variance is a lower bound, both
        # under the null hypothesis and at the observed means.
        lineage_unit, background_unit = (group.weights**2 @ count_units[:, None] + 1e-30 for group in groups)
        null_variance = groups[0].mean * background_unit + groups[1].mean * lineage_unit
        poisson_variance = np.maximum(null_variance, groups[0].mean * lineage_unit + groups[1].mean * background_unit)
        variance = np.maximum(_estimate_difference_variance(values, squares, groups), poisson_variance)
        return null_variance / (lineage_unit + background_unit), variance

    pooled_mean, variance = pool_groups(groups)
    _, overall_variance = pool_groups([group.average_windows() for group in groups])
    return WindowMeans(groups[0].mean, groups[1].mean, pooled_mean, variance, overall_variance)


def _estimate_difference_variance(
    values: sp.csc_matrix, squares: sp.csc_matrix, groups: list[_WeightedGroup]
) -> np.ndarray:
    """The maximum of Welch's and the pooled variance estimate, because a small group may have only zero counts."""
    inverse_sizes = [np.square(group.weights).sum(1, keepdims=True) for group in groups]  # 1 / effective sample size
    welch_variance = 0.0
    pooled_variance = 0.0
    for (weights, mean), inverse_size in zip(groups, inverse_sizes, strict=True):
        sum_of_squares = weights**2 @ squares - 2 * mean * (weights**2 @ values) + inverse_size * mean**2
        mean_variance = sum_of_squares.clip(min=0) / (1 - inverse_size).clip(min=0.1)
        welch_variance += mean_variance
        pooled_variance += mean_variance / (inverse_size**2 + 1e-18) * inverse_sizes[0] * inverse_sizes[1]
    return np.maximum(welch_variance, pooled_variance)


def compute_matching_weights(contrast: LineageContrast) -> tuple[np.ndarray, np.ndarray]:
    """Lineage and background weights, both [windows, cells] with rows that sum to 1.

    The background is reweighted to the lineage's pseudotime distribution. A bin without background cells uses the
    nearest ones in pseudotime, so a lineage that is longer than the background is compared with the background's end.
    """
    pseudotime = contrast.pseudotime
    lineage_bias = contrast.fate_bias.clip(min=0) + 1e-12
    background_bias = (-contrast.fate_bias).clip(min=0) + 1e-12
    n_bins = N_WINDOWS * _MATCHING_BINS_PER_WINDOW
    edges = compute_weighted_quantiles(pseudotime, lineage_bias, np.linspace(0.01, 0.99, n_bins + 1))
    window_index = edges[1:-1].searchsorted(pseudotime) // _MATCHING_BINS_PER_WINDOW
    lineage_weights = (window_index == np.arange(N_WINDOWS)[:, None]) * lineage_bias + 1e-18
    lineage_weights /= lineage_weights.sum(1, keepdims=True)

    matched_fraction = np.array(min(_MIN_MATCHED_WEIGHT / background_bias.sum(), 1))
    bin_weights = np.empty((n_bins, len(pseudotime)))
    for bin_index in range(n_bins):
        distance = np.maximum(edges[bin_index] - pseudotime, pseudotime - edges[bin_index + 1]).clip(min=0)
        is_matched = distance <= compute_weighted_quantiles(distance, background_bias, matched_fraction)
        bin_weights[bin_index] = background_bias * is_matched / background_bias[is_matched].sum()
    return lineage_weights, bin_weights.reshape(N_WINDOWS, _MATCHING_BINS_PER_WINDOW, -1).mean(1)
