"""The paper's prior: one gene whose transcription rate is the softplus of a Gaussian process."""

from dataclasses import fields
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pseudodiff._errors import InputError
from pseudodiff._kinetics import DENSITY_PEAK_WIDTH, RatePrior, integrate_kinetics
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.sampler import BatchedSampler

N_GRID_POINTS = 101
LENGTH_SCALE = (0.12, 0.5)
AMPLITUDE = (1.0, 10.0)  # a large amplitude represses the gene completely
RELATIVE_NOISE = (0.1, 0.3)  # relative to the standard deviation of the signal
MAX_RELATIVE_NOISE = 0.6  # of noisy genes, as in a layer with few counts


def build_rate_prior(prior: Prior | None) -> RatePrior:
    """Build a `RatePrior` from the non-default fields of `prior`. Its other fields describe whole data sets."""
    changes = (prior or Prior()).changes()
    if unsupported := changes.keys() - {field.name for field in fields(RatePrior)}:
        name = min(unsupported)
        raise InputError(
            f"Prior.{name}={changes[name]!r} does not apply to the per-gene model, which supports only `degradation` "
            "and `splicing_ratio`."
        )
    return RatePrior(**changes)


class GeneSimulation(NamedTuple):
    """Simulated genes. The last axis of `values`, `curve` and `noise` is (spliced, unspliced)."""

    values: Tensor  # [genes, cells, 2], cells in random order
    pseudotime: Tensor  # [genes, cells] in [0, 1]
    curve: Tensor  # [genes, grid, 2] noise-free values on a uniform pseudotime grid
    noise: Tensor  # [genes, grid, 2] standard deviation, before the values are clamped at 0
    correlation: Tensor  # [genes] between the noise of the two layers
    density: Tensor  # [genes, grid - 1] fraction of the cells in each grid interval


def simulate_genes(
    rates: RatePrior, *, n_genes: int, n_cells: int, generator: torch.Generator, hard_fraction: float = 0
) -> GeneSimulation:
    """Simulate independent genes, each with its own cells.

    `hard_fraction` is the fraction of hard examples, which training oversamples. Half of them have more noise and
    higher density peaks, and half have several bursts of transcription.
    """
    sampler = BatchedSampler(generator, n_genes)
    gene_quantile = torch.arange(n_genes, device=sampler.device)[:, None] / n_genes
    is_noisy = gene_quantile < hard_fraction / 2
    is_multiphasic = 1 - gene_quantile <= hard_fraction / 2
    grid = torch.linspace(0, 1, N_GRID_POINTS, device=sampler.device)
    length_scale = sampler.sample_log_uniform(*LENGTH_SCALE, 1)
    short_length_scale = LENGTH_SCALE[0] * (length_scale / LENGTH_SCALE[0]) ** 0.25
    length_scale = torch.where(is_multiphasic, short_length_scale, length_scale)
    process = sampler.sample_gaussian_process(grid, length_scale)[:, 0]
    # The lower bound on the offset makes every gene active at some pseudotime.
    offset = sampler.sample_normal(1).mul(0.6).maximum(0.4 - process.amax(1, keepdim=True))
    alpha = softplus(sampler.sample_log_uniform(*AMPLITUDE, 1) * (process + offset))
    gamma = sampler.sample_uniform(*rates.degradation, 1, 1)
    if rates.splicing_ratio:
        beta = sampler.sample_uniform(*rates.splicing_ratio, 1, 1) * gamma
    else:
        beta = sampler.sample_uniform(*rates.splicing, 1, 1)
    unspliced, spliced = integrate_kinetics(alpha[..., None], beta, gamma, 1 / (N_GRID_POINTS - 1))
    density = _sample_density(sampler, is_noisy)
    return _sample_cells(sampler, torch.cat([spliced, unspliced], -1), density, is_noisy, n_cells)


def _sample_density(sampler: BatchedSampler, is_noisy: Tensor) -> Tensor:
    """Sample a smooth cell density [genes, grid - 1], with optional peaks at both endpoints."""
    midpoints = (torch.arange(N_GRID_POINTS - 1, device=sampler.device) + 0.5) / (N_GRID_POINTS - 1)
    log_sd = sampler.sample_uniform(0, 0.8, 1)
    length_scale = sampler.sample_uniform(0.1, 0.3, 1)
    baseline = (log_sd * sampler.sample_gaussian_process(midpoints, length_scale)[:, 0]).softmax(-1)
    peaks = (-torch.stack([midpoints, 1 - midpoints]) / DENSITY_PEAK_WIDTH).softmax(-1)
    has_peak = sampler.sample_bernoulli(0.6 + 0.25 * is_noisy, 2)
    peak_mass = has_peak * sampler.sample_uniform(0, 0.9 + 2.5 * is_noisy, 2)
    density = baseline + peak_mass @ peaks
    return density / density.sum(-1, keepdim=True)


def _sample_cells(
    sampler: BatchedSampler, curve: Tensor, density: Tensor, is_noisy: Tensor, n_cells: int
) -> GeneSimulation:
    """Sample cells along `curve` [genes, grid, 2], with noise like that of neighbor-averaged counts.

    The values are non-negative and include a background. The noise grows with the signal and is correlated between
    the layers.
    """
    interval = sampler.sample_categorical(density, n_cells)
    offset = sampler.sample_uniform(0, 1, n_cells)

    def interpolate_at_cells(table: Tensor) -> Tensor:
        lower = table.take_along_dim(interval[..., None], 1)
        upper = table.take_along_dim(interval[..., None] + 1, 1)
        return lower.lerp(upper, offset[..., None])

    relative_background = sampler.sample_uniform(-0.2, 0.3, 1, 2).clamp(min=0).square() * 2
    curve = curve + relative_background * curve.amax(1, keepdim=True)
    signal = interpolate_at_cells(curve)

    variance_floor = sampler.sample_log_uniform(0.003, 0.3, 1, 1)
    variance_exponent = sampler.sample_uniform(-0.2, 1.8, 1, 1).clamp(min=0)
    variance = (variance_floor + curve / curve.amax(1, keepdim=True)) ** variance_exponent
    max_noise = torch.where(is_noisy, MAX_RELATIVE_NOISE, RELATIVE_NOISE[1])[..., None]
    noise_scale = sampler.sample_uniform(RELATIVE_NOISE[0], max_noise, 1, 2) * signal.std(1, keepdim=True)
    noise_sd = noise_scale * (variance / interpolate_at_cells(variance).mean(1, keepdim=True)).sqrt()

    correlation = sampler.sample_uniform(-0.2, 0.7, 1)
    spliced_noise, independent_noise = sampler.sample_normal(2, n_cells).unbind(1)
    unspliced_noise = correlation * spliced_noise + (1 - correlation.square()).sqrt() * independent_noise
    noise = torch.stack([spliced_noise, unspliced_noise], -1)
    values = (signal + interpolate_at_cells(noise_sd) * noise).clamp(min=0)
    pseudotime = (interval + offset) / (N_GRID_POINTS - 1)
    return GeneSimulation(values, pseudotime, curve, noise_sd, correlation[:, 0], density)
