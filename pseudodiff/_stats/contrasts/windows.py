"""Weighted cell counts in pseudotime windows."""

from typing import NamedTuple

import numpy as np

from pseudodiff._options import validate_integer

_CELLS_PER_WINDOW = 30  # per replicate, on average
_MIN_DEFAULT_WINDOWS = 5
_MAX_DEFAULT_WINDOWS = 10
_N_DENSITY_BINS = 50


class WindowCounts(NamedTuple):
    """Weighted cell counts by group and window."""

    observed: np.ndarray  # [1 + samples, groups, windows] at the posterior mean, then in each posterior sample
    variance: np.ndarray  # [groups, windows] sum of squared cell weights, at the posterior mean

    def select_groups(self, groups: np.ndarray) -> WindowCounts:
        return WindowCounts(self.observed[:, groups], self.variance[groups])


def compute_window_edges(
    pseudotime: np.ndarray, weights: np.ndarray, n_replicates: int, n_windows: int | None = None
) -> np.ndarray:
    """Edges [windows + 1] for `pseudotime` [cells], halfway between equal-width and equal-frequency binning."""
    if n_windows is None:
        effective_n_cells = weights.sum() ** 2 / np.square(weights).sum()
        target_n_windows = effective_n_cells / n_replicates / _CELLS_PER_WINDOW
        n_windows = int(np.clip(target_n_windows, _MIN_DEFAULT_WINDOWS, _MAX_DEFAULT_WINDOWS))
    n_windows = validate_integer("n_windows", n_windows, 2, 100)
    histogram, grid = np.histogram(pseudotime.astype(float), 200, weights=weights)
    empirical_cdf = np.r_[0, histogram.cumsum()] / histogram.sum()
    mixture_cdf = (empirical_cdf + np.linspace(0, 1, len(grid))) / 2
    return np.interp(np.linspace(0, 1, n_windows + 1), mixture_cdf, grid)


def count_cells_by_window(
    pseudotime: np.ndarray, weights: np.ndarray, group_index: np.ndarray, n_groups: int, edges: np.ndarray
) -> WindowCounts:
    """Counts from `pseudotime` [cells, 1 + samples], the posterior mean and then the posterior samples.

    `edges` apply to the posterior mean. Each sample is binned at the same quantiles, because a monotone transformation
    of all cells' pseudotime does not affect a comparison.
    """
    n_windows = len(edges) - 1

    def sum_by_window(window_index: np.ndarray, values: np.ndarray) -> np.ndarray:
        bin_index = group_index * n_windows + window_index
        return np.bincount(bin_index, values, n_groups * n_windows).reshape(n_groups, n_windows)

    window_index = np.searchsorted(edges[1:-1], pseudotime[:, 0])
    quantiles = np.bincount(window_index, minlength=n_windows).cumsum()[:-1] / len(window_index)
    observed = [sum_by_window(window_index, weights)]
    for sample in pseudotime.T[1:]:
        sample_edges = np.quantile(sample, quantiles)
        observed.append(sum_by_window(np.digitize(sample, sample_edges, right=True), weights))
    return WindowCounts(np.array(observed), variance=sum_by_window(window_index, weights**2))


def compute_smoothed_counts(
    pseudotime: np.ndarray, weights: np.ndarray, replicate_index: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bin centers [bins], and each replicate's kernel-smoothed histogram [replicates, bins] of `pseudotime` [cells]."""
    from scipy.ndimage import gaussian_filter1d

    edges = np.linspace(0, 1, _N_DENSITY_BINS + 1)
    n_replicates = replicate_index.max() + 1
    counts = count_cells_by_window(pseudotime[:, None], weights, replicate_index, n_replicates, edges).observed[0]
    # Narrower than Scott's rule, because the density is multimodal.
    bandwidth = 0.15 * (np.count_nonzero(weights) / len(counts)) ** -0.2
    smoothed = gaussian_filter1d(counts, bandwidth * _N_DENSITY_BINS, mode="reflect")
    return (edges[:-1] + edges[1:]) / 2, smoothed
