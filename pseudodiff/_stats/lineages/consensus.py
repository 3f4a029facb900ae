"""The majority-rule consensus of trees that are sampled from pairwise branch times."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import logit

from pseudodiff._stats.intervals import get_interval_quantiles
from pseudodiff._stats.lineages.tree import NO_PARENT, Tree, compute_ancestor_matrix

ROOT_NAME = "trunk"
_N_TREE_SAMPLES = 200

Clade = frozenset[int]  # lineage indices


class LineagePosterior(NamedTuple):
    support: np.ndarray  # [lineages] probability that the lineage exists
    branch_time: np.ndarray  # [lineages, lineages] location of a logistic distribution
    branch_time_scale: np.ndarray  # [lineages, lineages] scale of that distribution


def build_consensus_tree(
    posterior: LineagePosterior, min_branch_time: float, confidence_level: float, rng: np.random.Generator
) -> Tree:
    """The tree of the clades with support above 0.5. Its first nodes are the lineages, and its last is the root."""
    n_lineages = len(posterior.support)
    support = {frozenset([lineage]): posterior.support[lineage] for lineage in range(n_lineages)}
    support |= {clade: value for clade, value in _estimate_clade_support(posterior, rng).items() if value > 0.5}
    clades = sorted(support, key=len)
    n_nodes = len(clades)
    root = n_nodes - 1
    parent = np.array([_find_parent(clade, clades) for clade in clades])

    edge_probability = np.zeros((n_nodes + 1, n_nodes))
    edge_probability[NO_PARENT, root] = 1
    branch_times = np.full((n_nodes, 3), np.nan)
    for node in reversed(range(root)):
        edge_probability[parent[node], node] = support[clades[node]] * support[clades[parent[node]]]
        siblings = [clades[sibling] for sibling in np.flatnonzero(parent == parent[node]) if sibling != node]
        location, scale = max(_average_branch_time(posterior, clades[node], sibling) for sibling in siblings)
        lower, upper = (location + scale * logit(get_interval_quantiles(confidence_level))).clip(0, 1)
        estimate = np.fmax(np.clip(location, min_branch_time, 1), branch_times[parent[node], 0])
        branch_times[node] = (estimate, min(lower, estimate), max(upper, estimate))

    names = [_format_clade(clade) for clade in clades]
    if n_lineages > 1:
        names[root] = ROOT_NAME
    is_terminal = compute_ancestor_matrix(parent).sum(1) == 1
    return Tree(
        names=names,
        is_root=parent == NO_PARENT,
        parent=parent,
        edge_probability=edge_probability,
        branch_times=branch_times,
        is_terminal=is_terminal,
        is_substate=np.zeros(n_nodes, bool),
        is_converging=np.zeros((n_nodes, n_nodes), bool),
    )


def concatenate_trees(trees: list[Tree]) -> Tree:
    """The forest of consensus trees, in which the lineages are numbered consecutively."""
    if len(trees) == 1:
        return trees[0]
    node_offsets = np.cumsum([0, *(len(tree.names) for tree in trees)])
    parent = np.concatenate(
        [np.where(tree.is_root, NO_PARENT, tree.parent + node_offsets[index]) for index, tree in enumerate(trees)]
    )
    is_root = parent == NO_PARENT
    is_terminal = np.concatenate([tree.is_terminal for tree in trees])
    return Tree(
        names=[_format_clade(np.flatnonzero(row)) for row in compute_ancestor_matrix(parent)[:, is_terminal]],
        is_root=is_root,
        parent=parent,
        edge_probability=np.vstack([block_diag(*(tree.edge_probability[:-1] for tree in trees)), is_root]),
        branch_times=np.concatenate([tree.branch_times for tree in trees]),
        is_terminal=is_terminal,
        is_substate=np.zeros(len(parent), bool),
        is_converging=np.zeros((len(parent), len(parent)), bool),
    )


def _format_clade(lineages: Iterable[int]) -> str:
    return "+".join(str(lineage + 1) for lineage in sorted(lineages))


def _find_parent(clade: Clade, sorted_clades: list[Clade]) -> int:
    """The index of the smallest proper superset of `clade`."""
    return next((index for index, candidate in enumerate(sorted_clades) if clade < candidate), NO_PARENT)


def _average_branch_time(posterior: LineagePosterior, clade: Clade, sibling: Clade) -> tuple[float, float]:
    """The mean location and scale over all pairs of one lineage from each clade."""
    rows = list(clade)
    columns = list(sibling)
    return posterior.branch_time[rows][:, columns].mean(), posterior.branch_time_scale[rows][:, columns].mean()


def _estimate_clade_support(posterior: LineagePosterior, rng: np.random.Generator) -> dict[Clade, float]:
    """The fraction of sampled trees that contain each clade of two or more lineages. Trees are built by UPGMA."""
    from scipy.cluster.hierarchy import linkage  # deferred: only this step needs it

    n_lineages = len(posterior.support)
    if n_lineages == 1:
        return {}
    pair_indices = np.triu_indices(n_lineages, 1)
    counts = Counter[Clade]()
    for _ in range(_N_TREE_SAMPLES):
        branch_times = rng.logistic(posterior.branch_time[pair_indices], posterior.branch_time_scale[pair_indices])
        merges = linkage(branch_times.max() - branch_times, "average")[:, :2].astype(int)
        clades = [frozenset([lineage]) for lineage in range(n_lineages)]
        for left, right in merges:
            clades.append(clades[left] | clades[right])
        counts.update(clades[n_lineages:])
    return {clade: count / _N_TREE_SAMPLES for clade, count in counts.items()}
