"""`tl.gene_pseudotime`, on phase portraits from SciPy's ODE solver, which is independent of the package's simulator."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, concat, read_h5ad
from scipy.integrate import odeint
from scipy.special import expit
from scipy.stats import spearmanr

import pseudodiff
from pseudodiff import InputError
from pseudodiff.get import gene_pseudotime as get_gene_pseudotime
from pseudodiff.tl import gene_pseudotime

TRANSCRIPTION_RATES = {
    "Rise": lambda time: expit(15 * (time - 0.3)),
    "Fall": lambda time: expit(15 * (0.4 - time)),
    "Pulse": lambda time: np.exp(-(((time - 0.4) / 0.22) ** 2)),
}
GENE_NAMES = list(TRANSCRIPTION_RATES)
SPLICING_RATE = 10
DEGRADATION_RATE = 6
REFERENCE_PATH = Path(__file__).with_name("gene_reference.json")


def solve_kinetics(transcription_rate, time_grid):
    """The (spliced, unspliced) abundances [times, 2], starting at steady state."""

    def compute_derivative(state, time):
        spliced, unspliced = state
        splicing_flux = SPLICING_RATE * unspliced
        return [splicing_flux - DEGRADATION_RATE * spliced, transcription_rate(time) - splicing_flux]

    steady_state = [transcription_rate(0) / DEGRADATION_RATE, transcription_rate(0) / SPLICING_RATE]
    return odeint(compute_derivative, steady_state, time_grid)


def simulate_portraits(n_cells=320):
    rng = np.random.default_rng(0)
    true_pseudotime = np.linspace(0, 1, n_cells)
    curves = np.stack([solve_kinetics(rate, true_pseudotime) for rate in TRANSCRIPTION_RATES.values()], 1)
    noise = 0.12 * curves.std(0) * rng.standard_normal(curves.shape)
    values = (curves + noise).clip(0).astype(np.float32)
    obs = pd.DataFrame({"true_time": true_pseudotime}, index=[f"cell{index}" for index in range(n_cells)])
    layers = {"Ms": values[..., 0].copy(), "Mu": values[..., 1].copy()}
    return AnnData(obs=obs, var=pd.DataFrame(index=GENE_NAMES), layers=layers)


@pytest.fixture(scope="module")
def result():
    return gene_pseudotime(simulate_portraits(), GENE_NAMES, n_samples=20, device="cpu", copy=True)


@pytest.mark.parametrize("gene", GENE_NAMES)
def test_pseudotime_correlates_with_ground_truth(result, gene):
    assert spearmanr(get_gene_pseudotime(result)[gene], result.obs["true_time"])[0] > 0.8


def test_pretrained_weights_reproduce_reference_prediction(result):
    reference = json.loads(REFERENCE_PATH.read_text())
    assert pseudodiff.Model.load("gene").sha256 == reference["sha256"]
    np.testing.assert_allclose(get_gene_pseudotime(result).iloc[::32], reference["mean"], atol=0.02)


def test_result_is_invariant_to_cell_order_layer_scale_and_other_genes(result):
    permutation = np.random.default_rng(1).permutation(result.n_obs)
    adata = simulate_portraits()[permutation].copy()
    adata.layers["Mu"] *= 64
    gene_pseudotime(adata, "Pulse", n_samples=20, device="cpu")
    distinct_cells = result.obs_names[result.layers["Ms"][:, 2] > 0]  # cells with equal values may swap their samples
    actual = get_gene_pseudotime(adata).loc[distinct_cells, "Pulse"]
    expected = get_gene_pseudotime(result).loc[distinct_cells, "Pulse"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_order_is_robust_to_one_extreme_outlier():
    adata = simulate_portraits()
    for layer in ("Ms", "Mu"):
        adata.layers[layer][0] = 1000 * adata.layers[layer].max(0)
    gene_pseudotime(adata, "Pulse", n_samples=12)
    assert spearmanr(get_gene_pseudotime(adata)["Pulse"][1:], adata.obs["true_time"][1:])[0] > 0.8


def test_masked_cells_get_nan_and_do_not_affect_result():
    adata = simulate_portraits()
    is_selected = np.arange(320) % 8 == 0
    subset = gene_pseudotime(adata[is_selected], "Fall", n_samples=4, copy=True)
    gene_pseudotime(adata, "Fall", n_samples=4, mask_obs=is_selected)
    assert get_gene_pseudotime(adata)[~is_selected].isna().all(axis=None)
    pd.testing.assert_frame_equal(get_gene_pseudotime(adata)[is_selected], get_gene_pseudotime(subset))


def test_gene_with_nan_only_in_masked_cells_is_accepted(simulated):
    is_selected = np.arange(300) < 200
    gene = simulated.var_names[0]
    subset = gene_pseudotime(simulated[is_selected], gene, n_samples=4, copy=True)
    simulated.layers["spliced"] = simulated.layers["spliced"].toarray()
    simulated.layers["spliced"][~is_selected, 0] = np.nan
    gene_pseudotime(simulated, gene, n_samples=4, mask_obs=is_selected)
    pd.testing.assert_frame_equal(get_gene_pseudotime(simulated)[is_selected], get_gene_pseudotime(subset))

    def get_plotted_points(adata):
        axes = pseudodiff.pl.phase_uncertainty(adata, gene, per_gene=True, show=False)
        return axes.collections[0].get_offsets()

    np.testing.assert_allclose(get_plotted_points(simulated), get_plotted_points(subset), rtol=1e-5)


def test_grid_approximation_matches_per_cell_readout(monkeypatch):
    per_cell = get_gene_pseudotime(gene_pseudotime(simulate_portraits(2000), "Pulse", n_samples=12, copy=True))
    monkeypatch.setattr("pseudodiff._models.gene.sampling.MAX_CELLS_WITHOUT_GRID", 0)
    on_grid = get_gene_pseudotime(gene_pseudotime(simulate_portraits(2000), "Pulse", n_samples=12, copy=True))
    assert 0 < np.abs(per_cell - on_grid).median(axis=None) < 0.03


def test_genes_accumulate_over_calls_and_chunks_and_round_trip_through_h5ad(tmp_path, monkeypatch):
    monkeypatch.setattr("pseudodiff.tl._gene_pseudotime._MAX_CHUNK_VALUES", 1)
    adata = simulate_portraits(40)
    gene_pseudotime(adata, ["Rise", "Fall", "Rise"], n_samples=4, key_added="custom")
    gene_pseudotime(adata, "Pulse", n_samples=4, key_added="custom")
    adata.write_h5ad(tmp_path / "cells.h5ad")
    reloaded = read_h5ad(tmp_path / "cells.h5ad")
    assert list(get_gene_pseudotime(reloaded, key="custom")) == GENE_NAMES
    samples = reloaded.obsm["custom_gene_samples"]
    assert (samples.min(0) == 0).all()
    assert (samples.max(0) == 1).all()
    expected_variance = samples.reshape(40, 3, 4).var(-1)
    np.testing.assert_allclose(get_gene_pseudotime(reloaded, "var", key="custom"), expected_variance, atol=1e-6)


def test_raw_counts_need_no_preprocessing(simulated):
    original_layer_names = list(simulated.layers)
    gene = simulated.var_names[0]
    gene_pseudotime(simulated, gene, n_samples=4)
    assert get_gene_pseudotime(simulated)[gene].between(0, 1).all()
    assert list(simulated.layers) == original_layer_names
    assert not simulated.obsp


def test_log_transformed_counts_match_raw_counts(simulated):
    gene = simulated.var_names[0]
    expected = gene_pseudotime(simulated, gene, n_samples=4, copy=True).obsm["pseudotime_gene_mean"]
    simulated.layers["spliced"] = np.log1p(simulated.layers["spliced"])
    gene_pseudotime(simulated, gene, n_samples=4)
    np.testing.assert_array_equal(simulated.obsm["pseudotime_gene_mean"], expected)


@pytest.mark.parametrize(("value", "message"), [(0, "not vary"), (np.nan, "NaN"), (-1, "negative"), (np.inf, "inf")])
def test_gene_with_invalid_values_raises_before_writing(value, message):
    adata = simulate_portraits(40)
    adata.layers["Mu"][:, 1] = value
    with pytest.raises(InputError, match=f"'Fall'.*{message}"):
        gene_pseudotime(adata, ["Rise", "Fall"])
    assert not adata.obsm
    assert not adata.uns


def test_unknown_gene_error_lists_closest_matches(simulated):
    simulated.var_names = ["Neurog3", *simulated.var_names[1:]]
    with pytest.raises(InputError, match="Closest matches: 'Neurog3'"):
        gene_pseudotime(simulated, "NEUROG")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model": "joint"}, "needs a gene model"), ({"mask_obs": np.arange(40) < 29}, "at least 30 cells")],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(InputError, match=message):
        gene_pseudotime(simulate_portraits(40), "Rise", **options)


def test_direction_confidence_is_high_for_dynamic_genes_and_low_for_noise(result):
    assert (get_gene_pseudotime(result, "direction_confidence") >= 0.9).all()
    adata = simulate_portraits()
    noise = 5 + np.random.default_rng(0).standard_normal((2, 320))
    adata.layers["Ms"][:, 0] = noise[0]
    adata.layers["Mu"][:, 0] = noise[1]
    gene_pseudotime(adata, "Rise", n_samples=20)
    assert get_gene_pseudotime(adata, "direction_confidence")["Rise"] < 0.9


def test_high_confidence_pancreas_genes_agree_between_seeds(shared_data):
    adata = read_h5ad(shared_data / "pancreas.h5ad")
    runs = [gene_pseudotime(adata, ["Spp1", "Cpe"], n_samples=40, rng=seed, copy=True) for seed in range(3)]
    confidences = [get_gene_pseudotime(run, "direction_confidence") for run in runs]
    assert all(confidence["Cpe"] >= 0.9 for confidence in confidences)
    for gene in ("Spp1", "Cpe"):
        correlation_matrix = np.corrcoef([get_gene_pseudotime(run)[gene] for run in runs])
        for confidence, correlations in zip(confidences, correlation_matrix, strict=True):
            if confidence[gene] >= 0.9:
                assert correlations.min() > 0.5


@pytest.mark.parametrize("uns_merge", ["same", "first"])
def test_concatenated_results_raise_until_recomputed(uns_merge):
    adata = simulate_portraits(80)
    subsets = [gene_pseudotime(adata[index::2], "Rise", n_samples=4, rng=index, copy=True) for index in range(2)]
    merged = concat(subsets, uns_merge=uns_merge)
    with pytest.raises(InputError, match="separate runs"):
        get_gene_pseudotime(merged)
    gene_pseudotime(merged, "Fall", n_samples=4)
    assert list(get_gene_pseudotime(merged)) == ["Fall"]


def test_empty_cells_are_treated_as_masked(simulated):
    is_nonempty = np.arange(300) % 5 > 0
    gene = simulated.var_names[0]
    masked = gene_pseudotime(simulated, gene, n_samples=4, mask_obs=is_nonempty, copy=True)
    for name in ("spliced", "unspliced"):
        simulated.layers[name] = simulated.layers[name].toarray() * is_nonempty[:, None]
    gene_pseudotime(simulated, gene, n_samples=4)
    pd.testing.assert_frame_equal(get_gene_pseudotime(simulated), get_gene_pseudotime(masked))
