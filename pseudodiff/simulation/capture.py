"""The abundance of each gene, and the assignment of its reads to the spliced and unspliced layers.

Abundances have the shape [sets, lineages, steps, genes].
"""

import torch
from torch import Tensor

from pseudodiff.simulation import ranges
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.rates import Transcription
from pseudodiff.simulation.sampler import BatchedSampler


def sample_two_layer_capture(
    prior: Prior, sampler: BatchedSampler, unspliced: Tensor, spliced: Tensor, transcription: Transcription
) -> Tensor:
    """Sample the captured abundances [sets, lineages, steps, 2, genes]. The layers are (unspliced, spliced)."""
    per_set = (1, 1, 1)
    per_gene = (1, 1, spliced.shape[-1])
    unspliced = _normalize_rms(unspliced)
    spliced = _normalize_rms(spliced)
    has_weak_lag = sampler.sample_bernoulli(prior.weak_lag, *per_set)
    lag_fraction = torch.where(has_weak_lag, sampler.sample_uniform(*ranges.WEAK_LAG_FRACTION, *per_set), 1)
    unspliced, spliced = _add_misassignment(prior, sampler, spliced.lerp(unspliced, lag_fraction), spliced)

    is_single_nucleus = sampler.sample_bernoulli(prior.single_nucleus, *per_set)
    nucleus_ratio = sampler.sample_log_uniform(*ranges.NUCLEUS_UNSPLICED_RATIO, *per_set)
    ratio = torch.where(is_single_nucleus, nucleus_ratio, sampler.sample_log_uniform(*prior.unspliced_ratio, *per_set))
    ratio_log_sd = sampler.sample_uniform(*ranges.INTRON_LOG_SD, *per_set)
    ratio = ratio * torch.exp(ratio_log_sd * sampler.sample_normal(*per_gene))
    scale = _sample_gene_scale(prior, sampler, spliced, 1 / (1 + ratio), transcription)
    dominant_factor = sampler.sample_log_uniform(*ranges.DOMINANT_UNSPLICED_FACTOR, *per_gene)
    ratio = ratio * dominant_factor.where(transcription.is_dominant[:, None, None], 1)
    return torch.stack([unspliced * (scale * ratio), spliced * scale], -2)


def sample_single_layer_capture(prior: Prior, sampler: BatchedSampler, transcription: Transcription) -> Tensor:
    """Sample the captured abundances [sets, lineages, steps, 1, genes] when all reads are counted in one layer."""
    severity = sampler.sample_bernoulli(prior.misassignment, 1, 1, 1) * sampler.sample_uniform(0, 1, 1, 1, 1) ** 2
    abundance = _normalize_rms(transcription.rate)
    abundance += severity * sampler.sample_log_uniform(*ranges.MISASSIGNMENT_AMBIENT, 1, 1, abundance.shape[-1])
    return abundance.mul_(_sample_gene_scale(prior, sampler, abundance, 1, transcription))[..., None, :]


def _normalize_rms(abundance: Tensor) -> Tensor:
    """Scale each gene to a root mean square of 1."""
    return abundance / abundance.square().mean((1, 2), keepdim=True).sqrt()


def _add_misassignment(
    prior: Prior, sampler: BatchedSampler, unspliced: Tensor, spliced: Tensor
) -> tuple[Tensor, Tensor]:
    """Add reads from the other layer, from other genes and from ambient RNA to both layers."""
    per_set = (1, 1, 1)
    per_gene = (1, 1, spliced.shape[-1])
    has_misassignment = sampler.sample_bernoulli(prior.misassignment, *per_set)
    severity = has_misassignment * sampler.sample_uniform(*ranges.MISASSIGNMENT_SEVERITY, *per_set)

    # Intron capture, and with it the unspliced ratio of a gene, differs between cell states.
    state = spliced.roll(2, -1)
    state = state / state.amax((1, 2), keepdim=True)
    state_log_sd = severity * sampler.sample_uniform(*ranges.MISASSIGNMENT_STATE_LOG_SD, *per_set)
    unspliced = unspliced * torch.exp(state_log_sd * sampler.sample_normal(*per_gene) * (state - 0.5))

    # Unspliced reads mostly have the smaller dynamic range, since stable transcripts accumulate while a gene is active.
    damping = severity * sampler.sample_uniform(*ranges.MISASSIGNMENT_DAMPING, *per_set)
    damping = damping * sampler.sample_uniform(*ranges.MISASSIGNMENT_DAMPING_JITTER, *per_gene)
    unspliced = unspliced ** (1 - damping).clamp(min=0.3)

    # Some unspliced reads come from another gene or from a constant background.
    is_contaminated = sampler.sample_bernoulli(ranges.MISASSIGNMENT_CONTAMINATED_GENE_FRACTION * severity, *per_gene)
    weight = is_contaminated * sampler.sample_uniform(*ranges.MISASSIGNMENT_CONTAMINATION, *per_gene).clamp(max=1)
    contaminant = torch.where(sampler.sample_bernoulli(0.5, *per_gene), unspliced.roll(1, -1), 1)
    unspliced = unspliced.lerp(contaminant, weight)

    to_unspliced = severity * sampler.sample_uniform(0, 1, *per_gene) ** 2
    to_spliced = ranges.MISASSIGNMENT_TO_SPLICED * severity * sampler.sample_uniform(0, 1, *per_gene)
    ambient_unspliced = severity * sampler.sample_log_uniform(*ranges.MISASSIGNMENT_AMBIENT, *per_gene)
    ambient_spliced = severity * sampler.sample_log_uniform(*ranges.MISASSIGNMENT_AMBIENT, *per_gene)
    mixed_unspliced = unspliced.lerp(spliced, to_unspliced)
    mixed_spliced = spliced.lerp(unspliced, to_spliced)
    return mixed_unspliced + ambient_unspliced, mixed_spliced + ambient_spliced


def _sample_gene_scale(
    prior: Prior,
    sampler: BatchedSampler,
    spliced: Tensor,
    spliced_fraction: Tensor | float,
    transcription: Transcription,
) -> Tensor:
    """Sample log-normal scales [sets, 1, 1, genes]. The peak of a dominant gene is comparable to the sum of all."""
    per_gene = (1, 1, spliced.shape[-1])
    z_score = sampler.sample_normal(*per_gene)
    upper_tail = ranges.SELECTED_ABUNDANCE_FACTOR * z_score.abs()
    z_score = torch.where(transcription.has_selected_genes, upper_tail, z_score)
    scale = torch.exp(sampler.sample_log_uniform(*prior.abundance_spread, 1, 1, 1) * z_score) * spliced_fraction
    dominant_peak = scale.sum(-1, keepdim=True) * sampler.sample_log_uniform(*ranges.DOMINANT_MASS, *per_gene)
    dominant_scale = dominant_peak / spliced.amax((1, 2), keepdim=True)
    return torch.where(transcription.is_dominant[:, None, None], dominant_scale, scale)
