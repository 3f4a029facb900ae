"""The simulator, curve fitting, network and training of the per-gene model."""

import numpy as np
import pytest
import torch
from scipy.integrate import odeint
from scipy.stats import multivariate_normal, spearmanr

import pseudodiff
from pseudodiff._kinetics import RatePrior
from pseudodiff._models.gene.curve import (
    LATENT_SIZES,
    N_BINS,
    PhaseCurveMixture,
    build_curve,
    compute_monomials,
    compute_responsibilities,
    get_bin_centers,
)
from pseudodiff._models.gene.fitting import estimate_kl_divergence, fit_curves, initialize_latents, run_gauss_newton
from pseudodiff._models.gene.preprocessing import impute_censored_values
from pseudodiff._models.gene.sampling import sample_gene
from pseudodiff._models.gene.time_warp import TimeWarp
from pseudodiff._models.model import create_network, load_model
from pseudodiff.simulation.single_gene import N_GRID_POINTS, build_rate_prior, simulate_genes

N_LATENTS = sum(LATENT_SIZES.values())


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def simulate_seeded_genes(n_genes, n_cells, rate_prior=None):
    return simulate_genes(rate_prior or RatePrior(), n_genes=n_genes, n_cells=n_cells, generator=create_generator(7))


def simulate_two_bursts(n_cells):
    """Standardized values and true pseudotime of a gene whose second burst intersects the loop of its first.

    The equations are solved by SciPy, independently of the package's simulator.
    """

    def compute_transcription(time):
        return 0.7 * np.exp(-(((time - 0.35) / 0.17) ** 2)) + 1.2 * np.exp(-(((time - 1) / 0.25) ** 2))

    def compute_derivative(state, time):
        spliced, unspliced = state
        return [14 * unspliced - 9 * spliced, compute_transcription(time) - 14 * unspliced]

    rng = np.random.default_rng(0)
    pseudotime = np.linspace(0, 1, n_cells)
    steady_state = [compute_transcription(0) / 9, compute_transcription(0) / 14]
    values = odeint(compute_derivative, steady_state, pseudotime)
    values = (values - values.mean(0)) / values.std(0) + 0.1 * rng.standard_normal(values.shape)
    permutation = rng.permutation(n_cells)
    return torch.tensor(values[permutation]).float(), torch.tensor(pseudotime[permutation]).float()


@pytest.fixture(scope="module")
def network():
    return load_model(None, "gene").network


def test_simulated_curves_satisfy_splicing_equation():
    rate_prior = build_rate_prior(pseudodiff.Prior(degradation=(4, 4), splicing_ratio=(2, 2)))
    for spliced, unspliced in simulate_seeded_genes(10, 30, rate_prior).curve.mT.double().numpy():
        residual = np.gradient(spliced, 1 / (N_GRID_POINTS - 1)) - (8 * unspliced - 4 * spliced)
        assert np.ptp(residual[1:-1]) < 0.03 * 8 * unspliced.max()  # background expression adds a constant


def test_simulated_noise_to_signal_ratio_is_in_range():
    simulation = simulate_seeded_genes(30, 3000)
    for values, pseudotime, curve, *_ in zip(*(field.numpy() for field in simulation), strict=True):
        signal = np.stack([np.interp(pseudotime, np.linspace(0, 1, N_GRID_POINTS), layer) for layer in curve.T], 1)
        noise_to_signal = (values - signal).std(0) / signal.std(0)
        assert values.min() >= 0
        assert noise_to_signal.min() > 0.07
        assert noise_to_signal.max() < 0.33


def test_rate_prior_log_moments_match_monte_carlo():
    rng = np.random.default_rng(0)
    degradation = rng.uniform(2, 8, 10**5)
    splicing_ratio = rng.uniform(1, 3, 10**5)
    log_rates = np.log([degradation * splicing_ratio, degradation])
    moments = RatePrior(degradation=(2, 8), splicing_ratio=(1, 3)).compute_log_moments()
    np.testing.assert_allclose(moments, [log_rates.mean(1), log_rates.std(1)], atol=0.015)


def test_responsibilities_match_scipy_gaussian_mixture():
    generator = create_generator()
    curve = build_curve(torch.randn(N_LATENTS, generator=generator), RatePrior().compute_log_moments())
    points = curve.mean + 0.2 * torch.randn(N_BINS, 2, generator=generator)
    joint_density = [
        weight * multivariate_normal(mean, [[variance[0], covariance], [covariance, variance[1]]]).pdf(points)
        for weight, mean, variance, covariance in zip(*(field.double().numpy() for field in curve), strict=True)
    ]
    responsibilities, _ = compute_responsibilities(curve.compute_coefficients(), compute_monomials(points))
    np.testing.assert_allclose(responsibilities, joint_density / np.sum(joint_density, 0), atol=1e-3)


def test_fit_curves_refines_approximate_start_and_rejects_reversed_start():
    values, pseudotime = simulate_two_bursts(600)
    log_rates = RatePrior().compute_log_moments()
    bin_centers = get_bin_centers(torch.device("cpu"))
    initial_pseudotime = torch.stack([pseudotime**1.5, 1 - pseudotime])
    initial_responsibilities = (-((initial_pseudotime[:, None] - bin_centers[:, None]) / 0.1).square()).softmax(1)
    latents = initialize_latents(initial_responsibilities, values[None, :, 1], log_rates)
    monomials = compute_monomials(values[None])

    curves, probabilities = fit_curves(latents, torch.zeros(2), monomials, log_rates)
    best_index = probabilities.argmax()
    responsibilities, _ = compute_responsibilities(curves.compute_coefficients(), monomials)
    assert probabilities.max() > 0.99
    assert torch.cdist(curves.mean[best_index], values).amin(1).max() < 0.1
    assert torch.cdist(values, curves.mean[best_index]).amin(1).median() < 0.2
    assert spearmanr(bin_centers @ responsibilities[best_index], pseudotime).statistic > 0.9


@pytest.mark.parametrize("variance", [1.0, 4.0])
def test_kl_divergence_estimate_matches_closed_form(variance):
    monomials = compute_monomials(torch.randn(1, 1000, 2, generator=create_generator()))
    gaussian = PhaseCurveMixture(
        weights=torch.ones(1, 1),
        mean=torch.zeros(1, 1, 2),
        variance=torch.full((1, 1, 2), variance),
        covariance=torch.zeros(1, 1),
    )
    expected = np.log(variance) + 1 / variance - 1
    assert estimate_kl_divergence(gaussian, monomials) == pytest.approx(expected, abs=0.06)


def test_imputation_makes_zeros_negative_and_preserves_positive_values():
    values = torch.randn(500, 2, generator=create_generator()).add(0.5).clamp(min=0)
    imputed = impute_censored_values(values, 500, create_generator()) * values.std(0) + values.mean(0)
    np.testing.assert_allclose(imputed[values > 0], values[values > 0], atol=1e-5)
    assert imputed[values == 0].max() < 1e-5
    assert 0.05 < imputed[values == 0].std() < 0.3


def test_gauss_newton_objective_is_monotonic_in_iterations():
    values, _ = simulate_two_bursts(100)
    monomials = compute_monomials(values[None])
    log_rates = RatePrior().compute_log_moments()
    latents = torch.randn(6, N_LATENTS, generator=create_generator())
    log_joint = {
        n_iterations: run_gauss_newton(latents, monomials, log_rates, n_iterations, damping=100)[1]
        for n_iterations in (1, 4, 12)
    }
    assert (log_joint[1] <= log_joint[4]).all()
    assert (log_joint[4] <= log_joint[12]).all()
    assert (log_joint[1] < log_joint[12]).all()


def test_time_warp_preserves_order_and_range():
    generator = create_generator()
    pseudotime = torch.linspace(0, 1, 200)[:, None].expand(-1, 50)
    scale = torch.rand(2, N_BINS, 1, generator=generator) * torch.tensor([[[0]], [[8]]])  # curve 0 has no error
    time_warp = TimeWarp(shift=torch.zeros(2, N_BINS, 1), scale=scale)
    warped = time_warp.transform_pseudotime(pseudotime, torch.arange(50) % 2, torch.randn(50, 2, generator=generator))
    assert (warped.diff(dim=0) > 0).all()
    assert warped.min() == 0
    assert warped.max() == 1
    np.testing.assert_allclose(warped[:, ::2], pseudotime[:, ::2], atol=1e-6)
    assert warped[100, 1::2].std() > 0.03


@torch.no_grad()
def test_untrained_denoiser_samples_bin_prior():
    bin_probabilities = {3: 0.3, 18: 0.7}
    bin_logits = torch.full((40, 50, N_BINS), -30.0)
    for bin_index, probability in bin_probabilities.items():
        bin_logits[..., bin_index] = np.log(probability)
    untrained = create_network("gene", 0)
    tokens = torch.zeros(1, 50, untrained.config["width"])
    noise = torch.randn(untrained.diffusion.n_steps + 1, 40, 50, generator=create_generator())

    pseudotime = untrained.sample_pseudotime(tokens, torch.zeros(1, 50, 2), bin_logits, noise)
    for bin_index, probability in bin_probabilities.items():
        is_near_bin = (pseudotime - (bin_index + 0.5) / N_BINS).abs() < 0.07
        assert is_near_bin.float().mean() == pytest.approx(probability, abs=0.05)


@torch.no_grad()
def test_readout_selects_one_segment_per_sample_at_intersection(network):
    position = torch.linspace(-1, 1, 40)
    landmarks = torch.cat([torch.stack([position, position], -1), torch.stack([position, -position], -1)])
    landmark_pseudotime = torch.cat([0.2 + position / 10, 0.8 + position / 10])[:, None].expand(-1, 400)
    tokens = torch.zeros(1, 80, network.config["width"])
    neighborhood = network.readout.find_neighborhood(tokens, landmarks[None], torch.zeros(1, 1, 2))
    uniform = torch.rand(2, 1, 400, generator=create_generator())

    samples = network.readout.sample(neighborhood, landmark_pseudotime, torch.zeros(1, 1, 1), uniform)
    segment_fractions = [((samples - center).abs() < 0.2).float().mean() for center in (0.2, 0.8)]
    assert min(segment_fractions) > 0.3
    assert sum(segment_fractions) > 0.9

    early_anchor_bias = -20 * neighborhood.gather_values(landmark_pseudotime[None])
    biased_samples = network.readout.sample(neighborhood, landmark_pseudotime, early_anchor_bias, uniform)
    assert (biased_samples < 0.5).float().mean() > 0.95


def test_pretrained_model_has_higher_variance_at_intersection(network):
    values, pseudotime = (tensor.numpy() for tensor in simulate_two_bursts(1000))
    variance = sample_gene(network, values - values.min(0) + 1, n_samples=40, seed=0).samples.var(1)
    is_neighbor = np.linalg.norm(values[:, None] - values, axis=-1) < 0.2
    is_other_segment = np.abs(pseudotime[:, None] - pseudotime) > 0.3
    other_segment_fraction = (is_neighbor & is_other_segment).sum(1) / is_neighbor.sum(1)
    is_at_intersection = (other_segment_fraction > 0.3) & (other_segment_fraction < 0.7)
    assert np.median(variance[is_at_intersection]) > 3 * np.median(variance[other_segment_fraction == 0])


def test_pretrained_model_is_accurate_and_calibrated_on_held_out_genes(network):
    simulation = simulate_seeded_genes(24, 260)
    correlations = []
    is_covered = []
    for values, pseudotime in zip(simulation.values.numpy(), simulation.pseudotime.numpy(), strict=True):
        samples = sample_gene(network, values, n_samples=19, seed=0).samples
        correlations.append(spearmanr(samples.mean(1), pseudotime).statistic)
        # The range of 19 samples is a 90% interval.
        is_covered.append((samples.min(1) <= pseudotime) & (pseudotime <= samples.max(1)))
    assert np.median(correlations) > 0.8
    assert 0.8 < np.mean(is_covered) < 0.96


def test_training_reduces_loss_and_writes_usable_checkpoint(tmp_path, simulated):
    checkpoint_path = tmp_path / "trained.safetensors"
    model = pseudodiff.train(kind="gene", init=None, steps=8, out=checkpoint_path, device="cpu")
    assert model.history[-1]["validation"] < model.history[0]["validation"]
    pseudodiff.tl.gene_pseudotime(simulated, simulated.var_names[0], model=checkpoint_path, n_samples=4)
    assert model.sha256 in simulated.uns["pseudotime_genes"]["runs"][0]


def test_training_sets_rate_prior_without_modifying_parent(network):
    parent = pseudodiff.Model.load("gene")
    model = pseudodiff.train(
        kind="gene", init=parent, prior=pseudodiff.Prior(degradation=(2, 3)), steps=1, device="cpu"
    )
    assert 2 < model.network.log_rates[0, 1].exp() < 3
    assert torch.equal(parent.network.log_rates, network.log_rates)


def test_training_rejects_prior_field_that_gene_model_does_not_support():
    with pytest.raises(pseudodiff.InputError, match=r"Prior\.branching"):
        pseudodiff.train(kind="gene", prior=pseudodiff.Prior(branching=1.0), steps=1)
