"""Prior information as a user might specify it, with errors: root cells, terminal cells and time points."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pseudodiff.simulation import ranges
from pseudodiff.simulation.lineages import Topology
from pseudodiff.simulation.population import Population
from pseudodiff.simulation.pseudotime import Ordering
from pseudodiff.simulation.sampler import BatchedSampler

EXCLUSION_DISTANCE = 2.0  # exceeds every difference in pseudotime


class PriorInformation(NamedTuple):
    """The fields of `Simulation` with the same names, each [sets, cells]."""

    root: Tensor
    terminal: Tensor
    timepoint_rank: Tensor
    descends_from_root: Tensor


def sample_prior_information(
    sampler: BatchedSampler,
    topology: Topology,
    cells: Population,
    ordering: Ordering,
    lineage: Tensor,
    is_treated: Tensor,
) -> PriorInformation:
    """Sample root cells, terminal cells and time points. In a time course, all three are derived from the days.

    `lineage` [sets, cells] is -1 in disconnected clusters.
    """
    design = cells.design
    pseudotime = ordering.pseudotime
    uses_days = design.is_time_course & ~ordering.is_reversed
    is_connected = lineage >= 0
    has_separate_origins = topology.is_parallel & ~ordering.is_reversed
    descends_from_root = (lineage == 0) | ((lineage > 0) & ~has_separate_origins)
    is_forest = (is_connected & ~descends_from_root).any(1, keepdim=True)
    has_root_per_tree = is_forest & sampler.sample_bernoulli(ranges.ROOT_PER_LINEAGE_PROBABILITY, 1)
    has_several_roots = design.is_merging | has_root_per_tree
    descends_from_root = descends_from_root | (has_several_roots & is_connected)

    root_distance = torch.where(
        design.is_merging, pseudotime - _compute_lineage_minimum(pseudotime, lineage), pseudotime
    )
    root_distance = root_distance + EXCLUSION_DISTANCE * ~(descends_from_root | design.is_steady_state)
    is_first_day = cells.day == cells.day.amin(1, keepdim=True)
    root_cluster = is_first_day.where(uses_days, _sample_nearest_cluster(sampler, root_distance))
    untreated_cluster = root_cluster & ~is_treated
    uses_untreated = sampler.sample_bernoulli(ranges.ROOT_UNTREATED_PROBABILITY, 1)
    root_cluster = untreated_cluster.where(uses_untreated & untreated_cluster.any(1, keepdim=True), root_cluster)

    terminal_distance = _sample_terminal_distance(sampler, pseudotime, lineage)
    terminal_distance = terminal_distance + EXCLUSION_DISTANCE * ~(is_connected | design.is_steady_state)
    is_last_day = cells.day == cells.day.amax(1, keepdim=True)
    terminal_cluster = is_last_day.where(uses_days, _sample_nearest_cluster(sampler, terminal_distance))

    timepoint_rank = _compute_day_rank(cells.day).where(uses_days, _sample_timepoint_rank(sampler, pseudotime))
    single_root = _sample_cluster_subset(sampler, root_cluster, descends_from_root)
    lineage_roots = _sample_root_per_lineage(sampler, root_cluster, lineage)
    root = lineage_roots.where(has_several_roots & ~design.is_steady_state, single_root)
    terminal = _sample_cluster_subset(sampler, terminal_cluster, is_connected)
    return PriorInformation(root, terminal, timepoint_rank, descends_from_root)


def _sample_nearest_cluster(sampler: BatchedSampler, distance: Tensor) -> Tensor:
    """Sample a mask [sets, cells] of the cells with the smallest noisy `distance` [sets, cells]."""
    rank = sampler.sample_noisy_rank(distance, ranges.SELECTION_PSEUDOTIME_NOISE)
    n_eligible = (distance < 1).sum(1, keepdim=True)
    cluster_size = sampler.sample_log_uniform(*ranges.SELECTION_CLUSTER_FRACTION, 1) * n_eligible
    return rank < cluster_size.clamp(min=1)


def _sample_cluster_subset(sampler: BatchedSampler, cluster: Tensor, is_preferred: Tensor) -> Tensor:
    """Sample all, one or a few cells of the mask `cluster` [sets, cells], starting with those of `is_preferred`."""
    priority = sampler.sample_uniform(0, 1, cluster.shape[1]) + 2 * cluster + is_preferred
    rank = priority.argsort(1, descending=True).argsort(1)
    is_single_cell = sampler.sample_bernoulli(ranges.SELECTION_SINGLE_CELL_PROBABILITY, 1)
    n_selected = torch.where(is_single_cell, 1, sampler.sample_log_uniform(*ranges.SELECTION_CELL_COUNT, 1))
    return cluster & ((rank < n_selected) | sampler.sample_bernoulli(ranges.SELECTION_CLUSTER_PROBABILITY, 1))


def _sample_root_per_lineage(sampler: BatchedSampler, cluster: Tensor, lineage: Tensor) -> Tensor:
    """Sample all cells of the mask `cluster` [sets, cells], or one of them in each lineage."""
    priority = sampler.sample_uniform(0, 1, cluster.shape[1]) + ~cluster
    is_selected = (priority == _compute_lineage_minimum(priority, lineage)) & (lineage >= 0)
    return cluster & (is_selected | sampler.sample_bernoulli(ranges.ROOT_CLUSTERS_PROBABILITY, 1))


def _compute_lineage_minimum(values: Tensor, lineage: Tensor) -> Tensor:
    """Compute the minimum of `values` [sets, cells] over each cell's lineage. The label -1 counts as a lineage."""
    index = lineage + 1
    minimum = values.new_zeros(len(values), ranges.MAX_LINEAGES + 1)
    return minimum.scatter_reduce(1, index, values, "amin", include_self=False).gather(1, index)


def _sample_terminal_distance(sampler: BatchedSampler, pseudotime: Tensor, lineage: Tensor) -> Tensor:
    """Compute the remaining pseudotime [sets, cells] on each lineage, and exclude those that the user omits."""
    index = lineage + 1
    n_labels = int(lineage.max()) + 2
    terminal_pseudotime = pseudotime.new_zeros(sampler.n_sets, n_labels).scatter_reduce(1, index, pseudotime, "amax")
    is_specified = sampler.sample_bernoulli(ranges.TERMINAL_LINEAGE_PROBABILITY, n_labels)
    is_specified = is_specified.scatter(1, index[:, :1], True)  # at least one lineage
    return (terminal_pseudotime + EXCLUSION_DISTANCE * ~is_specified).gather(1, index) - pseudotime


def _compute_day_rank(day: Tensor) -> Tensor:
    """Compute the mid-rank in (0, 1) of each cell's `day` [sets, cells]."""
    cell_fraction = one_hot(day).float().mean(1)
    return (cell_fraction.cumsum(1) - cell_fraction / 2).gather(1, day)


def _sample_timepoint_rank(sampler: BatchedSampler, pseudotime: Tensor) -> Tensor:
    """Bin noisy `pseudotime` [sets, cells] into time points. Returns their mid-rank in (0, 1), or NaN if missing."""
    n_cells = pseudotime.shape[1]
    quantile = sampler.sample_noisy_rank(pseudotime, ranges.TIMEPOINT_NOISE) / n_cells
    n_timepoints = sampler.sample_log_uniform(*ranges.TIMEPOINT_COUNT, 1).floor()
    index = torch.arange(ranges.TIMEPOINT_COUNT[1] + 1, device=sampler.device)
    boundaries = (index + sampler.sample_uniform(*ranges.TIMEPOINT_BOUNDARY_SHIFT, len(index))) / n_timepoints
    boundaries = torch.where(index >= n_timepoints, 1, boundaries)
    boundaries[:, 0] = 0
    upper_index = torch.searchsorted(boundaries, quantile, right=True)
    mid_rank = (boundaries.gather(1, upper_index - 1) + boundaries.gather(1, upper_index)) / 2
    has_missing = sampler.sample_bernoulli(ranges.TIMEPOINT_MISSING_PROBABILITY, 1)
    missing_fraction = has_missing * sampler.sample_uniform(*ranges.TIMEPOINT_MISSING_FRACTION, 1)
    return mid_rank.masked_fill(sampler.sample_bernoulli(missing_fraction, n_cells), torch.nan)
