"""The design of an experiment, and the states of the cells that it samples."""

from typing import NamedTuple

import torch
from torch import Tensor

from pseudodiff.simulation import ranges
from pseudodiff.simulation.density import sample_snapshot
from pseudodiff.simulation.lineages import Topology, interpolate_table, sample_topology
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.sampler import BatchedSampler
from pseudodiff.simulation.steady_state import sample_steady_state_cells
from pseudodiff.simulation.time_course import sample_time_course


class Design(NamedTuple):
    """The type of each experiment. Every field is [sets, 1] bool."""

    is_time_course: Tensor  # cells are collected on a few days
    is_steady_state: Tensor  # there is no trajectory: all cells are in disconnected clusters
    has_program_types: Tensor  # those clusters differ in the activity of gene programs
    is_merging: Tensor  # pseudotime starts at every leaf, so the lineages merge


class Population(NamedTuple):
    """The sampled cells."""

    design: Design
    is_adult: Tensor  # [sets, 1] mature cells far outnumber their progenitors
    lineage: Tensor  # [sets, cells]; in a disconnected cluster, the lineage of its anchor
    position: Tensor  # [sets, cells] in steps
    day: Tensor  # [sets, cells]; 0 outside time courses
    cluster_index: Tensor  # [sets, cells] the disconnected cluster; -1 on the trajectory

    def interpolate_table(self, table: Tensor) -> Tensor:
        """Interpolate `table` [sets, lineages, steps, n] at the cells: [sets, cells, n]."""
        return interpolate_table(table, self.lineage, self.position)


def sample_design(prior: Prior, sampler: BatchedSampler) -> tuple[Design, Topology]:
    """Sample the type of each experiment and a lineage tree that is consistent with it."""
    is_steady_state = sampler.sample_bernoulli(prior.no_trajectory, 1)
    is_time_course = sampler.sample_bernoulli(prior.time_course, 1) & ~is_steady_state
    has_program_types = is_steady_state & sampler.sample_bernoulli(ranges.STEADY_PROGRAM_PROBABILITY, 1)
    is_merging = sampler.sample_feature_mask(prior.merging) & ~is_steady_state & ~is_time_course
    topology = sample_topology(prior, sampler, is_time_course | is_merging)
    is_merging = is_merging & (topology.n_lineages > 1) & ~topology.is_parallel
    return Design(is_time_course, is_steady_state, has_program_types, is_merging), topology


def compute_state_speed(state: Tensor, is_time_course: Tensor) -> Tensor:
    """Compute the speed [sets, lineages, steps - 1] of `state` [sets, lineages, steps, n], near 0 at steady state.

    It saturates at 1. Its cumulative sum is the time needed to reach a state, which is what the data can identify.
    """
    speed = state.sqrt().diff(dim=2).norm(dim=-1)
    speed = (speed / (0.5 * speed.mean((1, 2), keepdim=True) + 1e-8)).clamp(0.03, 1)
    # In a time course, cells also mature between the switches of the programs.
    return torch.where(is_time_course[..., None], (1 + speed) / 2, speed)


def sample_population(
    prior: Prior, sampler: BatchedSampler, topology: Topology, design: Design, speed: Tensor, n_cells: int
) -> Population:
    """Sample cells from a time course, a snapshot or steady-state tissue, according to `design`."""
    is_adult = sampler.sample_bernoulli(prior.adult_tissue, 1) & (topology.n_lineages <= 2) & ~design.is_time_course
    day, course_lineage, course_position = sample_time_course(sampler, topology, n_cells)
    lineage, position = sample_snapshot(prior, sampler, topology, speed, is_adult, n_cells)
    lineage = course_lineage.where(design.is_time_course, lineage)
    position = course_position.where(design.is_time_course, position)

    has_clusters = sampler.sample_bernoulli(prior.islands ** (1 - ranges.ADULT_DISCONNECTED_BIAS * is_adult), 1)
    cluster_index = _sample_disconnected_clusters(sampler, has_clusters, design.is_steady_state, n_cells)
    anchor = _sample_cluster_anchors(sampler, cluster_index, position, design.is_steady_state)
    lineage = torch.where(cluster_index >= 0, lineage.gather(1, anchor), lineage)
    position = torch.where(cluster_index >= 0, position.gather(1, anchor), position)

    family, family_position = sample_steady_state_cells(prior, sampler, topology, cluster_index.clamp(min=0))
    lineage = family.where(design.has_program_types, lineage)
    position = family_position.where(design.has_program_types, position)
    return Population(design, is_adult, lineage, position, day * design.is_time_course, cluster_index)


def _sample_disconnected_clusters(
    sampler: BatchedSampler, has_clusters: Tensor, is_steady_state: Tensor, n_cells: int
) -> Tensor:
    """Sample each cell's cluster [sets, cells], or -1. Where `is_steady_state` [sets, 1] is true, none has -1."""
    low, high = ranges.TYPE_COUNT_FRACTION
    count_fraction = sampler.sample_uniform(torch.where(is_steady_state, 0, low), high, 1).clamp(min=0)
    is_used = torch.arange(ranges.MAX_CLUSTERS, device=sampler.device) <= ranges.MAX_CLUSTERS * count_fraction
    cell_fraction = sampler.sample_log_uniform(*ranges.DISCONNECTED_CELL_FRACTION, 1) * is_used.sum(1, keepdim=True)
    cell_fraction = torch.where(is_steady_state, 1, has_clusters * cell_fraction.clamp(max=0.5))
    weight = torch.exp(ranges.TYPE_SIZE_LOG_SD * sampler.sample_normal(ranges.MAX_CLUSTERS)) * is_used
    cluster_index = sampler.sample_categorical(weight, n_cells)
    return torch.where(sampler.sample_bernoulli(cell_fraction, n_cells), cluster_index, -1)


def _sample_cluster_anchors(
    sampler: BatchedSampler, cluster_index: Tensor, position: Tensor, is_steady_state: Tensor
) -> Tensor:
    """Sample the anchors [sets, cells]: the index of the cell whose state a cluster copies, before marker genes."""
    # Early cells are favored, since other cell types lack the genes that the lineage upregulates.
    favors_early = sampler.sample_bernoulli(ranges.DISCONNECTED_EARLY_PROBABILITY, 1) & ~is_steady_state
    early_bias = favors_early * sampler.sample_uniform(*ranges.DISCONNECTED_EARLY_BIAS, 1)
    has_single_anchor = is_steady_state & sampler.sample_bernoulli(ranges.STEADY_SINGLE_ANCHOR_PROBABILITY, 1)
    anchors = sampler.sample_categorical(torch.exp(-early_bias * position), ranges.MAX_CLUSTERS)
    return anchors.gather(1, cluster_index.clamp(min=0) * ~has_single_anchor)
