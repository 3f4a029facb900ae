import logging

import numpy as np
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import CellSpec
from pseudodiff._input.timepoints import read_collection_times
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.real_time import read_branching_fates, serialize_calibration, write_real_time
from pseudodiff._results.selection import select_cells
from pseudodiff._results.target import check_target, copy_to_memory
from pseudodiff._stats.intervals import get_interval_quantiles
from pseudodiff._stats.real_time import fit_calibration

MIN_TIME_CORRELATION = 0.3

logger = logging.getLogger("pseudodiff")


def real_time(
    adata: AnnData,
    time_key: str,
    *,
    mask_obs: CellSpec | None = None,
    level: float = 0.95,
    key: str = "pseudotime",
    copy: bool = False,
) -> AnnData | None:
    """Real time: the expected collection time of a cell, given its pseudotime, with a prediction interval.

    The calibration is monotone, and is fitted for each lineage if :func:`~pseudodiff.tl.lineages` has run. It applies
    to unlabeled cells, and to the cells that :func:`~pseudodiff.tl.ingest` maps onto this run later. It does not
    extrapolate beyond the first and last time point.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`.
    time_key
        Column of `obs` with collection times: numbers, or labels such as "day 2". It may have missing values.
    mask_obs
        Fit the calibration to these cells only, such as `{"genotype": "control"}`. It is applied to all cells.
    level
        Coverage of the prediction interval.
    key
        The `key_added` of the run.
    copy
        Return a copy instead of writing to `adata`.

    Returns
    -------
    `None`, or the copy.

    `obs["pseudotime_real"]`, with `_low` and `_high`
        The real time and its interval, in the unit of `time_key`. NaN for cells without a pseudotime.
    `uns["pseudotime"]["real_time"]`
        The calibration.
    """
    get_interval_quantiles(level)  # validates `level`
    result = read_result(adata, key).log_diagnostics()
    check_target(adata, key, copy=copy, tool="real_time")
    times = read_collection_times(adata, time_key)
    cells, _ = select_cells(adata, result, None, mask_obs)
    cells = cells[np.isfinite(times[cells])]
    if (n_timepoints := len(np.unique(times[cells]))) < 2:
        raise InputError(
            f"`time_key`: obs[{time_key!r}] needs at least 2 time points on the selected cells; got {n_timepoints}.",
            parameters=["time_key"],
        )
    fates = read_branching_fates(adata, result)
    calibration = fit_calibration(
        result.mean[cells], result.var[cells], times[cells], fates.to_numpy(float)[cells], level
    )
    correlation = np.corrcoef(result.mean[cells], np.unique(times[cells], return_inverse=True)[1])[0, 1]
    if correlation < MIN_TIME_CORRELATION and result.diagnostic_warning is None:
        logger.warning(
            "Pseudotime barely increases with obs[%r] (correlation %.2f), so the real times are uninformative.",
            time_key,
            correlation,
        )
    target = copy_to_memory(adata) if copy else adata
    write_real_time(target, result, serialize_calibration(calibration, time_key, fates.columns))
    return target if copy else None
