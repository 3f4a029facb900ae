"""Writing and reading the slots of joint and per-gene results."""

import anndata as ad
import numpy as np
import pytest
from assertions import assert_adata_equal

import pseudodiff
from pseudodiff import InputError
from pseudodiff._results.gene_pseudotime import read_gene_result, write_gene_result
from pseudodiff._results.pseudotime import read_result


def write_random_gene_result(adata, gene_names, seed=0, n_samples=10):
    """Store uniform samples [genes, cells, samples] as a per-gene result, and return them."""
    samples = np.random.default_rng(seed).random((len(gene_names), adata.n_obs, n_samples))
    write_gene_result(
        adata,
        "pseudotime",
        gene_names,
        samples,
        confidence=np.ones(len(gene_names)),
        params={"spliced": ["spliced"], "unspliced": ["unspliced"]},
        model_name="test",
        model_hash="0",
    )
    return samples


@pytest.mark.parametrize(("n_reversed", "confidence"), [(0, 1), (4, 0.9), (5, 0.875), (20, 0.5), (30, 0.25)])
def test_mean_and_variance_match_samples(fork_counts, store, n_reversed, confidence, caplog):
    store(fork_counts, fork_counts.obs["time"], n_reversed=n_reversed)
    samples = fork_counts.obsm["pseudotime_samples"]
    summary = fork_counts.uns["pseudotime"]
    is_dominant_mode = np.arange(40) >= n_reversed
    expected_mean = samples[:, is_dominant_mode].mean(1)
    retained_samples = samples[:, is_dominant_mode] if confidence >= 0.9 else samples
    expected_variance = ((retained_samples.T - expected_mean) ** 2).mean(0)
    assert (samples.min(0) == 0).all()
    assert (samples.max(0) == 1).all()
    assert (summary["leading"] == is_dominant_mode).all()
    assert summary["direction_confidence"] == confidence
    np.testing.assert_allclose(fork_counts.obs["pseudotime_mean"], expected_mean, atol=1e-6)
    np.testing.assert_allclose(fork_counts.obs["pseudotime_var"], expected_variance, rtol=1e-3)
    assert ("is uncertain" in caplog.text) == (confidence < 0.9)


def test_rerun_deletes_only_its_derived_slots(fork, store):
    store(fork, fork.obs["time"], key="other")
    pseudodiff.tl.velocity(fork, key="other")
    write_random_gene_result(fork, ["rise"])
    expected = fork.copy()
    pseudodiff.tl.velocity(fork)
    pseudodiff.tl.transition_matrix(fork)
    fork.obsm["pseudotime_velocity_umap"] = fork.obsm["X_umap"]
    fork.uns["pseudotime_velocity_graph"] = 1
    fork.obsm["pseudotime_fates"] = fork.obsm["X_umap"]
    fork.obs["pseudotime_terminal_states"] = "a"
    store(fork, fork.obs["time"])
    assert_adata_equal(fork, expected)


def test_writing_to_view_does_not_modify_parent(fork, store):
    pseudodiff.tl.velocity(fork)
    original = fork.copy()
    view = fork[:100]
    with pytest.warns(ad.ImplicitModificationWarning):
        store(view, -view.obs["time"], n_reversed=3)
    assert_adata_equal(fork, original)
    assert fork.uns["pseudotime"]["leading"].all()
    assert "pseudotime_velocity" not in view.layers


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_results_round_trip_through_file(fork, tmp_path, file_format):
    pytest.importorskip("cellrank")
    pseudodiff.tl.lineages(fork, "clusters")
    write_random_gene_result(fork, ["a/b", "rise"])
    path = tmp_path / f"cells.{file_format}"
    getattr(fork, f"write_{file_format}")(path)
    restored = getattr(ad, f"read_{file_format}")(path)
    assert pseudodiff.get.fates(restored).equals(pseudodiff.get.fates(fork))
    assert pseudodiff.get.gene_pseudotime(restored).equals(pseudodiff.get.gene_pseudotime(fork))
    assert pseudodiff.tl.rank_genes(restored).equals(pseudodiff.tl.rank_genes(fork))


def test_newer_layout_version_raises(fork):
    fork.uns["pseudotime"]["version"] += 1
    with pytest.raises(InputError, match="newer"):
        read_result(fork, "pseudotime")


def test_gene_results_accumulate_and_are_subset_with_cells(fork_counts):
    first_samples = write_random_gene_result(fork_counts, ["rise", "fall"])
    second_samples = write_random_gene_result(fork_counts, ["rise", "dip"], seed=1, n_samples=2)
    subset = fork_counts[5:50, 20:]
    mean = pseudodiff.get.gene_pseudotime(subset)
    variance = pseudodiff.get.gene_pseudotime(subset, "var")
    stored_samples = read_gene_result(subset, "pseudotime").samples
    assert list(mean) == ["fall", "rise", "dip"]
    assert mean.index.equals(subset.obs_names)
    np.testing.assert_allclose(mean["fall"], first_samples[1, 5:50].mean(1), rtol=1e-5)
    np.testing.assert_allclose(variance["rise"], second_samples[0, 5:50].var(1), rtol=1e-5)
    np.testing.assert_allclose(stored_samples[:, 0], first_samples[1, 5:50, :4], rtol=1e-5)


def test_per_gene_phase_portrait_is_colored_by_gene_pseudotime(fork_counts):
    samples = write_random_gene_result(fork_counts, ["rise", "fall"], n_samples=3)
    axes = pseudodiff.pl.phase_uncertainty(
        fork_counts, ["fall"], per_gene=True, zoom=True, color_map="gray", show=False
    )
    gray_levels = axes.collections[0].get_facecolors()[:, 0]
    np.testing.assert_allclose(np.sort(gray_levels), np.sort(samples[1].mean(1)), atol=0.01)
    with pytest.raises(InputError, match=r"tl\.gene_pseudotime"):
        pseudodiff.pl.phase_uncertainty(fork_counts, "dip", per_gene=True)


def test_dominant_mode_mask_is_stored_for_maximum_n_samples(fork_counts, store):
    adata = fork_counts[:50].copy()
    store(adata, adata.obs["time"], n_samples=10_000, n_reversed=3000)
    np.testing.assert_array_equal(adata.uns["pseudotime"]["leading"], np.arange(10_000) >= 3000)
