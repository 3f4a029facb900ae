import warnings
from importlib.util import find_spec

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from anndata.acc import A

import pseudodiff
from pseudodiff import InputError
from pseudodiff._input.layers import get_layer_names

pytestmark = pytest.mark.skipif(not find_spec("scvelo"), reason="needs the recipe extra")


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_recipe_scales_selects_and_smooths(simulated):
    raw = simulated.layers["unspliced"].toarray()
    simulated.X = None
    simulated.layers["mature"] = sp.csr_array(simulated.layers.pop("spliced"), dtype=np.int32)
    simulated.layers["nascent"] = sp.csr_array(simulated.layers.pop("unspliced"))
    simulated.var["original_index"] = np.arange(100)
    simulated.var_names = ["gene"] * 100
    filters = list(warnings.filters)
    state = np.random.get_state()[1].copy()
    pseudodiff.pp.recipe(simulated, n_top_genes=30)
    assert warnings.filters == filters
    np.testing.assert_array_equal(np.random.get_state()[1], state)

    assert simulated.shape == (300, 30)
    totals = raw.sum(1, keepdims=True)
    scaled = (raw / totals * np.median(totals))[:, simulated.var["original_index"]]
    np.testing.assert_allclose(simulated.layers["unspliced"].toarray(), scaled, rtol=1e-5)
    np.testing.assert_allclose(simulated.X.toarray(), np.log1p(simulated.layers["spliced"].toarray()), rtol=1e-5)
    adjacency = (simulated.obsp["connectivities"].toarray() > 0) | np.eye(300, dtype=bool)
    np.testing.assert_allclose(simulated.layers["Mu"], adjacency @ scaled / adjacency.sum(1)[:, None], rtol=1e-4)


def test_neighbors_and_moments_match_scanpy_and_scvelo(simulated):
    pseudodiff.pp.recipe(simulated)
    expected = simulated.copy()
    with warnings.catch_warnings():
        import scanpy
        import scvelo

        warnings.simplefilter("ignore")
        scanpy.pp.neighbors(expected, n_neighbors=30, use=A.obsm["X_pca"], rng=0)
        scvelo.pp.moments(expected, n_pcs=None, n_neighbors=None)
    assert simulated.uns["neighbors"]["params"] == expected.uns["neighbors"]["params"]
    for name in ("distances", "connectivities"):
        np.testing.assert_allclose(simulated.obsp[name].toarray(), expected.obsp[name].toarray(), atol=2e-3)
    np.testing.assert_allclose(simulated.layers["Ms"], expected.layers["Ms"], rtol=1e-4)


def test_input_error_leaves_adata_unchanged(simulated, simulated_once):
    with pytest.raises(InputError, match="Lower `min_shared_counts`"):
        pseudodiff.pp.recipe(simulated, min_shared_counts=10**8)
    assert simulated.shape == simulated_once.shape
    assert (simulated_once.X != simulated.X).nnz == 0
    assert list(simulated.obs) == list(simulated_once.obs)


def test_recipe_runs_above_scanpy_exact_search_limit():
    adata = pseudodiff.datasets.simulated(8200, 40)
    pseudodiff.pp.recipe(adata)
    assert adata.layers["Ms"].shape == adata.shape and adata.obsp["distances"].nnz >= 29 * 8200


def test_recipe_restores_torch_thread_count(simulated, monkeypatch):
    """The patch imitates numba, which changes the thread count once per process when scanpy first starts it."""
    n_threads = torch.get_num_threads()
    with warnings.catch_warnings():
        import scanpy
    pca = scanpy.pp.pca
    monkeypatch.setattr(scanpy.pp, "pca", lambda *a, **k: (pca(*a, **k), torch.set_num_threads(n_threads + 1)))
    pseudodiff.pp.recipe(simulated)
    assert torch.get_num_threads() == n_threads


def test_pca_fitted_to_subsample_projects_all_cells(simulated, monkeypatch):
    exact = pseudodiff.pp.recipe(simulated, copy=True).obsm["X_pca"][:, 0]
    monkeypatch.setattr("pseudodiff.pp._recipe.MAX_PCA_CELLS", 150)
    pseudodiff.pp.recipe(simulated)
    log_expression = simulated.X.toarray()
    np.testing.assert_allclose(
        simulated.obsm["X_pca"], (log_expression - log_expression.mean(0)) @ simulated.varm["PCs"], atol=1e-3
    )
    assert abs(np.corrcoef(exact, simulated.obsm["X_pca"][:, 0])[0, 1]) > 0.99  # a component's sign is arbitrary


def test_expression_only_input_runs_scanpy_steps_and_keeps_counts(simulated):
    counts = simulated.to_df()
    simulated.layers.clear(keep_x=True)
    pseudodiff.pp.recipe(simulated, n_top_genes=30)
    assert get_layer_names(simulated) == ["counts"] and {"X_pca", "connectivities"} <= {
        *simulated.obsm,
        *simulated.obsp,
    }
    np.testing.assert_array_equal(simulated.to_df("counts"), counts[simulated.var_names])
    totals = counts.sum(axis=1)
    log_expression = np.log1p(counts.div(totals, axis=0) * totals.median())
    np.testing.assert_allclose(simulated.to_df(), log_expression[simulated.var_names], rtol=1e-5)


def test_layer_option_preprocesses_only_that_layer(simulated):
    original_unspliced = simulated.to_df("unspliced")
    pseudodiff.pp.recipe(simulated, layer="spliced")
    assert set(get_layer_names(simulated)) == {"spliced", "unspliced"}
    assert simulated.to_df("unspliced").equals(original_unspliced[simulated.var_names])
