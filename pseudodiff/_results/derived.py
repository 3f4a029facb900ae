"""Write the velocity and the transition matrix, and delete results derived from a run that is being replaced."""

import numpy as np
import scipy.sparse as sp
from anndata import AnnData
from anndata.experimental.backed import Dataset2D

from pseudodiff._results.keys import Keys
from pseudodiff._stats.transitions import normalize_with_self_loops

DERIVED_TOOLS = ("velocity", "transition_matrix", "lineages", "real_time")


def write_velocity(adata: AnnData, keys: Keys, velocity: np.ndarray) -> None:
    """Store `velocity` [cells, genes], and invalidate what scVelo cached for the previous one."""
    adata.layers[keys.velocity] = velocity
    _delete_slots(adata, list_scvelo_cache_slots(adata, keys))
    record_derived_tool(adata, keys, "velocity")


def write_transitions(adata: AnnData, keys: Keys, cell_indices: np.ndarray, transitions: sp.csr_matrix) -> None:
    """Store the transition matrix among `cell_indices`. Every other cell gets a self-loop of probability 1."""
    selection = sp.identity(adata.n_obs, np.float64, format="csr")[cell_indices]  # [selected cells, cells]
    adata.obsp[keys.transitions] = normalize_with_self_loops(sp.csr_matrix(selection.T @ transitions @ selection))
    record_derived_tool(adata, keys, "transition_matrix")


def clear_lineages(adata: AnnData, keys: Keys) -> None:
    """Delete the slots of `tl.lineages`, and the palettes that scanpy's plots stored for its `obs` columns."""
    slots = keys.list_slots("lineages")
    palettes = [("uns", f"{name}_colors") for container, name in slots if container == "obs"]
    _delete_slots(adata, slots + palettes)


def clear_derived(adata: AnnData, keys: Keys) -> None:
    """Delete every slot that depends on the joint posterior samples. Per-gene results are independent of them."""
    _delete_slots(adata, list_scvelo_cache_slots(adata, keys))
    _delete_slots(adata, keys.list_slots("velocity"))
    _delete_slots(adata, keys.list_slots("transition_matrix"))
    _delete_slots(adata, [("obs", keys.novelty), ("obs", keys.is_root)])
    _delete_slots(adata, keys.list_slots("real_time"))
    clear_lineages(adata, keys)


def list_scvelo_cache_slots(adata: AnnData, keys: Keys) -> list[tuple[str, str]]:
    """Return the container and name of each graph, embedding and score that scVelo caches for the velocity layer."""
    graph_suffixes = ["graph", "graph_neg", "graph_uncertainties"]
    suffixes = {
        "uns": [*graph_suffixes, "params"],
        "obsp": graph_suffixes,
        "obsm": [name.removeprefix("X_") for name in adata.obsm],
        "obs": ["self_transition", "length", "confidence", "confidence_transition", "pseudotime"],
        "var": ["genes"],
    }
    return [(container, f"{keys.velocity}_{suffix}") for container in suffixes for suffix in suffixes[container]]


def record_derived_tool(adata: AnnData, keys: Keys, tool: str) -> None:
    """Record in the summary that `tool` wrote its slots, so that later calls may overwrite them."""
    summary = adata.uns[keys.key]
    derived_tools = {**summary.get("derived", {}), tool: True}
    adata.uns[keys.key] = {**summary, "derived": derived_tools}


def _delete_slots(adata: AnnData, slots: list[tuple[str, str]]) -> None:
    for container, name in slots:
        entries = getattr(adata, container)
        if name not in entries:
            continue
        if isinstance(entries, Dataset2D):  # `obs` or `var` from `anndata.experimental.read_lazy`
            entries = entries.ds
        del entries[name]
