"""Systematic differences in sequencing depth between cells, on the log scale."""

import torch
from torch import Tensor

from pseudodiff.simulation import ranges
from pseudodiff.simulation.lineages import Topology, compute_smoothstep
from pseudodiff.simulation.population import Population
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.sampler import BatchedSampler


def sample_log_quality(prior: Prior, sampler: BatchedSampler, day: Tensor) -> Tensor:
    """Sample the log capture efficiency [sets, cells] of each cell, given its `day` [sets, cells]."""
    n_cells = day.shape[1]
    log_sd = sampler.sample_log_uniform(*ranges.QUALITY_LOG_SD, 1)
    day_log_sd = log_sd * sampler.sample_uniform(*ranges.QUALITY_DAY_FACTOR, 1)
    day_effect = (day_log_sd * sampler.sample_normal(ranges.MAX_DAYS)).gather(1, day)
    has_damage = sampler.sample_bernoulli(ranges.QUALITY_DAMAGE_PROBABILITY, 1)
    damaged_fraction = has_damage * sampler.sample_log_uniform(*ranges.QUALITY_DAMAGED_FRACTION, 1)
    is_damaged = sampler.sample_bernoulli(damaged_fraction, n_cells)
    damage_effect = sampler.sample_log_uniform(*ranges.QUALITY_DAMAGED_EFFICIENCY, n_cells).log()
    cell_effect = torch.where(is_damaged, damage_effect, log_sd * sampler.sample_normal(n_cells))
    return (day_effect + cell_effect) * sampler.sample_bernoulli(prior.uneven_quality, 1)


def sample_log_depth(
    prior: Prior,
    sampler: BatchedSampler,
    topology: Topology,
    cells: Population,
    abundance: Tensor,
    log_quality: Tensor,
    type_weights: Tensor,
) -> Tensor:
    """Sample the log depth [sets, cells, layers].

    `abundance` is [sets, cells, layers, genes], `log_quality` [sets, cells] and `type_weights` [sets, cells, clusters].
    """
    _, n_cells, n_layers, _ = abundance.shape
    log_depth = cells.interpolate_table(_sample_depth_trend(prior, sampler, topology))[..., -n_layers:]
    log_depth += (log_quality + _sample_shallow_log_depth(prior, sampler, n_cells))[..., None]
    type_log_sd = sampler.sample_uniform(*ranges.TYPE_DEPTH_LOG_SD, 1, 1)
    log_depth += type_weights @ (type_log_sd * sampler.sample_normal(ranges.MAX_CLUSTERS, 1))
    if prior.state_dependent_depth:
        log_depth += _sample_state_log_depth(prior, sampler, abundance)
    return log_depth


def _sample_shallow_log_depth(prior: Prior, sampler: BatchedSampler, n_cells: int) -> Tensor:
    """Sample an offset [sets, cells] that is negative for shallowly sequenced cells and 0 for the others."""
    has_mixed_depth = sampler.sample_bernoulli(prior.mixed_depth, 1)
    shallow_fraction = has_mixed_depth * sampler.sample_uniform(*ranges.SHALLOW_CELL_FRACTION, 1)
    is_shallow = sampler.sample_bernoulli(shallow_fraction, n_cells)
    return is_shallow * sampler.sample_log_uniform(*ranges.SHALLOW_DEPTH_FACTOR, 1).log()


def _sample_depth_trend(prior: Prior, sampler: BatchedSampler, topology: Topology) -> Tensor:
    """Sample the log depth [sets, lineages, steps, 2] of the unspliced and spliced layers along the lineages."""
    per_lineage = (topology.max_lineages, 1)
    separation = compute_smoothstep((topology.age - topology.divergence_age[:, 0, :, None]) / 0.25)
    length_scale = sampler.sample_uniform(*ranges.TREND_LENGTH_SCALE, 2 + topology.max_lineages)
    curves = sampler.sample_gaussian_process(topology.age, length_scale)
    shared_curve, lineage_curves, unspliced_curve = curves.split([1, topology.max_lineages, 1], 1)
    trend = shared_curve.lerp(lineage_curves, separation) * sampler.sample_uniform(*ranges.TREND_STRENGTH, 1, 1)

    # Terminal cells that stop transcription, as erythrocytes do, have few counts.
    declines = sampler.sample_bernoulli(ranges.TREND_DECLINE_PROBABILITY, *per_lineage)
    log_fold = declines * sampler.sample_uniform(*ranges.TREND_DECLINE_LOG_FOLD, *per_lineage)
    duration = sampler.sample_uniform(*ranges.TREND_DECLINE_DURATION, *per_lineage)
    trend = trend - log_fold * compute_smoothstep((topology.age - topology.terminal_age[..., None]) / duration + 1)

    unspliced_trend = trend + unspliced_curve * sampler.sample_uniform(*ranges.TREND_UNSPLICED_STRENGTH, 1, 1)
    layer_trends = torch.stack([unspliced_trend, trend], -1)
    growth = topology.amplification[..., None] * sampler.sample_uniform(*ranges.TREND_AMPLIFYING_LOG_FOLD, 1, 1, 1)
    return layer_trends * sampler.sample_bernoulli(prior.depth_trend, 1, 1, 1) + growth * (prior.depth_trend > 0)


def _sample_state_log_depth(prior: Prior, sampler: BatchedSampler, abundance: Tensor) -> Tensor:
    """Sample an offset [sets, cells, 1] along a random axis of expression, since cell types differ in RNA content."""
    expression = abundance[:, :, -1, -ranges.STATE_DEPTH_GENE_COUNT :]
    expression = (expression / expression.mean(1, keepdim=True).clamp(min=1e-9)).sqrt()
    score = expression @ sampler.sample_normal(expression.shape[-1], 1)
    score = (score - score.mean(1, keepdim=True)) / (score.std(1, keepdim=True) + 1e-3)
    is_enabled = sampler.sample_bernoulli(prior.state_dependent_depth, 1, 1)
    strength = is_enabled * sampler.sample_uniform(*ranges.STATE_DEPTH_STRENGTH, 1, 1)
    return strength * score.clamp(-2.5, 2.5)
