"""Store the calibration of pseudotime to real time, and the real time of each cell."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._results.derived import record_derived_tool
from pseudodiff._results.fates import read_fates
from pseudodiff._results.pseudotime import PseudotimeResult
from pseudodiff._stats.real_time import Calibration, predict_real_time

SUMMARY_KEY = "real_time"  # in uns[key], so that mapped cells inherit the calibration


def read_branching_fates(adata: AnnData, result: PseudotimeResult) -> pd.DataFrame:
    """Return the fate probabilities [cells, lineages], without columns unless there are several lineages."""
    if result.keys.lineages in adata.uns and result.keys.fates in adata.obsm:
        fates = read_fates(adata, result.keys.key)
        if fates.shape[1] > 1:
            return fates.rename(columns=str)
    return pd.DataFrame(index=adata.obs_names)


def serialize_calibration(calibration: Calibration, time_key: str, lineages: pd.Index) -> dict[str, Any]:
    """Return the entry `uns[key]["real_time"]`."""
    return {**calibration._asdict(), "time_key": time_key, "lineages": lineages.to_numpy(object)}


def get_stored_calibration(adata: AnnData, key: str) -> Mapping[str, Any] | None:
    """Return the output of `serialize_calibration` that the run holds, if any."""
    return adata.uns[key].get(SUMMARY_KEY)


def get_default_time_key(adata: AnnData, result: PseudotimeResult) -> str | None:
    """Return the `time_key` of the stored calibration, or else that of the run."""
    return (get_stored_calibration(adata, result.keys.key) or result.params).get("time_key")


def write_real_time(adata: AnnData, result: PseudotimeResult, stored: Mapping[str, Any]) -> None:
    """Store the serialized calibration `stored`, and apply it to every cell that has a pseudotime."""
    keys = result.keys
    calibration = Calibration(**{field: stored[field] for field in Calibration._fields})
    fates = read_branching_fates(adata, result).reindex(columns=list(stored["lineages"])).to_numpy(float)
    cells = result.valid_cell_indices
    columns = np.full((3, adata.n_obs), np.nan)
    columns[:, cells] = predict_real_time(calibration, result.mean[cells], result.var[cells], fates[cells])
    for name, values in zip((keys.real_time, keys.real_time_low, keys.real_time_high), columns, strict=True):
        adata.obs[name] = values
    adata.uns[keys.key] = {**adata.uns[keys.key], SUMMARY_KEY: stored}
    record_derived_tool(adata, keys, "real_time")
