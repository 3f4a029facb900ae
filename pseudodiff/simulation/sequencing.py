"""Count noise and technical artifacts. Rates and counts have the shape [sets, cells, layers, genes]."""

import torch
from torch import Tensor

from pseudodiff.simulation import ranges
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.sampler import BatchedSampler


def sample_counts(
    prior: Prior,
    sampler: BatchedSampler,
    abundance: Tensor,
    log_factor: Tensor,
    log_depth: Tensor,
    is_proportional: Tensor,
) -> Tensor:
    """Sample Poisson-lognormal counts around `abundance * exp(log_factor)`. This overwrites `log_factor`.

    `log_depth` is [sets, cells, layers]. Where `is_proportional` [sets] is true, the expected unspliced fraction of a
    gene is the same in all cells.
    """
    _, n_cells, n_layers, n_genes = abundance.shape
    dispersion = sampler.sample_log_uniform(*prior.dispersion, 1, 1, 1)
    dispersion = dispersion * sampler.sample_log_uniform(*ranges.DISPERSION_JITTER, 1, 1, n_genes)
    burst_noise = sampler.sample_normal(n_cells, n_layers, n_genes)
    correlation = sampler.sample_uniform(*ranges.BURST_LAYER_CORRELATION, 1, 1)
    if n_layers == 2:
        burst_noise[:, :, 0].mul_((1 - correlation**2).sqrt()).addcmul_(burst_noise[:, :, 1], correlation)
    rate = log_factor.addcmul_(burst_noise, dispersion).exp_().mul_(abundance)

    if prior.doublets:
        rate = _add_doublets(prior, sampler, rate)
    if is_proportional.any():
        selected_rate = rate[is_proportional]
        layer_totals = selected_rate.sum(1, keepdim=True)
        layer_fractions = layer_totals / layer_totals.sum(2, keepdim=True)
        rate[is_proportional] = selected_rate.sum(2, keepdim=True) * layer_fractions
    size_factor = _sample_size_factors(prior, sampler, rate, log_depth, is_proportional)
    return sampler.sample_poisson(rate.mul_(size_factor))


def _add_doublets(prior: Prior, sampler: BatchedSampler, rate: Tensor) -> Tensor:
    """Mix a second, random cell into some cells of `rate`, in place."""
    n_cells = rate.shape[1]
    has_doublets = sampler.sample_bernoulli(prior.doublets, 1)
    doublet_fraction = has_doublets * sampler.sample_log_uniform(*ranges.DOUBLET_FRACTION, 1)
    set_index, cell_index = sampler.sample_bernoulli(doublet_fraction, n_cells).nonzero().T
    weight = sampler.sample_uniform(*ranges.DOUBLET_WEIGHT, n_cells)[set_index, cell_index, None, None]
    second_rate = rate[set_index, cell_index - 1]  # cells are in random order
    rate[set_index, cell_index] = rate[set_index, cell_index].lerp(second_rate, weight)
    return rate


def _sample_size_factors(
    prior: Prior, sampler: BatchedSampler, rate: Tensor, log_depth: Tensor, is_proportional: Tensor
) -> Tensor:
    """Sample the factors [sets, cells, layers, 1] that scale `rate` to a mean count from `prior.depth`."""
    _, n_cells, n_layers, n_genes = rate.shape
    layer_noise = sampler.sample_uniform(*ranges.LAYER_DEPTH_LOG_SD, 1, 1) * sampler.sample_normal(n_cells, n_layers)
    layer_noise *= (~is_proportional | sampler.sample_bernoulli(0.5))[:, None, None]
    cell_noise = sampler.sample_uniform(*ranges.DEPTH_LOG_SD, 1, 1) * sampler.sample_normal(n_cells, 1)
    size_factor = torch.exp(log_depth + cell_noise + layer_noise)[..., None]
    rna_content = rate.sum(3, keepdim=True)
    equalization = sampler.sample_uniform(*ranges.DEPTH_EQUALIZATION, 1, 1, 1).clamp(max=1)
    size_factor = size_factor / rna_content.sum(2, keepdim=True) ** equalization
    target_total = (sampler.sample_log_uniform(*prior.depth, 1, 1, 1) * n_genes).clamp(min=ranges.MIN_MEAN_TOTAL_COUNTS)
    mean_total = (size_factor * rna_content).sum(2, keepdim=True).mean(1, keepdim=True)
    return size_factor * target_total / mean_total


def add_artifacts(prior: Prior, sampler: BatchedSampler, counts: Tensor, is_steady_state: Tensor) -> Tensor:
    """Apply plate amplification, per-gene shuffling and layer swaps to some data sets of `counts`, in place."""
    _, n_cells, n_layers, n_genes = counts.shape
    is_plate = sampler.sample_bernoulli(prior.plate)
    if is_plate.any():
        plate_sampler = BatchedSampler(sampler.generator, int(is_plate.sum()))
        counts[is_plate] = _sample_plate_reads(plate_sampler, counts[is_plate])
    # Shuffling each gene separately gives a data set of independent genes.
    is_shuffled = is_steady_state[:, 0] & sampler.sample_bernoulli(ranges.STEADY_SHUFFLE_PROBABILITY)
    for set_index in is_shuffled.nonzero()[:, 0]:
        order = torch.rand(n_cells, 1, n_genes, generator=sampler.generator, device=sampler.device).argsort(0)
        counts[set_index] = counts[set_index].gather(0, order.expand(-1, n_layers, -1))
    is_swapped = sampler.sample_bernoulli(prior.swapped_layers)
    counts[is_swapped] = counts[is_swapped].flip(2)
    return counts


def _sample_plate_reads(sampler: BatchedSampler, molecules: Tensor) -> Tensor:
    """Sample reads from `molecules`. Amplification raises the apparent depth without reducing the noise."""
    _, n_cells, n_layers, n_genes = molecules.shape
    # A sum of gamma variables, by the Wilson-Hilferty transformation.
    gamma_shape = sampler.sample_log_uniform(*ranges.PLATE_GAMMA_SHAPE, 1, 1, 1)
    variance = (9 * gamma_shape * molecules.clamp(min=1)).reciprocal_()
    cube_root = sampler.sample_normal(n_cells, n_layers, n_genes).mul_(variance.sqrt()).sub_(variance).add_(1)
    reads = cube_root.clamp_(min=0).pow_(3).mul_(molecules)
    gene_log_sd = sampler.sample_uniform(*ranges.PLATE_GENE_LOG_SD, 1, 1, 1)
    reads.mul_(torch.exp(gene_log_sd * sampler.sample_normal(1, 1, n_genes)))

    # Libraries are pooled in equal amounts, regardless of their initial number of molecules.
    totals = reads.sum((2, 3), keepdim=True) + 1
    equalization = sampler.sample_uniform(*ranges.PLATE_DEPTH_EQUALIZATION, 1, 1, 1).clamp(max=1)
    pooling_factor = (totals.mean(1, keepdim=True) / totals) ** equalization
    gain = sampler.sample_log_uniform(*ranges.PLATE_READS_PER_MOLECULE, 1, 1, 1)
    gain = gain * torch.exp(ranges.PLATE_CELL_LOG_SD * sampler.sample_normal(n_cells, 1, 1))
    reads.mul_(pooling_factor * gain)
    crosstalk = reads.mean(1, keepdim=True) * sampler.sample_log_uniform(*ranges.PLATE_CROSSTALK_FRACTION, 1, 1, 1)
    return reads.addcmul_(sampler.sample_uniform(0, 1, n_cells, n_layers, n_genes), 1 + crosstalk).floor_()
