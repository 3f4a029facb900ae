"""Reference mapping with `tl.ingest`."""

import anndata as ad
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.stats import spearmanr

import pseudodiff
from pseudodiff import InputError, Prior, tl

LAYERS = ("spliced", "unspliced")
N_REFERENCE_CELLS = 400


@pytest.fixture(scope="module")
def all_cells():
    return pseudodiff.datasets.simulated(800, 200, rng=2, prior=Prior.clean(depth=(4, 4)))


@pytest.fixture(scope="module")
def reference(all_cells):
    return tl.pseudotime(all_cells[:N_REFERENCE_CELLS].copy(), copy=True)


@pytest.fixture
def query(all_cells):
    return all_cells[N_REFERENCE_CELLS:].copy()


@pytest.fixture(scope="module")
def expected_mean(all_cells, reference):
    return map_query(all_cells[N_REFERENCE_CELLS:].copy(), reference)


def map_query(query, reference):
    """Run `tl.ingest` in place, and return the query's mean pseudotime."""
    tl.ingest(query, reference)
    return query.obs["pseudotime_mean"].to_numpy()


def count_bytes(value):
    return sum(map(count_bytes, value.values())) if isinstance(value, dict) else np.asarray(value).nbytes


def test_mapping_reference_cells_reproduces_their_pseudotime(reference):
    mapped_mean = map_query(ad.AnnData(layers=dict(reference.layers), var=reference.var), reference)
    assert np.median(np.abs(mapped_mean - reference.obs["pseudotime_mean"])) < 0.005


def test_held_out_cells_match_true_pseudotime_with_low_novelty(query, reference):
    original = reference.copy()
    assert spearmanr(map_query(query, reference), query.obs["true_time"])[0] > 0.97
    assert (query.obs["pseudotime_novelty"] > 0.5).mean() < 0.05
    assert reference.obs.equals(original.obs)
    np.testing.assert_equal(reference.uns["pseudotime"], original.uns["pseudotime"])


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
@pytest.mark.filterwarnings("ignore")
def test_mapping_needs_no_reference_counts_or_checkpoint(
    query, reference, expected_mean, file_format, tmp_path, monkeypatch
):
    subset = reference[:5]
    minimal_reference = ad.AnnData(obs=subset.obs, obsm=dict(subset.obsm), uns=dict(subset.uns))
    path = tmp_path / f"reference.{file_format}"
    getattr(minimal_reference, f"write_{file_format}")(path)
    monkeypatch.setattr(pseudodiff.Model, "load", None)
    monkeypatch.setattr("pseudodiff._models.model._load_pretrained", None)
    restored = getattr(ad, f"read_{file_format}")(path)
    np.testing.assert_array_equal(map_query(query, restored), expected_mean)


def test_reference_model_is_under_2_mb_at_maximum_size():
    adata = pseudodiff.datasets.simulated(200, 2100, prior=Prior.clean(depth=(8, 8)))
    tl.pseudotime(adata, n_samples=4000)
    remaining_sample_bytes = 64 * 2 * (10_000 - 4000)  # 64 landmarks in float16, up to the maximum `n_samples`
    assert count_bytes(adata.uns["pseudotime"]["atlas"]) + remaining_sample_bytes < 2e6


def test_gene_matching_ignores_order_and_case(query, reference, expected_mean):
    query = query[:, ::-1].copy()
    query.var_names = query.var_names.str.upper()
    np.testing.assert_allclose(map_query(query, reference), expected_mean, atol=1e-3)


def downsample_with_batch_effect(adata):
    rng = np.random.default_rng(0)
    capture_probability = np.minimum(0.5 * rng.lognormal(0, 0.3, adata.n_vars), 1)
    layers = {name: rng.binomial(adata.layers[name].toarray().astype(int), capture_probability) for name in LAYERS}
    return ad.AnnData(layers=layers, var=adata.var)


def drop_genes(adata):
    return adata[:, 40:].copy()


def zero_fill_genes(adata):
    return ad.concat([adata[:0], adata[:, 40:]], join="outer")


def convert_to_log_tpm(adata):
    counts = adata.layers["spliced"].toarray()
    return ad.AnnData(np.log1p(1e6 * counts / counts.sum(1)[:, None]), var=adata.var, obs=adata.obs[[]])


def convert_to_dask(adata):
    return ad.AnnData(layers={name: da.from_array(adata.layers[name].toarray(), 150) for name in LAYERS}, var=adata.var)


@pytest.mark.parametrize(
    "transform", [downsample_with_batch_effect, drop_genes, zero_fill_genes, convert_to_log_tpm, convert_to_dask]
)
def test_mapping_is_robust_to_query_transformation(query, reference, expected_mean, transform):
    transformed = transform(query)
    assert np.abs(map_query(transformed, reference) - expected_mean).mean() < 0.03
    assert (transformed.obs["pseudotime_novelty"] > 0.5).mean() < 0.05


@pytest.mark.parametrize("subset", ["Stage 1", "Stage 3", "Stage 5", "single cell"])
def test_query_subset_gets_same_pseudotime(query, reference, expected_mean, subset):
    mask = np.arange(query.n_obs) == 7 if subset == "single cell" else (query.obs["clusters"] == subset).to_numpy()
    assert np.abs(map_query(query[mask].copy(), reference) - expected_mean[mask]).mean() < 0.015


def test_unseen_cell_type_has_high_novelty_and_variance(query, reference):
    is_unseen_type = np.arange(query.n_obs) < 40
    for name in LAYERS:
        counts = query.layers[name].toarray()
        counts[is_unseen_type, :12] = 8 * counts[is_unseen_type, :12] + 10
        query.layers[name] = sp.csr_matrix(counts)
    tl.ingest(query, reference)
    is_novel = query.obs["pseudotime_novelty"] > 0.5
    assert is_novel[is_unseen_type].mean() > 0.9
    assert is_novel[~is_unseen_type].mean() < 0.05
    assert query.obs["pseudotime_var"][is_unseen_type].median() > 0.03


def test_empty_query_cells_are_stored_in_mask(query, reference):
    is_empty = np.arange(query.n_obs) % 50 == 0
    for name in LAYERS:
        query.layers[name] = query.layers[name].toarray() * ~is_empty[:, None]
    tl.ingest(query, reference)
    np.testing.assert_array_equal(query.obs["pseudotime_empty"], is_empty)


def test_invalid_input_raises_and_leaves_query_unchanged(query, reference):
    without_model = reference.copy()
    del without_model.uns["pseudotime"]["atlas"]
    for adata, adata_ref, message in (
        (query[:, :15].copy(), reference, r"have 1\d of the \d+ genes"),
        (query, without_model, "stored no reference model.*again"),
        (query, query, "reference has no pseudotime"),
    ):
        with pytest.raises(InputError, match=message):
            tl.ingest(adata, adata_ref)
        assert not adata.uns
        assert "pseudotime_mean" not in adata.obs


def test_genes_are_matched_by_id_or_symbol(query, reference, expected_mean):
    symbols = query.var_names
    ids = np.array([f"ENSMUSG{index:011d}" for index in range(query.n_vars)], object)
    reference = reference.copy()
    reference.var["gene_ids"] = ids + ".3"
    query.var_names = "GRCm39_" + ids
    np.testing.assert_array_equal(map_query(query, reference), expected_mean)

    query.var_names = np.arange(query.n_vars).astype(str)
    query.var["alias"] = symbols
    tl.ingest(query, reference, gene_symbols="alias")
    np.testing.assert_array_equal(query.obs["pseudotime_mean"], expected_mean)


def simulate_noisy_path(n_cells, n_genes):
    """Counts with a weak trend in every gene, so that root labels and overfitting both affect the readout."""
    rng = np.random.default_rng(0)
    time = rng.random(n_cells)
    rate = np.exp(rng.normal(-0.5, 1, n_genes) + np.outer(time - 0.5, rng.normal(0, 0.35, n_genes)))
    return ad.AnnData(sp.csr_matrix(rng.poisson(rate), dtype=np.float32), obs={"is_root": time < 0.2})


@pytest.mark.parametrize(("n_reference_cells", "n_genes"), [(1500, 100), (150, 1500)])
def test_held_out_cells_have_reference_density(n_reference_cells, n_genes):
    adata = simulate_noisy_path(2 * n_reference_cells, n_genes)
    reference = tl.pseudotime(adata[:n_reference_cells].copy(), root="is_root", copy=True)
    query = tl.ingest(adata[n_reference_cells:].copy(), reference, copy=True)
    reference_samples = reference.obsm["pseudotime_samples"]
    edges = np.quantile(reference_samples, [0.1, 0.9])
    tail_fractions = np.bincount(np.digitize(query.obsm["pseudotime_samples"].ravel(), edges)) / reference_samples.size
    np.testing.assert_allclose(tail_fractions[[0, 2]], 0.1, atol=2.5 * np.sqrt(2 * 0.09 / n_reference_cells))


def test_unrelated_tissue_is_novel(reference, caplog):
    """The query has the reference's abundance in half of the genes, and is too shallow for tests of single cells."""
    rng = np.random.default_rng(0)
    layers = {}
    gene_order = np.arange(reference.n_vars)
    gene_order[::2] = rng.permutation(gene_order[::2])
    for name in LAYERS:
        mean_counts = np.ravel(reference.layers[name].mean(0))[gene_order]
        layers[name] = rng.poisson(0.2 * mean_counts, (300, reference.n_vars))
    query = tl.ingest(ad.AnnData(layers=layers, var=reference.var), reference, copy=True)
    assert (query.obs["pseudotime_novelty"] > 0.5).all()
    assert sum("another tissue" in message for message in caplog.messages) == 1


def test_blood_stem_cells_are_novel_in_pancreas(shared_data):
    reference = ad.read_h5ad(shared_data / "pancreas.h5ad")[::4].copy()
    query = ad.read_h5ad(shared_data / "expression" / "hsc_old_kowalczyk.h5ad")
    tl.pseudotime(reference, layer="X", root={"clusters": "Ductal"})
    tl.ingest(query, reference)
    assert (query.obs["pseudotime_novelty"] > 0.5).mean() > 0.9
