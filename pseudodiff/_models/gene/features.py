"""Features of each cell's position in one gene's phase portrait, invariant to the scale of either layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from pseudodiff._models.gene.curve import compute_monomials
from pseudodiff._preprocessing.neighbors import compute_squared_distances

MAX_TOKENS = 128  # cells that are input to the Transformer
MAX_CONTEXT_CELLS = 1000  # cells from which the portrait's shape is estimated
MOMENT_BANDWIDTHS = (0.2, 0.45, 1.0)  # in standard deviations
REGRESSION_BANDWIDTH = 0.25
N_FEATURES = 19 + 6 * len(MOMENT_BANDWIDTHS)


class Portrait(NamedTuple):
    """A phase portrait. Its first cells are the Transformer's tokens."""

    points: Tensor  # [genes, cells, 2] standardized (spliced, unspliced), with the tails compressed
    features: Tensor  # [genes, tokens, N_FEATURES]
    monomials: Tensor  # [genes, at most MAX_CONTEXT_CELLS, 6] of the standardized values


def _compress_tails(values: Tensor) -> Tensor:
    return 3 * torch.asinh(values / 3)


def expand_tails(points: Tensor) -> Tensor:
    """The standardized values of `Portrait.points`: the inverse of the tail compression."""
    return 3 * torch.sinh(points / 3)


def _compute_local_moments(queries: Tensor, points: Tensor) -> list[Tensor]:
    """Kernel-weighted moments of `points` [genes, cells, 2] around `queries` [genes, tokens, 2].

    For each bandwidth, these are the log density, the mean offset, the standard deviations and the covariance.
    """
    squared_distance = compute_squared_distances(queries, points)
    ones = torch.ones_like(points[..., :1])
    moment_terms = torch.cat([ones, points, points.square(), points.prod(-1, keepdim=True)], -1)
    features = []
    for bandwidth in MOMENT_BANDWIDTHS:
        kernel = (squared_distance * (-0.5 / bandwidth**2)).clamp_(min=-30).exp_()
        sums = kernel @ moment_terms
        mean, second_moment, cross_moment = (sums[..., 1:] / sums[..., :1]).split([2, 2, 1], -1)
        sd = (second_moment - mean.square()).clamp(min=0).sqrt() / bandwidth
        covariance = (cross_moment - mean.prod(-1, keepdim=True)) / bandwidth**2
        log_density = (sums[..., :1] / points.shape[1] / bandwidth).log()
        features += [log_density + 1, 2 * (mean - queries) / bandwidth, 4 * sd - 2.5, 4 * covariance]
    return features


def _regress_residual(query_expression: Tensor, expression: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Kernel regression of `residual` on `expression` [genes, cells, 1].

    Returns the kernel mass, the mean and the standard deviation at `query_expression`, each [genes, tokens, 1].
    """
    kernel = (query_expression - expression.mT).square_().mul_(-0.5 / REGRESSION_BANDWIDTH**2).clamp_(min=-30).exp_()
    moment_terms = torch.cat([torch.ones_like(residual), residual, residual.square()], -1)
    kernel_mass, residual_sum, square_sum = (kernel @ moment_terms).split(1, -1)
    mean = residual_sum / kernel_mass
    variance = square_sum / kernel_mass - mean.square()
    return kernel_mass, mean, variance.clamp(min=1e-3).sqrt()


def _fit_parabola(scaled_expression: Tensor, residual: Tensor, kernel_mass: Tensor) -> tuple[Tensor, ...]:
    """Intercept, slope and curvature [genes, 1, 1] of `residual` as a function of `scaled_expression` in [-1, 1]."""
    # Dense regions are downweighted, so that a density peak does not dominate the fit.
    weight = kernel_mass.rsqrt() / kernel_mass.rsqrt().sum(1, keepdim=True)
    design = torch.cat([torch.ones_like(scaled_expression), scaled_expression, 1 - scaled_expression.square()], -1)
    gram = design.mT @ (weight * design) + 1e-3 * torch.eye(3, device=residual.device)
    return torch.linalg.solve(gram, design.mT @ (weight * residual)).split(1, 1)


def extract_portrait_features(values: Tensor, n_tokens: int) -> Portrait:
    """The portrait of the (spliced, unspliced) `values` [genes, cells, 2], whose cells are in random order.

    Unspliced precedes spliced, so pseudotime traverses every loop in the same orientation. The features therefore use
    the rotated axes `expression`, along the diagonal, and `residual`, across it. A gene is being induced where its
    residual exceeds that of other cells with the same expression, or where the residual arcs upward.
    """
    mean = values.mean(1, keepdim=True)
    sd = values.std(1, keepdim=True) + 1e-12
    points = _compress_tails((values - mean) / sd)
    context = (values[:, :MAX_CONTEXT_CELLS] - mean) / sd
    spliced, unspliced = context.split(1, -1)
    expression = _compress_tails((unspliced + spliced) / 2)
    residual = _compress_tails(unspliced - spliced)
    token_expression = expression[:, :n_tokens]
    token_residual = residual[:, :n_tokens]

    kernel_mass, residual_mean, residual_sd = _regress_residual(token_expression, expression, residual)
    minimum, maximum = token_expression.aminmax(dim=1, keepdim=True)
    scaled_expression = (2 * token_expression - minimum - maximum) / (maximum - minimum + 1e-6)
    intercept, slope, curvature = _fit_parabola(scaled_expression, token_residual, kernel_mass)
    detrended_residual = token_residual - intercept - slope * scaled_expression
    expression_rank = (token_expression > token_expression.mT).float().mean(-1, keepdim=True)
    phase_angle = torch.atan2(detrended_residual - curvature / 2, -scaled_expression)
    uncentered = values[:, :n_tokens] / (mean + sd)  # steady states lie on a line through the origin
    cell_features = [
        points[:, :n_tokens],
        2 * token_residual,
        2 * residual_mean,
        2 * (token_residual - residual_mean),
        (residual_sd / 0.3).log(),
        2 * scaled_expression,
        2 * detrended_residual,
        _compress_tails(4 * uncentered.diff()),
        _compress_tails(2 * uncentered - 1),
        4 * expression_rank - 2,
        phase_angle / 2,
    ]

    rotated = torch.cat([expression, residual / 2], -1) * 2**0.5
    local_moments = _compute_local_moments(rotated[:, :n_tokens], rotated)
    gene_statistics = [
        (mean / sd + 0.05).log(),
        torch.tanh(3 * curvature),
        curvature,
        slope,
        (residual.std(1, keepdim=True) + 0.05).log() + 0.5,
    ]
    gene_features = torch.cat(gene_statistics, -1).expand(-1, n_tokens, -1)
    features = torch.cat([*cell_features, *local_moments, gene_features], -1)
    return Portrait(points, features, compute_monomials(context))
