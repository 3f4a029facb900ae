"""Velocity estimates and transition matrices."""

import numpy as np
import pytest
import scipy.sparse as sp

import pseudodiff
from pseudodiff._preprocessing.graph import build_knn_graph

LEFT_LINEAGE = "Mono/Macro"
RIGHT_LINEAGE = "$a_b$, late"


def test_velocity_matches_true_slope_on_each_lineage(fork):
    pseudotime = fork.obs["time"].to_numpy()
    is_left = fork.obs["left"].to_numpy()
    pseudodiff.tl.velocity(fork)
    velocity = fork.to_df("pseudotime_velocity")
    is_late = (pseudotime > 0.65) & (pseudotime < 0.9)
    assert velocity["rise"][(pseudotime > 0.1) & (pseudotime < 0.9)].median() == pytest.approx(40, rel=0.3)
    assert velocity["left_0"][is_late & is_left].median() == pytest.approx(80, rel=0.3)
    assert abs(velocity["left_0"][is_late & ~is_left].median()) < 8
    assert velocity["pulse"][abs(pseudotime - 0.3) < 0.05].min() > 0
    assert velocity["pulse"][abs(pseudotime - 0.5) < 0.05].max() < 0


@pytest.mark.parametrize("storage", [None, np.asarray, sp.csc_matrix])
def test_velocity_does_not_depend_on_chunk_size(fork, monkeypatch, storage):
    if storage:
        for name in ("Ms", "Mu"):
            fork.layers[name] = storage(fork.layers["spliced"].toarray())
    pseudodiff.tl.velocity(fork)
    expected = fork.layers["pseudotime_velocity"]
    monkeypatch.setattr("pseudodiff._stats.velocity._CELL_CHUNK_SIZE", 250)
    monkeypatch.setattr("pseudodiff._stats.velocity.COLUMN_CHUNK_SIZE", 50)
    pseudodiff.tl.velocity(fork)
    np.testing.assert_allclose(fork.layers["pseudotime_velocity"], expected, atol=1e-3)


def test_velocity_shrinks_when_direction_is_uncertain(fork, store):
    median_velocities = []
    for n_reversed in (0, 15):
        pseudodiff.tl.velocity(store(fork, fork.obs["time"], n_reversed=n_reversed))
        median_velocities.append(fork.to_df("pseudotime_velocity")["rise"].median())
    assert median_velocities[1] / median_velocities[0] == pytest.approx(0.25, abs=0.05)


def test_scvelo_and_cellrank_accept_results_and_rerun_clears_scvelo_cache(fork, store):
    scv = pytest.importorskip("scvelo")
    cellrank = pytest.importorskip("cellrank")
    adata = fork[:200].copy()
    vkey = "pseudotime_velocity"
    pairwise_distances = np.linalg.norm(adata.obsm["X_umap"][:, None] - adata.obsm["X_umap"], axis=2)
    distances = sp.csr_matrix(pairwise_distances * (pairwise_distances.argsort(1).argsort(1) < 15))
    adata.obsp.update(distances=distances, connectivities=((distances + distances.T) > 0).astype(float))
    adata.uns["neighbors"] = {"params": {"n_neighbors": 15}, "connectivities_key": "connectivities"}
    adata.X = adata.layers["spliced"]
    adata.layers["Ms"] = adata.layers["spliced"].toarray()
    for sign in (1, -1):
        pseudodiff.tl.velocity(store(adata, sign * adata.obs["time"]))
        scv.tl.velocity_graph(adata, vkey=vkey, n_jobs=1, show_progress_bar=False)
        scv.tl.velocity_embedding(adata, basis="umap", vkey=vkey, autoscale=False)
        assert np.mean(sign * adata.obsm[f"{vkey}_umap"][:, 0] > 0) > 0.8
    pseudodiff.tl.transition_matrix(adata)
    kernel = cellrank.kernels.PrecomputedKernel(adata, obsp_key="pseudotime_transitions")
    assert np.mean(kernel.transition_matrix @ adata.obs["time"] < adata.obs["time"]) > 0.9
    pseudodiff.tl.velocity(adata)
    assert f"{vkey}_umap" not in adata.obsm
    assert f"{vkey}_graph" not in adata.uns


def test_transitions_weight_edges_by_forward_probability(fork, store):
    adata = store(fork[:60].copy(), fork.obs["time"][:60], noise=0.1)
    weights = np.random.default_rng(0).random((60, 60)) * (1 - np.eye(60))
    adata.obsp["connectivities"] = sp.csr_matrix(weights)
    pseudodiff.tl.transition_matrix(adata)
    samples = adata.obsm["pseudotime_samples"]
    expected = weights * ((samples[None] > samples[:, None]).sum(2) + 0.5)
    actual = adata.obsp["pseudotime_transitions"].toarray()
    np.testing.assert_allclose(actual, expected / expected.sum(1, keepdims=True), rtol=1e-5)


def test_edges_between_lineages_are_removed_after_tree_inference(fork):
    """The graph has spurious edges between the two branches, as when two terminal states have similar expression."""
    adata = fork[fork.obs["left"] | (fork.obs["time"] < 0.8)].copy()
    pseudotime = adata.obs["time"].to_numpy()
    group = adata.obs["clusters"].to_numpy()
    graph = build_knn_graph(adata.obsm["X_umap"]).tolil()
    short_branch = np.flatnonzero((group == RIGHT_LINEAGE) & (pseudotime > 0.7))
    long_branch = np.flatnonzero((group == LEFT_LINEAGE) & (pseudotime > 0.95))
    graph[np.ix_(short_branch, long_branch)] = 1
    graph[np.ix_(long_branch, short_branch)] = 1
    adata.obsp["connectivities"] = graph.tocsr()
    pseudodiff.tl.velocity(adata)
    velocity_before = adata.to_df("pseudotime_velocity")["left_0"].iloc[short_branch].median()
    pseudodiff.tl.lineages(adata, "clusters")
    velocity_after = adata.to_df("pseudotime_velocity")["left_0"].iloc[short_branch].median()
    assert abs(velocity_before) > 40
    assert abs(velocity_after) < 10
    lineage_transitions = adata.obsp["pseudotime_transitions"]
    pseudodiff.tl.transition_matrix(adata)
    assert (lineage_transitions != adata.obsp["pseudotime_transitions"]).nnz == 0
    assert lineage_transitions[short_branch][:, long_branch].nnz == 0
