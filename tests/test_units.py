import anndata as ad
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_matrix

from pseudodiff._input.storage import to_csr
from pseudodiff._preprocessing.gene_selection import compute_excess_variance, select_variable_genes
from pseudodiff._preprocessing.sparse import CSRArrays
from pseudodiff._preprocessing.units import fit_count_scale


def draw_counts(seed, depth, shape=(80, 200)):
    rng = np.random.default_rng(seed)
    return rng.poisson(depth * rng.lognormal(0, 0.7, shape[1]) * rng.lognormal(0, 0.3, (shape[0], 1)))


def recover_counts(values):
    matrix = to_csr(values)
    fit_count_scale(matrix).to_counts(matrix)
    return matrix.toarray()


def scale_to_total(counts, total):
    return counts.astype(np.float32) / counts.sum(1, keepdims=True).astype(np.float32) * np.float32(total)


def split_multimapping_reads(counts):
    return counts * np.random.default_rng(0).uniform(0.5, 1, counts.shape)


def average_neighbors(counts):
    return np.mean([np.roll(scale_to_total(counts, 1000), shift, 0) for shift in range(15)], axis=0)


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.integers(0, 1000), st.sampled_from([0.3, 2, 15]), st.sampled_from([1, 777.7, 1e4, 1e6]))
def test_counts_are_recovered_from_scaled_rows(seed, depth, total):
    counts = draw_counts(seed, depth)
    np.testing.assert_array_equal(recover_counts(scale_to_total(counts, total)), counts)


@pytest.mark.parametrize("layer", ["spliced", "unspliced"])
def test_real_counts_are_recovered_after_scaling_and_gene_selection(layer, shared_data):
    counts = ad.read_h5ad(shared_data / "pancreas_wide.h5ad").layers[layer].toarray()
    np.testing.assert_array_equal(recover_counts(scale_to_total(counts, 3000)[:, ::4]), counts[:, ::4])


def test_nearly_empty_rows_use_the_scale_of_the_layer():
    counts = draw_counts(0, 2)
    counts[:3] = 0
    counts[0, 5] = 1
    counts[1, :2] = 1
    counts[2, :2] = (1, 3)
    np.testing.assert_array_equal(recover_counts(scale_to_total(counts, 1024)), counts)
    counts[:3] *= 4
    np.testing.assert_array_equal(recover_counts(counts), counts)


@pytest.mark.parametrize("factor", [0.37, 2, 3])
def test_rows_with_minimum_count_above_one_are_recovered(factor):
    counts = draw_counts(0, 5) + 3
    np.testing.assert_array_equal(recover_counts(counts * factor), counts)


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.integers(0, 1000), st.sampled_from([0.01, 1, 50, 5000]), st.integers(1, 60))
def test_raw_counts_are_unchanged(seed, depth, n_genes):
    counts = draw_counts(seed, depth, (30, n_genes))
    np.testing.assert_array_equal(recover_counts(counts), counts)


def add_half_counts(counts):
    return counts + 0.5 * (np.random.default_rng(0).random(counts.shape) < 0.02)


def test_counts_with_few_fractional_values_are_unchanged():
    values = add_half_counts(draw_counts(0, 1)).astype(np.float32)
    np.testing.assert_array_equal(recover_counts(values), values)


@pytest.mark.parametrize("transform", [split_multimapping_reads, lambda counts: 30 * average_neighbors(counts)])
@pytest.mark.parametrize("depth", [1, 20])
def test_fractional_values_preserve_proportions_at_any_scale(transform, depth):
    values = transform(draw_counts(0, depth)).astype(np.float32)
    molecules = recover_counts(values)
    np.testing.assert_allclose(scale_to_total(molecules, 1), scale_to_total(values, 1), rtol=1e-4)
    np.testing.assert_allclose(recover_counts(scale_to_total(values, 1e6)), molecules, rtol=1e-4)


@pytest.mark.parametrize("base", [np.e, 2, 10])
@pytest.mark.parametrize("total", [None, 100, 1e4, 1e6])
@pytest.mark.parametrize("genes", [slice(None), slice(None, None, 2)])
def test_counts_are_recovered_from_log1p_values(base, total, genes):
    counts = draw_counts(0, 1)
    values = counts if total is None else scale_to_total(counts, total)
    np.testing.assert_allclose(recover_counts(np.log1p(values[:, genes]) / np.log(base)), counts[:, genes], rtol=1e-4)


LOSSY_TRANSFORMS = {
    "integer CPM": lambda x: scale_to_total(x, 1e6).round(),
    "two decimals": lambda x: scale_to_total(x, 300).round(2),
    "float16": lambda x: scale_to_total(x, 1e4).astype(np.float16),
    "rounded logs": lambda x: np.log1p(scale_to_total(x, 1e4)).round(2),
    "rounded logs of counts": lambda x: np.log2(1 + x).round(2),
    "logs to base 5": lambda x: np.log1p(scale_to_total(x, 1e4)) / np.log(5),
}


@pytest.mark.parametrize("transform", LOSSY_TRANSFORMS)
def test_counts_are_approximately_recovered_from_rounded_values(transform):
    counts = draw_counts(0, 1)
    ratio = recover_counts(LOSSY_TRANSFORMS[transform](counts))[counts > 0] / counts[counts > 0]
    assert np.quantile(np.abs(ratio - 1), 0.9) < 0.05


def test_recovery_of_continuous_log_values_is_invariant_to_the_base():
    rng = np.random.default_rng(0)
    tpm = scale_to_total(draw_counts(0, 1) * rng.gamma(1, 1, (80, 200)), 1e6)
    np.testing.assert_allclose(recover_counts(np.log2(1 + tpm)), recover_counts(tpm), rtol=1e-3)
    log_subset = np.log1p(tpm[:, :100])
    np.testing.assert_allclose(recover_counts(log_subset / np.log(10)), recover_counts(log_subset), rtol=1e-3)
    assert (
        np.corrcoef(np.log1p(recover_counts(log_subset)).ravel(), np.log1p(recover_counts(tpm[:, :100])).ravel())[0, 1]
        > 0.98
    )


def test_csr_arrays_match_scipy():
    counts = draw_counts(0, 0.3)
    for name, actual in CSRArrays.from_dense(counts)._asdict().items():
        np.testing.assert_array_equal(actual, getattr(csr_matrix(counts), name))


def test_excess_variance_matches_a_dense_calculation():
    counts = draw_counts(0, 2, (200, 50)).astype(float)
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    null_variance = 1 + 0.1 * counts.mean(0)
    dispersion = np.minimum((counts - expected) ** 2 / expected, 20 * null_variance).mean(0)
    dense = (dispersion - min(1, np.median(dispersion))) / null_variance
    np.testing.assert_allclose(compute_excess_variance(csr_matrix(counts)), dense, atol=1e-9)


@pytest.mark.parametrize("reads_per_molecule", [1, 100])
def test_variable_genes_rank_above_abundant_rare_and_outlier_genes(reads_per_molecule):
    rng = np.random.default_rng(0)
    means = np.tile(np.repeat([1, 50, 0.01, 0.01], 20), (1000, 1))
    means[:, :20] *= np.linspace(0.1, 2, 1000)[:, None]
    means[0, 60:] = 100
    counts = rng.poisson(means * rng.lognormal(0, 0.5, (1000, 1)))
    counts = counts if reads_per_molecule == 1 else rng.gamma(counts, reads_per_molecule).round()
    order = rng.permutation(80)
    assert sorted(order[select_variable_genes(to_csr(counts[:, order]), 20)]) == list(range(20))
