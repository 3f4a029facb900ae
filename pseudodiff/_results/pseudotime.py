"""Write and read the joint pseudotime posterior: samples, mean, variance and diagnostics."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._results.derived import clear_derived
from pseudodiff._results.empty_cells import detect_empty_cells
from pseudodiff._results.keys import Keys
from pseudodiff._results.run_identity import check_single_run, compute_run_id
from pseudodiff._results.target import has_cell_slots

LAYOUT_VERSION = 2
DIRECTION_CONFIDENCE_THRESHOLD = 0.9  # at or above it, samples outside the dominant mode are discarded
TRAJECTORY_SUPPORT_THRESHOLD = 0.5
LOOP_SUPPORT_THRESHOLD = 0.9
SPLICING_CONFLICT_LOG_ODDS = -3  # below it, splicing contradicts the prior information
MAX_CHUNK_CELLS = 16_384
MAX_CHUNK_VALUES = 2**22
_UNSUPPORTED_TREE_WARNING = "Most of the lineage tree is disconnected from its root (possibly stable cell types)"

logger = logging.getLogger("pseudodiff")


@dataclass(frozen=True)
class PseudotimeResult:
    """A stored run, restricted to the cells that the AnnData object currently holds."""

    keys: Keys
    mean: np.ndarray  # [cells], NaN for masked and empty cells
    var: np.ndarray  # [cells]
    samples: np.ndarray  # [cells, samples], the stored array and not a copy
    is_dominant_mode: np.ndarray  # [samples] bool: the sample's root agrees with the reported ordering
    direction_confidence: float
    trajectory_support: float
    evidence: Mapping[str, float]  # log odds for the direction, by source; empty in layout 1
    params: Mapping[str, Any]
    has_unsupported_tree: bool = False  # `tl.lineages` found most cells or groups to be disconnected from the root
    loop_support: float = 0  # absent from results of earlier releases

    @classmethod
    def from_summary(cls, keys: Keys, mean: np.ndarray, var: np.ndarray, samples: np.ndarray, summary: Mapping) -> Self:
        return cls(
            keys=keys,
            mean=mean,
            var=var,
            samples=samples,
            is_dominant_mode=np.asarray(summary["leading"], bool),
            direction_confidence=float(summary["direction_confidence"]),
            trajectory_support=float(summary["trajectory_support"]),
            evidence={source: float(log_odds) for source, log_odds in summary.get("evidence", {}).items()},
            params=summary["params"],
            loop_support=float(summary.get("loop_support", 0)),
        )

    @property
    def is_conditioned(self) -> bool:
        """Whether the run had prior information: root cells, terminal cells or time points."""
        return "time_key" in self.params or bool(self.params.get("n_root_cells") or self.params.get("n_terminal_cells"))

    @property
    def has_loop(self) -> bool:
        return self.loop_support >= LOOP_SUPPORT_THRESHOLD

    @property
    def valid_cell_indices(self) -> np.ndarray:
        """Indices of the cells that have a pseudotime."""
        return np.flatnonzero(np.isfinite(self.mean))

    @property
    def diagnostic_warning(self) -> str | None:
        """The most serious failed diagnostic, which every figure and table from this run should state."""
        if self.has_loop:
            return f"The cells form a closed loop, which pseudotime cannot represent (support {self.loop_support:.2f})"
        if self.trajectory_support < TRAJECTORY_SUPPORT_THRESHOLD:
            return f"These cells may not lie on a trajectory (support {self.trajectory_support:.2f})"
        if self.is_conditioned and self.evidence.get("splicing", 0) < SPLICING_CONFLICT_LOG_ODDS:
            return f"Splicing contradicts the prior information (log odds {self.evidence['splicing']:.1f})"
        if self.direction_confidence < DIRECTION_CONFIDENCE_THRESHOLD:
            return f"The direction of pseudotime is uncertain (confidence {self.direction_confidence:.2f})"
        if self.has_unsupported_tree:
            return _UNSUPPORTED_TREE_WARNING
        return None

    @property
    def is_retained(self) -> np.ndarray:
        """Mask [samples] of the samples that the variance and all intervals are computed from."""
        return _select_retained_samples(self.is_dominant_mode, self.direction_confidence)

    @property
    def retained_is_dominant_mode(self) -> np.ndarray:
        """`is_dominant_mode` of the retained samples, [retained samples]."""
        return self.is_dominant_mode[self.is_retained]

    def resolve_axis(self, x: str | None, period: float | None) -> tuple[str | None, float | None]:
        """Return the `obs` column and the period of a trend's axis. A column of None selects the posterior samples."""
        return x, period

    def get_retained_samples(self, cell_indices: np.ndarray, max_samples: int | None = None) -> np.ndarray:
        """Return the first `max_samples` retained samples, [len(cell_indices), samples]."""
        sample_indices = np.flatnonzero(self.is_retained)[:max_samples]
        return self.samples[np.ix_(cell_indices, sample_indices)]

    def log_diagnostics(self) -> Self:
        """Log `diagnostic_warning` with a remedy, if there is one, and return this result."""
        if self.diagnostic_warning is None:
            return self
        parameters = []
        if self.has_loop:
            remedy = "unless the loop is two branches that converge, use `pd.tl.circular_pseudotime`"
        elif self.trajectory_support < TRAJECTORY_SUPPORT_THRESHOLD:
            remedy = "interpret the ordering with caution"
        elif self.diagnostic_warning == _UNSUPPORTED_TREE_WARNING:
            remedy = "if the gaps are between collection times, pass `time_key`; otherwise exclude the unrelated cells"
            parameters = ["time_key"]
        elif self.is_conditioned:
            remedy = "check the root cells, terminal cells and time points, and see `pd.pl.direction`"
        else:
            remedy = "pass `root` or `time_key` to determine it"
            parameters = ["root", "time_key"]
        logger.warning("%s: %s.", self.diagnostic_warning, remedy, extra={"parameters": parameters})
        return self


def write_result(
    adata: AnnData,
    key: str,
    samples: np.ndarray,
    summary: dict[str, Any],
    *,
    start: np.ndarray | None = None,
    landmark: np.ndarray | None = None,
    novelty: np.ndarray | None = None,
    is_root: np.ndarray | None = None,
) -> None:
    """Store a run under `key`, replacing any previous run and the results derived from it.

    `samples` is float32 [cells, samples] with NaN rows for masked cells. It is rescaled in place and stored without a
    copy. `summary` becomes `uns[key]`; if it is the summary of an earlier run, the samples are put on that run's
    scale. `start`, `landmark` and `novelty` are [cells], and go to the `obs` columns with those suffixes.
    `is_root` [cells] is the mask of the root cells.
    """
    sample_range = np.stack([np.fmin.reduce(samples, axis=0), np.fmax.reduce(samples, axis=0)])
    summary = {"time_range": sample_range, **summary}
    _rescale_samples(samples, np.asarray(summary["time_range"]))
    mean, variance = _compute_mean_and_variance(samples, summary)
    summary = {"run": compute_run_id(mean), **summary, "version": LAYOUT_VERSION}

    keys = Keys(key)
    columns = {
        keys.mean: mean,
        keys.var: variance,
        keys.root_probability: start,
        keys.landmark: None if landmark is None else np.nan_to_num(landmark, nan=-1).astype(np.int8),
        keys.novelty: novelty,
        keys.is_root: is_root,
        keys.is_empty: _derive_empty_mask(adata, summary, variance, samples),
        keys.run_id: pd.Categorical.from_codes(np.zeros(len(mean), np.int8), [summary["run"]]),
    }
    adata.obsm[keys.samples] = samples  # first, because this assignment detaches a view from its parent
    clear_derived(adata, keys)
    for name, values in columns.items():
        if values is not None:
            adata.obs[name] = values
    adata.uns[key] = summary
    PseudotimeResult.from_summary(keys, mean, variance, samples, summary).log_diagnostics()


def read_result(adata: AnnData, key: str) -> PseudotimeResult:
    """Read and validate the run stored under `key`. Empty cells get a mean and variance of NaN."""
    keys = Keys(key)
    if not has_cell_slots(adata, keys):
        raise InputError(f"No pseudotime is stored under {key!r}. Run {format_tool_call('pseudotime', key)} first.")
    summary = adata.uns.get(key, {})
    if not isinstance(summary, Mapping) or "version" in summary:  # a concatenation may have dropped the version
        check_version(summary, key)
    mean = get_obs_column(adata, keys.mean).to_numpy(float, copy=True)
    variance = get_obs_column(adata, keys.var).to_numpy(float, copy=True)
    samples = np.asarray(adata.obsm[keys.samples])
    check_single_run(adata, keys, mean, samples)

    is_empty = _read_empty_mask(adata, keys, variance, samples)
    mean[is_empty] = np.nan
    variance[is_empty] = np.nan
    if np.isnan(mean).all():
        raise InputError(
            f"None of these cells has a pseudotime under {key!r}: they are empty, or `mask_obs` excluded them.",
            parameters=["mask_obs"],
        )
    result = PseudotimeResult.from_summary(keys, mean, variance, samples, summary)
    lineage_summary = adata.uns.get(keys.lineages)
    is_unsupported = isinstance(lineage_summary, Mapping) and not lineage_summary.get("supported", True)
    return replace(result, has_unsupported_tree=is_unsupported)


def read_root_mask(adata: AnnData, keys: Keys) -> np.ndarray:
    """Return the mask [cells] of the run's `root`. It is all false if none is stored."""
    if keys.is_root not in adata.obs:
        return np.zeros(adata.n_obs, bool)
    return get_obs_column(adata, keys.is_root).astype("boolean").to_numpy(bool, na_value=False)


def format_tool_call(function: str, key: str, arguments: str = "", option: str = "key_added") -> str:
    """Format, for a message, the call of `tl.<function>` that writes the slots of `key`."""
    key_argument = "" if key == "pseudotime" else f", {option}={key!r}"
    return f"`pseudodiff.tl.{function}(adata{arguments}{key_argument})`"


def check_version(summary: Mapping[str, Any], name: str) -> None:
    """Raise InputError unless `summary`, the entry `uns[name]`, has a layout version that this release can read."""
    if not isinstance(summary, Mapping) or "version" not in summary:
        raise InputError(f"uns[{name!r}] was not written by pseudodiff. Pass the `key` of a pseudodiff run.")
    if summary["version"] > LAYOUT_VERSION:
        raise InputError(
            f"uns[{name!r}] was written by a newer pseudodiff: it has layout version {summary['version']}, and this "
            f"release reads up to {LAYOUT_VERSION}. Upgrade pseudodiff."
        )


def _rescale_samples(samples: np.ndarray, sample_range: np.ndarray) -> None:
    """Map each sample from its minimum and maximum, `sample_range` [2, samples], to [0, 1] in place."""
    minimum, maximum = sample_range
    samples -= minimum
    samples /= np.where(maximum > minimum, maximum - minimum, 1)
    samples.clip(0, 1, out=samples)


def _compute_mean_and_variance(samples: np.ndarray, summary: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the dominant mode's mean [cells], and the retained samples' mean squared deviation from it [cells]."""
    is_dominant_mode = np.asarray(summary["leading"], bool)
    is_retained = _select_retained_samples(is_dominant_mode, summary["direction_confidence"])
    n_cells, n_samples = samples.shape
    mean = np.empty(n_cells)
    variance = np.empty(n_cells)
    chunk_size = min(MAX_CHUNK_CELLS, MAX_CHUNK_VALUES // n_samples)
    for offset in range(0, n_cells, chunk_size):
        rows = slice(offset, offset + chunk_size)
        mean[rows] = samples[rows][:, is_dominant_mode].mean(1, dtype=np.float64)
        variance[rows] = np.square(samples[rows][:, is_retained] - mean[rows, None]).mean(1)
    return mean, variance


def _select_retained_samples(is_dominant_mode: np.ndarray, direction_confidence: float) -> np.ndarray:
    if direction_confidence >= DIRECTION_CONFIDENCE_THRESHOLD:
        return is_dominant_mode
    return np.ones_like(is_dominant_mode)


def _read_empty_mask(adata: AnnData, keys: Keys, variance: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return the stored mask [cells] of empty cells, derived only for cells that were stored without one."""
    summary = adata.uns[keys.key]
    if keys.is_empty not in adata.obs:
        return _derive_empty_mask(adata, summary, variance, samples)
    stored_mask = get_obs_column(adata, keys.is_empty).astype("boolean")
    is_empty = stored_mask.to_numpy(bool, na_value=False)
    is_missing = stored_mask.isna().to_numpy()  # as after an outer join with a reference of an earlier release
    if is_missing.any():
        return np.where(is_missing, _derive_empty_mask(adata, summary, variance, samples), is_empty)
    return is_empty


def _derive_empty_mask(
    adata: AnnData, summary: Mapping[str, Any], variance: np.ndarray, samples: np.ndarray
) -> np.ndarray:
    has_trajectory = float(summary["trajectory_support"]) >= TRAJECTORY_SUPPORT_THRESHOLD
    return detect_empty_cells(adata, summary["params"], variance, samples, has_trajectory=has_trajectory)
