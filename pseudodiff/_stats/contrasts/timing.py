"""The delay with which a condition reaches each window of pseudotime.

A condition's progress curve is its mean pseudotime as a function of collection time, and the arrival time is the
inverse of that curve. Unlike the mean collection time of a window's cells, it does not depend on how many cells were
collected at each time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator, make_interp_spline
from scipy.sparse.csgraph import connected_components
from scipy.special import stdtr

from pseudodiff._stats.contrasts.shift import compute_welch_interval, pool_variance_components
from pseudodiff._stats.contrasts.table import adjust_p_values, build_interval_columns
from pseudodiff._stats.real_time import bin_timepoints

_PRIOR_CELLS = 10  # a replicate with this many cells at a time point has half of the maximum weight
_GRID_POINTS_PER_INTERVAL = 50
_MIN_COVERED_FRACTION = 0.5  # of a window that both conditions must reach


class TimeCourse(NamedTuple):
    """The mean pseudotime of one condition's replicates at each time point."""

    times: np.ndarray  # [time points] increasing
    pseudotime: np.ndarray  # [replicates, time points]
    weights: np.ndarray  # [replicates, time points]; 0 where the replicate has no cells
    shared_control: np.ndarray  # [0 or 1, 2] time and mean pseudotime of a control that precedes all conditions

    def compute_progress(self, replicate_mask: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the time and the mean pseudotime [2, points] of the time points that the selected replicates have."""
        total_weight = self.weights[replicate_mask].sum(0)
        has_cells = total_weight > 0
        means = (self.weights * self.pseudotime)[replicate_mask].sum(0)[has_cells] / total_weight[has_cells]
        return np.r_[self.shared_control, np.c_[self.times[has_cells], means]].T


def aggregate_time_course(
    times: np.ndarray,
    pseudotime: np.ndarray,
    weights: np.ndarray,
    replicate_index: np.ndarray,
    shared_control: np.ndarray,
) -> TimeCourse:
    """Summarize the cells of one condition. The first four arguments are [cells]."""
    timepoint_index = bin_timepoints(times)
    replicate_index = np.unique(replicate_index, return_inverse=True)[1]
    cell_counts, sums = np.zeros((2, replicate_index.max() + 1, timepoint_index.max() + 1))
    np.add.at(cell_counts, (replicate_index, timepoint_index), weights)
    np.add.at(sums, (replicate_index, timepoint_index), weights * pseudotime)
    return TimeCourse(
        times=np.bincount(timepoint_index, weights * times) / cell_counts.sum(0),
        pseudotime=sums / np.where(cell_counts > 0, cell_counts, 1),
        weights=cell_counts / (cell_counts + _PRIOR_CELLS),
        shared_control=shared_control,
    )


def compare_arrival_times(
    treatment: TimeCourse, control: TimeCourse, n_windows: int, confidence_level: float
) -> pd.DataFrame:
    """Return one row for each of `n_windows` equal windows of the control's range of mean pseudotime."""
    treatment_progress = treatment.compute_progress()
    control_progress = control.compute_progress()
    edges = np.linspace(control_progress[1].min(), control_progress[1].max(), n_windows + 1)
    covered_edges = edges.clip(treatment_progress[1].min(), treatment_progress[1].max())
    is_covered = np.diff(covered_edges) > _MIN_COVERED_FRACTION * np.diff(edges)

    def estimate_delay(interpolator: Callable) -> np.ndarray:
        treatment_time = _compute_arrival_times(treatment_progress, covered_edges, interpolator)
        return treatment_time - _compute_arrival_times(control_progress, covered_edges, interpolator)

    delay = estimate_delay(PchipInterpolator)
    # The curves are unknown between time points. Two interpolation methods differ by about the size of that error.
    interpolation_error = delay - estimate_delay(lambda x, y: make_interp_spline(x, y, k=1))
    components = [*_jackknife_replicates(treatment, covered_edges), *_jackknife_replicates(control, covered_edges)]
    variances, dofs = map(np.array, zip(*components, strict=True))
    standard_error, dof = pool_variance_components(variances, dofs[:, None])
    standard_error = np.hypot(standard_error, interpolation_error)
    p_value = np.where(is_covered, 2 * stdtr(dof, -np.abs(delay) / standard_error), np.nan)
    estimates = np.where(is_covered, compute_welch_interval(delay, standard_error, dof, confidence_level), np.nan)
    reference_edges = np.where(np.convolve(is_covered, [1, 1]) > 0, covered_edges, edges)
    return pd.DataFrame(
        {
            "start": reference_edges[:-1],
            "end": reference_edges[1:],
            "reference_time": _compute_arrival_times(control_progress, reference_edges),
            **build_interval_columns("delay", estimates),
            "p_value": p_value,
            "q_value": adjust_p_values(p_value),
        }
    )


def _compute_arrival_times(
    progress: np.ndarray, edges: np.ndarray, interpolator: Callable = PchipInterpolator
) -> np.ndarray:
    """Return the mean arrival time [windows] over the states of each window, or NaN for fewer than two time points.

    It is the integral over time of the fraction of the window that lies ahead, which needs no monotone curve.
    """
    times, pseudotime = progress
    if len(times) < 2:
        return np.full(len(edges) - 1, np.nan)
    grid_index = np.linspace(0, len(times) - 1, _GRID_POINTS_PER_INTERVAL * (len(times) - 1) + 1)
    grid = np.interp(grid_index, np.arange(len(times)), times)
    remaining_fraction = (edges[1:, None] - interpolator(times, pseudotime)(grid)) / (np.diff(edges)[:, None] + 1e-12)
    return times[0] + np.trapezoid(remaining_fraction.clip(0, 1), grid)


def _jackknife_replicates(course: TimeCourse, edges: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """Return the jackknife variance [windows] of the arrival times, and its degrees of freedom, for each stratum.

    Replicates that are connected by common time points form a stratum: one in a longitudinal design, and one per time
    point if each replicate is collected once. A stratum with one replicate is compared with the curve of the others.
    """
    n_replicates = len(course.weights)
    if n_replicates < 2:
        return [(np.full(len(edges) - 1, np.nan), 1)]
    estimate = _compute_arrival_times(course.compute_progress(), edges)
    masks = ~np.eye(n_replicates, dtype=bool)
    leave_one_out = np.array([_compute_arrival_times(course.compute_progress(mask), edges) for mask in masks])
    n_strata, stratum_index = connected_components(course.weights @ course.weights.T > 0)
    components = []
    for stratum in range(n_strata):
        estimates = leave_one_out[stratum_index == stratum]
        if len(estimates) == 1:
            components.append((np.square(estimates[0] - estimate), 1))
        else:
            components.append(((len(estimates) - 1) * estimates.var(0), len(estimates) - 1))
    return components
