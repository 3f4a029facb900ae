"""Pseudotime inference from expression-only data, conditioned on root cells, terminal cells or time points."""

import logging

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from scipy.stats import spearmanr

import pseudodiff
from pseudodiff import InputError, Prior


@pytest.fixture(scope="module")
def shared_adata():
    adata = pseudodiff.datasets.simulated(300, 150, unspliced=False)
    adata.obs["day"] = adata.obs["clusters"].cat.codes
    adata.obs["is_root"] = adata.obs["day"] == 0
    return adata


@pytest.fixture
def adata(shared_adata):
    return shared_adata.copy()


def infer_mean_pseudotime(adata, **options):
    pseudodiff.tl.pseudotime(adata, **(options or {"root": "is_root"}))
    return adata.obs["pseudotime_mean"].to_numpy()


@pytest.fixture(scope="module")
def pseudotime_from_counts(shared_adata):
    return infer_mean_pseudotime(shared_adata.copy())


@pytest.mark.parametrize("conditioning", ["root_mask", "root_cell", "terminal", "time_key"])
def test_each_conditioning_recovers_order_without_warning(adata, conditioning, caplog):
    options_by_conditioning = {
        "root_mask": {"root": "is_root"},
        "root_cell": {"root": adata.obs_names[adata.obs["is_root"]][0]},
        "terminal": {"terminal": {"day": adata.obs["day"].max()}},
        "time_key": {"time_key": "day"},
    }
    pseudotime = infer_mean_pseudotime(adata, **options_by_conditioning[conditioning])
    assert spearmanr(pseudotime, adata.obs["true_time"])[0] > 0.9
    evidence = adata.uns["pseudotime"]["evidence"]
    assert evidence["hints"] > 2
    assert evidence["splicing"] == evidence["shape"] == 0
    assert not caplog.records


def test_plate_time_courses_are_ordered_from_one_root_cell():
    prior = Prior.time_courses(time_course=1, plate=1, no_trajectory=0, no_lag=0, islands=0)
    correlations = []
    for seed in range(21):
        adata = pseudodiff.datasets.simulated(200, 500, rng=seed, prior=prior, unspliced=False)
        is_first_day = adata.obs["day"] == adata.obs["day"].min()
        root = adata.obs_names[is_first_day & (adata.X.getnnz(1) > 20)][0]
        pseudotime = infer_mean_pseudotime(adata, root=root)
        correlations.append(spearmanr(pseudotime, adata.obs["true_time"])[0])
    assert np.median(correlations) > 0.85


def normalize_and_log(adata):
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)


def move_counts_to_layer(adata):
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X[::-1].copy()


def store_raw_and_scale(adata):
    normalize_and_log(adata)
    extra_genes = ad.AnnData(adata.X[:, :5], obs=adata.obs)
    adata.raw = ad.concat([adata[:, ::-1], extra_genes], axis=1)
    sc.pp.scale(adata, max_value=10)


@pytest.mark.parametrize(
    ("preprocess", "expected_layer"),
    [(normalize_and_log, "X"), (move_counts_to_layer, "counts"), (store_raw_and_scale, "raw.X")],
)
@pytest.mark.filterwarnings("ignore")
def test_scanpy_preprocessing_preserves_pseudotime(
    adata, pseudotime_from_counts, preprocess, expected_layer, caplog, tmp_path
):
    preprocess(adata)
    with caplog.at_level(logging.INFO, "pseudodiff"):
        np.testing.assert_allclose(infer_mean_pseudotime(adata), pseudotime_from_counts, atol=1e-3)
    assert f"expression alone, from {expected_layer!r}" in caplog.text
    adata.write_h5ad(tmp_path / "saved.h5ad")
    assert "lead" not in pseudodiff.tl.rank_genes(ad.read_h5ad(tmp_path / "saved.h5ad"))


@pytest.mark.filterwarnings("ignore")
def test_downstream_tools_read_raw_after_x_is_scaled(adata):
    infer_mean_pseudotime(adata)
    expected = pseudodiff.tl.rank_genes(adata)["effect_size"]
    store_raw_and_scale(adata)
    actual = pseudodiff.tl.rank_genes(adata)["effect_size"]
    np.testing.assert_allclose(actual[expected.index], expected, atol=1e-3)
    adata.raw = None
    with pytest.raises(InputError, match="scaled after the run"):
        pseudodiff.tl.rank_genes(adata)


@pytest.mark.filterwarnings("ignore")
def test_raw_with_numeric_index_and_duplicate_filtered_genes(adata, pseudotime_from_counts):
    var = {"_index": ["duplicate", "duplicate", *adata.var_names[::-1]]}
    gene_indices = [0, 1, *reversed(range(adata.n_vars))]
    adata.raw = ad.AnnData(adata.X[:, gene_indices], var=var)
    adata.X = adata.X.toarray() - 1
    np.testing.assert_array_equal(infer_mean_pseudotime(adata), pseudotime_from_counts)


def test_explicit_layer_overrides_unspliced_counts(adata, pseudotime_from_counts):
    adata.layers["spliced"] = adata.X[::-1].copy()
    adata.layers["unspliced"] = adata.X.copy()
    for layer_options in ({"layer": "X"}, {"spliced": "X", "unspliced": "X"}):
        actual = infer_mean_pseudotime(adata, root="is_root", **layer_options)
        np.testing.assert_array_equal(actual, pseudotime_from_counts)


def test_missing_conditioning_raises_with_example_call(adata):
    with pytest.raises(InputError, match=r"pseudodiff\.tl\.pseudotime\(adata, root="):
        pseudodiff.tl.pseudotime(adata)
    assert not adata.uns


def test_scaled_values_without_counts_raise(adata):
    adata.X = adata.X.toarray() - 1
    with pytest.raises(InputError, match=r"negative values.*`layer`"):
        infer_mean_pseudotime(adata)


def test_root_prevents_unordered_samples_of_steady_state_cells(caplog):
    prior = Prior.clean(no_trajectory=1.0, nuisance=1.0, gradients=1.0)
    adata = pseudodiff.datasets.simulated(300, 150, prior=prior, unspliced=False)
    infer_mean_pseudotime(adata, root=adata.obs_names[0])
    samples = adata.obsm["pseudotime_samples"]
    pair_sums = samples[:, ::2] + samples[:, 1::2]  # unordered samples are antithetic pairs, which sum to 1
    assert (np.abs(pair_sums - 1).max(0) > 0.1).all()
    assert "root" not in caplog.text


def test_order_is_invariant_to_scale_of_embedding_dimensions(adata):
    components = sc.pp.pca(np.log1p(adata.X.toarray()), n_comps=10)
    adata.obsm["unscaled"] = components
    adata.obsm["whitened"] = components / components.std(0)
    unscaled_pseudotime = infer_mean_pseudotime(adata, root="is_root", use_rep="unscaled")
    whitened_pseudotime = infer_mean_pseudotime(adata, root="is_root", use_rep="whitened")
    assert spearmanr(unscaled_pseudotime, whitened_pseudotime)[0] > 0.99
    assert spearmanr(whitened_pseudotime, adata.obs["true_time"])[0] > 0.85


@pytest.mark.parametrize("time_key", [None, "day"])
def test_training_accepts_expression_only_data(adata, time_key):
    model = pseudodiff.train(adata[:90, :40].copy(), time_key=time_key, steps=2)
    assert np.isfinite([row["validation"] for row in model.history]).all()
    assert model.history[-1]["step"] == 2
