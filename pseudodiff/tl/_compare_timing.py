import logging
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import CellSpec, get_obs_column
from pseudodiff._input.timepoints import read_collection_times
from pseudodiff._options import validate_integer
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.replicates import read_replicates
from pseudodiff._results.selection import select_cells
from pseudodiff._stats.contrasts.timing import TimeCourse, aggregate_time_course, compare_arrival_times
from pseudodiff._stats.intervals import get_interval_quantiles

logger = logging.getLogger("pseudodiff")


def compare_timing(
    adata: AnnData,
    groupby: str,
    *,
    time_key: str,
    sample_key: str | None,
    reference: Any = None,
    lineage: str | None = None,
    mask_obs: CellSpec | None = None,
    n_windows: int = 6,
    level: float = 0.95,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Delay: how much later than the reference each condition reaches each pseudotime window, in real time.

    A condition reaches a state when its mean pseudotime does. Conditions may have different time points and numbers of
    cells. A replicate may be collected once or at several time points. Cells that were collected before every time
    course are a shared control, which is the first time point of all conditions.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`. If that run has a `time_key`, it should
        also have a `condition_key`; otherwise cells of one time point attract each other, and delays are too small.
    time_key
        Column of `obs` with collection times: numbers, or labels such as "day 2".
    n_windows
        Number of windows. They divide the range of the reference's mean pseudotime equally.
    groupby, sample_key, reference, lineage, mask_obs, level, key
        As in :func:`~pseudodiff.tl.compare_abundance`.

    Returns
    -------
    One row per non-reference `condition` and pseudotime window from `start` to `end`. `adata` is not modified.

    `reference_time`
        The time at which the reference reaches the window, in the unit of `time_key`.
    `delay`, with `_low` and `_high`
        The condition's time minus `reference_time`. It is missing if the condition is not observed to pass the window.
    `p_value`, `q_value`
        The q-value controls the false discovery rate among that condition's windows. If either group has only one
        replicate, both values and the interval are missing.
    """
    get_interval_quantiles(level)  # validates `level`
    n_windows = validate_integer("n_windows", n_windows, 1, 100)
    result = read_result(adata, key).log_diagnostics()
    times = read_collection_times(adata, time_key)
    cells, weights = select_cells(adata, result, lineage, mask_obs)
    labels = get_obs_column(adata, groupby).iloc[cells].to_numpy()
    in_time_course, in_shared_control = _split_shared_control(times[cells], labels, time_key, reference)
    shared_control = np.empty((0, 2))
    if in_shared_control.any():
        points = np.c_[times, result.mean][cells[in_shared_control]]
        shared_control = np.average(points, axis=0, weights=weights[in_shared_control], keepdims=True)
    selection = (cells[in_time_course], weights[in_time_course])
    replicates = read_replicates(adata, result, selection, groupby, sample_key, reference, covariates=[], paired=None)
    if result.diagnostic_warning is None and "time_key" in result.params and "condition_key" not in result.params:
        logger.warning(
            "The run used `time_key` without `condition_key`, so delays are underestimated. "
            "Pass both to `tl.pseudotime`.",
            extra={"parameters": ["time_key", "condition_key"]},
        )

    def aggregate_condition(condition: Any) -> TimeCourse:
        is_member = (replicates.conditions == condition)[replicates.replicate_index]
        members = replicates.cell_indices[is_member]
        return aggregate_time_course(
            times[members],
            result.mean[members],
            replicates.weights[is_member],
            replicates.replicate_index[is_member],
            shared_control,
        )

    control = aggregate_condition(replicates.control)
    tables = [
        compare_arrival_times(aggregate_condition(name), control, n_windows, level) for name in replicates.designs
    ]
    return replicates.concat_tables(tables).reset_index(drop=True)


def _split_shared_control(
    times: np.ndarray, labels: np.ndarray, time_key: str, reference: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks [cells] of the conditions' time courses and of the shared control, given `times` [cells]."""
    grouped_times = pd.Series(times).groupby(labels)
    n_timepoints = grouped_times.transform("nunique").to_numpy()  # of each cell's condition; NaN without a label
    has_time_course = n_timepoints >= 2
    if len(set(labels[has_time_course])) < 2 or str(reference) in set(map(str, set(labels[n_timepoints < 2]))):
        counts = grouped_times.nunique().to_dict()
        raise InputError(
            f"`time_key`: The reference and at least one other condition need 2 or more time points in "
            f"obs[{time_key!r}]; got {counts}. A control with one time point is shared by all conditions, and cannot "
            "be the `reference`.",
            parameters=["time_key"],
        )
    in_shared_control = times < np.nanmin(times[has_time_course])
    return np.isfinite(times) & (n_timepoints >= 1) & ~in_shared_control, in_shared_control
