"""The network of the per-gene model: a Transformer over one gene's cells that denoises their pseudotimes."""

import math
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pseudodiff._kinetics import RatePrior
from pseudodiff._models.gene.curve import N_BINS, get_bin_centers
from pseudodiff._models.gene.features import N_FEATURES
from pseudodiff._models.gene.readout import SegmentReadout
from pseudodiff._models.gene.time_warp import TimeWarpNetwork
from pseudodiff._models.nn.diffusion import TIMESTEP_EMBEDDING_WIDTH, Denoiser, Diffusion, embed_timestep
from pseudodiff._models.nn.layers import TransformerBlock, build_mlp, zero_initialize

DIFFUSION_RANGE = 4.0  # the diffusion runs on pseudotime rescaled to [-DIFFUSION_RANGE / 2, DIFFUSION_RANGE / 2]
BIN_VARIANCE = (0.45 * DIFFUSION_RANGE / N_BINS) ** 2


class Encoding(NamedTuple):
    """The encoder's output. A hypothesis is one candidate ordering of the portrait, such as the reversed one."""

    tokens: Tensor  # [genes, tokens, width]
    bin_logits: Tensor  # [genes, hypotheses, tokens, N_BINS] initial log probability of each cell's pseudotime bin
    hypothesis_logits: Tensor  # [genes, hypotheses] log probability


def compute_bin_cross_entropy(bin_logits: Tensor, pseudotime: Tensor) -> Tensor:
    """Mean cross entropy [genes, hypotheses] of `bin_logits` [genes, hypotheses, tokens, N_BINS].

    The target is a Gaussian around the true `pseudotime` [genes, tokens].
    """
    deviation = _to_diffusion_scale(pseudotime)[..., None] - _get_scaled_bin_centers(pseudotime.device)
    target = (-deviation.square() / (2 * BIN_VARIANCE)).softmax(-1)
    return -(bin_logits * target[:, None]).sum(-1).mean(-1)


def _to_diffusion_scale(pseudotime: Tensor) -> Tensor:
    return DIFFUSION_RANGE * (pseudotime - 0.5)


def _get_scaled_bin_centers(device: torch.device) -> Tensor:
    return _to_diffusion_scale(get_bin_centers(device))


def _compute_bin_moments(bin_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance [...] of the distribution `bin_logits` [..., N_BINS], on the diffusion's scale."""
    centers = _get_scaled_bin_centers(bin_logits.device)
    mean, second_moment = (bin_logits.softmax(-1) @ torch.stack([centers, centers.square()], -1)).unbind(-1)
    return mean, (second_moment - mean.square()).clamp(min=0)


class GeneNetwork(nn.Module):
    """The encoder runs once per gene. Only the narrower denoiser runs once per sample and timestep."""

    log_rates: Tensor  # [2, 2] the rate prior of the fitted curves, from `RatePrior.compute_log_moments`

    def __init__(
        self, width: int = 64, depth: int = 4, denoiser_width: int = 32, n_hypotheses: int = 16, steps: int = 8
    ) -> None:
        super().__init__()
        self.config = {
            "width": width,
            "depth": depth,
            "denoiser_width": denoiser_width,
            "n_hypotheses": n_hypotheses,
            "steps": steps,
        }
        self.embed = build_mlp(N_FEATURES, 2 * width, width)
        self.encoder = nn.Sequential(*(TransformerBlock(width) for _ in range(depth)), nn.LayerNorm(width))
        self.hypothesis_head = build_mlp(width, width, n_hypotheses)
        self.bin_head = build_mlp(width, 2 * width, n_hypotheses * 8)
        self.register_buffer("log_rates", RatePrior().compute_log_moments())
        self.time_warp = TimeWarpNetwork(denoiser_width)
        self.embed_context = nn.Linear(width + 2, denoiser_width)
        self.embed_step = nn.Linear(TIMESTEP_EMBEDDING_WIDTH + 1, denoiser_width)
        self.embed_state = build_mlp(7, denoiser_width, denoiser_width)
        self.denoiser = nn.Sequential(
            TransformerBlock(denoiser_width), TransformerBlock(denoiser_width), nn.LayerNorm(denoiser_width)
        )
        self.out = zero_initialize(nn.Linear(denoiser_width, 3))
        self.readout = SegmentReadout(width)
        self.diffusion = Diffusion(steps, power=1.2)

    def copy_with_rate_prior(self, rate_prior: RatePrior) -> GeneNetwork:
        """A copy of the network that fits its curves under `rate_prior`."""
        network = deepcopy(self)
        network.log_rates.copy_(rate_prior.compute_log_moments())
        return network

    def encode(self, features: Tensor) -> Encoding:
        """Encode `Portrait.features` [genes, tokens, N_FEATURES]."""
        tokens = self.encoder(self.embed(features))
        # Each cell and hypothesis gets a mixture of two Student's t kernels. As it is smooth in pseudotime, it is
        # learned faster than independent bin logits.
        kernel_parameters = self.bin_head(tokens).unflatten(-1, (-1, 2, 4)).transpose(1, 2)
        loc, log_inverse_scale, log_weight, tail_logit = kernel_parameters[..., None].unbind(-2)
        # A different slope per hypothesis breaks their symmetry at initialization.
        slopes = torch.linspace(-0.5, 0.5, kernel_parameters.shape[1], device=tokens.device)
        trend = features[:, None, :, :1, None] * slopes[:, None, None, None]
        deviation = _get_scaled_bin_centers(tokens.device) - loc - trend
        z_score = deviation * (log_inverse_scale.clamp(-3, 2) + 0.5).exp()
        log_kernels = log_weight + log_inverse_scale - (2 + tail_logit.sigmoid() * 4) * (z_score.square() / 3).log1p()
        bin_logits = torch.logaddexp(*log_kernels.unbind(-2)).log_softmax(-1)
        return Encoding(tokens, bin_logits, self.hypothesis_head(tokens.mean(1)).log_softmax(-1))

    def _build_conditional_denoiser(self, tokens: Tensor, points: Tensor, bin_logits: Tensor) -> Denoiser:
        """The denoiser for cells whose prior over pseudotime bins is `bin_logits` [batch, tokens, N_BINS].

        It computes each cell's posterior given its noisy pseudotime in closed form, and the Transformer corrects that
        posterior using the other cells.
        """
        context = self.embed_context(torch.cat([tokens, points], -1))
        centers = _get_scaled_bin_centers(tokens.device)
        prior_mean, prior_variance = _compute_bin_moments(bin_logits)
        prior_variance = prior_variance + BIN_VARIANCE
        prior_sd = prior_variance.sqrt()
        bin_z_score = (centers - prior_mean[..., None]) / prior_sd[..., None]

        def predict_correction(
            noisy: Tensor, timestep: Tensor, noisy_z_score: Tensor, posterior_logits: Tensor
        ) -> tuple[Tensor, ...]:
            """Corrections [batch, tokens] to the posterior's location and precision, and to the reverse variance."""
            mean, variance = _compute_bin_moments(posterior_logits)
            mean_z_score = (mean - prior_mean) / prior_sd
            state = [
                noisy,
                prior_mean,
                prior_variance.log() / 2,
                mean,
                variance.sqrt(),
                noisy_z_score,
                2 * mean_z_score,
            ]
            log_token_count = torch.full_like(noisy[:, :1], math.log(noisy.shape[1] / 100))
            step_embedding = self.embed_step(torch.cat([embed_timestep(timestep), log_token_count], -1))[:, None]
            denoiser_tokens = context + step_embedding + self.embed_state(torch.stack(state, -1))
            return self.out(self.denoiser(denoiser_tokens)).unbind(-1)

        def denoise(noisy: Tensor, timestep: Tensor) -> Tensor:
            schedule = self.diffusion.get_coefficients(timestep)
            signal_scale = schedule.signal_scale
            noise_variance = schedule.noise_scale.square()
            variance_given_bin = signal_scale.square() * BIN_VARIANCE + noise_variance
            gain = signal_scale / variance_given_bin
            shrinkage = noise_variance / variance_given_bin
            posterior_logits = bin_logits - (gain * signal_scale / 2)[..., None] * centers.square()
            posterior_logits = posterior_logits + (gain * noisy)[..., None] * centers

            marginal_sd = (signal_scale.square() * prior_variance + noise_variance).sqrt()
            noisy_z_score = (noisy - signal_scale * prior_mean) / marginal_sd
            shift, precision, variance_correction = predict_correction(noisy, timestep, noisy_z_score, posterior_logits)
            logit_correction = bin_z_score * (shift[..., None] - precision[..., None] * bin_z_score / 4)

            mean, variance = _compute_bin_moments(posterior_logits + logit_correction)
            predicted_clean = shrinkage * mean + BIN_VARIANCE * gain * noisy
            clean_coef = schedule.posterior_mean_coef_clean
            mean_variance = clean_coef.square() * shrinkage * (shrinkage * variance + BIN_VARIANCE)
            reverse_variance = schedule.posterior_variance + mean_variance
            log_variance_ratio = (reverse_variance / schedule.beta).log().detach() + torch.tanh(variance_correction)
            v_prediction = (signal_scale * noisy - predicted_clean) / schedule.noise_scale
            return torch.stack([v_prediction, log_variance_ratio], -1)

        return denoise

    def compute_diffusion_loss(
        self, tokens: Tensor, points: Tensor, bin_logits: Tensor, pseudotime: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Diffusion loss [genes] of the true `pseudotime` [genes, tokens], for `bin_logits` [genes, tokens, N_BINS]."""
        denoiser = self._build_conditional_denoiser(tokens, points, bin_logits)
        return self.diffusion.compute_loss(denoiser, _to_diffusion_scale(pseudotime), generator)

    def sample_pseudotime(self, tokens: Tensor, points: Tensor, bin_logits: Tensor, noise: Tensor) -> Tensor:
        """Pseudotime samples [samples, tokens] in [0, 1].

        `bin_logits` is [samples, tokens, N_BINS], and `noise` is standard normal, [steps + 1, samples, tokens].
        """
        denoiser = self._build_conditional_denoiser(tokens, points, bin_logits)
        pseudotime = self.diffusion.sample(denoiser, noise) / DIFFUSION_RANGE + 0.5
        return (1 - (1 - pseudotime.abs()).abs()).clamp(0, 1)  # reflected at 0 and 1
