"""The stored result of `tl.circular_pseudotime`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from anndata import AnnData

from pseudodiff import __version__
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._results.keys import Keys
from pseudodiff._results.pseudotime import PseudotimeResult, read_result
from pseudodiff._results.target import build_slot_conflict_error, check_writable
from pseudodiff._stats.cycles.loop import MIN_CYCLE_SUPPORT

DEFAULT_CYCLE_KEY = "circular_pseudotime"

logger = logging.getLogger("pseudodiff")


@dataclass(frozen=True)
class CycleResult(PseudotimeResult):
    """A stored phase in [0, 1). Its only sample is the posterior mean."""

    @property
    def diagnostic_warning(self) -> str | None:
        if self.loop_support >= MIN_CYCLE_SUPPORT:
            return None
        return f"There is no evidence of a cycle (cycle_support is {self.loop_support:.2f})"

    def resolve_axis(self, x: str | None, period: float | None) -> tuple[str | None, float | None]:
        return (self.keys.mean, 1) if x is None else (x, period)

    def log_diagnostics(self) -> Self:
        if self.diagnostic_warning is not None:
            logger.warning("%s: for a path or a tree, use `pd.tl.pseudotime`.", self.diagnostic_warning)
        return self


def has_cycle_result(adata: AnnData, key: str) -> bool:
    summary = adata.uns.get(key)
    return isinstance(summary, Mapping) and "cycle_support" in summary


def is_phase_column(adata: AnnData, name: str) -> bool:
    """Return whether `obs[name]` is the posterior mean of a stored phase."""
    return any(name == Keys(key).mean and has_cycle_result(adata, key) for key in adata.uns)


def read_plotted_result(adata: AnnData, key: str) -> PseudotimeResult:
    """Read the pseudotime or the phase that is stored under `key`."""
    return read_cycle_result(adata, key) if has_cycle_result(adata, key) else read_result(adata, key)


def read_cycle_result(adata: AnnData, key: str) -> CycleResult:
    keys = Keys(key)
    summary = adata.uns[key]
    mean = get_obs_column(adata, keys.mean).to_numpy(float)
    return CycleResult(
        keys=keys,
        mean=mean,
        var=get_obs_column(adata, keys.var).to_numpy(float),
        samples=mean[:, None],
        is_dominant_mode=np.ones(1, bool),
        direction_confidence=1,
        trajectory_support=1,
        evidence={},
        params=summary["params"],
        loop_support=float(summary["cycle_support"]),
    )


def check_cycle_target(adata: AnnData, key: str, *, copy: bool) -> None:
    """Raise InputError if the result cannot be stored under `key`, or would overwrite other data."""
    check_writable(adata, key, copy=copy)
    if has_cycle_result(adata, key):
        return
    if key in adata.uns:
        raise build_slot_conflict_error("uns", key, tool="tl.circular_pseudotime")
    keys = Keys(key)
    # `anndata.concat` drops `uns`. The columns of the default key can still be identified by name.
    if key != DEFAULT_CYCLE_KEY:
        for name in (keys.mean, keys.var):
            if name in adata.obs:
                raise build_slot_conflict_error("obs", name, tool="tl.circular_pseudotime")


def write_cycle_result(
    adata: AnnData, key: str, mean: np.ndarray, variance: np.ndarray, summary: dict[str, Any]
) -> None:
    keys = Keys(key)
    adata.obs[keys.mean] = mean
    adata.obs[keys.var] = variance
    adata.uns[key] = summary | {"version": __version__}
    read_cycle_result(adata, key).log_diagnostics()
