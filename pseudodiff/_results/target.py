"""Validate the AnnData object that a tool writes to, and decide which of its slots may be overwritten."""

from collections.abc import Mapping

from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._results.derived import DERIVED_TOOLS, list_scvelo_cache_slots
from pseudodiff._results.keys import Keys


def check_target(adata: AnnData, key: str, *, copy: bool, tool: str = "pseudotime") -> None:
    """Raise InputError, before any computation, if the results of `tool` cannot be stored under `key` or saved."""
    check_writable(adata, key, copy=copy)
    keys = Keys(key)
    if tool == "pseudotime" and key in adata.uns and not _has_summary(adata, keys):
        raise build_slot_conflict_error("uns", key)
    check_slots(adata, keys, tool)
    if tool == "pseudotime":  # a new run deletes the results that were derived from the previous one
        for derived_tool in DERIVED_TOOLS:
            check_slots(adata, keys, derived_tool)


def check_writable(adata: AnnData, key: str, *, copy: bool) -> None:
    """Raise InputError if `key` is not a valid slot name, or if `adata` cannot store results."""
    if not isinstance(key, str) or key in ("", ".", "..") or key.startswith("__") or set(key) & set("/\\"):
        raise InputError(
            "`key_added` must be a plain name that HDF5 and Zarr can store, without slashes or a leading '__'; "
            f"got {key!r}.",
            parameters=["key_added"],
        )
    if adata.is_view and adata.isbacked and not copy:
        raise InputError(
            "A view of a backed file cannot store results. Pass the full object with `mask_obs`, or `copy=True`.",
            parameters=["mask_obs"],
        )


def check_slots(adata: AnnData, keys: Keys, tool: str) -> None:
    """Raise InputError if a slot of `tool`, a function of `tl`, holds data that the tool did not write."""
    if _has_tool_output(adata, keys, tool):
        return
    slots = keys.list_slots(tool)
    if tool == "velocity":
        slots += list_scvelo_cache_slots(adata, keys)
    for container, name in slots:
        if name in getattr(adata, container):
            raise build_slot_conflict_error(container, name)


def has_cell_slots(adata: AnnData, keys: Keys) -> bool:
    """Return whether a run's per-cell slots exist. They persist through `anndata.concat`, which drops `uns`."""
    return keys.samples in adata.obsm and keys.mean in adata.obs and keys.var in adata.obs


def copy_to_memory(adata: AnnData) -> AnnData:
    """Return a copy of `adata` that is not backed by a file."""
    return adata.to_memory(copy=True) if adata.isbacked else adata.copy()


def _has_tool_output(adata: AnnData, keys: Keys, tool: str) -> bool:
    """Return whether `tool` wrote the current contents of its slots."""
    uns_names = [name for container, name in keys.list_slots(tool) if container == "uns" and name in adata.uns]
    if uns_names:
        return all(isinstance(adata.uns[name], Mapping) and "version" in adata.uns[name] for name in uns_names)
    if tool == "gene_pseudotime":
        return keys.gene_mean in adata.obsm and keys.gene_samples in adata.obsm
    summary = adata.uns[keys.key] if _has_summary(adata, keys) else {}
    if tool == "pseudotime" or "run" not in summary:  # neither layout 1 nor a concatenation records derived tools
        return bool(summary) or has_cell_slots(adata, keys)
    return tool in summary.get("derived", {})


def _has_summary(adata: AnnData, keys: Keys) -> bool:
    """Return whether `uns[key]` is a run's summary, or the part of one that a concatenation preserved."""
    entry = adata.uns.get(keys.key)
    if not isinstance(entry, Mapping):
        return False
    return "model_hash" in entry or ("version" in entry and has_cell_slots(adata, keys))


def build_slot_conflict_error(container: str, name: str, tool: str = "pseudodiff") -> InputError:
    return InputError(
        f"adata.{container}[{name!r}] holds data that {tool} did not write, and this call would overwrite it. "
        "Rename or delete it, or infer pseudotime under another `key_added`.",
        parameters=["key_added"],
    )
