"""Noise-free expression of the sampled cells, with or without splicing kinetics."""

from typing import NamedTuple

import torch
from torch import Tensor

from pseudodiff._kinetics import integrate_kinetics
from pseudodiff.simulation import ranges
from pseudodiff.simulation.capture import sample_single_layer_capture, sample_two_layer_capture
from pseudodiff.simulation.lineages import N_STEPS, Topology
from pseudodiff.simulation.population import Design, Population, compute_state_speed, sample_population
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.programs import Programs, add_return_to_start, sample_programs
from pseudodiff.simulation.pseudotime import Ordering, sample_ordering
from pseudodiff.simulation.rates import sample_median_degradation, sample_transcription, sample_turnover_rates
from pseudodiff.simulation.sampler import BatchedSampler
from pseudodiff.simulation.steady_state import sample_steady_state_activity

STEP_SIZE = 1 / (N_STEPS - 1)


class Expression(NamedTuple):
    """The sampled cells and their expected expression."""

    cells: Population
    ordering: Ordering
    abundance: Tensor  # [sets, cells, layers, genes]
    is_dynamic: Tensor  # [sets, genes]
    curves: Tensor | None  # see `Simulation.curves`


def simulate_two_layers(
    prior: Prior, sampler: BatchedSampler, topology: Topology, design: Design, n_cells: int, n_genes: int
) -> Expression:
    """Simulate unspliced and spliced abundances by integrating the kinetics of each gene."""
    programs = _sample_design_programs(prior, sampler, topology, design)
    transcription = sample_transcription(prior, sampler, topology, programs, n_genes)
    beta, gamma = sample_turnover_rates(prior, sampler, topology, transcription)
    unspliced, spliced = integrate_kinetics(transcription.rate, beta, gamma, STEP_SIZE)
    spliced = (transcription.rate / gamma).where(design.is_steady_state[..., None, None], spliced)

    speed = compute_state_speed(spliced / spliced.amax((1, 2), keepdim=True), design.is_time_course)
    cells = sample_population(prior, sampler, topology, design, speed, n_cells)
    ordering = sample_ordering(prior, sampler, topology, cells, speed)

    lag_fraction = _sample_lag_fraction(prior, sampler, topology, cells)
    lag_fraction = lag_fraction * ~ordering.is_undirected * ~design.is_steady_state[:, 0]
    unspliced = (spliced * gamma / beta).lerp(unspliced, lag_fraction[:, None, None, None])
    table = sample_two_layer_capture(prior, sampler, unspliced, spliced, transcription)
    abundance = _interpolate_layers(sampler, cells, table)
    return Expression(cells, ordering, abundance, transcription.is_dynamic, table[..., 1, :])


def simulate_single_layer(
    prior: Prior, sampler: BatchedSampler, topology: Topology, design: Design, n_cells: int, n_genes: int
) -> Expression:
    """Simulate total abundances. All genes have one degradation rate, so only the programs need integration.

    Genes are evaluated only at the cells, which allows a large `n_genes`.
    """
    programs = _sample_design_programs(prior, sampler, topology, design)
    gamma = sample_median_degradation(prior, sampler, topology)
    activity, _ = integrate_kinetics(programs.activity * gamma, gamma, gamma, STEP_SIZE)
    programs = programs._replace(activity=activity)

    speed = compute_state_speed(activity - activity.amin((1, 2), keepdim=True) + 0.1, design.is_time_course)
    cells = sample_population(prior, sampler, topology, design, speed, n_cells)
    ordering = sample_ordering(prior, sampler, topology, cells, speed)

    transcription = sample_transcription(
        prior, sampler, topology, programs, n_genes, lambda table: cells.interpolate_table(table)[:, None]
    )
    abundance = sample_single_layer_capture(prior, sampler, transcription)[:, 0]
    return Expression(cells, ordering, abundance, transcription.is_dynamic, None)


def _sample_design_programs(prior: Prior, sampler: BatchedSampler, topology: Topology, design: Design) -> Programs:
    """Sample the programs of a trajectory or of steady-state cell types, according to `design`."""
    activity, upregulated_fraction = sample_programs(sampler, topology)
    activity = add_return_to_start(prior, sampler, topology, activity)
    steady_activity = sample_steady_state_activity(sampler, topology, activity.shape[-1])
    return Programs(steady_activity.where(design.has_program_types[..., None, None], activity), upregulated_fraction)


def _sample_lag_fraction(prior: Prior, sampler: BatchedSampler, topology: Topology, cells: Population) -> Tensor:
    """Sample the remaining fraction [sets] of the lag, which is small where differentiation is slower than splicing.

    The layers still differ. The geometry still identifies the direction: fates diverge, or mature cells accumulate.
    """
    has_stem_cells = topology.amplification.flatten(1).any(1)
    slow_probability = prior.slow_tree * torch.where(has_stem_cells, 1, ranges.SLOW_FACTOR_WITHOUT_STEM_CELLS)
    is_slow = topology.is_multilineage & sampler.sample_bernoulli(slow_probability)
    is_slow |= cells.is_adult[:, 0] & sampler.sample_bernoulli(ranges.WEAK_ADULT_PROBABILITY) & (prior.weak_lag > 0)
    return torch.where(is_slow, sampler.sample_uniform(*ranges.SLOW_SQRT_LAG_FRACTION).square(), 1)


def _interpolate_layers(sampler: BatchedSampler, cells: Population, table: Tensor) -> Tensor:
    """Interpolate `table` [sets, lineages, steps, 2, genes] at the cells; disconnected cells are at steady state."""
    abundance = cells.interpolate_table(table.flatten(3)).unflatten(2, (2, -1))  # [sets, cells, 2, genes]
    set_index, cell_index = (cells.cluster_index >= 0).nonzero().T
    unspliced, spliced = abundance[set_index, cell_index].unbind(1)
    # A disconnected cluster next to a trajectory must not inherit the lag of its anchor.
    mean_ratio = table[..., 0, :].sum((1, 2)) / table[..., 1, :].sum((1, 2))
    unspliced = unspliced.where(cells.design.is_steady_state[set_index], spliced * mean_ratio[set_index])
    # Cell types differ in the unspliced ratio of each gene.
    log_sd = sampler.sample_uniform(*ranges.TYPE_INTRON_SQRT_LOG_SD, 1, 1).square()
    type_factor = torch.exp(log_sd * sampler.sample_normal(ranges.MAX_CLUSTERS, table.shape[-1]))
    abundance[set_index, cell_index, 0] = unspliced * type_factor[set_index, cells.cluster_index[set_index, cell_index]]
    return abundance
