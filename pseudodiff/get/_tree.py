import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._results.fates import read_tree
from pseudodiff._results.pseudotime import read_result
from pseudodiff._stats.lineages.tree import NO_PARENT

_MIN_ALTERNATIVE_PROBABILITY = 0.01


def tree(adata: AnnData, *, alternatives: bool = False, key: str = "pseudotime") -> pd.DataFrame:
    """The edges of the lineage tree from :func:`~pseudodiff.tl.lineages`.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.lineages`.
    alternatives
        Also list each group's alternative parents with a probability of at least 0.01. They have no branch time.
    key
        The `key_added` of the run.

    Returns
    -------
    One row for each node except the roots, with parents before their children.

    `parent`, `child`
        Groups of `groupby`, or numbered branches. A group that is disconnected from the others has no `parent`.
    `probability`
        The posterior probability of the edge.
    `time`, `time_low`, `time_high`
        The branch time, with its interval: the pseudotime at which the child diverges from the parent.
    `other_parents`
        Only if lineages converge: the child's additional parents, separated by semicolons.
    """
    read_result(adata, key)
    lineage_tree = read_tree(adata, key)
    is_tree_edge = np.zeros(lineage_tree.edge_probability.shape, bool)
    is_tree_edge[lineage_tree.parent, np.arange(len(lineage_tree.names))] = True
    is_listed = is_tree_edge.copy()
    if alternatives:
        is_listed |= lineage_tree.edge_probability >= _MIN_ALTERNATIVE_PROBABILITY
    is_listed[NO_PARENT, lineage_tree.is_root] = False

    parent, child = np.nonzero(is_listed)
    probability = lineage_tree.edge_probability[parent, child]
    branch_times = lineage_tree.branch_times[child]
    names = np.array([*lineage_tree.names, None], object)
    table = pd.DataFrame({"parent": names[parent], "child": names[child], "probability": probability})
    table[["time", "time_low", "time_high"]] = np.where(is_tree_edge[parent, child, None], branch_times, np.nan)
    if lineage_tree.is_converging.any():
        other_parents = ["; ".join(names[:-1][column]) or None for column in lineage_tree.is_converging.T]
        table["other_parents"] = pd.Series(np.array(other_parents, object)[child]).where(is_tree_edge[parent, child])

    depth = lineage_tree.is_ancestor.sum(0)[child]
    order = np.lexsort((-probability, child, branch_times[:, 0], depth, lineage_tree.is_unrelated[child]))
    return table.iloc[order].reset_index(drop=True)
