from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._input.lookup import CellSpec
from pseudodiff._results.pseudotime import PseudotimeResult, read_result
from pseudodiff._results.replicates import Covariates, ReplicateAssignment, TimeKey, assign_replicates, read_replicates
from pseudodiff._results.selection import select_cells
from pseudodiff._stats.contrasts.shift import estimate_pseudotime_shift
from pseudodiff._stats.intervals import compute_interval, get_interval_quantiles


def compare(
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
    per_sample: bool = False,
    level: float = 0.95,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Pseudotime shift: the difference in mean pseudotime between each condition and the reference.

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
    covariates, paired, time_key
        As in :func:`~pseudodiff.tl.compare_abundance`, except that the run's batches are not a default covariate.
        They do not affect the summary of `per_sample`.
    mask_obs
        Use only these cells: names, a boolean mask, or `{"clusters": "Beta"}`.
    per_sample
        Return the summary of each replicate instead.
    level
        Confidence level of the intervals.
    key
        The `key_added` of the run.

    Returns
    -------
    One row per non-reference condition, with `reference`, `shift` (negative for a delay), `low`, `high`, `significant`
    (the interval excludes zero), `n_samples` and `n_reference_samples`. If either group has only one replicate, the
    interval and `significant` are missing. With `per_sample`, one row per condition and replicate, with `n_cells`, the
    mean pseudotime `time`, and its credible interval `low` to `high`. `adata` is not modified.
    """
    get_interval_quantiles(level)  # validates `level`
    result = read_result(adata, key).log_diagnostics()
    selection = select_cells(adata, result, lineage, mask_obs)
    if per_sample:
        return _summarize_replicates(result, assign_replicates(adata, selection, groupby, sample_key), level)

    replicates = read_replicates(
        adata, result, selection, groupby, sample_key, reference, covariates or [], paired, time_key
    )
    means, posterior_samples = _average_pseudotime(result, replicates)
    records = []
    for rows, design in replicates.iter_comparisons():
        shift = estimate_pseudotime_shift(design, means[rows], posterior_samples[rows], level)
        n_treated, n_control = design.group_sizes
        records.append(
            {
                "reference": replicates.control,
                "shift": shift.estimate,
                "low": shift.low,
                "high": shift.high,
                "significant": (shift.low > 0 or shift.high < 0) if design.is_testable else pd.NA,
                "n_samples": n_treated,
                "n_reference_samples": n_control,
            }
        )
    table = pd.DataFrame(records, pd.Index(list(replicates.designs), name=groupby))
    return table.astype({"significant": "boolean"})


def _average_pseudotime(result: PseudotimeResult, assignment: ReplicateAssignment) -> tuple[np.ndarray, np.ndarray]:
    """Weighted replicate means of the posterior mean [replicates] and of the samples [replicates, samples]."""
    means = []
    posterior_samples = []
    for replicate in range(len(assignment)):
        is_member = assignment.replicate_index == replicate
        cell_indices = assignment.cell_indices[is_member]
        weights = assignment.weights[is_member]
        means.append(np.average(result.mean[cell_indices], weights=weights))
        posterior_samples.append(np.average(result.get_retained_samples(cell_indices), axis=0, weights=weights))
    return np.array(means), np.array(posterior_samples)


def _summarize_replicates(
    result: PseudotimeResult, assignment: ReplicateAssignment, confidence_level: float
) -> pd.DataFrame:
    means, posterior_samples = _average_pseudotime(result, assignment)
    low, high = compute_interval(posterior_samples.T, confidence_level)
    index = pd.MultiIndex.from_arrays([assignment.conditions, assignment.samples], names=["condition", "sample"])
    n_cells = np.bincount(assignment.replicate_index)
    return pd.DataFrame({"n_cells": n_cells, "time": means, "low": low, "high": high}, index)
