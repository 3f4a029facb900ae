"""Write and read the per-gene pseudotime posteriors, which are independent of the joint posterior."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._results.keys import Keys
from pseudodiff._results.pseudotime import LAYOUT_VERSION, check_version, format_tool_call

N_STORED_SAMPLES = 4


@dataclass(frozen=True)
class GeneResult:
    """The results of all stored genes, for the current cells of the AnnData object."""

    names: list[str]
    mean: np.ndarray  # [cells, genes], NaN for masked cells
    var: np.ndarray  # [cells, genes]
    samples: np.ndarray  # [cells, genes, N_STORED_SAMPLES], padded with NaN if fewer were drawn
    confidence: np.ndarray  # [genes] direction confidence, NaN for results from version 0.1
    runs: list[dict[str, Any]]  # for each gene: "params", "model_name" and "model_hash"


def write_gene_result(
    adata: AnnData,
    key: str,
    gene_names: Sequence[str],
    samples: np.ndarray,
    *,
    confidence: Sequence[float],
    params: dict,
    model_name: str,
    model_hash: str,
) -> None:
    """Store `samples` [genes, cells, samples], NaN for masked cells. Previous results of other genes are kept."""
    stored_samples = np.full((adata.n_obs, len(gene_names), N_STORED_SAMPLES), np.nan, np.float32)
    stored_samples[..., : samples.shape[2]] = samples[..., :N_STORED_SAMPLES].transpose(1, 0, 2)
    result = GeneResult(
        names=list(gene_names),
        mean=samples.mean(2).T,
        var=np.stack([gene_samples.var(1) for gene_samples in samples], 1),
        samples=stored_samples,
        confidence=np.array(confidence, float),
        runs=[{"params": params, "model_name": model_name, "model_hash": model_hash}] * len(gene_names),
    )
    if previous := _read_previous_result(adata, key):
        result = _merge_results(previous, result)

    # Serialized as JSON, because neither H5AD nor Zarr can store a list of mappings.
    serialized_runs = [json.dumps(run, default=lambda array: array.tolist()) for run in result.runs]
    keys = Keys(key)
    for obsm_key, array in zip(_get_obsm_keys(keys), (result.mean, result.var, result.samples), strict=True):
        adata.obsm[obsm_key] = array.reshape(adata.n_obs, -1).astype(np.float32)
    adata.uns[keys.genes] = {
        "names": np.array(result.names, object),
        "direction_confidence": result.confidence,
        "runs": np.array(serialized_runs, object),
        "version": LAYOUT_VERSION,
    }


def read_gene_result(adata: AnnData, key: str) -> GeneResult:
    """Read the per-gene results stored under `key`."""
    keys = Keys(key)
    if not _is_stored(adata, keys):
        raise InputError(f"No gene pseudotime is stored under {key!r}. Run {format_gene_pseudotime_call(key)} first.")
    metadata = adata.uns[keys.genes]
    check_version(metadata, keys.genes)
    if not {"names", "runs"} <= metadata.keys():  # `uns_merge="same"` drops the entries that differ between runs
        raise _build_separate_runs_error(key)

    names = [str(name) for name in np.asarray(metadata["names"])]
    mean, var, samples = (np.asarray(adata.obsm[obsm_key]) for obsm_key in _get_obsm_keys(keys))
    runs = [json.loads(serialized) for serialized in np.asarray(metadata["runs"])]
    if any(_has_more_cells_than_run(gene_mean, run) for gene_mean, run in zip(mean.T, runs, strict=False)):
        raise _build_separate_runs_error(key)
    confidence = np.array(metadata.get("direction_confidence", np.full(len(names), np.nan)), float)
    return GeneResult(names, mean, var, samples.reshape(adata.n_obs, len(names), -1), confidence, runs)


def format_gene_pseudotime_call(key: str) -> str:
    """Format the call of `tl.gene_pseudotime` that writes to `key`, for error messages."""
    return format_tool_call("gene_pseudotime", key, ", genes")


def _read_previous_result(adata: AnnData, key: str) -> GeneResult | None:
    """Return the stored result, or None if there is none or if it was concatenated from separate runs."""
    keys = Keys(key)
    if _is_stored(adata, keys):
        check_version(adata.uns[keys.genes], keys.genes)  # outside the `try`, so that a newer format is not overwritten
    try:
        return read_gene_result(adata, key)
    except InputError:
        return None


def _merge_results(previous: GeneResult, new: GeneResult) -> GeneResult:
    """Append `new` to the genes of `previous` that it does not replace."""
    retained = [index for index, name in enumerate(previous.names) if name not in new.names]
    return GeneResult(
        names=[previous.names[index] for index in retained] + new.names,
        mean=np.hstack([previous.mean[:, retained], new.mean]),
        var=np.hstack([previous.var[:, retained], new.var]),
        samples=np.hstack([previous.samples[:, retained], new.samples]),
        confidence=np.concatenate([previous.confidence[retained], new.confidence]),
        runs=[previous.runs[index] for index in retained] + new.runs,
    )


def _has_more_cells_than_run(gene_mean: np.ndarray, run: dict[str, Any]) -> bool:
    """Return whether `gene_mean` [cells] has more distinct values than the run had cells, as after concatenation."""
    values = gene_mean[np.isfinite(gene_mean)]
    n_run_cells = run["params"].get("n_cells", np.inf)
    return len(values) > n_run_cells and len(np.unique(values)) > n_run_cells


def _build_separate_runs_error(key: str) -> InputError:
    return InputError(
        f"The gene pseudotimes under {key!r} come from separate runs, whose scales differ. "
        f"Run {format_gene_pseudotime_call(key)} again."
    )


def _get_obsm_keys(keys: Keys) -> tuple[str, str, str]:
    return keys.gene_mean, keys.gene_var, keys.gene_samples


def _is_stored(adata: AnnData, keys: Keys) -> bool:
    return keys.genes in adata.uns and all(obsm_key in adata.obsm for obsm_key in _get_obsm_keys(keys))
