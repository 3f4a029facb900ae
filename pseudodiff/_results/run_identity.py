"""Distinguish the cells of one run, in any subset or order, from a concatenation of separate runs."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._results.keys import Keys

REQUIRED_SUMMARY_KEYS = {"leading", "direction_confidence", "trajectory_support", "version"}
REQUIRED_PARAMS = {"spliced", "unspliced"}
MEAN_TOLERANCE = 1e-4


def compute_run_id(mean: np.ndarray) -> str:
    """Hash the mean pseudotime [cells], so that the same call on the same cells writes an identical object."""
    return "run-" + hashlib.sha256(mean.tobytes()).hexdigest()[:12]


def check_single_run(adata: AnnData, keys: Keys, mean: np.ndarray, samples: np.ndarray) -> None:
    """Raise InputError if the cells come from separate runs, or if `uns[key]` is not the summary of their run."""
    summary = adata.uns.get(keys.key, {})
    has_pseudotime = np.isfinite(mean)
    is_valid_summary = REQUIRED_SUMMARY_KEYS.issubset(summary) and REQUIRED_PARAMS.issubset(summary.get("params", {}))
    if keys.run_id in adata.obs:
        run_ids = get_obs_column(adata, keys.run_id)[has_pseudotime].unique()
        has_multiple_runs = len(run_ids) > 1
        # After an outer join, cells of layout 1 have the identifier NaN, and their summary has none.
        is_valid_summary = is_valid_summary and all(str(run_id) == summary.get("run", "nan") for run_id in run_ids)
    else:
        has_multiple_runs = is_valid_summary and _detect_multiple_runs(
            summary, mean[has_pseudotime], samples[has_pseudotime]
        )

    if has_multiple_runs:
        raise InputError(
            f"The pseudotime under {keys.key!r} comes from separate runs, whose scales are not comparable. "
            "Run `pseudodiff.tl.pseudotime` once on all of these cells."
        )
    if not is_valid_summary:
        raise InputError(
            f"uns[{keys.key!r}] is not the summary of these cells' run, as happens after `anndata.concat`. "
            "Concatenate subsets of one run with `uns_merge='same'`. The scales of separate runs are not comparable: "
            "run `pseudodiff.tl.pseudotime` once on all of the cells."
        )


def _detect_multiple_runs(summary: Mapping[str, Any], mean: np.ndarray, samples: np.ndarray) -> bool:
    """Detect a concatenation in layout 1, which stores no run identifier per cell."""
    is_dominant_mode = np.asarray(summary["leading"], bool)
    if len(is_dominant_mode) != samples.shape[1]:
        return True
    unique_cells = np.unique(mean, return_index=True)[1]  # resampling may have duplicated a cell
    has_extra_cells = len(unique_cells) > summary["params"].get("n_cells", np.inf)

    matches_summary = np.abs(samples.mean(1, where=is_dominant_mode) - mean) < MEAN_TOLERANCE
    matches_only_partly = 0 < matches_summary.mean() < 1

    n_cells_at_zero = (samples == 0)[unique_cells].sum(0)  # in one run, 1 for each sample
    has_multiple_roots = (n_cells_at_zero > 1).mean() > 0.5
    return has_extra_cells or matches_only_partly or has_multiple_roots
