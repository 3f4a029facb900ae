"""Cells collected on a few days. The days range from disconnected clusters to a continuum."""

import torch
from torch import Tensor

from pseudodiff.simulation import ranges
from pseudodiff.simulation.lineages import N_STEPS, Topology
from pseudodiff.simulation.sampler import BatchedSampler


def sample_time_course(sampler: BatchedSampler, topology: Topology, n_cells: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sample each cell's day index, lineage and position in steps, all [sets, cells]."""
    max_days = ranges.MAX_DAYS
    max_lineages = topology.max_lineages
    day_index = torch.arange(max_days, device=sampler.device)
    triangular = (sampler.sample_uniform(0, 1, 1) + sampler.sample_uniform(0, 1, 1)) / 2
    is_used_day = day_index < 2 + triangular**ranges.COURSE_DAY_COUNT_SKEW * (max_days - 2)
    spacing = torch.exp(sampler.sample_uniform(*ranges.COURSE_SPACING_LOG_SD, 1) * sampler.sample_normal(max_days))
    elapsed = (spacing * is_used_day * (day_index > 0)).cumsum(1)
    size_log_sd = sampler.sample_uniform(*ranges.COURSE_CELL_COUNT_LOG_SD, 1)
    day = sampler.sample_categorical(torch.exp(size_log_sd * sampler.sample_normal(max_days)) * is_used_day, n_cells)
    age = _add_asynchrony(sampler, (elapsed / elapsed[:, -1:]).gather(1, day), day)

    # Each cell has one fate, and is labeled with the first lineage that has not diverged from that fate at its age.
    log_weight = ranges.LINEAGE_SIZE_LOG_SD * sampler.sample_normal(1, max_lineages)
    log_weight = log_weight + size_log_sd[..., None] * sampler.sample_normal(max_days, max_lineages)
    is_used_lineage = torch.arange(max_lineages, device=sampler.device) < topology.n_lineages
    weight = (log_weight.exp() * is_used_lineage[:, None]).take_along_dim(day[..., None], 1)  # [sets, cells, lineages]
    exponential = -sampler.sample_uniform(1e-9, 1, n_cells, max_lineages).log()
    fate = (weight / exponential).argmax(-1)  # the Gumbel-max trick
    is_on_path = topology.divergence_age.take_along_dim(fate[..., None], 1) > age[..., None]
    return day, is_on_path.byte().argmax(-1), age * (N_STEPS - 1)


def _add_asynchrony(sampler: BatchedSampler, age: Tensor, day: Tensor) -> Tensor:
    """Add noise to the `age` [sets, cells] of each cell's day, arrest some cells early, and rescale to [0, 1)."""
    n_cells = day.shape[1]
    growth = sampler.sample_uniform(*ranges.COURSE_ASYNCHRONY_GROWTH, 1)
    noise_sd = sampler.sample_log_uniform(*ranges.COURSE_ASYNCHRONY, 1)
    noise_sd = noise_sd * sampler.sample_log_uniform(*ranges.COURSE_ASYNCHRONY_JITTER, ranges.MAX_DAYS).gather(1, day)
    has_arrest = sampler.sample_bernoulli(ranges.COURSE_ARREST_PROBABILITY, 1)
    arrested_fraction = has_arrest * sampler.sample_log_uniform(*ranges.COURSE_ARRESTED_FRACTION, 1)
    is_arrested = sampler.sample_bernoulli(arrested_fraction, n_cells)
    age = age * torch.where(is_arrested, sampler.sample_uniform(0, 1, n_cells), 1)
    age = age + noise_sd * (1 + growth * age) / (1 + growth / 2) * sampler.sample_normal(n_cells)
    low, high = age.aminmax(dim=1, keepdim=True)
    return 0.999 * (age - low) / (high - low)
