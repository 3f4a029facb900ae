"""Fates after the concatenation of objects with the same or with different trees."""

import anndata as ad
import numpy as np
import pytest

from pseudodiff import InputError, get
from pseudodiff._results.fates import write_lineages
from pseudodiff._results.keys import Keys
from pseudodiff._stats.lineages.tree import NodeAssignment, Tree


def store_tree(adata, leaves):
    """Return a copy with a root and the `leaves`, in which every cell has the fate "Alpha"."""
    adata = adata.copy()
    n_nodes = 1 + len(leaves)
    parent = np.array([-1] + [0] * len(leaves))
    edge_probability = np.eye(n_nodes + 1)[parent].T
    branch_times = np.full((n_nodes, 3), 0.5)
    tree = Tree(
        names=["Stem", *leaves],
        is_root=parent == -1,
        parent=parent,
        edge_probability=edge_probability,
        branch_times=branch_times,
        is_terminal=parent == 0,
        is_substate=np.zeros(n_nodes, bool),
        is_converging=np.zeros((n_nodes, n_nodes), bool),
    )
    nodes = np.full(adata.n_obs, 1 + leaves.index("Alpha"))
    assignment = NodeAssignment(nodes, 0 * nodes - 1, nodes, np.eye(len(leaves))[nodes - 1])
    write_lineages(adata, Keys("pseudotime"), np.arange(adata.n_obs), tree, assignment, {})
    return adata


@pytest.mark.parametrize("uns_merge", ["first", "same", "unique"])
@pytest.mark.parametrize("other_leaves", [["Beta", "Alpha"], ["Alpha", "Beta", "Delta"]])
def test_concatenation_of_different_trees_raises(fork, other_leaves, uns_merge):
    parts = [store_tree(fork[:400], ["Alpha", "Beta"]), store_tree(fork[400:], other_leaves)]
    concatenated = ad.concat(parts, uns_merge=uns_merge)
    for read in (get.fates, get.tree):
        with pytest.raises(InputError, match=r"different trees.*tl\.lineages"):
            read(concatenated)


def test_concatenation_of_one_tree_keeps_fates(fork, tmp_path):
    adata = store_tree(fork, ["Beta", "Alpha"])
    ad.concat([adata[400:], adata[:400]], uns_merge="same").write_h5ad(tmp_path / "concatenated.h5ad")
    assert (get.fates(ad.read_h5ad(tmp_path / "concatenated.h5ad"))["Alpha"] == 1).all()


def test_cells_without_tree_id_are_checked_by_branch_label(fork):
    adata = store_tree(fork, ["Beta", "Alpha"])
    del adata.obs["pseudotime_tree"]
    assert (get.fates(adata)["Alpha"] == 1).all()
    adata.obs["pseudotime_branch"] = np.where(np.arange(adata.n_obs) < 400, "Alpha", "Delta")
    with pytest.raises(InputError, match="different trees"):
        get.fates(adata)
