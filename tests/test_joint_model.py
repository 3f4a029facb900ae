"""Predictions of the pretrained joint model. Run this file as a script to update the stored reference prediction."""

import json
from pathlib import Path

import anndata
import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu, spearmanr

import pseudodiff
from pseudodiff import Prior
from pseudodiff._preprocessing.pca import fit_projection
from pseudodiff._preprocessing.sparse import CSRArrays

REFERENCE_PATH = Path(__file__).with_name("joint_reference.json")
N_REFERENCE_CELLS = 40


def simulate_analytic_kinetics(n_cells=300, n_genes=60, seed=0):
    """Counts from the closed-form solution for one transcription pulse per gene, without the package's simulator."""
    rng = np.random.RandomState(seed)  # the only generator whose stream is stable across NumPy versions
    pseudotime = rng.uniform(0, 1, (n_cells, 1))
    onset = rng.uniform(-0.5, 0.8, n_genes)
    duration = rng.uniform(0.3, 1, n_genes)
    gamma = rng.uniform(4, 10, n_genes)
    beta = 3 * gamma

    def compute_step_response(start):
        elapsed = np.maximum(pseudotime - start, 0)
        splicing_decay = np.exp(-beta * elapsed)
        degradation_decay = np.exp(-gamma * elapsed)
        return np.stack([1 - splicing_decay, 1 - (beta * degradation_decay - gamma * splicing_decay) / (beta - gamma)])

    expression = compute_step_response(onset) - compute_step_response(onset + duration) + 0.02
    unspliced, spliced = rng.poisson(expression * np.array([5, 15])[:, None, None])
    return anndata.AnnData(obs={"true_time": pseudotime[:, 0]}, layers={"spliced": spliced, "unspliced": unspliced})


def run_pseudotime(adata, **options):
    """The posterior mean [cells] and the summary in `uns`."""
    pseudodiff.tl.pseudotime(adata, **options)
    return adata.obs["pseudotime_mean"].to_numpy(), adata.uns["pseudotime"]


def remove_splicing_delay(adata):
    """Redistribute the counts between the layers at a constant ratio, in place."""
    total_counts = adata.layers["spliced"] + adata.layers["unspliced"]
    adata.layers["unspliced"] = np.random.default_rng(0).binomial(total_counts, 0.25)
    adata.layers["spliced"] = total_counts - adata.layers["unspliced"]
    return adata


def add_cell_cycle_genes(adata, mean_counts):
    """A copy with six cell cycle genes that have `mean_counts` [cells], named in `var["gene_symbols"]`."""
    symbols = ["Mki67", "TOP2A", "cdk1", "Pcna", "Mcm5", "Ube2c"]
    new_counts = np.random.default_rng(0).poisson(np.asarray(mean_counts)[:, None], (2, adata.n_obs, len(symbols)))
    layers = {
        name: np.c_[layer, counts] for (name, layer), counts in zip(adata.layers.items(), new_counts, strict=True)
    }
    return anndata.AnnData(obs=adata.obs, var={"gene_symbols": [*adata.var_names, *symbols]}, layers=layers)


def test_pretrained_model_matches_reference_prediction():
    adata = simulate_analytic_kinetics()
    expected = json.loads(REFERENCE_PATH.read_text())
    mean, summary = run_pseudotime(adata)
    sd = np.sqrt(adata.obs["pseudotime_var"].to_numpy())
    assert summary["model_hash"] == expected["model_hash"]
    # Rounding differs between processors and can change a landmark, so the tolerance covers sampling noise.
    np.testing.assert_allclose(mean[:N_REFERENCE_CELLS], expected["mean"], atol=0.025)
    np.testing.assert_allclose(sd[:N_REFERENCE_CELLS], expected["spread"], atol=0.025)


@pytest.mark.parametrize("seed", range(3))
def test_recovers_order_and_direction_of_analytic_kinetics(seed):
    adata = simulate_analytic_kinetics(seed=seed)
    mean, summary = run_pseudotime(adata)
    assert spearmanr(mean, adata.obs["true_time"]).statistic > 0.97
    assert summary["direction_confidence"] >= 0.95
    assert summary["trajectory_support"] > 0.9


def test_seed_determines_samples():
    def sample_pseudotime(seed):
        return pseudodiff.tl.pseudotime(simulate_analytic_kinetics(), rng=seed, copy=True).obsm["pseudotime_samples"]

    samples = sample_pseudotime(1)
    assert np.array_equal(samples, sample_pseudotime(1))
    assert not np.array_equal(samples, sample_pseudotime(2))


def test_result_is_independent_of_default_dtype_and_autocast():
    expected, _ = run_pseudotime(simulate_analytic_kinetics())
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            mean, _ = run_pseudotime(simulate_analytic_kinetics())
        assert np.array_equal(mean, expected)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_splicing_delay_provides_direction_evidence_and_locates_root():
    adata = simulate_analytic_kinetics()
    true_pseudotime = adata.obs["true_time"]
    _, summary = run_pseudotime(adata)
    assert summary["evidence"]["splicing"] > 3
    assert summary["evidence"]["hints"] == 0
    assert summary["evidence"]["proliferation"] == 0
    root_probability = adata.obs["pseudotime_start"]
    assert root_probability[true_pseudotime < 0.05].mean() > 0.8
    assert root_probability[true_pseudotime > 0.5].max() < 0.1

    _, summary = run_pseudotime(remove_splicing_delay(adata))
    assert abs(summary["evidence"]["splicing"]) < 1


@pytest.mark.parametrize("sign", [1, -1])
def test_proliferation_only_sets_direction_with_low_confidence(sign):
    adata = remove_splicing_delay(simulate_analytic_kinetics())
    true_pseudotime = adata.obs["true_time"]
    mean, summary = run_pseudotime(add_cell_cycle_genes(adata, 1 - sign * (2 * true_pseudotime - 1)))
    assert sign * spearmanr(mean, true_pseudotime).statistic > 0.9
    assert summary["evidence"]["proliferation"] > 0.3
    assert summary["direction_confidence"] < 0.9


@pytest.mark.parametrize("direction_source", ["splicing", "root"])
def test_proliferation_does_not_override_splicing_or_root(direction_source):
    adata = simulate_analytic_kinetics()
    true_pseudotime = adata.obs["true_time"]
    options = {}
    if direction_source == "root":
        remove_splicing_delay(adata)
        options["root"] = (true_pseudotime < 0.1).to_numpy()
    mean, summary = run_pseudotime(add_cell_cycle_genes(adata, 2 * true_pseudotime), **options)
    assert spearmanr(mean, true_pseudotime).statistic > 0.9
    assert summary["direction_confidence"] >= 0.9


def test_root_overrides_splicing_with_one_warning(caplog):
    adata = simulate_analytic_kinetics()
    true_pseudotime = adata.obs["true_time"]
    run_pseudotime(adata, root=(true_pseudotime < 0.1).to_numpy())
    assert not caplog.records

    mean, _ = run_pseudotime(adata, root=(true_pseudotime > 0.9).to_numpy())
    assert spearmanr(mean, true_pseudotime).statistic < -0.9
    assert len(caplog.records) == 1
    assert "Splicing contradicts the prior information" in caplog.text


def test_direction_confidence_is_independent_of_n_samples():
    adata = remove_splicing_delay(simulate_analytic_kinetics())
    summaries = (run_pseudotime(adata, n_samples=n_samples)[1] for n_samples in (2, 100, 300))
    assert len({summary["direction_confidence"] for summary in summaries}) == 1


def test_conditioning_determines_direction_without_splicing_delay(caplog):
    adata = remove_splicing_delay(simulate_analytic_kinetics())
    true_pseudotime = adata.obs["true_time"]
    _, summary = run_pseudotime(adata)
    assert summary["direction_confidence"] <= 0.8
    assert "is uncertain" in caplog.text

    adata.obs["reversed_timepoint"] = -(3 * true_pseudotime).round()
    is_early = (true_pseudotime < 0.1).to_numpy()
    cases = [({"root": is_early}, 1), ({"terminal": is_early}, -1), ({"time_key": "reversed_timepoint"}, -1)]
    for options, expected_sign in cases:
        mean, summary = run_pseudotime(adata, **options)
        assert expected_sign * spearmanr(mean, true_pseudotime).statistic > 0.95, options
        assert summary["evidence"]["hints"] > 2.2, options  # odds of 9 to 1
        if "terminal" not in options:  # terminal cells do not exclude a root in the middle of the trajectory
            assert summary["direction_confidence"] >= 0.9, options


@pytest.mark.parametrize("n_genes", [10, 60])
def test_sparse_projection_reproduces_fitted_coordinates(n_genes):
    adata = simulate_analytic_kinetics(n_genes=n_genes)
    layers = [torch.tensor(adata.layers[name])[None].float() for name in ("unspliced", "spliced")]
    projection, expected, _ = fit_projection(layers, torch.Generator().manual_seed(0))
    sparse_layers = [CSRArrays.from_dense(layer[0].numpy()) for layer in layers]
    np.testing.assert_allclose(projection(sparse_layers), expected, atol=1e-3)


def test_steady_state_cells_have_low_trajectory_support_and_high_variance():
    adata = pseudodiff.datasets.simulated(400, 100, prior=Prior.clean(no_trajectory=1.0))
    _, summary = run_pseudotime(adata)
    assert summary["trajectory_support"] < 0.5
    assert adata.obs["pseudotime_var"].median() > 0.05


def test_batch_correction_preserves_pseudotime_difference_between_batches():
    adata = simulate_analytic_kinetics(900, 150)
    rng = np.random.default_rng(0)
    true_pseudotime = adata.obs["true_time"].to_numpy()
    is_late_batch = rng.random(900) < true_pseudotime
    adata.obs["is_late_batch"] = is_late_batch
    capture_rate = np.where(is_late_batch[:, None], np.exp(0.5 * rng.standard_normal(150)) / 6, 1).clip(max=1)
    for layer in ("spliced", "unspliced"):
        adata.layers[layer] = rng.binomial(adata.layers[layer], capture_rate)

    mean, _ = run_pseudotime(adata, batch_key="is_late_batch")
    residual = mean - np.polyval(np.polyfit(true_pseudotime, mean, 4), true_pseudotime)
    assert abs(residual[is_late_batch].mean() - residual[~is_late_batch].mean()) < 0.015
    assert mean[is_late_batch].mean() - mean[~is_late_batch].mean() > 0.25


def test_pancreas_ordering_matches_known_transitions_and_is_permutation_invariant(shared_data):
    adata = anndata.read_h5ad(shared_data / "pancreas.h5ad")
    mean, summary = run_pseudotime(adata)
    assert summary["direction_confidence"] >= 0.95
    for source, target in adata.uns["edges"]:
        source_pseudotime = mean[adata.obs["clusters"] == source]
        target_pseudotime = mean[adata.obs["clusters"] == target]
        n_pairs = len(source_pseudotime) * len(target_pseudotime)
        assert mannwhitneyu(target_pseudotime, source_pseudotime).statistic / n_pairs > 0.7, (source, target)

    rng = np.random.default_rng(0)
    cell_permutation = rng.permutation(adata.n_obs)
    gene_permutation = rng.permutation(adata.n_vars)
    permuted_mean, _ = run_pseudotime(adata[cell_permutation, gene_permutation].copy())
    assert spearmanr(permuted_mean, mean[cell_permutation]).statistic >= 0.99


def write_reference_prediction():
    adata = simulate_analytic_kinetics()
    mean, summary = run_pseudotime(adata)
    sd = np.sqrt(adata.obs["pseudotime_var"].to_numpy())
    reference = {
        "model_hash": summary["model_hash"],
        "mean": mean[:N_REFERENCE_CELLS].round(4).tolist(),
        "spread": sd[:N_REFERENCE_CELLS].round(4).tolist(),
    }
    REFERENCE_PATH.write_text(json.dumps(reference) + "\n")


if __name__ == "__main__":
    write_reference_prediction()
