"""The density of cells along the lineages in a snapshot experiment.

Densities are unnormalized and have the shape [sets, lineages, steps - 1]. They are evaluated at `age` [steps - 1], the
midpoints of the age grid. `start_age` [sets, 1, 1] is the lowest age at which cells are sampled.
"""

import torch
from torch import Tensor

from pseudodiff.simulation import ranges
from pseudodiff.simulation.lineages import N_STEPS, Topology
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.sampler import BatchedSampler


def sample_snapshot(
    prior: Prior, sampler: BatchedSampler, topology: Topology, speed: Tensor, is_adult: Tensor, n_cells: int
) -> tuple[Tensor, Tensor]:
    """Sample each cell's lineage and its position in steps, both [sets, cells], in random order.

    Where `is_adult` [sets, 1] is true, mature cells far outnumber their progenitors.
    """
    age = (topology.age[1:] + topology.age[:-1]) / 2
    first_branch_age = topology.divergence_age.amin((1, 2), keepdim=True).clamp(max=0.5)
    starts_late = sampler.sample_bernoulli(ranges.LATE_START_PROBABILITY, 1, 1) * (topology.n_stages[..., None] == 0)
    start_age = starts_late * sampler.sample_uniform(*ranges.LATE_START_FRACTION, 1, 1) * first_branch_age
    density = _sample_baseline_density(sampler, topology, age, start_age, speed)
    density = _add_peaks(prior, sampler, topology, density, age, start_age, is_adult[..., None])
    density = _add_pre_onset_peak(prior, sampler, topology, density, age)
    density = _add_gaps(prior, sampler, topology, density, age, start_age)
    density = _rescale_rare_lineage(prior, sampler, topology, density)
    flat_index = sampler.sample_categorical(density.flatten(1), n_cells)
    lineage = flat_index // (N_STEPS - 1)
    position = flat_index % (N_STEPS - 1) + sampler.sample_uniform(0, 0.999, n_cells)
    return lineage, position


def _sample_baseline_density(
    sampler: BatchedSampler, topology: Topology, age: Tensor, start_age: Tensor, speed: Tensor
) -> Tensor:
    """Sample a log-Gaussian density, which is higher in amplifying cells and depends on `speed` in staged data."""
    max_lineages = topology.max_lineages
    length_scale = sampler.sample_uniform(*ranges.DENSITY_LENGTH_SCALE, max_lineages)
    log_density = sampler.sample_gaussian_process(age, length_scale) * sampler.sample_uniform(0, 1, 1, 1)
    density = torch.exp(log_density + ranges.LINEAGE_SIZE_LOG_SD * sampler.sample_normal(max_lineages, 1))
    density *= (age >= topology.branch_age[..., None]) & (age >= start_age) & (age <= topology.terminal_age[..., None])
    density *= torch.exp(topology.amplification[..., 1:] * sampler.sample_uniform(*ranges.STEM_LOG_EXPANSION, 1, 1))
    is_staged = topology.n_stages[..., None] > 0
    exponent = is_staged * sampler.sample_uniform(*ranges.STAGE_DENSITY_EXPONENT, max_lineages, 1)
    return density * speed**-exponent


def _add_peaks(
    prior: Prior,
    sampler: BatchedSampler,
    topology: Topology,
    density: Tensor,
    age: Tensor,
    start_age: Tensor,
    is_adult: Tensor,
) -> Tensor:
    """Add density peaks at the start, at the terminal states and at intermediate states, above all amplifying ones."""
    per_lineage = (topology.max_lineages, 1)
    terminal_age = topology.terminal_age[..., None]
    max_amplification, amplification_step = topology.amplification[..., 1:].max(-1, keepdim=True)
    has_peaks = sampler.sample_bernoulli(prior.piles, 1, 1)
    has_stem_cells = max_amplification.amax(1, keepdim=True) > 0
    random_age = sampler.sample_uniform(topology.branch_age[..., None], terminal_age, *per_lineage)
    intermediate_age = torch.where(has_stem_cells, age[amplification_step], random_age)

    width = sampler.sample_log_uniform(*ranges.ADULT_PEAK_WIDTH, *per_lineage)
    mass = is_adult * sampler.sample_log_uniform(*ranges.ADULT_PEAK_MASS, 1, 1)
    density *= _compute_peak_factor(age - terminal_age, mass, width)

    max_amplification *= prior.piles > 0
    amplifying_probability = ranges.PEAK_AMPLIFYING_PROBABILITY * max_amplification
    for peak_age, probability in (
        (start_age, ranges.PEAK_START_PROBABILITY * (has_peaks & ~is_adult)),
        (terminal_age, ranges.PEAK_TERMINAL_PROBABILITY * has_peaks),
        (intermediate_age, (ranges.PEAK_INTERMEDIATE_PROBABILITY * has_peaks + amplifying_probability) * ~is_adult),
    ):
        width = sampler.sample_log_uniform(*ranges.PEAK_WIDTH, *per_lineage)
        mass = sampler.sample_log_uniform(*ranges.PEAK_MASS, *per_lineage)
        mass = mass * sampler.sample_bernoulli(probability, *per_lineage)
        density *= _compute_peak_factor(age - peak_age, mass, width)
    return density


def _compute_peak_factor(offset: Tensor, mass: Tensor, width: Tensor) -> Tensor:
    """Compute the factor by which a Laplace-shaped peak raises the density at `offset` from its center."""
    return 1 + mass / width * torch.exp(-offset.abs() / width)


def _add_pre_onset_peak(
    prior: Prior, sampler: BatchedSampler, topology: Topology, density: Tensor, age: Tensor
) -> Tensor:
    """Add cells before the first transition, since a staged process is mostly sampled in its initial state too."""
    n_stages = topology.n_stages[..., None]
    pre_onset = density * (age < ranges.STAGE_ONSET / n_stages.clamp(min=1))
    pre_onset *= density.sum((1, 2), keepdim=True) / (pre_onset.sum((1, 2), keepdim=True) + 1e-9)
    has_peak = (n_stages > 0) & sampler.sample_bernoulli(ranges.PEAK_PRE_ONSET_PROBABILITY, 1, 1) & (prior.piles > 0)
    return density + pre_onset * has_peak * sampler.sample_log_uniform(*ranges.PEAK_PRE_ONSET_MASS, 1, 1)


def _add_gaps(
    prior: Prior, sampler: BatchedSampler, topology: Topology, density: Tensor, age: Tensor, start_age: Tensor
) -> Tensor:
    """Add either one early gap or up to three gaps at random ages."""
    has_gaps = sampler.sample_bernoulli(prior.gaps, 1, 1)

    # Often the first collection contains only progenitors, and the second is much later.
    gap_start = start_age + sampler.sample_uniform(*ranges.GAP_EARLY_AGE, 1, 1)
    gap_end = gap_start + sampler.sample_uniform(*ranges.GAP_EARLY_WIDTH, 1, 1)
    gap_end = gap_end.minimum(topology.terminal_age[..., None] - 0.15)
    lacks_stem_cells = topology.amplification.amax((1, 2), keepdim=True) == 0
    has_early_gap = has_gaps & lacks_stem_cells & sampler.sample_bernoulli(ranges.GAP_EARLY_PROBABILITY, 1, 1)
    is_in_gap = has_early_gap & (age > gap_start) & (age < gap_end)
    density *= torch.where(is_in_gap, sampler.sample_log_uniform(*ranges.GAP_EARLY_DENSITY, 1, 1), 1)
    is_progenitor = has_early_gap & (age < gap_start)
    density *= torch.where(is_progenitor, sampler.sample_log_uniform(*ranges.GAP_PROGENITOR_DENSITY, 1, 1), 1)

    for probability in ranges.GAP_PROBABILITIES:
        center = sampler.sample_uniform(*ranges.GAP_AGE, 1, 1)
        half_width = sampler.sample_uniform(*ranges.GAP_HALF_WIDTH, 1, 1) * probability**0.5
        has_gap = has_gaps & ~has_early_gap & sampler.sample_bernoulli(probability, 1, 1)
        is_shared = sampler.sample_bernoulli(ranges.GAP_SHARED_PROBABILITY, 1, 1)
        is_affected = is_shared | sampler.sample_bernoulli(0.5, topology.max_lineages, 1)
        is_in_gap = has_gap & is_affected & ((age - center).abs() < half_width)
        density *= torch.where(is_in_gap, sampler.sample_log_uniform(*ranges.GAP_DENSITY, 1, 1), 1)
    return density


def _rescale_rare_lineage(prior: Prior, sampler: BatchedSampler, topology: Topology, density: Tensor) -> Tensor:
    """Reduce the last lineage of some data sets to a small fraction of the cells."""
    is_last = torch.arange(topology.max_lineages, device=sampler.device) == topology.n_lineages - 1
    is_rare = is_last & (topology.n_lineages > 1) & sampler.sample_bernoulli(prior.rare_lineage, 1)
    mass = sampler.sample_log_uniform(*ranges.RARE_CELL_FRACTION, 1, 1) * density.sum((1, 2), keepdim=True)
    return torch.where(is_rare[..., None], density / (density.sum(2, keepdim=True) + 1e-9) * mass, density)
