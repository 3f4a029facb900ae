"""The true pseudotime of the sampled cells."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pseudodiff.simulation import ranges
from pseudodiff.simulation.lineages import Topology, convert_age_to_position, interpolate_table
from pseudodiff.simulation.population import Population
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.sampler import BatchedSampler


class Ordering(NamedTuple):
    """The true pseudotime and its direction."""

    pseudotime: Tensor  # [sets, cells] from 0 to 1
    grid_pseudotime: Tensor  # [sets, lineages, steps] on the same scale, unless `is_reversed`
    is_undirected: Tensor  # [sets] any endpoint could be the root
    is_reversed: Tensor  # [sets, 1] pseudotime starts at a leaf


def sample_ordering(
    prior: Prior, sampler: BatchedSampler, topology: Topology, cells: Population, speed: Tensor
) -> Ordering:
    """Sample the direction, and integrate `speed` [sets, lineages, steps - 1] to obtain pseudotime."""
    grid_pseudotime = pad(speed.cumsum(2), (1, 0))
    pseudotime = cells.interpolate_table(grid_pseudotime[..., None])[..., 0]

    # Without a lag any endpoint could be the root. The model must not infer the direction from biases of the simulator.
    is_undirected = sampler.sample_bernoulli(prior.no_lag)
    leaf_probability = topology.n_lineages / (topology.n_lineages + 1)
    is_reversed = is_undirected[:, None] & sampler.sample_bernoulli(leaf_probability, 1)
    leaf_distance = _sample_distance_from_leaf(sampler, topology, grid_pseudotime, cells.lineage, pseudotime)
    is_merging = cells.design.is_merging
    reversed_pseudotime = torch.where(is_merging, -pseudotime, leaf_distance)
    is_undirected = is_undirected | is_merging[:, 0]
    is_reversed = is_reversed | is_merging
    pseudotime = torch.where(is_reversed, reversed_pseudotime, pseudotime)
    grid_pseudotime = scale_to_unit_range(grid_pseudotime, pseudotime)
    pseudotime = scale_to_unit_range(pseudotime, pseudotime)

    disconnected_pseudotime = _sample_disconnected_pseudotime(sampler, pseudotime, cells.cluster_index.clamp(min=0))
    pseudotime = torch.where(cells.cluster_index >= 0, disconnected_pseudotime, pseudotime)
    grid_pseudotime = scale_to_unit_range(grid_pseudotime, pseudotime)
    return Ordering(scale_to_unit_range(pseudotime, pseudotime), grid_pseudotime, is_undirected, is_reversed)


def scale_to_unit_range(values: Tensor, reference: Tensor) -> Tensor:
    """Apply to `values` [sets, ...] the affine map that takes `reference` [sets, cells] to [0, 1]."""
    shape = (-1, *[1] * (values.ndim - 1))
    low = reference.amin(1).view(shape)
    high = reference.amax(1).view(shape)
    return (values - low) / (high - low).clamp(min=1e-6)


def compute_branch_time(topology: Topology, grid_pseudotime: Tensor) -> Tensor:
    """Compute the pseudotime [sets, lineages, lineages] at which two lineages diverge; NaN for identical ones."""
    divergence_age = topology.divergence_age
    lineage = torch.arange(topology.max_lineages, device=divergence_age.device)
    lineage = lineage.repeat_interleave(topology.max_lineages).expand(len(divergence_age), -1)
    position = convert_age_to_position(divergence_age.flatten(1))
    branch_time = interpolate_table(grid_pseudotime[..., None], lineage, position).view_as(divergence_age)
    return branch_time.where(divergence_age <= 1, torch.nan)


def _sample_distance_from_leaf(
    sampler: BatchedSampler, topology: Topology, grid_pseudotime: Tensor, lineage: Tensor, pseudotime: Tensor
) -> Tensor:
    """Sample a lineage, and compute the tree distance [sets, cells] from its last cell."""
    is_selected = lineage == sampler.sample_integers(topology.n_lineages, 1)
    leaf = (pseudotime + 1e3 * is_selected).argmax(1, keepdim=True)
    leaf_pseudotime = pseudotime.gather(1, leaf)
    pair_index = lineage * topology.max_lineages + lineage.gather(1, leaf)
    branch_position = convert_age_to_position(topology.divergence_age.flatten(1).gather(1, pair_index))
    branch_time = interpolate_table(grid_pseudotime[..., None], lineage, branch_position)[..., 0]
    ancestor_pseudotime = branch_time.minimum(pseudotime).minimum(leaf_pseudotime)
    return pseudotime + leaf_pseudotime - 2 * ancestor_pseudotime


def _sample_disconnected_pseudotime(
    sampler: BatchedSampler, anchor_pseudotime: Tensor, cluster_index: Tensor
) -> Tensor:
    """Sample pseudotime [sets, cells] in disconnected clusters: usually a delay after the anchor, otherwise random."""
    n_clusters = ranges.MAX_CLUSTERS
    delay = sampler.sample_uniform(*ranges.DISCONNECTED_DELAY, n_clusters).gather(1, cluster_index)
    is_unrelated = sampler.sample_bernoulli(ranges.DISCONNECTED_UNRELATED_PROBABILITY, n_clusters).gather(
        1, cluster_index
    )
    random_pseudotime = sampler.sample_uniform(*ranges.DISCONNECTED_PSEUDOTIME, n_clusters).gather(1, cluster_index)
    pseudotime = torch.where(is_unrelated, random_pseudotime, (anchor_pseudotime + delay).clamp(max=1.02))
    return pseudotime + sampler.sample_uniform(*ranges.DISCONNECTED_PSEUDOTIME_NOISE, cluster_index.shape[1])
