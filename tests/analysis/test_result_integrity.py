"""Slots that hold the user's data, concatenated runs, and empty cells."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from assertions import assert_adata_equal

from pseudodiff import InputError, pl, tl
from pseudodiff._results.pseudotime import read_result

TABLE_TOOLS = [
    tl.rank_genes,
    lambda adata: tl.group_order(adata, "clusters"),
    lambda adata: tl.compare(adata, "left", sample_key=None),
]
DOWNSTREAM_TOOLS = [
    tl.velocity,
    tl.transition_matrix,
    lambda adata: tl.lineages(adata, "clusters"),
    *TABLE_TOOLS,
    pl.embedding,
]


def write_user_slot(adata, container, name):
    values = {
        "uns": {"params": {"n": 1}},
        "layers": adata.layers["spliced"],
        "obs": 1.0,
        "obsm": adata.obsm["X_umap"],
        "obsp": sp.identity(adata.n_obs, format="csr"),
    }
    getattr(adata, container)[name] = values[container]


def convert_to_layout_1(adata):
    del adata.obs["pseudotime_run"]
    del adata.obs["pseudotime_empty"]
    del adata.uns["pseudotime"]["run"]
    adata.uns["pseudotime"]["version"] = 1
    return adata


each_layout = pytest.mark.parametrize(
    "convert_layout", [lambda adata: adata, convert_to_layout_1], ids=["current layout", "layout 1"]
)


@pytest.mark.parametrize(
    ("container", "name"),
    [
        ("uns", "pca"),
        ("obs", "pca_mean"),
        ("obs", "pca_empty"),
        ("obsm", "pca_samples"),
        ("layers", "pca_velocity"),
        ("obs", "pca_velocity_length"),
        ("obsp", "pca_transitions"),
        ("obs", "pca_terminal_states"),
        ("uns", "pca_lineages"),
    ],
)
def test_pseudotime_raises_on_conflict_with_user_slot(fork_counts, container, name):
    write_user_slot(fork_counts, container, name)
    original = fork_counts.copy()
    with pytest.raises(InputError, match=rf"{container}\['{name}'\]"):
        tl.pseudotime(fork_counts, key_added="pca")
    assert_adata_equal(fork_counts, original)


@pytest.mark.parametrize(
    ("tool", "container", "name"),
    [
        (tl.velocity, "layers", "pseudotime_velocity"),
        (tl.pseudotime, "layers", "pseudotime_velocity"),
        (tl.transition_matrix, "obsp", "pseudotime_transitions"),
        (lambda adata: tl.gene_pseudotime(adata, "rise"), "uns", "pseudotime_genes"),
        (lambda adata: tl.gene_pseudotime(adata, "rise"), "obsm", "pseudotime_gene_mean"),
    ],
)
def test_tool_raises_on_user_slot_written_after_run(fork, tool, container, name):
    write_user_slot(fork, container, name)
    with pytest.raises(InputError, match=name):
        tool(fork)


@each_layout
@pytest.mark.parametrize("uns_merge", [None, "same", "first"])
def test_pseudotime_overwrites_concatenated_runs(fork_counts, store, convert_layout, uns_merge):
    runs = [
        convert_layout(store(subset.copy(), subset.obs["time"])) for subset in (fork_counts[:60], fork_counts[60:120])
    ]
    for run in runs:
        tl.velocity(run)
    concatenated = ad.concat(runs, uns_merge=uns_merge)
    tl.pseudotime(concatenated, n_samples=4)
    assert "pseudotime_velocity" not in concatenated.layers
    assert len(read_result(concatenated, "pseudotime").valid_cell_indices) == 120


@pytest.mark.parametrize("layout_1_indices", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("join", ["inner", "outer"])
@pytest.mark.parametrize("uns_merge", [None, "same", "unique", "first", "only"])
def test_downstream_tools_raise_on_separate_runs(fork_counts, store, layout_1_indices, join, uns_merge):
    runs = [store(subset.copy(), subset.obs["time"]) for subset in (fork_counts[:400], fork_counts[400:])]
    for index in layout_1_indices:
        convert_to_layout_1(runs[index])
    concatenated = ad.concat(runs, join=join, uns_merge=uns_merge)
    for tool in DOWNSTREAM_TOOLS:
        with pytest.raises(InputError, match="separate runs"):
            tool(concatenated)


def test_separate_runs_are_detected_in_small_subset(fork_counts, store):
    runs = [store(subset.copy(), subset.obs["time"]) for subset in (fork_counts[:400], fork_counts[400:])]
    with pytest.raises(InputError, match="separate runs"):
        tl.group_order(ad.concat(runs, uns_merge="first")[390:410], "clusters")


@each_layout
def test_concatenated_subsets_of_one_run_are_accepted(fork, convert_layout):
    expected = tl.group_order(convert_layout(fork), "clusters")
    subsets = [fork[500:], fork[:500][::-1]]
    pd.testing.assert_frame_equal(tl.group_order(ad.concat(subsets, uns_merge="same"), "clusters"), expected)
    with pytest.warns(UserWarning, match="not unique"):
        pd.testing.assert_frame_equal(tl.group_order(ad.concat([fork, fork], uns_merge="same"), "clusters"), expected)
    with pytest.raises(InputError, match="uns_merge='same'"):
        tl.group_order(ad.concat(subsets), "clusters")


@pytest.fixture(scope="module", params=[0, 2], ids=["no counts", "two counts"])
def run_with_empty_cells(request, session_fork_counts):
    adata = session_fork_counts[:400].copy()
    adata.obs["empty"] = adata.obs["left"] & (np.arange(400) % 3 == 0)
    for name in ("spliced", "unspliced"):
        adata.layers[name] = adata.layers[name].toarray() * ~adata.obs[["empty"]].to_numpy()
    adata.layers["spliced"][adata.obs["empty"], : request.param] = 1
    tl.pseudotime(adata, root={"clusters": "Stem"})
    return adata


def assert_empty_cells_excluded(adata):
    np.testing.assert_array_equal(np.isnan(read_result(adata, "pseudotime").mean), adata.obs["empty"])


@each_layout
def test_downstream_tools_exclude_empty_cells(run_with_empty_cells, convert_layout):
    adata = convert_layout(run_with_empty_cells.copy())
    nonempty = adata[~adata.obs["empty"]].copy()
    for tool in TABLE_TOOLS:
        pd.testing.assert_frame_equal(tool(adata), tool(nonempty))
    tl.transition_matrix(adata)
    assert (adata.obsp["pseudotime_transitions"].diagonal() == adata.obs["empty"]).all()


def test_stored_empty_mask_is_used_without_reading_counts(run_with_empty_cells, monkeypatch):
    adata = run_with_empty_cells.copy()
    np.testing.assert_array_equal(adata.obs["pseudotime_empty"], adata.obs["empty"], strict=True)
    monkeypatch.setattr(
        "pseudodiff._results.pseudotime.detect_empty_cells", lambda *_, **__: pytest.fail("the mask was derived again")
    )
    assert_empty_cells_excluded(adata)
    assert_empty_cells_excluded(adata[:, :2])


@pytest.mark.parametrize("join", ["inner", "outer"])
def test_empty_mask_is_derived_for_cells_stored_without_one(run_with_empty_cells, join):
    without_mask = run_with_empty_cells[:200].copy()
    del without_mask.obs["pseudotime_empty"]
    assert_empty_cells_excluded(ad.concat([without_mask, run_with_empty_cells[200:]], join=join, uns_merge="first"))


@each_layout
@pytest.mark.parametrize("run_with_empty_cells", [0], indirect=True)
def test_empty_cells_are_detected_without_counts(run_with_empty_cells, convert_layout):
    adata = convert_layout(run_with_empty_cells.copy())
    assert_empty_cells_excluded(adata[:, :2])
    adata.layers.clear(keep_x=True)
    assert_empty_cells_excluded(adata)
