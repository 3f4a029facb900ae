from typing import Any

import pandas as pd
from anndata import AnnData

from pseudodiff._input.lookup import CellSpec
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.replicates import Covariates, TimeKey, read_replicates, select_lineage_weights
from pseudodiff._results.selection import select_cells
from pseudodiff._stats.contrasts.abundance import compare_window_abundance
from pseudodiff._stats.intervals import get_interval_quantiles


def compare_abundance(
    adata: AnnData,
    groupby: str,
    *,
    sample_key: str | None,
    reference: Any = None,
    lineage: str | None = None,
    covariates: Covariates = None,
    paired: str | bool | None = None,
    time_key: TimeKey = None,
    mask_obs: CellSpec | None = None,
    n_windows: int | None = None,
    level: float = 0.95,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Differential abundance between each condition and the reference, in pseudotime windows.

    The unit of replication is the biological sample, never the cell. All conditions must come from one run.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`.
    groupby
        Column of `obs` with the conditions.
    sample_key
        Column of `obs` with the replicate labels, which may recur across conditions. `None` if there are no replicates.
    reference
        The control condition. Defaults to the first category.
    lineage
        Weight cells by their probability of this fate, from :func:`~pseudodiff.tl.lineages`.
    covariates
        Columns of `obs` that are constant within each replicate, such as sex or batch. Numeric columns are continuous
        covariates. Defaults to the run's `batch_key` if its batches contain several replicates each. `[]` uses none.
    paired
        Column of `obs` that pairs replicates across conditions, such as the donor. `True` uses `sample_key`.
    time_key
        Column of `obs` with collection times. Replicates are compared at equal time points, whatever their numbers of
        cells at each. Defaults to the run's `time_key`. `False` uses none.
    mask_obs
        Use only these cells: names, a boolean mask, or `{"clusters": "Beta"}`.
    n_windows
        Number of windows. Defaults to 5 to 10, depending on the number of cells per replicate.
    level
        Confidence level of the intervals.
    key
        The `key_added` of the run.

    Returns
    -------
    One row per non-reference `condition` and pseudotime window from `start` to `end`. `adata` is not modified.

    `log_fold_change`, with `_low` and `_high`
        Log2 ratio of the condition's cell count to the reference's, normalized by all cells in the unchanged windows.
    `p_value`, `q_value`
        The q-value controls the false discovery rate among that condition's windows. If either group has only one
        replicate, both values and the interval are missing.
    """
    get_interval_quantiles(level)  # validates `level`
    result = read_result(adata, key).log_diagnostics()
    selection = select_cells(adata, result, None, mask_obs)
    replicates = read_replicates(adata, result, selection, groupby, sample_key, reference, covariates, paired, time_key)
    pseudotime = replicates.stack_pseudotime(result)
    lineage_weights = select_lineage_weights(adata, result, lineage, replicates.cell_indices)
    tests = compare_window_abundance(
        pseudotime,
        replicates.replicate_index,
        replicates.weights,
        replicates.iter_comparisons(),
        lineage_weights,
        n_windows,
        level,
    )
    return replicates.concat_tables([test.table for test in tests]).reset_index(drop=True)
