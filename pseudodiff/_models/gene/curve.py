"""A gene's phase portrait as a Gaussian mixture along a solution of the splicing equations.

A curve is parameterized by a latent vector, which is standard normal under a prior close to the simulator's.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pseudodiff._kinetics import DENSITY_PEAK_WIDTH, integrate_kinetics

N_BINS = 32
# The parts of the latent vector, in order.
LATENT_SIZES = {
    "transcription": 11,  # coefficients of the Gaussian process of the transcription rate
    "amplitude": 1,
    "rates": 2,  # splicing and degradation
    "scale": 2,  # of the curve in each layer
    "offset": 2,  # of the curve in each layer
    "noise_scale": 2,
    "noise_floor": 1,  # the noise variance is proportional to (floor + expression) ** exponent
    "noise_exponent": 1,
    "noise_correlation": 1,  # between the layers
    "density": 5,  # coefficients of the Gaussian process of the cell density over pseudotime
    "density_peaks": 2,  # at pseudotime 0 and 1
}
TRANSCRIPTION_LENGTH_SCALES = (0.11, 0.13, 0.16, 0.2, 0.3, 0.45)
DENSITY_LENGTH_SCALES = (0.1, 0.15, 0.25)
MEAN_LOG_AMPLITUDE = 1.3
MIN_NOISE_SD = 0.05  # keeps curves from overfitting the fine structure of a density peak
OUTLIER_LOG_DENSITY = -9.0  # of the uniform component, which accounts for cells that are far from every bin


def compute_monomials(points: Tensor) -> Tensor:
    """The monomials [..., 6] of `points` [..., 2] up to degree 2. A Gaussian's log density is linear in them."""
    x, y = points.unbind(-1)
    return torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y], -1)


def get_bin_centers(device: torch.device) -> Tensor:
    """The pseudotime [N_BINS] at the center of each bin."""
    return (torch.arange(N_BINS, device=device) + 0.5) / N_BINS


@cache
@torch.inference_mode(False)  # training may reuse a basis that was cached during inference
def _compute_gaussian_process_basis(
    length_scales: tuple[float, ...], n_components: int, device: torch.device
) -> Tensor:
    """The leading eigenvectors [N_BINS, n_components] of a mean of RBF kernels, scaled by their standard deviation."""
    pseudotime = get_bin_centers(torch.device("cpu")).double()
    difference = pseudotime[:, None] - pseudotime
    kernel = torch.stack([(-(difference / scale).square() / 2).exp() for scale in length_scales]).mean(0)
    eigenvalues, eigenvectors = torch.linalg.eigh(kernel)
    eigenvectors = eigenvectors * eigenvectors[0].sign()  # the solver's signs are arbitrary
    return (eigenvectors * eigenvalues.abs().sqrt())[:, -n_components:].float().to(device)


def get_transcription_basis(device: torch.device) -> Tensor:
    """The basis [N_BINS, coefficients] of the transcription rate before its softplus."""
    return _compute_gaussian_process_basis(TRANSCRIPTION_LENGTH_SCALES, LATENT_SIZES["transcription"], device)


class PhaseCurveMixture(NamedTuple):
    """A mixture with one Gaussian per pseudotime bin, in the plane of standardized (spliced, unspliced) values."""

    weights: Tensor  # [..., N_BINS] fraction of the cells
    mean: Tensor  # [..., N_BINS, 2]
    variance: Tensor  # [..., N_BINS, 2]
    covariance: Tensor  # [..., N_BINS] between the two layers

    def compute_coefficients(self) -> Tensor:
        """Coefficients [..., N_BINS, 6] of a cell's monomials in log p(bin, cell), up to a constant."""
        mean_x, mean_y = self.mean.unbind(-1)
        determinant = self.variance.prod(-1) - self.covariance.square()
        precision_yy, precision_xx = (self.variance / determinant[..., None]).unbind(-1)
        precision_xy = -self.covariance / determinant
        linear_x = precision_xx * mean_x + precision_xy * mean_y
        linear_y = precision_yy * mean_y + precision_xy * mean_x
        constant = self.weights.log() - (determinant.log() + linear_x * mean_x + linear_y * mean_y) / 2
        return torch.stack([constant, linear_x, linear_y, -precision_xx / 2, -precision_xy, -precision_yy / 2], -1)


def compute_responsibilities(coefficients: Tensor, monomials: Tensor) -> tuple[Tensor, Tensor]:
    """The responsibilities p(bin | cell) [..., N_BINS, cells] and the log density [..., cells].

    `coefficients` is from `PhaseCurveMixture.compute_coefficients`, and `monomials` is [..., cells, 6]. The log density
    includes the outlier component.
    """
    log_joint = coefficients @ monomials.mT
    max_log_joint = log_joint.amax(-2, keepdim=True)
    unnormalized = log_joint.sub_(max_log_joint).clamp_(min=-25).exp_()
    normalizer = unnormalized.sum(-2, keepdim=True)
    log_density = OUTLIER_LOG_DENSITY + softplus(normalizer.log() + max_log_joint - OUTLIER_LOG_DENSITY)
    return unnormalized.div_(normalizer), log_density[..., 0, :]


def _solve_kinetics(latents: dict[str, Tensor], log_rates: Tensor) -> Tensor:
    """The solution (spliced, unspliced) [..., N_BINS + 1, 2] of the splicing equations at the bin edges."""
    gaussian_process = latents["transcription"] @ get_transcription_basis(log_rates.device).T
    amplitude = (MEAN_LOG_AMPLITUDE + 0.6 * latents["amplitude"]).exp()
    transcription = softplus(amplitude * gaussian_process)
    transcription = torch.cat([transcription[..., :1], transcription], -1)  # the initial condition is the steady state
    rates = (log_rates[0] + log_rates[1] * latents["rates"]).exp()
    splicing, degradation = rates[..., None].split(1, -2)
    unspliced, spliced = integrate_kinetics(transcription[..., None], splicing, degradation, 1 / N_BINS)
    return torch.cat([spliced, unspliced], -1)


def _compute_mixture_weights(latents: dict[str, Tensor], device: torch.device) -> Tensor:
    """The fraction [..., N_BINS] of the cells in each bin."""
    pseudotime = get_bin_centers(device)
    basis = _compute_gaussian_process_basis(DENSITY_LENGTH_SCALES, LATENT_SIZES["density"], device)
    smooth_density = (latents["density"] @ basis.T / 2).softmax(-1)
    peak_mass = (1.5 * latents["density_peaks"] - 1.5).exp()
    peak_profiles = (-torch.stack([pseudotime, 1 - pseudotime]) / DENSITY_PEAK_WIDTH).softmax(-1)
    density = smooth_density + peak_mass @ peak_profiles
    return density / density.sum(-1, keepdim=True)


def build_curve(latent_vector: Tensor, log_rates: Tensor) -> PhaseCurveMixture:
    """The mixture for `latent_vector` [..., latents], with `log_rates` [2, 2] from `RatePrior.compute_log_moments`."""
    latents = dict(zip(LATENT_SIZES, latent_vector.split(list(LATENT_SIZES.values()), -1), strict=True))
    solution = _solve_kinetics(latents, log_rates)
    weights = _compute_mixture_weights(latents, latent_vector.device)
    mean = (solution[..., 1:, :] + solution[..., :-1, :]) / 2
    increment = solution.diff(dim=-2)

    def average_over_bins(values: Tensor) -> Tensor:
        return weights[..., None, :] @ values

    # The curve is standardized like the cells, so that it stays aligned with them when its shape changes.
    mean = mean - average_over_bins(mean)
    scale = (0.15 * latents["scale"][..., None, :]).exp() * (average_over_bins(mean.square()) + 1e-12).rsqrt()
    mean = mean * scale + 0.15 * latents["offset"][..., None, :]
    increment = increment * scale

    minimum, maximum = mean.aminmax(dim=-2, keepdim=True)
    relative_expression = (mean - minimum) / (maximum - minimum + 1e-6)
    noise_floor = (1.3 * latents["noise_floor"][..., None] - 2.8).exp()
    noise_exponent = 0.8 + 0.6 * latents["noise_exponent"][..., None]
    noise_profile = (noise_exponent * (noise_floor + relative_expression).log()).exp()
    mean_noise_variance = 0.04 * (0.8 * latents["noise_scale"][..., None, :]).exp()
    noise_variance = noise_profile / average_over_bins(noise_profile) * mean_noise_variance
    noise_covariance = torch.tanh(0.25 + 0.3 * latents["noise_correlation"]) * noise_variance.prod(-1).sqrt()

    # The cells of a bin are also distributed along the curve's increment over that bin.
    variance = noise_variance + increment.square() / 9 + MIN_NOISE_SD**2
    covariance = noise_covariance + increment.prod(-1) / 9
    return PhaseCurveMixture(weights, mean, variance, covariance)
