"""Inference on concatenated samples, some of which lack genes or unspliced counts."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.stats import spearmanr

import pseudodiff
from pseudodiff._input.unmeasured import find_unmeasured_genes


@pytest.fixture(scope="module")
def complete_adata():
    return pseudodiff.datasets.simulated(500, 200, rng=1)


def simulate_outer_join(adata, is_second_sample, is_unmeasured):
    """Split `adata` into two samples, drop genes from the second, and concatenate them by an outer join."""
    samples = {"a": adata[~is_second_sample].copy(), "b": adata[is_second_sample, ~is_unmeasured].copy()}
    return ad.concat(samples, join="outer", label="sample")[adata.obs_names, adata.var_names].copy()


@pytest.mark.parametrize("sample_fraction", [0.05, 0.5, 0.9])
@pytest.mark.parametrize("split_by_pseudotime", [False, True])
def test_unmeasured_genes_are_detected(complete_adata, sample_fraction, split_by_pseudotime):
    rng = np.random.default_rng(0)
    sort_key = complete_adata.obs["true_time"].to_numpy() if split_by_pseudotime else rng.random(500)
    rank = sort_key.argsort().argsort()
    is_unmeasured = rng.random(200) < 0.2
    adata = simulate_outer_join(complete_adata, rank < sample_fraction * 500, is_unmeasured)
    is_flagged = find_unmeasured_genes(sp.csr_matrix(adata.X))
    assert is_flagged[is_unmeasured].mean() > 0.75
    assert is_flagged[~is_unmeasured].mean() < 0.03


def test_different_unmeasured_genes_are_detected_in_each_sample(complete_adata):
    counts = complete_adata.X.toarray()
    sample_index = np.arange(500) % 4
    gene_block = np.arange(200) % 16  # sample i lacks the genes of block i
    counts[sample_index[:, None] == gene_block] = 0
    np.testing.assert_array_equal(find_unmeasured_genes(sp.csr_matrix(counts)), gene_block < 4)


@pytest.mark.parametrize("name", ["pancreas", "dentate", "null_blood", "dyngen", "expression/embryo_yan"])
def test_cell_type_specific_genes_are_not_flagged(shared_data, name):
    adata = ad.read_h5ad(shared_data / f"{name}.h5ad")
    counts = sp.csr_matrix(adata.layers.get("spliced", adata.X), dtype=np.float32).toarray()
    if name == "pancreas":
        counts[np.ix_(adata.obs["clusters"] == "Ductal", adata.var_names.isin(["Ins1", "Ins2", "Gcg", "Chga"]))] = 0
    assert not find_unmeasured_genes(sp.csr_matrix(counts)).any()


@pytest.mark.parametrize("batch_key", [None, "sample"])
@pytest.mark.parametrize("missing_data", ["genes", "unspliced"])
def test_pseudotime_of_joined_samples_matches_complete_data(complete_adata, missing_data, batch_key):
    is_second_sample = np.arange(500) % 4 == 0
    adata = simulate_outer_join(complete_adata, is_second_sample, (np.arange(200) % 5 == 0) & (missing_data == "genes"))
    if missing_data == "unspliced":
        adata.layers["unspliced"] = sp.diags(1.0 * ~is_second_sample) @ adata.layers["unspliced"]
    expected = pseudodiff.tl.pseudotime(complete_adata, copy=True).obs["pseudotime_mean"]
    pseudodiff.tl.pseudotime(adata, batch_key=batch_key)
    assert len(pseudodiff.tl.rank_genes(adata)) == pytest.approx(160 if missing_data == "genes" else 200, abs=3)
    assert spearmanr(adata.obs["pseudotime_mean"], expected)[0] > 0.985
    deviation = adata.obs["pseudotime_mean"] - expected
    assert abs(deviation[is_second_sample].mean() - deviation[~is_second_sample].mean()) < 0.015
