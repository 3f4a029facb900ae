"""Write and read the lineage tree, its initial and terminal states, and the fate probabilities."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_matrix
from scipy.special import entr

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._results.derived import clear_lineages
from pseudodiff._results.keys import Keys
from pseudodiff._results.pseudotime import LAYOUT_VERSION, check_version, format_tool_call
from pseudodiff._results.tree_identity import check_single_tree, compute_tree_id
from pseudodiff._stats.lineages.tree import NO_NODE, NodeAssignment, Tree, restrict_graph_to_tree

# Array field of `Tree` -> key in `uns[key + "_lineages"]["tree"]`, which also has "names", "root" and "converging".
# The keys are part of the stored format.
_TREE_ARRAY_KEYS = {
    "parent": "parent",
    "edge_probability": "probability",
    "branch_times": "times",
    "is_terminal": "terminal",
    "is_substate": "aside",
}


def write_lineages(
    adata: AnnData, keys: Keys, cell_indices: np.ndarray, tree: Tree, assignment: NodeAssignment, params: dict[str, Any]
) -> None:
    """Store `tree` and the `assignment` of the cells at `cell_indices`. All other cells get missing values."""
    # Subsetting drops unused categories from obs, so the names are also stored in uns.
    names = np.array(tree.names, object)
    tree_arrays = {stored_key: getattr(tree, field) for field, stored_key in _TREE_ARRAY_KEYS.items()}
    tree_arrays["root"] = np.flatnonzero(tree.is_root)
    tree_arrays["converging"] = tree.is_converging
    summary = {
        "names": names[tree.is_terminal],
        "tree": {"names": names, **tree_arrays},
        "version": LAYOUT_VERSION,
    }
    write_node_assignment(adata, keys, cell_indices, assignment, summary | params)
    is_unrelated = np.zeros(adata.n_obs, bool)
    is_unrelated[cell_indices] = np.append(tree.is_unrelated, True)[assignment.node]  # the last entry is for NO_NODE
    adata.obs[keys.is_unrelated] = is_unrelated


def write_node_assignment(
    adata: AnnData, keys: Keys, cell_indices: np.ndarray, assignment: NodeAssignment, summary: Mapping[str, Any]
) -> None:
    """Store `summary`, and the `assignment` of the cells at `cell_indices` to the nodes of its tree."""

    def build_labels(node_index: np.ndarray) -> pd.Categorical:
        codes = np.full(adata.n_obs, NO_NODE)
        codes[cell_indices] = node_index
        return pd.Categorical.from_codes(codes, list(summary["tree"]["names"])).remove_unused_categories()

    fates = np.full((adata.n_obs, assignment.fates.shape[1]), np.nan, np.float32)
    fates[cell_indices] = assignment.fates
    clear_lineages(adata, keys)
    adata.obsm[keys.fates] = fates
    adata.obs[keys.branch] = build_labels(assignment.node)
    adata.obs[keys.initial_states] = build_labels(assignment.initial_state)
    adata.obs[keys.terminal_states] = build_labels(assignment.terminal_state)
    adata.obs[keys.fate_entropy] = entr(fates).sum(1) / np.log(2)
    adata.obs[keys.tree_id] = pd.Categorical.from_codes(np.zeros(adata.n_obs, int), [compute_tree_id(summary["tree"])])
    adata.uns[keys.lineages] = dict(summary)


def read_fates(adata: AnnData, key: str) -> pd.DataFrame:
    """A copy of the fate probabilities, as cells by terminal states."""
    names = np.asarray(_read_summary(adata, key)["names"]).tolist()
    return pd.DataFrame(np.array(adata.obsm[Keys(key).fates]), adata.obs_names, names)


def has_tree(adata: AnnData, key: str) -> bool:
    """Whether a tree is stored. The first release stored fates without one."""
    keys = Keys(key)
    summary = adata.uns.get(keys.lineages)
    return isinstance(summary, Mapping) and "tree" in summary and keys.branch in adata.obs.columns


def read_tree(adata: AnnData, key: str) -> Tree:
    summary = _read_summary(adata, key)
    if "tree" not in summary:
        raise InputError(f"The fates under {key!r} were stored without a tree. Run {_format_lineages_call(key)} again.")
    stored = summary["tree"]
    arrays = {field: np.asarray(stored[stored_key]) for field, stored_key in _TREE_ARRAY_KEYS.items()}
    n_nodes = len(stored["names"])
    # Release 0.2 stored one root as a scalar, and no converging edges.
    return Tree(
        names=np.asarray(stored["names"]).tolist(),
        is_root=np.isin(np.arange(n_nodes), stored["root"]),
        is_converging=np.asarray(stored.get("converging", np.zeros((n_nodes, n_nodes), bool))),
        **arrays,
    )


def read_nodes(adata: AnnData, key: str, tree: Tree) -> np.ndarray:
    """[cells] the index of each cell's node in `tree`, or NO_NODE."""
    labels = pd.Categorical(get_obs_column(adata, Keys(key).branch))
    category_nodes = pd.Index(tree.names).get_indexer(labels.categories.astype(str))
    return np.append(category_nodes, NO_NODE)[labels.codes]  # a missing label has the code -1


def restrict_graph_to_lineages(adata: AnnData, key: str, graph: csr_matrix, cell_indices: np.ndarray) -> csr_matrix:
    """`graph` on the cells at `cell_indices`, without the edges between lineages if a tree is stored."""
    if not has_tree(adata, key):
        return graph
    tree = read_tree(adata, key)
    return restrict_graph_to_tree(graph, tree, read_nodes(adata, key, tree)[cell_indices])


def read_node_labels(adata: AnnData, key: str) -> dict[str, str]:
    """The label of each node by its name: the name, followed by the marker genes of a numbered lineage."""
    summary = _read_summary(adata, key)
    labels = {name: name for name in np.asarray(summary["tree"]["names"]).tolist()}
    for name, genes in zip(summary["names"], summary.get("markers", ()), strict=False):
        labels[name] = f"{name} ({', '.join(genes)})"
    return labels


def get_lineage_label_column(adata: AnnData, key: str) -> str:
    """The column of `obs` whose categories provide the names and the colors of the lineages."""
    return _read_summary(adata, key).get("groupby", Keys(key).branch)


def _read_summary(adata: AnnData, key: str) -> Mapping[str, Any]:
    keys = Keys(key)
    if keys.lineages not in adata.uns or keys.fates not in adata.obsm:
        required_calls = _format_lineages_call(key)
        if key not in adata.uns:
            required_calls = f"{format_tool_call('pseudotime', key)} and {required_calls}"
        raise InputError(f"No fates are stored under {key!r}. Run {required_calls} first.")
    check_version(adata.uns[keys.lineages], keys.lineages)
    check_single_tree(adata, keys)
    return adata.uns[keys.lineages]


def _format_lineages_call(key: str) -> str:
    return format_tool_call("lineages", key, option="key")
