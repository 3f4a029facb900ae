"""Contrasts between conditions, on experiments with known pseudotime and fates that are simulated independently."""

import logging
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from anndata import AnnData
from assertions import assert_adata_equal
from scipy import stats
from scipy.spatial import KDTree

from pseudodiff import InputError, pl, tl
from pseudodiff._results.pseudotime import write_result
from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.contrasts.moderated import (
    REPLICATE_SD_GRID,
    ReplicateSummary,
    compute_moderated_effect,
    fit_variance_grid,
)
from pseudodiff._stats.contrasts.negative_binomial import fit_dispersion_grid

N_GENES = 120
TARGET_GENES = [f"gene_{index}" for index in range(0, 18, 3)]
CONTRASTS = [tl.compare_abundance, tl.compare_fates, tl.compare_genes]
parametrize_contrasts = pytest.mark.parametrize("contrast", CONTRASTS)


def simulate_experiment(
    seed=0,
    replicate_sizes=((300,) * 4, (300,) * 4),
    retention=None,
    fold_change=None,
    pseudotime_sd=0.02,
    replicate_sd=0.12,
    **params,
):
    """Simulate a control and a mutant on a bifurcation at pseudotime 0.5.

    A mutant cell is retained with probability `retention(obs)`. Its `TARGET_GENES` are scaled by `fold_change(obs)`.
    """
    rng = np.random.default_rng(seed)
    labels = [
        (genotype, f"m{index}")
        for genotype, sizes in zip(("control", "mutant"), replicate_sizes, strict=True)
        for index in range(len(sizes))
    ]
    n_replicates = len(labels)
    replicate_index = np.repeat(np.arange(n_replicates), np.concatenate(replicate_sizes))
    obs = pd.DataFrame([labels[index] for index in replicate_index], columns=["genotype", "mouse"])
    obs["replicate"] = replicate_index
    obs["true_pseudotime"] = rng.random(len(obs)) ** rng.lognormal(0, 0.08, n_replicates)[replicate_index]
    obs["is_left"] = rng.random(len(obs)) < rng.normal(0.5, 0.03, n_replicates)[replicate_index]
    if retention:
        is_retained = (obs["genotype"] == "control") | (rng.random(len(obs)) < retention(obs))
        obs = obs[is_retained].reset_index(drop=True)

    pseudotime = obs["true_pseudotime"].to_numpy()[:, None]
    is_left = obs["is_left"].to_numpy()[:, None]
    transient_mean = 1 + 15 * np.exp(-0.5 * ((pseudotime - np.linspace(0, 1, N_GENES)) / 0.12) ** 2)
    lineage_mean = 1 + 30 * np.maximum(pseudotime - 0.5, 0) * (is_left == np.arange(N_GENES) % 2)
    mean = np.choose(np.arange(N_GENES) % 3, [5.0, transient_mean, lineage_mean])
    mean *= rng.lognormal(0, replicate_sd, (n_replicates, N_GENES))[obs["replicate"]]
    if fold_change:
        mean[:, 0:18:3] *= np.where(obs["genotype"] == "mutant", fold_change(obs), 1)[:, None]
    counts = rng.poisson(mean * rng.gamma(5, 0.2, mean.shape) * rng.lognormal(0, 0.3, pseudotime.shape))

    adata = AnnData(obs=obs.rename(index=str), var=pd.DataFrame(index=[f"gene_{index}" for index in range(N_GENES)]))
    adata.layers["spliced"] = sp.csr_matrix(counts, dtype="f")
    adata.layers["unspliced"] = sp.csr_matrix(counts // 3, dtype="f")
    standardized_errors = rng.normal(size=pseudotime.shape) + rng.normal(size=(len(obs), 20))
    store_posterior_samples(adata, pseudotime + pseudotime_sd * standardized_errors, **params)
    left_probability = 0.5 + np.clip((pseudotime - 0.5) * 3, 0, 0.5) * np.where(is_left, 1, -1)
    adata.obsm["pseudotime_fates"] = np.c_[left_probability, 1 - left_probability]
    adata.uns["pseudotime_lineages"] = {"names": np.array(["Left", "Right"], object), "version": 1}
    return adata


def store_posterior_samples(adata, samples, **params):
    params |= {"spliced": ["spliced"], "unspliced": ["unspliced"]}
    samples = samples.clip(0, 1).astype(np.float32)
    summary = {"leading": np.ones(samples.shape[1], bool), "direction_confidence": 1.0, "trajectory_support": 1.0}
    write_result(adata, "pseudotime", samples, summary | {"params": params, "model_hash": "0"})


def add_group_effects(adata, labels, sd):
    """Scale the spliced counts by a log-normal factor per gene and group in `labels`."""
    codes = pd.factorize(labels)[0]
    factors = np.random.default_rng(1).lognormal(0, sd, (codes.max() + 1, N_GENES))[codes]
    counts = np.random.default_rng(2).poisson(adata.layers["spliced"].toarray() * factors)
    adata.layers["spliced"] = sp.csr_matrix(counts, dtype="f")


def run_contrast(contrast, adata, **options):
    return contrast(adata, "genotype", **{"sample_key": "mouse"} | options)


def select_significant(table):
    return table[table["q_value"] < 0.05]


def compute_late_downregulation(obs):
    return np.where(obs["true_pseudotime"] > 2 / 3, 0.5, 1)


def compute_enriched_interval_retention(obs):
    return np.where(obs["true_pseudotime"].between(0.3, 0.6), 1, 0.5)


def compute_depleted_lineage_retention(obs):
    return np.where(obs["is_left"] & (obs["true_pseudotime"] > 0.55), 0.1, 1)


@pytest.fixture(scope="module")
def cached_downregulated():
    return simulate_experiment(fold_change=compute_late_downregulation)


@pytest.fixture
def downregulated(cached_downregulated):
    yield cached_downregulated.copy()
    plt.close("all")


@pytest.mark.parametrize("n_covariates", range(3))
def test_grid_fit_matches_statsmodels_weighted_least_squares(n_covariates):
    from statsmodels.regression.linear_model import WLS

    rng = np.random.default_rng(n_covariates)
    is_treated = np.arange(9) < 4
    covariates = rng.normal(size=(9, n_covariates))
    sampling_variance = np.outer(rng.lognormal(0, 1, 9), rng.lognormal(-3, 1, 3))
    values = rng.normal(0, 0.4, sampling_variance.shape)
    collinear_design = Design(is_treated, np.c_[covariates, 2 * covariates])
    fit = fit_variance_grid(collinear_design, ReplicateSummary(values, sampling_variance, sampling_variance))
    design_matrix = np.c_[np.ones(9), covariates, is_treated]
    for feature in range(3):
        expected_log_likelihood = []
        for grid_index, sd in enumerate(REPLICATE_SD_GRID):
            variance = sampling_variance[:, feature] + sd**2
            expected = WLS(values[:, feature], design_matrix, 1 / variance).fit()
            assert fit.estimate[grid_index, feature] == pytest.approx(expected.params[-1])
            assert fit.variance[grid_index, feature] == pytest.approx(expected.normalized_cov_params[-1, -1])
            log_determinant = np.linalg.slogdet(expected.normalized_cov_params)[1]
            expected_log_likelihood.append((log_determinant - np.log(variance).sum() - expected.ssr) / 2)
        np.testing.assert_allclose(np.diff(fit.log_likelihood[:, feature]), np.diff(expected_log_likelihood), atol=1e-7)


def test_count_model_matches_statsmodels_negative_binomial_glm():
    from statsmodels.genmod.families import NegativeBinomial
    from statsmodels.genmod.generalized_linear_model import GLM

    rng = np.random.default_rng(0)
    design = Design(np.arange(9) < 4, rng.normal(size=(9, 1)))
    exposure = rng.lognormal(3, 1, 9)
    counts = 1.0 + rng.poisson(exposure * rng.lognormal(design.is_treated, 0.4))
    fit, likelihood_ratio = fit_dispersion_grid(design, counts[:, None], exposure[:, None])
    design_matrix = np.c_[np.ones(9), design.covariates, design.is_treated]
    for grid_index in (0, 10, 16):
        family = NegativeBinomial(alpha=REPLICATE_SD_GRID[grid_index] ** 2)
        full_fit = GLM(counts, design_matrix, family, exposure=exposure).fit()
        null_fit = GLM(counts, design_matrix[:, :-1], family, exposure=exposure).fit()
        assert fit.estimate[grid_index, 0] == pytest.approx(full_fit.params[-1], rel=1e-3)
        assert fit.variance[grid_index, 0] == pytest.approx(full_fit.bse[-1] ** 2, rel=1e-3)
        assert likelihood_ratio[grid_index, 0] == pytest.approx(null_fit.deviance - full_fit.deviance, rel=1e-3)


def test_moderated_p_values_match_limma_with_true_prior():
    rng = np.random.default_rng(0)
    prior_dof = 8
    prior_scale = 0.2
    values = rng.normal(size=(6, 3000)) * prior_scale
    values *= np.sqrt(prior_dof / rng.chisquare(prior_dof, 3000))
    sampling_variance = np.full(values.shape, 1e-8)
    design = Design(np.arange(6) < 3, np.empty((6, 0)))
    fit = fit_variance_grid(design, ReplicateSummary(values, sampling_variance, sampling_variance))
    effect = compute_moderated_effect(fit)

    pooled_variance = (values[:3].var(0, ddof=1) + values[3:].var(0, ddof=1)) / 2
    dof = prior_dof + 4
    moderated_variance = (prior_dof * prior_scale**2 + 4 * pooled_variance) / dof
    t_statistic = (values[:3].mean(0) - values[3:].mean(0)) / np.sqrt(moderated_variance * 2 / 3)
    expected = 2 * stats.t.sf(np.abs(t_statistic), dof)
    assert np.median(np.abs(np.log(effect.p_value / expected))[expected < 0.01]) < 0.4
    assert stats.kstest(effect.p_value, "uniform").pvalue > 0.01


@pytest.mark.parametrize("replicate_sizes", [((200, 200), (200, 200)), ((400, 30, 150, 200, 300), (40, 90))])
def test_type_one_error_is_controlled_under_replicate_variation(replicate_sizes):
    experiments = [simulate_experiment(seed, replicate_sizes, replicate_sd=0.3) for seed in range(15)]
    for contrast in CONTRASTS:
        tables = [run_contrast(contrast, adata) for adata in experiments]
        assert sum(len(select_significant(table)) > 0 for table in tables) <= 2
        assert (pd.concat(tables)["p_value"] < 0.05).mean() < 0.1


def test_compare_genes_recovers_fold_change_and_onset(downregulated):
    original = downregulated.copy()
    table = run_contrast(tl.compare_genes, downregulated)
    assert set(table.index[:6]) == set(TARGET_GENES)
    assert 6 <= len(select_significant(table)) <= 7
    genes = table.loc[TARGET_GENES]
    np.testing.assert_allclose(genes["log_fold_change"], -1, atol=0.35)
    np.testing.assert_allclose(genes["onset"], 2 / 3, atol=0.1)
    assert (genes["onset_low"] < 2 / 3).all()
    assert (genes["onset_high"] > 2 / 3).all()
    assert ((genes["log_fold_change_low"] < -1) & (genes["log_fold_change_high"] > -1)).sum() >= 5
    assert_adata_equal(downregulated, original)


def test_constitutive_knockout_has_early_onset_and_finite_fold_change():
    genes = run_contrast(tl.compare_genes, simulate_experiment(fold_change=lambda obs: 0)).loc[TARGET_GENES]
    assert (genes["q_value"] < 1e-6).all()
    assert (genes["onset"] < 0.1).all()
    assert genes["log_fold_change"].between(-15, -4).all()


def test_lineage_specific_change_is_attributed_to_that_lineage():
    adata = simulate_experiment(
        fold_change=lambda obs: np.where(obs["is_left"] & (obs["true_pseudotime"] > 0.6), 0.4, 1)
    )
    significant = select_significant(run_contrast(tl.compare_genes, adata))
    assert (significant.loc[TARGET_GENES, "measured_in"] == "lineage Left").all()
    assert set(TARGET_GENES) <= set(select_significant(run_contrast(tl.compare_genes, adata, lineage="Left")).index)
    assert select_significant(run_contrast(tl.compare_genes, adata, lineage="Right")).empty


@pytest.mark.parametrize(
    "retention",
    [
        compute_enriched_interval_retention,
        compute_depleted_lineage_retention,
        lambda obs: np.exp(-5 * obs["true_pseudotime"]),
    ],
)
def test_abundance_change_yields_no_significant_genes_with_noisy_pseudotime(retention):
    """Without the misalignment correction, the last case yields about 25 false positives."""
    adata = simulate_experiment(
        replicate_sizes=((700,) * 4, (3000,) * 4), retention=retention, pseudotime_sd=0.1, replicate_sd=0.03
    )
    assert select_significant(run_contrast(tl.compare_genes, adata)).empty


def test_enriched_interval_is_localized_and_changes_no_fate():
    adata = simulate_experiment(replicate_sizes=((400,) * 4, (700,) * 4), retention=compute_enriched_interval_retention)
    table = run_contrast(tl.compare_abundance, adata)
    is_inside = (table["start"] > 0.28) & (table["end"] < 0.62)
    is_outside = (table["end"] < 0.3) | (table["start"] > 0.6)
    assert is_inside.any()
    assert (table["q_value"][is_inside] < 0.05).all()
    assert (table["q_value"][is_outside] > 0.05).all()
    np.testing.assert_allclose(table["log_fold_change"][is_inside], 1, atol=0.3)
    assert select_significant(run_contrast(tl.compare_fates, adata)).empty


def test_depleted_lineage_is_detected_and_localized():
    adata = simulate_experiment(retention=compute_depleted_lineage_retention)
    fates = run_contrast(tl.compare_fates, adata)
    committed = adata.obs[adata.obs["true_pseudotime"] > 2 / 3]
    proportions = committed.groupby("genotype")["is_left"].mean()
    expected = np.log2(proportions["mutant"] / proportions["control"])
    assert fates.loc["Left", "log_fold_change"] == pytest.approx(expected, abs=0.3)
    assert fates.loc["Left", "q_value"] < 0.001
    assert fates.loc["Right", "log_fold_change"] > 0
    windows = select_significant(run_contrast(tl.compare_abundance, adata, lineage="Left"))
    assert not windows.empty
    assert (windows["end"] > 0.55).all()
    assert (windows["log_fold_change"] < 0).all()


def test_absent_lineage_is_depleted_in_every_window():
    adata = simulate_experiment(retention=lambda obs: ~obs["is_left"])
    adata.obsm["pseudotime_fates"] = np.c_[adata.obs["is_left"], ~adata.obs["is_left"]].astype(float)
    windows = run_contrast(tl.compare_abundance, adata, lineage="Left")
    assert (windows["q_value"] < 0.01).all()
    assert (windows["log_fold_change"] < -4).all()


def test_complete_arrest_is_significant_despite_uncertain_pseudotime_scale():
    adata = simulate_experiment(replicate_sizes=((300,) * 4,) * 2, retention=lambda obs: obs["true_pseudotime"] < 0.5)
    exponents = np.random.default_rng(0).lognormal(0, 0.8, 20)
    store_posterior_samples(adata, adata.obsm["pseudotime_samples"] ** exponents * np.tile([1, 0.6], 10))
    last_window = run_contrast(tl.compare_abundance, adata).iloc[-1]
    assert last_window["q_value"] < 0.001
    assert last_window["log_fold_change_high"] < -2


def test_doubled_stage_is_located_under_replicate_variation():
    rng = np.random.default_rng(0)
    adata = simulate_experiment(replicate_sizes=((400,) * 4,) * 2)
    pseudotime = adata.obs["true_pseudotime"].to_numpy()[:, None]
    in_stage = (pseudotime > 0.2) & (pseudotime < 0.75)
    n_located = 0
    for _ in range(20):
        logits = rng.normal(0, 0.5, 8) * pseudotime + in_stage * (
            rng.normal(0, 0.2, 8) + np.log(2) * (np.arange(8) > 3)
        )
        adata.obs["mouse"] = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        adata.obs["genotype"] = np.where(adata.obs["mouse"] > 3, "mutant", "control")
        windows = select_significant(run_contrast(tl.compare_abundance, adata))
        n_located += (windows["start"].between(0.15, 0.7) & (windows["log_fold_change"] > 0)).any()
    assert n_located >= 14


def test_tenfold_lower_depth_yields_no_false_genes():
    adata = simulate_experiment(replicate_sd=0.01, fold_change=lambda obs: 0.25)
    rng = np.random.default_rng(0)
    counts = np.c_[adata.layers["spliced"].toarray(), rng.poisson(rng.lognormal(-2, 1, 600), (adata.n_obs, 600))]
    counts = rng.binomial(counts.astype(int), np.where(adata.obs[["genotype"]] == "mutant", 0.1, 1))
    counts = sp.csr_matrix(counts, dtype="f")
    extended = AnnData(obs=adata.obs, obsm=adata.obsm, uns=adata.uns, layers={"spliced": counts, "unspliced": counts})
    extended.var_names = [f"gene_{index}" for index in range(extended.n_vars)]
    assert set(select_significant(run_contrast(tl.compare_genes, extended)).index) == set(TARGET_GENES)


@pytest.mark.parametrize("counts_location", ["counts", "raw", None])
def test_smoothed_values_are_replaced_by_counts_or_rejected(downregulated, counts_location):
    expected = run_contrast(tl.compare_genes, downregulated)
    counts = downregulated.layers["spliced"]
    log_counts = np.log1p(counts.toarray())
    downregulated.layers["spliced"] = log_counts[KDTree(log_counts).query(log_counts, 10)[1]].mean(1)
    if counts_location is None:
        with pytest.raises(InputError, match="'spliced' are smoothed or imputed"):
            run_contrast(tl.compare_genes, downregulated)
        return
    if counts_location == "raw":
        downregulated.raw = AnnData(counts, var=downregulated.var)
    else:
        downregulated.layers["counts"] = counts
    pd.testing.assert_frame_equal(run_contrast(tl.compare_genes, downregulated), expected)


def test_log_normalized_values_are_not_rejected_as_smoothed(downregulated):
    counts = downregulated.layers["spliced"].toarray()
    downregulated.layers["spliced"] = np.log1p(1e4 * counts / counts.sum(1, keepdims=True))
    assert set(run_contrast(tl.compare_genes, downregulated).index[:6]) == set(TARGET_GENES)


def simulate_zero_block(is_affected):
    """An experiment whose run found a block of zeros: 20 genes in the cells `is_affected(obs)`. Also returns those."""
    adata = simulate_experiment(n_unmeasured_genes=20)
    genes = adata.var_names[:60:3]
    counts = adata.layers["spliced"].toarray()
    counts[np.ix_(is_affected(adata.obs), adata.var_names.isin(genes))] = 0
    adata.layers["spliced"] = counts
    return adata, genes


def test_genes_deleted_in_a_condition_are_tested_and_plotted(caplog):
    adata, genes = simulate_zero_block(lambda obs: obs["genotype"] == "mutant")
    assert set(select_significant(run_contrast(tl.compare_genes, adata)).index) >= set(genes)
    ax = pl.gene_trends(adata, genes[0], groupby="genotype", show=False)
    plt.close(ax.figure)
    assert sorted(line.get_ydata().max() > 1 for line in ax.lines) == [False, True]
    assert not caplog.messages


@pytest.mark.parametrize("evidence", ["one replicate", "missing annotation", "reciprocal block"])
def test_genes_with_evidence_of_an_outer_join_are_excluded_by_name(evidence, caplog):
    adata, genes = simulate_zero_block(lambda obs: obs["replicate"] >= (7 if evidence == "one replicate" else 4))
    if evidence == "missing annotation":
        adata.var["gene_ids"] = adata.var_names.where(~adata.var_names.isin(genes))
    if evidence == "reciprocal block":
        adata.layers["spliced"][adata.obs["genotype"] == "control", 60::3] = 0
    assert not run_contrast(tl.compare_genes, adata).index.isin(genes).any()
    (message,) = caplog.messages
    assert all(repr(gene) in message for gene in genes)


def test_pseudotime_uncertainty_widens_intervals():
    adata = simulate_experiment(
        retention=lambda obs: np.exp(-1.5 * obs["true_pseudotime"]), fold_change=compute_late_downregulation
    )

    def measure_interval_widths():
        windows = run_contrast(tl.compare_abundance, adata)
        genes = run_contrast(tl.compare_genes, adata).loc[TARGET_GENES]
        abundance_width = (windows["log_fold_change_high"] - windows["log_fold_change_low"]).iloc[0]
        onset_width = (genes["onset_high"] - genes["onset_low"]).mean()
        return np.array([abundance_width, onset_width])

    baseline_widths = measure_interval_widths()
    samples = adata.obsm["pseudotime_samples"].copy()
    samples[:, :8] = 1 - samples[:, :8]
    store_posterior_samples(adata, samples)
    assert (measure_interval_widths() > 1.3 * baseline_widths).all()


def test_pairing_is_used_only_when_specified():
    adata = simulate_experiment(fold_change=lambda obs: 0.65, replicate_sd=0.03, batch_key="mouse")
    add_group_effects(adata, adata.obs["mouse"], 0.5)
    assert select_significant(run_contrast(tl.compare_genes, adata)).empty
    paired = run_contrast(tl.compare_genes, adata, paired=True)
    assert len(select_significant(paired).index.intersection(TARGET_GENES)) >= 5
    pd.testing.assert_frame_equal(paired, run_contrast(tl.compare_genes, adata, sample_key="replicate", paired="mouse"))


def test_covariate_is_adjusted_for_and_defaults_to_batch_key():
    adata = simulate_experiment(fold_change=lambda obs: 0.5, replicate_sd=0.03, batch_key="chip")
    adata.obs["chip"] = np.where(adata.obs["replicate"].isin([0, 1, 2, 4]), "a", "b")
    add_group_effects(adata, adata.obs["chip"], 0.4)
    adjusted = run_contrast(tl.compare_genes, adata, covariates="chip")
    unadjusted = run_contrast(tl.compare_genes, adata, covariates=[])
    assert set(select_significant(adjusted).index) == set(TARGET_GENES)
    adjusted_null_sd = adjusted["log_fold_change"].drop(TARGET_GENES).std()
    assert adjusted_null_sd < 0.6 * unadjusted["log_fold_change"].drop(TARGET_GENES).std()
    pd.testing.assert_frame_equal(run_contrast(tl.compare_genes, adata), adjusted)


@pytest.mark.parametrize("batch_key", ["genotype", "replicate", "is_left"])
def test_batch_key_that_does_not_group_replicates_is_ignored(downregulated, batch_key):
    expected = run_contrast(tl.compare_genes, downregulated)
    downregulated.uns["pseudotime"]["params"]["batch_key"] = batch_key
    pd.testing.assert_frame_equal(run_contrast(tl.compare_genes, downregulated), expected)


def test_compare_accepts_confounded_batch_key(downregulated):
    expected = run_contrast(tl.compare, downregulated)
    downregulated.obs["site"] = downregulated.obs["genotype"].str[0]
    downregulated.uns["pseudotime"]["params"]["batch_key"] = "site"
    pd.testing.assert_frame_equal(run_contrast(tl.compare, downregulated), expected)


@pytest.mark.parametrize("contrast", [*CONTRASTS, tl.compare])
def test_reference_matches_condition_by_string(downregulated, contrast):
    downregulated.obs["genotype"] = (downregulated.obs["genotype"] == "mutant").astype(int)
    expected = run_contrast(contrast, downregulated, reference=1)
    pd.testing.assert_frame_equal(run_contrast(contrast, downregulated, reference="1"), expected)


@parametrize_contrasts
def test_conditions_use_one_reference_and_unreplicated_condition_has_no_q_value(downregulated, contrast, caplog):
    obs = downregulated.obs
    obs["genotype"] = obs["genotype"].mask(obs["replicate"] == 7, "unreplicated")
    obs.loc[downregulated.obs_names[:5], "mouse"] = None
    with caplog.at_level(logging.WARNING, "pseudodiff"):
        table = run_contrast(contrast, downregulated, reference="control")
    unreplicated = table[table["condition"] == "unreplicated"]
    mutant = table[table["condition"] == "mutant"]
    assert len(unreplicated) == len(mutant) == len(table) / 2
    assert unreplicated["q_value"].isna().all()
    assert unreplicated["log_fold_change"].notna().all()
    assert mutant["q_value"].between(0, 1).all()
    (message,) = caplog.messages
    assert "'unreplicated'" in message
    assert "one replicate" in message


@parametrize_contrasts
def test_swapping_reference_negates_fold_change(downregulated, contrast):
    forward = run_contrast(contrast, downregulated, reference="control").sort_index()
    reverse = run_contrast(contrast, downregulated, reference="mutant").sort_index()
    np.testing.assert_allclose(forward["log_fold_change"], -reverse["log_fold_change"], atol=1e-3)
    np.testing.assert_allclose(forward["q_value"], reverse["q_value"], atol=1e-3)


@parametrize_contrasts
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_handles_truncated_replicates_and_missing_fates(downregulated, contrast):
    downregulated.obsm["pseudotime_fates"][::9] = np.nan
    is_expressed = np.arange(N_GENES) < N_GENES - 1
    downregulated.layers["spliced"] = downregulated.layers["spliced"] @ sp.diags(is_expressed.astype("f"))
    obs = downregulated.obs
    table = run_contrast(contrast, downregulated, mask_obs=(obs["mouse"] != "m0") | (obs["true_pseudotime"] < 0.3))
    if contrast is tl.compare_genes:
        assert set(table.index[:6]) == set(TARGET_GENES)
        assert table.iloc[-1, 1:].isna().all()
        assert (table["pseudotime_shift"].notna() == (table["pattern"] == "shifted")).all()
        table = table.iloc[:-1].drop(columns="pseudotime_shift")
    assert np.isfinite(table.select_dtypes("number")).all(axis=None)


@pytest.mark.parametrize("contrast", [*CONTRASTS, pl.compare])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": ["age", "site"]}, r"groupby='genotype'.* is confounded with the covariate obs\['site'\]\."),
        ({"paired": "replicate"}, r"groupby='genotype'.* is confounded with the pairs in obs\['replicate'\]"),
        ({"covariates": "true_pseudotime"}, "varies within a replicate"),
        ({"covariates": "weight"}, "missing or infinite"),
        ({"covariates": "sex"}, "No adata.obs column 'sex'"),
        ({"paired": True, "sample_key": None}, "sample_key"),
        ({"reference": "wild"}, "'control', 'mutant'"),
        ({"mask_obs": {"genotype": "mutant"}}, "two conditions"),
    ],
)
def test_invalid_design_raises_input_error(downregulated, contrast, options, message):
    obs = downregulated.obs
    obs["site"] = obs["genotype"].str[0]
    obs["age"] = obs["replicate"] % 3
    obs["weight"] = np.nan
    with pytest.raises(InputError, match=message):
        run_contrast(contrast, downregulated, **options)
    assert not plt.get_fignums()


def test_plot_draws_replicates_and_shades_significant_windows():
    adata = simulate_experiment(replicate_sizes=((400,) * 3, (700,) * 4), retention=compute_enriched_interval_retention)
    adata.obs["genotype"] = adata.obs["genotype"].replace("mutant", r"$\invalid$")
    ax = run_contrast(pl.compare, adata, reference="control", show=False)
    ax.figure.canvas.draw()
    plt.close(ax.figure)
    assert len(ax.lines) == 3 + 4 + 2
    grid, control_density = ax.lines[3].get_data()
    mutant_density = ax.lines[-1].get_ydata()
    assert control_density.mean() == pytest.approx(1)
    density_ratio = np.interp([0.1, 0.45, 0.85], grid, mutant_density / control_density)
    np.testing.assert_allclose(density_ratio, [1, 2, 1], rtol=0.25)
    windows = select_significant(run_contrast(tl.compare_abundance, adata, reference="control"))
    assert len(ax.patches) == len(windows) > 0
    assert [text.get_text() for text in ax.texts] == [f"{value:+.1f}" for value in windows["log_fold_change"]]


def test_tutorial_recovers_simulated_effects():
    repository = Path(__file__).parents[1]
    run_page = runpy.run_path(str(repository / "benchmarks" / "tutorial_figures.py"))["run_page"]
    variables, figures = run_page(repository / "docs" / "conditions.md", AnnData())
    windows = select_significant(variables["windows"])
    fates = select_significant(variables["fates"])
    genes = select_significant(variables["genes"])
    obs = variables["adata"].obs
    midpoint = obs["pseudotime_mean"][np.abs(variables["time"] - 0.425) < 0.02].median()
    assert ((windows["start"] < midpoint) & (windows["end"] > midpoint) & (windows["log_fold_change"] > 0.7)).any()
    assert fates.loc["Alpha", "log_fold_change"] < -0.7
    assert genes.index[:5].str.startswith("Target").all()
    assert 5 <= len(genes) <= 7
    assert len(figures) == 3
    assert all(path.is_file() for path in figures)
