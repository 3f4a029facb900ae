"""The test of change along pseudotime, onsets, gene modules and gene sets."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.stats import false_discovery_control, kstest, pearsonr

from pseudodiff import InputError, get, pl, tl
from pseudodiff._stats.association import compute_trend_p_values
from pseudodiff._stats.onsets import find_onsets

N_CELLS = 600
TRUE_ONSETS = np.repeat([0.25, 0.5, 0.75], 10)
RISING_GENES = [f"up_{index}" for index in range(30)]
FALLING_GENES = [f"down_{index}" for index in range(30)]
CONSTANT_GENES = [f"constant_{index}" for index in range(60)]


def build_adata(counts, gene_names=None):
    counts = sp.csr_matrix(counts.astype(np.float32))
    adata = ad.AnnData(layers={"spliced": counts, "unspliced": 0 * counts}, shape=counts.shape)
    adata.var_names = gene_names or adata.var_names
    return adata


@pytest.fixture
def cascade(store):
    """Three waves of sigmoid switches. The first 20 constant genes share a factor that is independent of time."""
    rng = np.random.default_rng(0)
    time = np.r_[0, 1, rng.random(N_CELLS - 2)]
    activity = 1 / (1 + np.exp((TRUE_ONSETS - time[:, None]) / 0.04))
    constant = np.full((N_CELLS, 60), 4.0)
    constant[:, :20] *= rng.gamma(8, 1 / 8, (N_CELLS, 1))
    counts = rng.poisson(np.hstack([0.3 + 6 * activity, 6.3 - 6 * activity, constant]))
    adata = build_adata(counts, RISING_GENES + FALLING_GENES + CONSTANT_GENES)
    adata.obs["time"] = time
    return store(adata, time, noise=0.003)


def test_onset_of_linear_ramp_and_of_pulse_is_exact():
    grid = np.linspace(0, 1, 21)
    curves = np.c_[np.interp(grid, [0.2, 0.65], [1, 5]), np.interp(grid, [0, 0.1, 0.4, 1], [1, 0, 4, 0])]
    np.testing.assert_allclose(find_onsets(grid[None], curves[None]), [[0.425, 0.25]])


@pytest.mark.parametrize("mean_count", [0.01, 2])
def test_null_p_values_are_valid_for_rare_and_unevenly_deep_counts(mean_count):
    rng = np.random.default_rng(0)
    time = rng.random(500)
    depth = np.where(time > 0.8, 0.2, 1)
    values = sp.csr_matrix(rng.poisson(mean_count * depth[:, None], (500, 3000)) / depth[:, None])
    p_values = compute_trend_p_values(values, np.zeros(3000), time, depth)
    assert kstest(p_values, "uniform", alternative="greater").pvalue > 0.01
    assert (p_values < 0.01).mean() < 0.016
    assert mean_count < 1 or (p_values < 0.05).mean() > 0.02


def test_dynamic_genes_are_discovered_and_onsets_are_covered(cascade):
    table = tl.rank_genes(cascade, level=0.9)
    dynamic = table.loc[RISING_GENES + FALLING_GENES]
    expected = np.tile(TRUE_ONSETS, 2)
    assert list(dynamic["direction"]) == ["up"] * 30 + ["down"] * 30
    assert (table.loc[CONSTANT_GENES, "q_value"] < 0.05).sum() <= 2
    np.testing.assert_allclose(table["q_value"], false_discovery_control(table["p_value"]))
    np.testing.assert_allclose(dynamic["onset"], expected, atol=0.06)
    assert ((dynamic["onset_low"] < expected) & (expected < dynamic["onset_high"])).mean() >= 0.85


def test_pseudotime_fitted_to_noise_gives_no_genes_or_modules(store):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(2, 2, (N_CELLS, 60)))
    log_counts = np.log1p(counts / counts.mean(1, keepdims=True))
    first_component = np.linalg.svd(log_counts - log_counts.mean(0), full_matrices=False)[0][:, 0]
    assert (false_discovery_control(pearsonr(log_counts.T, first_component, axis=1).pvalue) < 0.05).sum() >= 10
    adata = store(build_adata(counts), first_component, noise=0.001)
    assert (tl.rank_genes(adata)["direction"] == "flat").all()
    assert tl.gene_modules(adata).empty
    with pytest.raises(InputError, match="no modules"):
        pl.gene_modules(adata)


def test_smoothed_values_are_ranked_but_not_tested(cascade, caplog):
    time = cascade.obs["time"].to_numpy()
    neighbors = np.abs(time - time[:, None]).argsort(1)[:, :30]
    cascade.layers["spliced"] = cascade.layers["spliced"].toarray()[neighbors].mean(1)
    table = tl.rank_genes(cascade)
    assert table["q_value"].isna().all()
    assert table.loc["up_0", "direction"] == "up"
    assert "No genes are tested" in caplog.text
    with pytest.raises(InputError, match="smoothed"):
        tl.gene_modules(cascade)


def test_gene_order_follows_onsets_and_direction_confidence(cascade, store):
    genes = ["up_0", "down_10", "up_20"]
    expected = np.triu(np.ones((3, 3))) - np.eye(3) / 2
    pd.testing.assert_frame_equal(tl.gene_order(cascade, genes), pd.DataFrame(expected, genes, genes))
    store(cascade, cascade.obs["time"], n_reversed=10)
    assert tl.gene_order(cascade, genes).loc["up_0", "up_20"] == 0.75


def test_modules_recover_waves_in_order_and_membership_reflects_noise(cascade, store):
    table = tl.gene_modules(cascade)
    modules = table.loc[FALLING_GENES + RISING_GENES, "module"]
    assert list(modules) == list(np.repeat(np.arange(1, 7), 10))
    assert table["membership"].mean() > 0.95
    assert tl.gene_modules(cascade, n_modules=2).loc[RISING_GENES, "module"].eq(2).all()
    cascade.obsm["pseudotime_samples"] += np.random.default_rng(0).normal(0, 1, (N_CELLS, 40))
    assert tl.gene_modules(cascade)["membership"].mean() < 0.9
    with pytest.raises(InputError, match=r"n_modules=100.* exceeds"):
        tl.gene_modules(cascade, n_modules=100)


def test_modules_separate_lineages_and_are_plotted(fork):
    tl.lineages(fork, "clusters")
    table = tl.gene_modules(fork)
    left, right = (set(table["module"].filter(like=side)) for side in ("left", "right"))
    assert len(left) == len(right) == 1
    assert left != right
    axes = pl.gene_modules(fork, table, show=False)
    sizes = table["module"].value_counts().sort_index()
    assert [panel.get_title() for panel in axes] == [f"Module {name} (n = {size})" for name, size in sizes.items()]
    assert len(axes[0].lines) == 2


def test_heatmap_groups_rows_by_module_and_labels_selected_genes(cascade):
    panel = pl.heatmap(cascade, modules=True, labels=["up_25", "down_0", "constant_59"], show=False)
    assert [label.get_text() for label in panel.get_yticklabels()] == ["down_0", "up_25", "constant_59"]
    assert [text.get_text() for text in panel.texts] == [*"123456", "module"]
    rows = panel.images[0].get_array()
    assert (rows[:30, 0] > rows[:30, -1]).all()
    assert (rows[30:60, 0] < rows[30:60, -1]).all()


def test_gene_set_formats_agree_and_correlated_constant_genes_are_not_significant(cascade, tmp_path):
    gene_sets = {"late": [*RISING_GENES[20:], "absent"], "correlated": CONSTANT_GENES[:20], "small": ["up_0"]}
    table = tl.gene_set_trends(cascade, gene_sets)
    assert table["n_genes"].to_dict() == {"late": 10, "correlated": 20}
    assert table.loc["late", "q_value"] < 1e-6
    assert table.loc["correlated", "q_value"] > 0.05
    assert table.loc["late", "onset"] == pytest.approx(0.75, abs=0.03)
    path = tmp_path / "sets.gmt"
    path.write_text("\n".join("\t".join([name, "description", *genes]) for name, genes in gene_sets.items()))
    network = pd.Series(gene_sets, name="target").explode().rename_axis("source").reset_index()
    for spec in (path, network):
        pd.testing.assert_frame_equal(tl.gene_set_trends(cascade, spec), table)


def test_negative_weights_reverse_activity(cascade):
    network = pd.DataFrame({"source": "repressor", "target": RISING_GENES[10:20], "weight": -1})
    assert tl.gene_set_trends(cascade, network).loc["repressor", "direction"] == "down"
    curve = get.gene_trends(cascade, network)["expression"]
    # A centered step from 0.3 to 6.3 counts, over the standard deviation of the step plus Poisson noise.
    np.testing.assert_allclose(curve.iloc[[0, -1]], np.array([3, -3]) / np.sqrt(3**2 * 0.84 + 3.3), atol=0.15)


@pytest.mark.parametrize(
    ("gene_sets", "message"),
    [
        (["up_0"], "dict of gene lists"),
        ({}, "no genes"),
        ({"a": ["x", "y", "z"]}, "no set with at least 3"),
        (pd.DataFrame({"gene": ["up_0"]}), "'source' and 'target'"),
        (pd.DataFrame({"source": ["a"], "target": ["up_0"], "weight": ["high"]}), "finite weights"),
        ("absent.gmt", "cannot be read"),
        ("sets.xlsx", r"\.gmt"),
    ],
)
def test_invalid_gene_sets_raise_input_error(cascade, gene_sets, message):
    with pytest.raises(InputError, match=message):
        tl.gene_set_trends(cascade, gene_sets)
