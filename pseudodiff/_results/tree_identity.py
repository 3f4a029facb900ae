"""Verify that the cells' fates belong to the stored tree. `anndata.concat` joins fate columns by position."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._results.keys import Keys
from pseudodiff._results.pseudotime import format_tool_call

# Keys of the stored tree. Their order is part of the stored format, because the identifier depends on it.
_HASHED_ARRAY_KEYS = ("parent", "probability", "times", "terminal", "aside")
_REQUIRED_TREE_KEYS = {"names", "root", *_HASHED_ARRAY_KEYS}


def compute_tree_id(stored_tree: Mapping[str, Any]) -> str:
    """Hash `uns[key + "_lineages"]["tree"]`. The identifier is derived, so trees of earlier releases have one too."""
    digest = hashlib.sha256("\0".join(np.asarray(stored_tree["names"]).tolist()).encode())
    for name in _HASHED_ARRAY_KEYS:
        digest.update(np.asarray(stored_tree[name]).astype("<f8").tobytes())
    return "tree-" + digest.hexdigest()[:12]


def check_single_tree(adata: AnnData, keys: Keys) -> None:
    """Raise InputError unless the stored lineage summary is complete and describes the fates of every cell."""
    summary = adata.uns[keys.lineages]
    if _is_complete(summary) and _matches_cells(adata, keys, summary):
        return
    raise InputError(
        f"The fates in obsm[{keys.fates!r}] do not all belong to the tree in uns[{keys.lineages!r}], as after "
        "`anndata.concat` of objects with different trees. "
        f"Run {format_tool_call('lineages', keys.key, option='key')} once on all of these cells."
    )


def _is_complete(summary: Mapping[str, Any]) -> bool:
    """`uns_merge="same"` drops the entries in which the inputs differ."""
    return "names" in summary and ("tree" not in summary or _REQUIRED_TREE_KEYS.issubset(summary["tree"]))


def _matches_cells(adata: AnnData, keys: Keys, summary: Mapping[str, Any]) -> bool:
    if adata.obsm[keys.fates].shape[1] != len(summary["names"]):
        return False
    if "tree" not in summary:  # the first release stored none
        return True
    has_tree_id = np.zeros(adata.n_obs, bool)
    if keys.tree_id in adata.obs:
        tree_ids = get_obs_column(adata, keys.tree_id)
        has_tree_id = tree_ids.notna().to_numpy()
        if set(tree_ids[has_tree_id].unique()) - {compute_tree_id(summary["tree"])}:
            return False
    if keys.branch not in adata.obs:
        return True
    # Cells of earlier releases have no identifier, so their branch labels are compared with the tree's nodes.
    branch_labels = get_obs_column(adata, keys.branch)[~has_tree_id].dropna().unique()
    return set(map(str, branch_labels)) <= set(np.asarray(summary["tree"]["names"]).tolist())
