"""The transcription, splicing and degradation rates of each gene along the lineages."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pseudodiff.simulation import ranges
from pseudodiff.simulation.lineages import NEVER, Topology, compute_smoothstep
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.programs import Programs
from pseudodiff.simulation.sampler import BatchedSampler

Interpolator = Callable[[Tensor], Tensor]
"""Maps a table [sets, lineages, steps, n] to the states at which genes are evaluated, with the same four axes."""


@dataclass(frozen=True)
class Transcription:
    """The transcription of each gene."""

    rate: Tensor  # [sets, lineages, steps, genes]
    regulation: Tensor  # [sets, lineages, steps, genes] input of the gene's response function, in [0, 1]
    is_dynamic: Tensor  # [sets, genes] the rate depends on pseudotime
    is_dominant: Tensor  # [sets, genes] the gene accounts for a large fraction of the RNA of some cells
    has_selected_genes: Tensor  # [sets, 1, 1, 1] the genes are a selection of highly variable genes


def sample_transcription(
    prior: Prior,
    sampler: BatchedSampler,
    topology: Topology,
    programs: Programs,
    n_genes: int,
    interpolate: Interpolator = lambda table: table,
) -> Transcription:
    """Sample transcription rates: a softplus response to the programs, with late induction and dominant genes."""
    per_set = (1, 1, 1)
    per_gene = (1, 1, n_genes)
    regulation = _sample_regulation(sampler, topology, programs, n_genes, interpolate)
    has_selected_genes = sampler.sample_bernoulli(prior.selected_genes, *per_set)
    static_fraction = sampler.sample_uniform(*prior.static_share, *per_set)
    static_fraction = static_fraction * ranges.SELECTED_STATIC_FACTOR**has_selected_genes
    is_dynamic = ~sampler.sample_bernoulli(static_fraction, *per_gene)

    steepness = sampler.sample_log_uniform(*ranges.RESPONSE_STEEPNESS, *per_gene)
    threshold = sampler.sample_uniform(*ranges.RESPONSE_THRESHOLD, *per_gene)
    threshold = threshold + ranges.SELECTED_THRESHOLD_SHIFT * has_selected_genes
    min_response = softplus(-steepness * threshold)
    max_response = softplus(steepness * (1 - threshold))
    response = (softplus(steepness * (regulation - threshold)) - min_response) / (max_response - min_response)
    log_fold = sampler.sample_log_uniform(*prior.log_fold_change, *per_set)
    log_fold = log_fold * sampler.sample_log_uniform(*ranges.LOG_FOLD_JITTER, *per_gene)
    rate = torch.lerp(response, torch.ones_like(response), torch.exp(-log_fold * is_dynamic))
    age = interpolate(topology.age[:, None].expand(*programs.activity.shape[:3], 1))
    rate, is_induced = _add_late_induction(prior, sampler, rate, age)

    has_dominant_genes = sampler.sample_bernoulli(prior.dominant_genes, 1)
    last_dominant_gene = sampler.sample_integers(ranges.MAX_DOMINANT_GENES, 1)
    is_dominant = has_dominant_genes & (torch.arange(n_genes, device=sampler.device) <= last_dominant_gene)
    n_candidates = min(ranges.MAX_DOMINANT_GENES, n_genes)
    dominant_rate = interpolate(_sample_dominant_transcription(sampler, topology, n_candidates))
    rate[..., :n_candidates] = dominant_rate.where(is_dominant[:, None, None, :n_candidates], rate[..., :n_candidates])
    is_dynamic = (is_dynamic | is_induced)[:, 0, 0] | is_dominant
    return Transcription(rate, regulation, is_dynamic, is_dominant, has_selected_genes)


def _sample_regulation(
    sampler: BatchedSampler, topology: Topology, programs: Programs, n_genes: int, interpolate: Interpolator
) -> Tensor:
    """Sample `Transcription.regulation`: a sparse combination of programs plus a smooth gene-specific residual."""
    loadings = _sample_program_loadings(sampler, topology, programs.upregulated_fraction, n_genes)
    length_scale = sampler.sample_uniform(*ranges.RESIDUAL_LENGTH_SCALE, ranges.N_RESIDUAL_CURVES)
    residual_curves = sampler.sample_gaussian_process(topology.age, length_scale).mT[:, None]
    residual_loadings = sampler.sample_normal(ranges.N_RESIDUAL_CURVES, n_genes)
    amplitude = ranges.RESIDUAL_AMPLITUDE * sampler.sample_uniform(0, 1, 1, 1) * (topology.n_stages[..., None] == 0)
    loadings = torch.cat([loadings, residual_loadings * amplitude], 1)
    residual_curves = residual_curves.expand(*programs.activity.shape[:3], -1)
    factors = interpolate(torch.cat([programs.activity, residual_curves], -1))
    regulation = (factors.flatten(1, 2) @ loadings).unflatten(1, factors.shape[1:3])
    low = regulation.amin((1, 2), keepdim=True)
    high = regulation.amax((1, 2), keepdim=True)
    return regulation.sub_(low).div_((high - low).clamp(min=0.2))


def _sample_program_loadings(
    sampler: BatchedSampler, topology: Topology, upregulated_fraction: Tensor, n_genes: int
) -> Tensor:
    """Sample sparse signed loadings [sets, programs, genes]."""
    n_programs = upregulated_fraction.shape[1]
    n_active = 2 * topology.n_lineages + sampler.sample_uniform(*ranges.PROGRAM_COUNT, 1)
    is_active = torch.arange(n_programs, device=sampler.device) < n_active
    program_size = torch.exp(ranges.PROGRAM_SIZE_LOG_SD * sampler.sample_normal(n_programs)) * is_active
    mixing = sampler.sample_uniform(*ranges.MIXING_PROBABILITY, 1) + ranges.STAGE_EXTRA_MIXING * (topology.n_stages > 0)
    loadings = torch.zeros(sampler.n_sets, n_programs, n_genes, device=sampler.device)
    for rank, weight in enumerate(ranges.MIXING_WEIGHTS):
        program = sampler.sample_categorical(program_size, n_genes)
        sign = 2.0 * sampler.sample_bernoulli(upregulated_fraction.gather(1, program), n_genes) - 1
        is_nonzero = sampler.sample_bernoulli(mixing**rank, n_genes)
        loading = sign * is_nonzero * weight * sampler.sample_uniform(*ranges.LOADING_MAGNITUDE, n_genes)
        loadings.scatter_add_(1, program[:, None], loading[:, None])
    return loadings


def _sample_dominant_transcription(sampler: BatchedSampler, topology: Topology, n_genes: int) -> Tensor:
    """Sample rates [sets, lineages, steps, genes] that peak steeply at the root, or at one or all terminal states."""
    per_gene = (1, 1, n_genes)
    source = sampler.sample_integers(topology.n_lineages, n_genes)
    terminal_age = topology.terminal_age.gather(1, source)[:, None, None]
    duration = sampler.sample_uniform(*ranges.DOMINANT_DURATION, *per_gene)
    is_shared = sampler.sample_bernoulli(ranges.DOMINANT_SHARED_PROBABILITY, *per_gene)
    divergence_age = topology.get_divergence_age(source)[:, :, None].masked_fill(is_shared, NEVER)
    age = topology.age[:, None]
    peaks_at_root = sampler.sample_bernoulli(ranges.DOMINANT_ROOT_PROBABILITY, *per_gene)
    peak_distance = torch.where(peaks_at_root, age - 0.1, terminal_age - age.minimum(divergence_age))
    log_fold = sampler.sample_uniform(*ranges.DOMINANT_LOG_FOLD, *per_gene)
    return torch.exp(-log_fold * (peak_distance / duration).clamp(0, 1))


def _add_late_induction(prior: Prior, sampler: BatchedSampler, rate: Tensor, age: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite `rate` [sets, lineages, steps, genes] of some genes. Also returns their mask [sets, 1, 1, genes]."""
    per_set = (1, 1, 1)
    per_gene = (1, 1, rate.shape[-1])
    onset = sampler.sample_uniform(*ranges.BOOST_AGE, *per_set)
    induction = compute_smoothstep((age - onset) / sampler.sample_log_uniform(*ranges.BOOST_DURATION, *per_set))
    has_induction = sampler.sample_bernoulli(prior.late_boost, *per_set)
    gene_fraction = has_induction * sampler.sample_uniform(*prior.boost_share, *per_set)
    is_induced = sampler.sample_bernoulli(gene_fraction, *per_gene)
    log_fold = sampler.sample_uniform(*ranges.BOOST_LOG_FOLD, *per_gene)
    set_mask = is_induced.flatten(1).any(1)
    linear_rate = ranges.BOOST_BASELINE + (1 - ranges.BOOST_BASELINE) * age[set_mask]
    induced_rate = linear_rate * torch.exp(induction[set_mask] * log_fold[set_mask])
    rate[set_mask] = torch.where(is_induced[set_mask], induced_rate, rate[set_mask])
    return rate, is_induced


def sample_median_degradation(prior: Prior, sampler: BatchedSampler, topology: Topology) -> Tensor:
    """Sample the degradation rate [sets, 1, 1, 1] of the median gene."""
    gamma = sampler.sample_log_uniform(*prior.degradation, 1, 1, 1)
    # Most genes must reach steady state within a stage, but not instantly.
    n_stages = topology.n_stages[..., None, None]
    return torch.where(n_stages > 0, gamma.clamp(3 * n_stages, 6 + 6 * n_stages), gamma)


def sample_turnover_rates(
    prior: Prior, sampler: BatchedSampler, topology: Topology, transcription: Transcription
) -> tuple[Tensor, Tensor]:
    """Sample the splicing rate beta and the degradation rate gamma, each [sets, lineages, steps, genes]."""
    regulation = transcription.regulation
    per_set = (1, 1, 1)
    per_gene = (1, 1, regulation.shape[-1])
    median_gamma = sample_median_degradation(prior, sampler, topology)
    gamma_log_sd = sampler.sample_uniform(*ranges.DEGRADATION_LOG_SD, *per_set)
    gamma = median_gamma * torch.exp(gamma_log_sd * sampler.sample_normal(*per_gene))
    beta = sampler.sample_log_uniform(*prior.splicing_ratio, *per_set) * (gamma * median_gamma).sqrt()
    beta_log_sd = sampler.sample_uniform(*ranges.SPLICING_LOG_SD, *per_set)
    beta = beta * torch.exp(beta_log_sd * sampler.sample_normal(*per_gene))

    # Rates follow the regulation of the same gene or of another. The former curves the phase portrait as a lag does.
    has_varying_rates = sampler.sample_bernoulli(prior.varying_rates, *per_set)
    varying_fraction = has_varying_rates * sampler.sample_uniform(*ranges.VARYING_GENE_FRACTION, *per_set)
    regulator = torch.where(sampler.sample_bernoulli(0.5, *per_gene), regulation, regulation.roll(1, -1)) - 0.5

    def sample_slope() -> Tensor:
        is_varying = sampler.sample_bernoulli(varying_fraction, *per_gene)
        gene_slope = ranges.VARYING_GENE_STRENGTH * sampler.sample_normal(*per_gene)
        shared_slope = ranges.VARYING_SHARED_STRENGTH * sampler.sample_normal(*per_set)
        return is_varying * (gene_slope + shared_slope)

    beta_slope = sample_slope()
    gamma_slope = sample_slope() * transcription.is_dynamic[:, None, None]
    return beta * torch.exp(beta_slope * regulator), gamma * torch.exp(gamma_slope * regulator)
