import numpy as np
import pytest
import scipy.sparse as sp
from anndata import AnnData
from scipy.spatial.distance import cdist

from pseudodiff import tl
from pseudodiff._expression.components import compute_principal_components
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.coordinates import compute_cell_coordinates
from pseudodiff._expression.moments import compute_moments
from pseudodiff._expression.neighbors import get_neighbor_graph
from pseudodiff._input.layers import resolve_layers
from pseudodiff._preprocessing.graph import build_knn_graph
from pseudodiff._preprocessing.kmeans import cluster_points
from pseudodiff._preprocessing.neighbors import find_nearest_neighbors
from pseudodiff._results.pseudotime import read_result
from pseudodiff._stats.products import multiply_sparse_dense


def build_exact_graph(points, k):
    is_neighbor = cdist(points, points).argsort(1).argsort(1) < k
    return (is_neighbor | is_neighbor.T) & ~np.eye(len(points), dtype=bool)


def test_knn_graph_matches_brute_force():
    points = np.random.default_rng(0).normal(size=(600, 5))
    assert ((build_knn_graph(points).toarray() > 0) == build_exact_graph(points, 20)).all()


def test_approximate_search_has_high_recall(monkeypatch):
    monkeypatch.setattr("pseudodiff._preprocessing.neighbors.MAX_CANDIDATES", 900)
    points = np.random.default_rng(0).normal(size=(1500, 30)) / np.arange(1, 31)
    assert (build_knn_graph(points).toarray() > 0)[build_exact_graph(points, 30)].mean() > 0.7


@pytest.mark.parametrize("dims", [1, 4])
def test_self_is_first_among_duplicates_and_distances_are_exact(dims):
    points = np.tile(np.random.default_rng(0).normal(size=(250, dims)), (2, 1))
    indices, distances = find_nearest_neighbors(points, 8)
    assert (indices[:, 0] == np.arange(500)).all()
    np.testing.assert_allclose(distances, np.sort(cdist(points, points))[:, :8], atol=1e-3)


def test_sparse_dense_product_matches_dense_product():
    weights = sp.random(40, 30, 0.03, "csr", random_state=0)
    values = np.random.default_rng(0).random((5, 30)).T
    np.testing.assert_allclose(multiply_sparse_dense(weights, values), weights.toarray() @ values, rtol=1e-5)


def test_moments_use_stored_graph_with_self_loops(fork_counts):
    edges = build_exact_graph(fork_counts.obsm["X_umap"], 15)
    fork_counts.obsp["connectivities"] = sp.csr_matrix(edges * 0.3)
    adjacency = edges | np.eye(fork_counts.n_obs, dtype=bool)
    moments = compute_moments(fork_counts, np.array([2, 0]), ExpressionConfig(resolve_layers(fork_counts)))
    for values, name in zip(moments, ("spliced", "unspliced"), strict=True):
        counts = fork_counts.layers[name].toarray()
        scaled = counts / counts.sum(1, keepdims=True) * np.median(counts.sum(1))
        np.testing.assert_allclose(values, adjacency @ scaled[:, [2, 0]] / adjacency.sum(1, keepdims=True), rtol=1e-4)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array, sp.csc_matrix])
def test_stored_moments_apply_only_to_conventional_layers(fork_counts, storage):
    moments = np.random.default_rng(0).random(fork_counts.shape)
    fork_counts.layers["Ms"] = storage(moments)
    fork_counts.layers["Mu"] = storage(2 * moments)
    fork_counts.layers["old"] = fork_counts.layers["spliced"]
    genes = np.array([3, 1])
    np.testing.assert_allclose(
        compute_moments(fork_counts, genes, ExpressionConfig(resolve_layers(fork_counts)))[1],
        2 * moments[:, genes],
        rtol=1e-6,
    )
    assert (
        compute_moments(fork_counts, genes, ExpressionConfig(resolve_layers(fork_counts, spliced="old")))[0].mean() > 5
    )


def test_the_graph_uses_the_unspliced_layer_and_rare_genes():
    rng = np.random.default_rng(0)
    cell_type = np.arange(600) % 3
    noisy = rng.poisson(rng.gamma(2, 5, (600, 200)))
    markers = rng.poisson(0.02 + 0.6 * (cell_type[:, None] == np.arange(60) % 3))
    layers = {"spliced": np.c_[noisy, 0 * markers], "unspliced": np.c_[0 * noisy, markers]}
    adata = AnnData(shape=(600, 260), layers=layers)
    cells, neighbors = get_neighbor_graph(adata, ExpressionConfig(resolve_layers(adata)), np.arange(600)).nonzero()
    assert (cell_type[cells] == cell_type[neighbors]).mean() > 0.8


def test_stratified_pca_fit_separates_rare_group(monkeypatch):
    monkeypatch.setattr("pseudodiff._expression.components.MAX_CONTEXT_CELLS", 200)
    rng = np.random.default_rng(0)
    is_rare = np.arange(4000) < 20
    counts = rng.poisson(2 + 8 * (is_rare[:, None] & (np.arange(600) < 15)))
    adata = AnnData(counts.astype(np.float32))

    def compute_neighbor_purity(group):
        points = compute_cell_coordinates(adata, ExpressionConfig(resolve_layers(adata)), np.arange(4000), group)
        return is_rare[cdist(points[is_rare], points).argsort(1)[:, 1:6]].mean()

    assert compute_neighbor_purity(None) < 0.5 and compute_neighbor_purity(is_rare.astype(int)) > 0.9


def test_graph_is_rebuilt_after_subsampling(fork_counts):
    fork_counts.obsp["connectivities"] = sp.csr_matrix(build_exact_graph(fork_counts.obsm["X_umap"], 15).astype(float))
    subset = fork_counts[::6]
    rebuilt = get_neighbor_graph(subset, ExpressionConfig(resolve_layers(subset)), np.arange(subset.n_obs))
    cells, neighbors = rebuilt.nonzero()
    time = subset.obs["time"].to_numpy()
    assert np.bincount(cells).min() >= 9 and np.abs(time[cells] - time[neighbors]).mean() < 0.05


@pytest.mark.parametrize(("n_points", "n_expected"), [(500, 8), (5, 4)])
def test_search_without_self_matches_brute_force(n_points, n_expected):
    points = np.random.default_rng(0).normal(size=(n_points, 4))
    indices, _ = find_nearest_neighbors(points, 8, include_self=False)
    np.testing.assert_array_equal(indices, cdist(points, points).argsort(1)[:, 1 : n_expected + 1])


def test_kmeans_recovers_separated_clusters_of_unequal_size():
    rng = np.random.default_rng(0)
    expected = np.repeat(np.arange(3), [300, 50, 5])
    points = 100 * np.eye(3)[expected] + rng.normal(size=(len(expected), 3))
    actual = cluster_points(points, 3, rng)
    np.testing.assert_array_equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.fixture(scope="module")
def inferred(simulated_once):
    return tl.pseudotime(simulated_once, n_samples=10, copy=True)


def compute_run_components(adata):
    config = ExpressionConfig.from_result(adata, read_result(adata, "pseudotime"))
    return compute_principal_components(adata, config, np.arange(adata.n_obs), None)


def test_stored_projection_is_invariant_to_cell_subset_and_gene_order(inferred):
    subset = inferred[::3, ::-1].copy()
    np.testing.assert_allclose(compute_run_components(subset), compute_run_components(inferred)[::3], atol=1e-3)


def test_projection_is_refitted_if_its_genes_are_missing(inferred):
    subset = inferred[:, :60].copy()
    actual = compute_run_components(subset)
    del subset.uns["pseudotime"]["atlas"]
    np.testing.assert_array_equal(actual, compute_run_components(subset))
