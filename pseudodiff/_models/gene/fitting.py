"""Maximum a posteriori fits of phase curves by multi-start Gauss-Newton, initialized from approximate pseudotimes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pseudodiff._models.gene.curve import (
    LATENT_SIZES,
    MEAN_LOG_AMPLITUDE,
    N_BINS,
    OUTLIER_LOG_DENSITY,
    PhaseCurveMixture,
    build_curve,
    compute_responsibilities,
    get_transcription_basis,
)
from pseudodiff._preprocessing.neighbors import compute_squared_distances

FINITE_DIFFERENCE_STEP = 3e-3
BASE_TEMPERATURE = 3.0  # above 1, because point estimates of the latents understate the posterior uncertainty
KL_DIVERGENCE_THRESHOLD = 0.08  # nats per cell; most simulated genes are below it
TEMPERATURE_PER_NAT = 0.2  # increase of the temperature with the total divergence above that threshold
N_DENSITY_NEIGHBORS = 8  # k of the k-nearest neighbor entropy estimate


class OptimizationPhase(NamedTuple):
    n_starts: int  # the starts with the highest posterior so far are retained
    n_cells: int
    n_iterations: int  # the first one only evaluates the start
    damping: float  # of the first step; it is halved after each accepted step


# The first phase includes every hypothesis of every landmark set.
DEFAULT_PHASES = (
    OptimizationPhase(n_starts=64, n_cells=300, n_iterations=10, damping=150),
    OptimizationPhase(n_starts=24, n_cells=1000, n_iterations=7, damping=100),
    OptimizationPhase(n_starts=12, n_cells=1000, n_iterations=12, damping=30),
)


def initialize_latents(responsibilities: Tensor, unspliced: Tensor, log_rates: Tensor) -> Tensor:
    """Initial latents [starts, latents].

    They are estimated from approximate `responsibilities` [starts, N_BINS, cells] and `unspliced` [starts or 1, cells].
    """
    profile = (responsibilities * unspliced[:, None]).sum(-1) / responsibilities.sum(-1)
    profile = profile - profile.amin(-1, keepdim=True)
    profile = profile / (profile.amax(-1, keepdim=True) + 1e-6) + 0.05
    transcription = profile + torch.gradient(profile, dim=-1)[0] * N_BINS / log_rates[0, 0].exp()
    relative_transcription = (transcription / transcription.amax(-1, keepdim=True)).clamp(min=0.01)
    gaussian_process = (6 * relative_transcription).expm1().log()  # inverse softplus
    basis = get_transcription_basis(profile.device)
    ridge_coefficients = gaussian_process @ basis / (basis.square().sum(0) + 0.03)

    bin_weights = responsibilities.mean(-1)
    boundary_mass = torch.stack([bin_weights[:, :2].sum(-1), bin_weights[:, -2:].sum(-1)], -1)
    interior_mass = bin_weights[:, 4:-4].sum(-1, keepdim=True)
    peak_mass = (1.3 * boundary_mass - 0.07).clamp(min=0.02) / (1.33 * interior_mass)

    latents = {name: profile.new_zeros(len(profile), size) for name, size in LATENT_SIZES.items()}
    latents["transcription"] = ridge_coefficients / math.exp(MEAN_LOG_AMPLITUDE)
    latents["density_peaks"] = peak_mass.log().clamp(max=1) / 1.5 + 1
    latents["noise_scale"] += 1.5  # a high initial variance lets distant cells contribute to the gradient
    return torch.cat(list(latents.values()), -1)


def run_gauss_newton(
    latents: Tensor, monomials: Tensor, log_rates: Tensor, n_iterations: int, damping: float
) -> tuple[Tensor, Tensor]:
    """Damped Gauss-Newton optimization of `latents` [starts, latents] on `monomials` [starts or 1, cells, 6].

    Returns the best latents and their joint log density log p(cells, latents) [starts].
    """
    n_starts, n_latents = latents.shape
    identity = torch.eye(n_latents, device=latents.device)
    perturbations = FINITE_DIFFERENCE_STEP * torch.cat([0 * identity[:1], identity])
    transposed_monomials = monomials.mT.contiguous()[:, None]
    best_log_joint = latents.new_full((n_starts,), -math.inf)
    current_damping = latents.new_full((n_starts,), 2 * damping)
    gradient = torch.zeros_like(latents)
    hessian = identity.expand(n_starts, -1, -1)
    candidate = latents
    for _ in range(n_iterations):
        coefficients = build_curve(candidate[:, None] + perturbations, log_rates).compute_coefficients()
        responsibilities, log_density = compute_responsibilities(coefficients[:, 0], monomials)
        jacobian = (coefficients[:, 1:] - coefficients[:, :1]).flatten(2) / FINITE_DIFFERENCE_STEP
        inlier_probability = -torch.expm1(OUTLIER_LOG_DENSITY - log_density)
        responsibilities *= inlier_probability[:, None]
        coefficient_gradients = (responsibilities[:, :, None] * transposed_monomials).flatten(1, 2)
        cell_gradients = jacobian @ coefficient_gradients  # [starts, latents, cells]

        log_joint = log_density.sum(-1) - candidate.square().sum(-1) / 2
        is_accepted = log_joint > best_log_joint
        best_log_joint = torch.where(is_accepted, log_joint, best_log_joint)
        current_damping = torch.where(is_accepted, current_damping / 2, 4 * current_damping + 5)
        latents = torch.where(is_accepted[:, None], candidate, latents)
        gradient = torch.where(is_accepted[:, None], cell_gradients.sum(-1) - candidate, gradient)
        hessian = torch.where(is_accepted[:, None, None], cell_gradients @ cell_gradients.mT + identity, hessian)
        damped_hessian = hessian + current_damping[:, None, None] * identity
        candidate = latents + torch.linalg.solve_ex(damped_hessian, gradient).result
    return latents, best_log_joint


def estimate_kl_divergence(curves: PhaseCurveMixture, monomials: Tensor) -> Tensor:
    """KL(data || best of `curves`) in nats per cell, for the cells' `monomials` [1, cells, 6]."""
    points = monomials[..., 1:3]
    squared_radius = compute_squared_distances(points, points).kthvalue(N_DENSITY_NEIGHBORS + 1).values
    area = math.pi * squared_radius.clamp(min=1e-4)
    # The Kozachenko-Leonenko estimator.
    negative_entropy = math.log((N_DENSITY_NEIGHBORS - 0.5) / points.shape[1]) - area.log().mean()
    _, log_density = compute_responsibilities(curves.compute_coefficients(), monomials)
    return negative_entropy - log_density.mean(-1).max() + math.log(2 * math.pi)


def fit_curves(
    latents: Tensor,
    prior_logits: Tensor,
    monomials: Tensor,
    log_rates: Tensor,
    phases: Sequence[OptimizationPhase] = DEFAULT_PHASES,
) -> tuple[PhaseCurveMixture, Tensor]:
    """Optimize the starts `latents` [starts, latents], which have `prior_logits` [starts], and prune them by phase.

    Returns the curves of the last phase and their tempered posterior probabilities.
    """
    log_posterior = prior_logits
    for phase in phases:
        retained = log_posterior.argsort(descending=True, stable=True)[: phase.n_starts]
        latents, log_joint = run_gauss_newton(
            latents[retained], monomials[:, : phase.n_cells], log_rates, phase.n_iterations, phase.damping
        )
        prior_logits = prior_logits[retained]
        log_posterior = prior_logits + log_joint / BASE_TEMPERATURE

    # If even the best curve fits poorly, the ranking mostly reflects optimization noise, so the temperature increases.
    curves = build_curve(latents, log_rates)
    excess_divergence = (estimate_kl_divergence(curves, monomials) - KL_DIVERGENCE_THRESHOLD).clamp(min=0)
    total_excess_divergence = monomials.shape[1] * excess_divergence
    temperature = BASE_TEMPERATURE + TEMPERATURE_PER_NAT * total_excess_divergence
    return curves, (prior_logits + log_joint / temperature).softmax(0)
