"""Steady-state cell types that differ in the activity of gene programs, as the states of a trajectory do.

Their genes are regulated like those of a trajectory, so only the geometry of the cells and the lag distinguish the two.
Each lineage represents a family of cell types along a linear gradient.
"""

import torch
from torch import Tensor

from pseudodiff.simulation import ranges
from pseudodiff.simulation.lineages import N_STEPS, Topology
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.sampler import BatchedSampler


def sample_steady_state_activity(sampler: BatchedSampler, topology: Topology, n_programs: int) -> Tensor:
    """Sample the program activities [sets, lineages, steps, programs] of each family."""
    max_lineages = topology.max_lineages
    shape = (2, max_lineages, n_programs)  # the two endpoints of each gradient
    is_active = sampler.sample_bernoulli(sampler.sample_uniform(*ranges.STEADY_ACTIVE_FRACTION, 1, 1, 1), *shape)
    start, end = (is_active * sampler.sample_uniform(*ranges.STEADY_ACTIVITY, *shape)).unbind(1)
    inherited_fraction = sampler.sample_uniform(*ranges.STEADY_INHERITED_FRACTION, max_lineages, 1)
    is_inherited = sampler.sample_bernoulli(inherited_fraction, max_lineages, n_programs)
    start = start.roll(1, 1).where(is_inherited, start)
    weight = sampler.sample_log_uniform(*ranges.STEADY_FAMILY_LENGTH, max_lineages, 1, 1) * topology.age[:, None]
    activity = start[:, :, None].lerp(end[:, :, None], weight)
    # Unused lineages copy a family. Otherwise they would affect the range to which each gene is scaled.
    family = torch.arange(max_lineages, device=sampler.device) % _count_families(topology)
    return activity.take_along_dim(family[..., None, None], 1)


def sample_steady_state_cells(
    prior: Prior, sampler: BatchedSampler, topology: Topology, cell_type: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample each cell's family and its position in steps from `cell_type`, all [sets, cells]."""
    sd = sampler.sample_log_uniform(*ranges.GRADIENT_CELL_SD, ranges.MAX_CLUSTERS)
    sd = sd * sampler.sample_bernoulli(prior.gradients, 1)
    center = ranges.STEADY_CENTER_SD * sampler.sample_normal(ranges.MAX_CLUSTERS)
    logit = center.gather(1, cell_type) + sd.gather(1, cell_type) * sampler.sample_normal(cell_type.shape[1])
    return cell_type % _count_families(topology), torch.sigmoid(logit) * (N_STEPS - 1.001)


def _count_families(topology: Topology) -> Tensor:
    return (topology.n_lineages + 2).clamp(max=topology.max_lineages)
