from dataclasses import fields

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.stats import poisson, spearmanr

from pseudodiff import Prior
from pseudodiff._errors import InputError
from pseudodiff._kinetics import integrate_kinetics
from pseudodiff.simulation import ranges, simulate
from pseudodiff.simulation.lineages import N_STEPS, sample_topology
from pseudodiff.simulation.programs import sample_programs
from pseudodiff.simulation.sampler import BatchedSampler

AGE_STEP = 1 / (N_STEPS - 1)


def simulate_batch(prior, seed=0, n_sets=8, n_cells=200, n_genes=40, **options):
    generator = torch.Generator().manual_seed(seed)
    return simulate(prior, n_sets=n_sets, n_cells=n_cells, n_genes=n_genes, generator=generator, **options)


@pytest.mark.parametrize(("beta", "gamma"), [(8.0, 3.0), (2.0, 9.0), (5.0, 5.0), (400.0, 20.0)])
def test_kinetics_match_an_ode_solver(beta, gamma):
    def compute_alpha(t):
        return np.logaddexp(0, 3 * np.sin(7 * t) + 1)

    def compute_gamma(t):
        return gamma * (1 + t)

    time = np.linspace(0, 1, 400)
    midpoints = np.r_[0, (time[1:] + time[:-1]) / 2]
    rates = (torch.tensor(x)[:, None] for x in (compute_alpha(midpoints), np.full(400, beta), compute_gamma(midpoints)))
    unspliced, spliced = integrate_kinetics(*rates, time[1])
    expected = solve_ivp(
        lambda t, y: [compute_alpha(t) - beta * y[0], beta * y[0] - compute_gamma(t) * y[1]],
        (0, 1),
        [compute_alpha(0) / beta, compute_alpha(0) / gamma],
        t_eval=time,
        method="LSODA",
        rtol=1e-9,
        atol=1e-12,
    ).y
    np.testing.assert_allclose(unspliced[:, 0], expected[0], atol=0.005 * expected[0].max())
    np.testing.assert_allclose(spliced[:, 0], expected[1], atol=0.001 * expected[1].max())


def test_gaussian_process_has_the_rbf_covariance():
    time = torch.linspace(0, 1, 6)
    curves = BatchedSampler(torch.Generator().manual_seed(0), 20_000).sample_gaussian_process(
        time, torch.full((20_000, 1), 0.3)
    )
    expected = torch.exp(-((time[:, None] - time) ** 2) / (2 * 0.3**2))
    np.testing.assert_allclose(curves[:, 0].T.cov(), expected, atol=0.04)


@pytest.mark.parametrize("seed", range(6))
def test_simulations_are_counts_with_pseudotime_from_0_to_1(seed):
    result = simulate_batch(Prior(), seed)
    for counts in (result.spliced, result.unspliced):
        assert (counts >= 0).all() and (counts == counts.round()).all()
    assert (result.pseudotime.amin(1) == 0).all() and (result.pseudotime.amax(1) == 1).all()
    assert result.root.any(1).all() and result.terminal.any(1).all()


@pytest.mark.parametrize("rate", [0, 0.01, 0.3, 1, 2.5, 6, 40, 5000])
def test_counts_follow_the_poisson_distribution(rate):
    counts = (
        BatchedSampler(torch.Generator().manual_seed(0), 1).sample_poisson(torch.full((200_000,), float(rate))).numpy()
    )
    values, frequencies = np.unique(counts, return_counts=True)
    np.testing.assert_allclose(frequencies.cumsum() / len(counts), poisson(rate).cdf(values), atol=0.005)


@pytest.mark.parametrize("unspliced", [True, False])
def test_days_correlate_with_pseudotime_and_plate_amplification_keeps_dropouts(unspliced):
    course, plate = (simulate_batch(Prior.clean(time_course=1.0, plate=p), unspliced=unspliced) for p in (0.0, 1.0))
    assert (course.unspliced is None) != unspliced
    assert (
        np.median(
            [spearmanr(day, pseudotime)[0] for day, pseudotime in zip(course.day, course.pseudotime, strict=True)]
        )
        > 0.8
    )
    assert (course.day[course.root] == course.day.amin(1, keepdim=True).expand_as(course.day)[course.root]).all()
    assert plate.spliced.mean() > 5 * course.spliced.mean()
    assert (plate.spliced == 0).float().mean() > 0.8 * (course.spliced == 0).float().mean()


FEATURES = [field.name for field in fields(Prior) if field.type is float]
RANGE_PREFIXES = {
    "branching": "BRANCH_",
    "converging": "CONVERGENCE_",
    "returning": "RETURN_",
    "treatment": "TREATMENT_",
    "state_dependent_depth": "STATE_DEPTH_",
    "doublets": "DOUBLET_",
    "rare_lineage": "RARE_",
    "staged": "STAGE_",
    "piles": "PEAK_",
    "stem_cells": "STEM_",
    "gaps": "GAP_",
    "islands": "DISCONNECTED_",
    "adult_tissue": "ADULT_",
    "late_boost": "BOOST_",
    "dominant_genes": "DOMINANT_",
    "varying_rates": "VARYING_",
    "cell_cycle": "CYCLE_",
    "nuisance": "MODULE_",
    "batches": "BATCH_",
    "depth_trend": "TREND_",
    "misassignment": "MISASSIGNMENT_",
    "single_nucleus": "NUCLEUS_",
    "weak_lag": "WEAK_",
    "no_lag": "NO_LAG_",
    "slow_tree": "SLOW_",
    "no_trajectory": "STEADY_",
    "time_course": "COURSE_",
    "parallel_lineages": "PARALLEL_",
    "gradients": "GRADIENT_",
    "lasting_subtypes": "SUBTYPE_",
    "plate": "PLATE_",
    "uneven_quality": "QUALITY_",
    "mixed_depth": "SHALLOW_",
    "selected_genes": "SELECTED_",
}
FEATURE_WITH_SHARED_RANGES = {"islands": "no_trajectory", "slow_tree": "adult_tissue", "no_lag": "merging"}
FEATURES_WITHOUT_RANGES = ("swapped_layers", "merging")


@pytest.mark.parametrize("feature", [name for name in FEATURES if name not in FEATURES_WITHOUT_RANGES])
def test_feature_ranges_affect_counts_only_when_enabled(feature, monkeypatch):
    """All other features are enabled, since any of them could imply `feature`."""
    probabilities = dict.fromkeys(FEATURES, 0.5) | dict.fromkeys(
        ("no_trajectory", "time_course", "no_lag", "merging", "plate"), 0.2
    )
    if feature in FEATURE_WITH_SHARED_RANGES:
        probabilities[FEATURE_WITH_SHARED_RANGES[feature]] = 0.0

    def simulate_counts(value, unspliced=True):
        prior = Prior(**probabilities | {feature: value, "max_lineages": 3, "depth": (50, 50)})
        result = simulate_batch(prior, n_sets=64, n_cells=30, n_genes=8, unspliced=unspliced)
        return torch.cat([result.spliced, result.unspliced]) if unspliced else result.spliced

    disabled = simulate_counts(0.0)
    disabled_single_layer = simulate_counts(0.0, False)
    enabled = simulate_counts(1.0)
    for name, value in list(vars(ranges).items()):
        if name.startswith(RANGE_PREFIXES[feature]) and not isinstance(value, int):
            monkeypatch.setattr(ranges, name, tuple(x / 2 for x in value) if isinstance(value, tuple) else value / 2)
    assert torch.equal(simulate_counts(0.0), disabled)
    assert torch.equal(simulate_counts(0.0, False), disabled_single_layer)
    assert not torch.equal(simulate_counts(1.0), enabled)


def test_disabled_features_are_absent_from_ground_truth():
    disabled = dict.fromkeys(("islands", "no_trajectory", "branching", "time_course", "no_lag"), 0.0)
    result = simulate_batch(Prior(adult_tissue=1.0, **disabled), n_sets=32)
    assert (result.lineage == 0).all() and (result.day == -1).all() and result.has_direction.all()
    assert result.has_trajectory.all()
    assert simulate_batch(Prior(converging=0, parallel_lineages=0, no_trajectory=0, no_lag=0), n_sets=32).is_tree.all()


def test_lineages_diverge_at_branch_time():
    result = simulate_batch(Prior.clean(branching=1.0), n_cells=2000)
    for pseudotime, lineage, branch_time in zip(result.pseudotime, result.lineage, result.branch_time, strict=True):
        assert (
            -AGE_STEP < pseudotime[lineage == 1].min() - branch_time[1, 0].clamp(min=0) < 0.05
        )  # density is discretized


def test_stem_cell_lineages_have_equal_programs_before_divergence():
    sampler = BatchedSampler(torch.Generator().manual_seed(0), 200)
    topology = sample_topology(
        Prior.clean(branching=1.0, stem_cells=1.0), sampler, torch.zeros(200, 1, dtype=torch.bool)
    )
    activity = sample_programs(sampler, topology).activity
    is_undiverged = (topology.age < topology.divergence_age[:, 0, :, None] - AGE_STEP) & (topology.branch_age <= 1)[
        ..., None
    ]
    assert (activity - activity[:, :1])[is_undiverged].abs().max() < 1e-5


def test_simulation_is_reproducible_and_cells_are_shuffled():
    first = simulate_batch(Prior())
    assert torch.equal(first.spliced, simulate_batch(Prior()).spliced)
    assert not torch.equal(first.spliced, simulate_batch(Prior(), seed=1).spliced)
    assert max(abs(spearmanr(pseudotime, np.arange(200))[0]) for pseudotime in first.pseudotime) < 0.25


def compute_unspliced_lead(result):
    """Compute the mean signed area [sets] of the phase portraits, which is positive where unspliced RNA leads."""
    order = result.pseudotime.argsort(1)[..., None].expand_as(result.spliced)
    u, s = (x.gather(1, order).unflatten(1, (10, -1)).mean(2) for x in (result.unspliced, result.spliced))
    u, s = (x / (x.sum(2, keepdim=True) + 1) for x in (u, s))
    u, s = (x / (x.mean(1, keepdim=True) + 1e-6) for x in (u, s))
    return (u * s.roll(-1, 1) - s * u.roll(-1, 1)).sum(1).mean(1)


def test_unspliced_leads_unless_layers_are_swapped_or_lag_is_disabled():
    baseline, swapped, without_lag = (
        compute_unspliced_lead(simulate_batch(Prior.clean(**change), n_sets=n_sets, n_cells=1000))
        for change, n_sets in (({}, 8), ({"swapped_layers": 1.0}, 8), ({"no_lag": 1.0}, 64))
    )
    assert (baseline > 0).all() and (swapped < 0).all()
    assert without_lag.abs().mean() < 0.3 * baseline.mean()


def test_prior_controls_depth_layer_ratio_and_topology():
    result = simulate_batch(Prior.clean(depth=(4, 4), single_nucleus=1.0, branching=1.0, islands=1.0), n_cells=500)
    np.testing.assert_allclose((result.spliced + result.unspliced).mean((1, 2)), 4, rtol=0.03)
    assert result.unspliced.sum() > result.spliced.sum()
    assert (result.lineage.amax(1) >= 1).all() and (result.lineage.amin(1) == -1).all()


def test_adult_tissue_raises_median_pseudotime_and_dominant_genes_raise_count_fraction():
    def compute_statistics(**change):
        result = simulate_batch(Prior.clean(**change), n_cells=500)
        fractions = result.spliced / result.spliced.sum(-1, keepdim=True)
        return result.pseudotime.median(), fractions[..., :6].sum(-1).quantile(0.95, 1).median()

    baseline = compute_statistics()
    assert compute_statistics(adult_tissue=1.0)[0] > baseline[0] + 0.15
    assert compute_statistics(dominant_genes=1.0)[1] > baseline[1] + 0.1


@pytest.mark.parametrize("change", [{"depth": (3, 1)}, {"depth": 2}, {"gaps": 1.5}, {"max_lineages": 0}])
def test_invalid_prior_raises_error_naming_the_field(change):
    with pytest.raises(InputError, match=next(iter(change))):
        Prior(**change)


# Deep, almost noise-free counts, so that single cells show the effect of a feature.
LOW_NOISE = {"depth": (2000, 2000), "dispersion": (0.01, 0.01)}


def compute_profiles(result):
    """Compute the square roots of the spliced count fractions, [sets, cells, genes]."""
    return (result.spliced / result.spliced.sum(-1, keepdim=True)).sqrt()


def sort_by_pseudotime(result):
    """Sort the profiles of each data set by pseudotime."""
    return compute_profiles(result).take_along_dim(result.pseudotime.argsort(1)[..., None], 1)


def compute_neighbor_distance(result):
    """Compute the distance [sets, cells - 1] between the profiles of cells that are adjacent in pseudotime."""
    return sort_by_pseudotime(result).diff(dim=1).norm(dim=-1)


def test_doublets_lie_off_the_trajectory(monkeypatch):
    monkeypatch.setattr(ranges, "DOUBLET_FRACTION", (0.05, 0.05))

    def compute_outlier_fraction(doublets):
        result = simulate_batch(Prior.clean(doublets=doublets, **LOW_NOISE), n_cells=1000)
        distance = compute_neighbor_distance(result)
        return (distance[:, 1:].minimum(distance[:, :-1]) > 0.06).float().mean()

    assert compute_outlier_fraction(0.0) < 0.002
    assert 0.02 < compute_outlier_fraction(1.0) < 0.06  # doublets of two similar cells are not outliers


def test_returning_trajectories_end_near_their_initial_state(monkeypatch):
    monkeypatch.setattr(ranges, "RETURN_FRACTION", (1.0, 1.0))

    def compute_relative_end_distance(returning):
        profiles = sort_by_pseudotime(simulate_batch(Prior.clean(returning=returning, **LOW_NOISE), n_sets=32))
        distance = (profiles - profiles[:, :1]).norm(dim=-1)
        return (distance[:, -1] / distance.amax(1)).median()

    assert compute_relative_end_distance(0.0) > 0.9
    assert compute_relative_end_distance(1.0) < 0.75


def test_merging_lineages_start_apart_and_end_in_one_state():
    def compute_variance_ratio(result):
        profiles = sort_by_pseudotime(result)
        return (profiles[:, :100].var(1).sum(1) / profiles[:, -100:].var(1).sum(1)).median()

    branching, merging = (
        simulate_batch(Prior.clean(branching=1.0, merging=probability, **LOW_NOISE), n_sets=32, n_cells=1000)
        for probability in (0.0, 1.0)
    )
    assert compute_variance_ratio(branching) < 0.5
    assert compute_variance_ratio(merging) > 2
    assert branching.is_tree.all() and branching.has_direction.all()
    assert not merging.is_tree.any() and not merging.has_direction.any()


@pytest.mark.parametrize("feature", ["merging", "parallel_lineages"])
def test_several_roots_select_one_early_cell_per_lineage(feature, monkeypatch):
    monkeypatch.setattr(ranges, "ROOT_PER_LINEAGE_PROBABILITY", 1.0)
    monkeypatch.setattr(ranges, "ROOT_CLUSTERS_PROBABILITY", 0.0)
    monkeypatch.setattr(ranges, "SELECTION_CLUSTER_FRACTION", (0.2, 0.2))
    result = simulate_batch(Prior.clean(branching=1.0, **{feature: 1.0}), n_sets=32, n_cells=500)
    assert result.descends_from_root.all()
    assert (result.root.sum(1) > 1).float().mean() > 0.8
    assert result.pseudotime[result.root].median() < 0.25
    for root, lineage in zip(result.root, result.lineage, strict=True):
        assert lineage[root].bincount().max() == 1


def test_single_root_in_a_forest_covers_only_the_first_lineage(monkeypatch):
    monkeypatch.setattr(ranges, "ROOT_PER_LINEAGE_PROBABILITY", 0.0)
    result = simulate_batch(Prior.clean(branching=1.0, parallel_lineages=1.0))
    assert torch.equal(result.descends_from_root, result.lineage == 0)
    assert (result.lineage[result.root] == 0).all()


def test_treatment_separates_cells_at_early_and_late_pseudotime():
    untreated, treated = (
        compute_neighbor_distance(simulate_batch(Prior.clean(treatment=probability, **LOW_NOISE), n_cells=1001))
        for probability in (0.0, 1.0)
    )
    # Adjacent cells differ in treatment with a probability of 0.42 to 0.5.
    separated_fraction = (treated > untreated.quantile(0.99)).float().unflatten(1, (2, -1)).mean((0, 2))
    assert (separated_fraction > 0.35).all()


def test_state_dependent_depth_makes_total_counts_depend_on_pseudotime(monkeypatch):
    monkeypatch.setattr(ranges, "DEPTH_EQUALIZATION", (1, 1))  # removes the effect of RNA content on depth

    def compute_explained_variance(probability):
        result = simulate_batch(Prior.clean(state_dependent_depth=probability), n_sets=32, n_cells=500)
        log_total = (result.spliced + result.unspliced).sum(-1).log1p().gather(1, result.pseudotime.argsort(1))
        bin_means = log_total.unflatten(1, (10, -1)).mean(2)
        return (bin_means.var(1, correction=0) / log_total.var(1)).median()

    assert compute_explained_variance(0.0) < 0.05
    assert compute_explained_variance(1.0) > 0.3
