"""Denoising diffusion (DDPM) with a fixed noise schedule, v-prediction and a learned reverse variance."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Denoiser = Callable[[Tensor, Tensor], Tensor]
"""(noisy [batch, n], timestep [batch]) -> [batch, n, 2]: the v-prediction, and log(reverse variance / beta)."""

TIMESTEP_EMBEDDING_WIDTH = 16


def embed_timestep(timestep: Tensor, width: int = TIMESTEP_EMBEDDING_WIDTH) -> Tensor:
    """Sinusoidal embedding [batch, width] of the diffusion `timestep` [batch]."""
    frequencies = torch.logspace(0.2, -1.8, width // 2, device=timestep.device)
    angle = timestep[:, None] * frequencies
    return torch.cat([angle.sin(), angle.cos()], -1)


class ScheduleCoefficients(NamedTuple):
    """The noise schedule at timestep t, each [batch, 1]. "Posterior" refers to q(x[t-1] | x[t], x[0])."""

    signal_scale: Tensor  # sqrt(alphas_cumprod)
    noise_scale: Tensor  # sqrt(1 - alphas_cumprod)
    posterior_mean_coef_clean: Tensor  # coefficient of x[0]
    posterior_mean_coef_noisy: Tensor  # coefficient of x[t]
    beta: Tensor
    posterior_variance: Tensor


class Diffusion:
    """A cosine noise schedule, with its training loss and ancestral sampler.

    Timestep 0 is the data and timestep `n_steps` is pure noise. A denoiser that returns zeros samples N(0, 1).
    """

    def __init__(self, n_steps: int, power: float = 1.5) -> None:
        self.n_steps = n_steps
        angle = torch.linspace(0, 1, n_steps + 1, dtype=torch.float64) ** power * math.pi / 2
        cosine_schedule = angle.cos().square()
        alphas_cumprod = cosine_schedule[1:]
        alphas_cumprod_prev = cosine_schedule[:-1]
        beta = 1 - alphas_cumprod / alphas_cumprod_prev
        schedule = ScheduleCoefficients(
            signal_scale=alphas_cumprod.sqrt(),
            noise_scale=(1 - alphas_cumprod).sqrt(),
            posterior_mean_coef_clean=alphas_cumprod_prev.sqrt() * beta / (1 - alphas_cumprod),
            posterior_mean_coef_noisy=(1 - beta).sqrt() * (1 - alphas_cumprod_prev) / (1 - alphas_cumprod),
            beta=beta,
            posterior_variance=beta * (1 - alphas_cumprod_prev) / (1 - alphas_cumprod),
        )
        self._schedule = torch.stack(schedule).float()  # [coefficients, n_steps]

    def get_coefficients(self, timestep: Tensor) -> ScheduleCoefficients:
        """The schedule at `timestep` [batch], whose values range from 1 to `n_steps`."""
        return ScheduleCoefficients(*self._schedule.to(timestep.device)[:, timestep - 1, None].unbind())

    def compute_loss(self, denoiser: Denoiser, clean: Tensor, generator: torch.Generator) -> Tensor:
        """Hybrid loss [batch] for the data `clean` [batch, n], at a random timestep.

        It is the squared error of the v-prediction, plus KL(q(x[t-1] | x[t], x[0]) || p(x[t-1] | x[t])) up to a
        constant. The KL term trains only the variance.
        """
        timestep = torch.randint(1, self.n_steps + 1, (len(clean),), generator=generator, device=clean.device)
        noise = torch.randn(clean.shape, generator=generator, device=clean.device)
        schedule = self.get_coefficients(timestep)
        noisy = schedule.signal_scale * clean + schedule.noise_scale * noise
        v_target = schedule.signal_scale * noise - schedule.noise_scale * clean

        v_prediction, log_variance_ratio = denoiser(noisy, timestep).unbind(-1)
        squared_error = (v_prediction - v_target).square()
        mean_error_scale = schedule.posterior_mean_coef_clean * schedule.noise_scale
        squared_mean_error = mean_error_scale.square() * squared_error.detach()
        optimal_variance_ratio = (schedule.posterior_variance + squared_mean_error) / schedule.beta
        kl_divergence = (log_variance_ratio + optimal_variance_ratio * torch.exp(-log_variance_ratio)) / 2
        return (squared_error + kl_divergence).mean(-1)

    def sample(self, denoiser: Denoiser, noise: Tensor) -> Tensor:
        """Ancestral samples [batch, n], from standard normal `noise` [n_steps + 1, batch, n]."""
        noisy = noise[0]
        for step in range(self.n_steps, 0, -1):
            timestep = torch.full((len(noisy),), step, device=noisy.device)
            schedule = self.get_coefficients(timestep)
            v_prediction, log_variance_ratio = denoiser(noisy, timestep).unbind(-1)
            predicted_clean = schedule.signal_scale * noisy - schedule.noise_scale * v_prediction
            mean = schedule.posterior_mean_coef_clean * predicted_clean + schedule.posterior_mean_coef_noisy * noisy
            variance = schedule.beta * log_variance_ratio.exp()
            noisy = mean + variance.sqrt() * noise[step]
        return noisy
