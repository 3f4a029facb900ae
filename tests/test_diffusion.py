"""The diffusion and the output distributions, compared with closed-form results."""

import numpy as np
import torch
from scipy.stats import kstest, logistic, multivariate_t, norm

from pseudodiff._models.joint.gaussian_head import COVARIANCE_RANK, STUDENT_T_DF, LowRankGaussian
from pseudodiff._models.nn.diffusion import Diffusion, embed_timestep
from pseudodiff._models.nn.layers import build_mlp
from pseudodiff._models.nn.readout import TruncatedLogistic


def test_trained_diffusion_samples_conjugate_gaussian_posterior():
    """With latent ~ N(0, 1) and observation ~ N(latent, 0.5^2), the posterior is N(0.8 * observation, 0.2)."""
    generator = torch.Generator().manual_seed(0)
    diffusion = Diffusion(6)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = build_mlp(10, 48, 2)

    def build_denoiser(observation):
        def denoise(noisy, timestep):
            return network(torch.cat([noisy, observation, embed_timestep(timestep, 8)], -1))[:, None]

        return denoise

    optimizer = torch.optim.Adam(network.parameters())
    for learning_rate in np.linspace(0.02, 0, 900):
        latent, noise = torch.randn(2, 1024, 1, generator=generator)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        diffusion.compute_loss(build_denoiser(latent + 0.5 * noise), latent, generator).mean().backward()
        optimizer.step()

    for observation in (-1.0, 0.5):
        denoiser = build_denoiser(torch.full((8000, 1), observation))
        with torch.no_grad():
            samples = diffusion.sample(denoiser, torch.randn(7, 8000, 1, generator=generator))
        assert kstest(samples[:, 0], norm(0.8 * observation, 0.2**0.5).cdf).statistic < 0.035


def test_zero_denoiser_samples_standard_normal():
    noise = torch.randn(5, 20_000, 1, generator=torch.Generator().manual_seed(0))
    samples = Diffusion(4).sample(lambda noisy, timestep: torch.zeros(*noisy.shape, 2), noise)
    assert kstest(samples[:, 0], norm.cdf).pvalue > 0.01


def test_low_rank_gaussian_matches_dense_matrix_power_and_likelihood():
    generator = torch.Generator().manual_seed(0)
    mean, scale, first_value, second_value = 0.1 + torch.rand(4, 1, 12, generator=generator)
    factors = torch.randn(1, 12, COVARIANCE_RANK, generator=generator)
    gaussian = LowRankGaussian(torch.empty(1, 12, 0), mean, scale, factors)

    correlation = torch.eye(12) + factors[0] @ factors[0].T
    correlation_sqrt = gaussian.compute_correlation_power(0.5)[0]
    np.testing.assert_allclose(correlation_sqrt @ correlation_sqrt, correlation, atol=1e-4)
    np.testing.assert_allclose(correlation_sqrt @ gaussian.compute_correlation_power(-0.5)[0], torch.eye(12), atol=1e-4)

    student_t = multivariate_t(mean[0], (scale.T * correlation * scale).double(), df=STUDENT_T_DF)
    expected_log_ratio = student_t.logpdf(first_value[0]) - student_t.logpdf(second_value[0])
    log_ratio = 12 * (gaussian.compute_loss(second_value) - gaussian.compute_loss(first_value))
    np.testing.assert_allclose(log_ratio, expected_log_ratio, atol=1e-3)


def test_truncated_logistic_matches_scipy():
    truncated = TruncatedLogistic(torch.tensor(0.05), torch.tensor(0.1))
    untruncated = logistic(0.05, 0.1)
    normalizer = untruncated.cdf(1) - untruncated.cdf(0)
    probability = torch.linspace(0.01, 0.99, 20)
    quantiles = truncated.compute_quantile(probability)
    np.testing.assert_allclose(untruncated.cdf(quantiles) - untruncated.cdf(0), probability * normalizer, atol=1e-5)
    expected_log_density = np.log(untruncated.pdf(quantiles) / normalizer)
    np.testing.assert_allclose(truncated.compute_log_density(quantiles), expected_log_density, atol=1e-4)
