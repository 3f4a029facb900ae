"""Effects that distinguish cell types: disconnected clusters, parallel lineages and persistent subtypes."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from pseudodiff.simulation import ranges
from pseudodiff.simulation.effects import Effect, sample_sparse_loadings
from pseudodiff.simulation.lineages import Topology
from pseudodiff.simulation.population import Design, Population
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.ranges import MAX_CLUSTERS, N_GRADIENTS
from pseudodiff.simulation.sampler import BatchedSampler


def sample_type_weights(prior: Prior, sampler: BatchedSampler, cells: Population) -> Tensor:
    """Sample soft memberships [sets, cells, clusters]. Steady-state types may have intermediates with related types."""
    membership = one_hot(cells.cluster_index + 1, MAX_CLUSTERS + 1)[..., 1:].float()
    offset = sampler.sample_integers(2, MAX_CLUSTERS)
    related_type = (torch.arange(MAX_CLUSTERS, device=sampler.device) - 1 - offset).clamp(min=0)
    is_eligible = cells.design.is_steady_state & ~cells.design.has_program_types
    probability = prior.gradients * is_eligible * sampler.sample_uniform(*ranges.GRADIENT_INTERMEDIATE_PROBABILITY, 1)
    cluster_index = cells.cluster_index.clamp(min=0)
    has_intermediates = sampler.sample_bernoulli(probability, MAX_CLUSTERS).gather(1, cluster_index)
    exponent = sampler.sample_log_uniform(*ranges.GRADIENT_INTERMEDIATE_EXPONENT, MAX_CLUSTERS).gather(1, cluster_index)
    weight = has_intermediates * sampler.sample_uniform(0, 1, cluster_index.shape[1]) ** exponent
    return membership.lerp(one_hot(related_type.gather(1, cluster_index), MAX_CLUSTERS).float(), weight[..., None])


def sample_cluster_markers(sampler: BatchedSampler, type_weights: Tensor, design: Design, n_genes: int) -> Effect:
    """Sample the marker genes of each disconnected cluster."""
    gene_fraction = sampler.sample_log_uniform(*ranges.MARKER_GENE_FRACTION, 1, 1)
    markers = sample_sparse_loadings(sampler, gene_fraction, MAX_CLUSTERS, n_genes)
    markers = markers * sampler.sample_log_uniform(*ranges.MARKER_JITTER, MAX_CLUSTERS, 1)
    # Cell types form families, which resemble a tree with gaps: each type may inherit the markers of earlier ones.
    probability = sampler.sample_uniform(*ranges.MARKER_INHERITANCE_PROBABILITY, 1, 1)
    inheritance = sampler.sample_bernoulli(probability, MAX_CLUSTERS, MAX_CLUSTERS).float().tril(-1)
    steady_strength = sampler.sample_log_uniform(*ranges.STEADY_MARKER_STRENGTH, 1)
    disconnected_strength = sampler.sample_log_uniform(*ranges.DISCONNECTED_STRENGTH, 1)
    strength = torch.where(design.is_steady_state, steady_strength, disconnected_strength)
    # Types that already differ in program activity get weaker markers.
    strength = strength * sampler.sample_uniform(*ranges.STEADY_PROGRAM_MARKER_FACTOR, 1) ** design.has_program_types
    return Effect(type_weights, type_weights, (markers + inheritance @ markers) * strength[..., None])


def sample_gradients(prior: Prior, sampler: BatchedSampler, cluster_index: Tensor, n_genes: int) -> Effect:
    """Sample linear gradients within disconnected clusters, as by subtype. The first also changes intron capture."""
    n_cells = cluster_index.shape[1]
    normal = sampler.sample_normal(n_cells, N_GRADIENTS)
    uniform = 1.7 * torch.erf(normal / 2**0.5)
    skewed = 2 * softplus(2 * normal - 1).clamp(max=3) - 1.4
    distribution = sampler.sample_integers(3, 1, N_GRADIENTS).expand(1, -1, n_cells, -1)
    factors = torch.stack([normal, uniform, skewed]).gather(0, distribution)[0]
    probability = sampler.sample_uniform(*ranges.GRADIENT_TYPE_PROBABILITY, 1, N_GRADIENTS)
    is_active = sampler.sample_bernoulli(probability, MAX_CLUSTERS, N_GRADIENTS)
    is_cell_active = is_active.take_along_dim(cluster_index.clamp(min=0)[..., None], 1)
    factors = factors * is_cell_active * (cluster_index >= 0)[..., None]

    n_factors = N_GRADIENTS + 1  # the last factor is intron capture
    has_gradients = sampler.sample_bernoulli(prior.gradients, 1, 1)
    strength = has_gradients * sampler.sample_log_uniform(*ranges.GRADIENT_STRENGTH, n_factors, 1)
    strength[:, -1] *= sampler.sample_uniform(*ranges.GRADIENT_INTRON_FACTOR, 1)
    gene_fraction = sampler.sample_log_uniform(*ranges.GRADIENT_GENE_FRACTION, n_factors, 1)
    loadings = strength * sample_sparse_loadings(sampler, gene_fraction, n_factors, n_genes)
    intron_factor = factors[..., :1]
    return Effect(torch.cat([factors, intron_factor], -1), torch.cat([factors, 0 * intron_factor], -1), loadings)


def sample_lineage_markers(sampler: BatchedSampler, topology: Topology, cells: Population, n_genes: int) -> Effect:
    """Sample the marker genes of parallel lineages."""
    membership = one_hot(cells.lineage, topology.max_lineages).float()
    has_markers = topology.is_parallel & ~cells.design.is_steady_state
    strength = has_markers[..., None] * sampler.sample_log_uniform(*ranges.PARALLEL_STRENGTH, 1, 1)
    gene_fraction = sampler.sample_log_uniform(*ranges.MARKER_GENE_FRACTION, 1, 1)
    loadings = sample_sparse_loadings(sampler, gene_fraction, topology.max_lineages, n_genes)
    return Effect(membership, membership, strength * loadings)


def sample_persistent_subtypes(prior: Prior, sampler: BatchedSampler, n_cells: int, n_genes: int) -> Effect:
    """Sample two subtypes, with intermediates, that exist at all pseudotimes. They can dominate the variance."""
    sharpness = sampler.sample_log_uniform(*ranges.SUBTYPE_SHARPNESS, 1, 1)
    score = sampler.sample_normal(n_cells, 1) - sampler.sample_uniform(*ranges.SUBTYPE_IMBALANCE, 1, 1)
    membership = torch.sigmoid(sharpness * score)
    has_subtypes = sampler.sample_bernoulli(prior.lasting_subtypes, 1, 1)
    strength = has_subtypes * sampler.sample_log_uniform(*ranges.SUBTYPE_STRENGTH, 1, 1)
    gene_fraction = sampler.sample_log_uniform(*ranges.SUBTYPE_GENE_FRACTION, 1, 1)
    return Effect(membership, membership, strength * sample_sparse_loadings(sampler, gene_fraction, 1, n_genes))
