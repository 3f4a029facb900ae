"""Precedence probability: the probability that a cell of one group has a lower pseudotime than a cell of another."""

import numpy as np
import pandas as pd

from pseudodiff._stats.intervals import compute_interval, draw_bootstrap_weights

_N_BINS = 4096  # pseudotimes in the same bin are ties, which makes the cost linear in the number of cells


def compute_precedence(
    samples: np.ndarray, groups: pd.Categorical, mean_pseudotime: np.ndarray, level: float
) -> dict[str, pd.DataFrame]:
    """Compute the posterior "mean" of the precedence probabilities, and the interval bounds "low" and "high".

    `samples` is [cells, samples]; `groups` and `mean_pseudotime` are [cells]. Each table is [groups, groups], with the
    groups sorted by their mean pseudotime.
    """
    is_labeled = groups.codes >= 0
    codes = groups.codes[is_labeled].astype(np.int64)
    n_groups = len(groups.categories)
    unit_weights = np.ones(len(codes))
    rng = np.random.default_rng(0)

    estimates = []
    bootstrap_estimates = []
    for sample in samples.T:
        pseudotime_bins = (sample[is_labeled] * (_N_BINS - 1)).astype(np.int64)
        bin_indices = codes * _N_BINS + pseudotime_bins
        estimates.append(_compute_precedence_matrix(bin_indices, unit_weights, n_groups))
        bootstrap_weights = draw_bootstrap_weights(unit_weights, rng)
        bootstrap_estimates.append(_compute_precedence_matrix(bin_indices, bootstrap_weights, n_groups))
    low, high = compute_interval(np.array(bootstrap_estimates), level)
    matrices = {"mean": np.mean(estimates, 0), "low": low, "high": high}

    group_means = np.bincount(codes, mean_pseudotime[is_labeled]) / np.bincount(codes)
    order = np.argsort(group_means)
    return {
        statistic: pd.DataFrame(matrix, groups.categories, groups.categories).iloc[order, order]
        for statistic, matrix in matrices.items()
    }


def _compute_precedence_matrix(bin_indices: np.ndarray, weights: np.ndarray, n_groups: int) -> np.ndarray:
    """Return the probabilities [groups, groups] for one posterior sample. A tie counts as 1/2."""
    histograms = np.bincount(bin_indices, weights, n_groups * _N_BINS).reshape(n_groups, _N_BINS)
    probabilities = histograms / histograms.sum(1, keepdims=True)
    mid_cdf = probabilities.cumsum(1) - probabilities / 2
    return np.clip(mid_cdf @ probabilities.T, 0, 1)
