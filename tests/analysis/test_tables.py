"""Group order, gene ranking, and pseudotime shifts between conditions."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy.stats import ttest_ind

from pseudodiff import InputError, get, tl
from pseudodiff._results.selection import subsample_selection

DYNAMIC_GENES = ["rise", "fall", "pulse", "dip"]


def test_group_order_equals_pairwise_fraction(fork, store):
    store(fork, fork.obs["time"], noise=0.2, n_samples=20)
    fork.obs.loc[fork.obs_names[:30], "clusters"] = np.nan
    low, mean, high = (tl.group_order(fork, "clusters", stat=stat) for stat in ("low", "mean", "high"))
    assert list(mean.index[:2]) == ["Stem", "_Middle"]

    group_samples = [fork.obsm["pseudotime_samples"][fork.obs["clusters"] == name] for name in mean.index]
    expected = np.array([[(first[:, None] < second).mean() for second in group_samples] for first in group_samples])
    is_off_diagonal = ~np.eye(4, dtype=bool)
    np.testing.assert_allclose(mean.to_numpy()[is_off_diagonal], expected[is_off_diagonal], atol=1e-3)
    assert ((low < mean) & (mean < high)).to_numpy()[is_off_diagonal].all()


def test_group_order_includes_direction_uncertainty(fork, store):
    store(fork, fork.obs["time"], n_reversed=10)
    assert tl.group_order(fork, "clusters", stat="low").loc["Stem", "Mono/Macro"] == pytest.approx(0)
    assert tl.group_order(fork, "clusters", stat="mean").loc["Stem", "Mono/Macro"] == pytest.approx(0.75)


def test_rank_genes_classifies_known_trends(fork):
    table = tl.rank_genes(fork)
    expected_directions = {"rise": "up", "fall": "down", "pulse": "pulse", "dip": "dip", "silent": "flat"}
    assert table["direction"][list(expected_directions)].to_dict() == expected_directions
    is_constant = table.index.str.startswith(("steady", "silent"))
    assert table["effect_size"][is_constant].max() < table["effect_size"][~is_constant].min()
    assert table["effect_size"].is_monotonic_decreasing
    assert table.loc["pulse", "peak_time_low"] - 0.02 < 0.4 < table.loc["pulse", "peak_time_high"] + 0.02
    assert table.loc["pulse", "lead_low"] > 0 > table.loc["contrary", "lead_high"]
    assert table.loc[["intronless", "silent"], "lead"].isna().all()


def test_interval_subsampling_widens_intervals_and_keeps_estimates(fork, monkeypatch):
    def compute_mean_width(table):
        return (table["effect_size_high"] - table["effect_size_low"]).mean()

    expected = tl.rank_genes(fork).loc[DYNAMIC_GENES]
    monkeypatch.setattr("pseudodiff._stats.trends.MAX_SUBSAMPLE_CELLS", fork.n_obs // 3)
    monkeypatch.setattr("pseudodiff._stats.effects._GENE_CHUNK_SIZE", 7)
    subsampled = tl.rank_genes(fork).loc[DYNAMIC_GENES]
    np.testing.assert_allclose(subsampled["effect_size"], expected["effect_size"], atol=0.02)
    assert compute_mean_width(subsampled) > compute_mean_width(expected)


def test_subsampling_preserves_rare_lineage_and_weighted_mean(monkeypatch):
    monkeypatch.setattr("pseudodiff._results.selection.MAX_CELLS", 2000)
    cell_indices = np.arange(50_000)
    weights = np.where(cell_indices < 300, 1, 0.01)
    sampled_indices, sampled_weights = subsample_selection(cell_indices, weights)
    assert len(sampled_indices) == 2000
    assert np.isin(cell_indices[:300], sampled_indices).all()
    expected_mean = np.average(cell_indices, weights=weights)
    assert np.average(sampled_indices, weights=sampled_weights) == pytest.approx(expected_mean, rel=0.05)


def test_rank_genes_on_subsample_matches_all_cells(fork, monkeypatch):
    expected = tl.rank_genes(fork).loc[DYNAMIC_GENES]
    monkeypatch.setattr("pseudodiff._results.selection.MAX_CELLS", fork.n_obs // 2)
    subsampled = tl.rank_genes(fork).loc[DYNAMIC_GENES]
    assert not subsampled.equals(expected)
    np.testing.assert_allclose(subsampled["change"], expected["change"], atol=0.15)
    np.testing.assert_allclose(subsampled["effect_size"], expected["effect_size"], atol=0.05)


def test_gene_trend_on_subsample_matches_all_cells(fork, monkeypatch):
    expected = get.gene_trends(fork, "pulse")["expression"]
    for module in ("selection", "curves"):
        monkeypatch.setattr(f"pseudodiff._results.{module}.MAX_CELLS", fork.n_obs // 2)
    subsampled = get.gene_trends(fork, "pulse")["expression"]
    assert 0 < (subsampled - expected).abs().mean() < 0.05 * expected.max()


def test_lead_interval_is_full_range_when_subsample_is_too_small(fork, monkeypatch):
    monkeypatch.setattr("pseudodiff._stats.trends.MAX_SUBSAMPLE_CELLS", 15)
    row = tl.rank_genes(fork).loc["pulse"]
    assert row["lead_low"] == -1 < row["lead"] < row["lead_high"] == 1


def test_genes_with_largest_lead_are_not_flat(fork):
    table = tl.rank_genes(fork)
    assert table["lead"].filter(like="steady").abs().max() < 0.05
    assert table.loc["pulse", "lead"] > 0.3
    assert (table.nlargest(30, "lead")["direction"] != "flat").all()


def test_reversing_pseudotime_negates_lead(fork, store):
    forward_lead = tl.rank_genes(fork).loc["pulse", "lead"]
    store(fork, -fork.obs["time"])
    reversed_lead = tl.rank_genes(fork).loc["pulse", "lead"]
    assert reversed_lead == pytest.approx(-forward_lead, abs=0.02)


def test_steady_genes_are_flat_when_one_gene_dominates_library_size(fork):
    counts = fork.layers["spliced"].toarray()
    counts[:, 0] = np.round(3000 * fork.obs["time"] ** 2)
    fork.layers["spliced"] = counts
    steady_directions = tl.rank_genes(fork)["direction"].filter(like="steady")
    assert (steady_directions == "flat").mean() > 0.9


def test_rank_genes_uses_only_cells_in_mask_obs(fork):
    assert tl.rank_genes(fork, mask_obs={"clusters": "Stem"}).loc["pulse", "direction"] == "up"
    with pytest.raises(InputError, match="at least 10 cells"):
        tl.rank_genes(fork, mask_obs=fork.obs_names[:3])


def simulate_experiment(store, shift, n_replicates=3, seed=0, noise=0.005, n_reversed=0):
    """Return control and knockout replicates with a stored run, in which the knockout is shifted by `shift`."""
    rng = np.random.default_rng(seed)
    cell_counts = rng.integers(30, 120, 2 * n_replicates)
    replicate_index = np.repeat(np.arange(2 * n_replicates), cell_counts)
    is_knockout = replicate_index >= n_replicates
    base_pseudotime = rng.uniform(0.4, 0.6, len(replicate_index))
    replicate_offsets = rng.normal(0, 0.03, 2 * n_replicates)
    pseudotime = base_pseudotime + replicate_offsets[replicate_index] + shift * is_knockout
    condition = np.where(is_knockout, "knockout", "control")
    obs = pd.DataFrame({"condition": condition, "mouse": replicate_index % n_replicates})

    # Two unlabeled cells at 0 and 1 fix the pseudotime scale.
    obs = obs.reindex(range(len(obs) + 2)).rename(index=str)
    pseudotime = np.append(pseudotime, [0, 1])
    return store(AnnData(obs=obs), pseudotime, seed=seed, noise=noise, n_reversed=n_reversed)


def test_compare_equals_welch_interval_without_posterior_variance(store):
    adata = simulate_experiment(store, -0.1, noise=0)
    replicate_means = adata.obs.groupby(["condition", "mouse"])["pseudotime_mean"].mean()
    welch_test = ttest_ind(replicate_means["knockout"], replicate_means["control"], equal_var=False)
    row = tl.compare(adata, "condition", sample_key="mouse").loc["knockout"]
    np.testing.assert_allclose([row["low"], row["high"]], welch_test.confidence_interval(), atol=1e-6)

    replicate_table = tl.compare(adata, "condition", sample_key="mouse", per_sample=True)
    np.testing.assert_allclose(replicate_table["time"], replicate_means)
    swapped_table = tl.compare(adata, "condition", sample_key="mouse", reference="knockout")
    assert swapped_table.loc["control", "shift"] == pytest.approx(-row["shift"], rel=1e-12)


@pytest.mark.parametrize("shift", [0, -0.15])
def test_compare_interval_covers_true_shift(store, shift):
    experiments = (simulate_experiment(store, shift, seed=seed) for seed in range(60))
    table = pd.concat(tl.compare(adata, "condition", sample_key="mouse") for adata in experiments)
    assert ((table["low"] < shift) & (shift < table["high"])).mean() >= 0.9
    rejection_rate = table["significant"].mean()
    assert rejection_rate >= 0.9 if shift else rejection_rate <= 0.1


def test_shift_is_not_significant_when_direction_is_uncertain(store):
    adata = simulate_experiment(store, -0.25, n_reversed=6)
    table = tl.compare(adata, "condition", sample_key="mouse")
    assert table["shift"].item() < -0.15
    assert not table["significant"].item()


@pytest.mark.parametrize("sample_key", ["mouse", "condition", None])
def test_single_replicate_gives_shift_without_interval(store, sample_key):
    adata = simulate_experiment(store, -0.2, n_replicates=1)
    table = tl.compare(adata, "condition", sample_key=sample_key)
    assert table["shift"].item() < -0.1
    assert table[["low", "high", "significant"]].isna().all(axis=None)
