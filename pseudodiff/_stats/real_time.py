"""Calibration of pseudotime to collection time, by isotonic distributional regression."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import ndtri

from pseudodiff._stats.contrasts.windows import compute_window_edges
from pseudodiff._stats.intervals import get_interval_quantiles

MAX_TIMEPOINTS = 32  # more distinct times than this are binned
CELLS_PER_BIN = 15
MIN_BINS = 4
MAX_BINS = 100
TIMEPOINT_PRIOR_CELLS = 20  # a time point with this many cells has half of the maximum weight
LINEAGE_PRIOR_CELLS = 3  # per bin; shrinks a lineage's distribution toward that of all cells


class Calibration(NamedTuple):
    """Real time as a function of pseudotime. The field names are part of the stored format."""

    pseudotime: np.ndarray  # [bins] increasing
    pseudotime_variance: np.ndarray  # [bins] mean posterior variance of the labeled cells
    curves: np.ndarray  # [1 + lineages, 3, bins] mean, lower bound and upper bound; for all cells, then by lineage
    confidence_level: float


def bin_timepoints(times: np.ndarray) -> np.ndarray:
    """Return consecutive time point codes [cells], increasing with `times` [cells]."""
    distinct_times, codes = np.unique(times, return_inverse=True)
    if len(distinct_times) <= MAX_TIMEPOINTS:
        return codes
    edges = np.quantile(distinct_times, np.linspace(0, 1, MAX_TIMEPOINTS + 1)[1:-1])
    return np.unique(edges.searchsorted(times), return_inverse=True)[1]


def fit_calibration(
    pseudotime: np.ndarray, variance: np.ndarray, times: np.ndarray, fates: np.ndarray, confidence_level: float
) -> Calibration:
    """Fit the distribution of `times` [cells] given `pseudotime` [cells], also for each of `fates` [cells, lineages].

    All time points have about the same total weight, so that the fit does not depend on their numbers of cells.
    """
    timepoint_index = bin_timepoints(times)
    cell_counts = np.bincount(timepoint_index)
    timepoints = np.bincount(timepoint_index, times) / cell_counts
    weights = 1 / (cell_counts + TIMEPOINT_PRIOR_CELLS)[timepoint_index]
    weights /= weights.mean()

    n_bins = int(np.clip(len(times) // CELLS_PER_BIN, MIN_BINS, MAX_BINS))
    edges = compute_window_edges(pseudotime, weights, 1, n_bins)
    bin_index = np.unique(edges[1:-1].searchsorted(pseudotime), return_inverse=True)[1]
    bin_sizes = np.bincount(bin_index)

    def tabulate_cells(cell_weights: np.ndarray) -> np.ndarray:
        flat_index = bin_index * len(timepoints) + timepoint_index
        return np.bincount(flat_index, cell_weights, len(bin_sizes) * len(timepoints)).reshape(len(bin_sizes), -1)

    pooled_table = tabulate_cells(weights)  # [bins, time points]
    prior_table = LINEAGE_PRIOR_CELLS * pooled_table / pooled_table.sum(1, keepdims=True)
    tables = [pooled_table, *(tabulate_cells(weights * fate) + prior_table for fate in np.nan_to_num(fates).T)]
    curves = np.array([_fit_curves(table, timepoints, confidence_level) for table in tables])
    return Calibration(
        pseudotime=np.bincount(bin_index, pseudotime) / bin_sizes,
        pseudotime_variance=np.bincount(bin_index, variance) / bin_sizes,
        curves=curves.clip(times.min(), times.max()),
        confidence_level=confidence_level,
    )


def predict_real_time(
    calibration: Calibration, pseudotime: np.ndarray, variance: np.ndarray, fates: np.ndarray
) -> np.ndarray:
    """Return the mean, lower bound and upper bound [3, cells]. Cells with NaN `fates` use the curves of all cells."""
    # The curves include the pseudotime error of the labeled cells. Any larger error widens the interval.
    excess_variance = variance - np.interp(pseudotime, calibration.pseudotime, calibration.pseudotime_variance)
    half_width = ndtri(get_interval_quantiles(calibration.confidence_level)[1]) * np.sqrt(excess_variance.clip(0))
    positions = [pseudotime, pseudotime - half_width, pseudotime + half_width]
    fates = np.nan_to_num(fates)
    lineage_weights = np.c_[(1 - fates.sum(1)).clip(0), fates]
    lineage_weights /= lineage_weights.sum(1, keepdims=True)
    prediction = np.zeros((3, len(pseudotime)))
    for curves, weights in zip(calibration.curves, lineage_weights.T, strict=True):
        for statistic, position in enumerate(positions):
            prediction[statistic] += weights * np.interp(position, calibration.pseudotime, curves[statistic])
    # Rounding must not exclude the first or last time point from an interval that extends to it.
    for limit in (calibration.curves.min(), calibration.curves.max()):
        prediction[np.isclose(prediction, limit, rtol=1e-9, atol=0)] = limit
    return prediction


def _fit_curves(table: np.ndarray, timepoints: np.ndarray, confidence_level: float) -> np.ndarray:
    """Return the mean and the interval bounds [3, bins] for the weighted cell counts `table` [bins, time points]."""
    bin_weights = table.sum(1)
    empirical_cdf = table.cumsum(1) / bin_weights[:, None]
    columns = [isotonic_regression(column, weights=bin_weights, increasing=False).x for column in empirical_cdf.T]
    cdf = np.c_[np.zeros(len(table)), np.transpose(columns)]  # [bins, 1 + time points]
    mean = np.diff(cdf) @ timepoints
    # A time point represents the interval between the midpoints to its neighbors, so the quantiles are continuous.
    padded_timepoints = np.pad(timepoints, 1, mode="reflect", reflect_type="odd")
    boundaries = (padded_timepoints[:-1] + padded_timepoints[1:]) / 2
    low, high = np.transpose([np.interp(get_interval_quantiles(confidence_level), row, boundaries) for row in cdf])
    return np.array([mean, np.minimum(low, mean), np.maximum(high, mean)])
