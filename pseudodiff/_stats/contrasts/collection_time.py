"""Adjustment of a contrast for collection time, by direct standardization and stratification."""

from typing import NamedTuple

import numpy as np

_MIN_COMMON_FRACTION = 0.25  # of the cells must be at the time points that all replicates have, to use only those


class TimeAdjustment(NamedTuple):
    cell_weights: np.ndarray  # [cells] factors; a replicate's weighted cell count is its effective sample size
    strata: np.ndarray  # [replicates] codes; the replicates of a stratum have the same distribution of time points


def standardize_timepoints(
    timepoint_index: np.ndarray, replicate_index: np.ndarray, weights: np.ndarray
) -> TimeAdjustment:
    """Reweight the cells so that replicates with the same time points have them in the same proportions.

    All arguments are [cells]. Replicates with different time points, as when each is collected once, are in different
    strata.
    """
    counts = np.zeros((replicate_index.max() + 1, timepoint_index.max() + 1))  # [replicates, time points]
    np.add.at(counts, (replicate_index, timepoint_index), weights)
    is_used = counts > 0
    is_common = is_used.all(0)
    if counts[:, is_common].sum() >= _MIN_COMMON_FRACTION * counts.sum():
        is_used &= is_common
    inverse_counts = np.divide(1, counts, out=np.zeros_like(counts), where=is_used)
    # The harmonic mean of the counts minimizes the sampling variance of the standardized means.
    target_counts = is_used.sum(0) / (inverse_counts.sum(0) + 1e-30)
    factors = target_counts * inverse_counts
    factors *= (factors * counts).sum(1, keepdims=True) / (factors**2 * counts).sum(1, keepdims=True)
    strata = np.unique(is_used, axis=0, return_inverse=True)[1]
    return TimeAdjustment(factors[replicate_index, timepoint_index], strata)
