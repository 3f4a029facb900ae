"""The topology of lineage trees. Age is the coordinate along a lineage, from 0 at the root to at most 1."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding

from pseudodiff.simulation import ranges
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.sampler import BatchedSampler

N_STEPS = 64  # points of the age grid
NEVER = 2.0  # an age beyond the end of every trajectory


@dataclass(frozen=True)
class Topology:
    """A batch of lineage trees. A lineage is a path from the root to a leaf; unused lineages copy the first."""

    age: Tensor  # [steps] from 0 to 1
    n_lineages: Tensor  # [sets, 1] lineages in use
    branch_age: Tensor  # [sets, lineages] age at which a lineage diverges from its parent
    terminal_age: Tensor  # [sets, lineages]
    divergence_age: Tensor  # [sets, lineages, lineages] age up to which two lineages are identical
    is_parallel: Tensor  # [sets, 1] the lineages have no common state
    convergence_age: Tensor  # [sets, 1] age at which the second lineage rejoins the first
    n_stages: Tensor  # [sets, 1] step changes in transcription; 0 where it changes continuously
    amplification: Tensor  # [sets, lineages, steps] intensity in [0, 1] of the transit-amplifying phase, if any

    @property
    def max_lineages(self) -> int:
        return self.branch_age.shape[1]

    @property
    def is_multilineage(self) -> Tensor:
        """[sets] bool: at least three lineages have a common root."""
        return ((self.n_lineages >= 3) & ~self.is_parallel)[:, 0]

    def get_divergence_age(self, lineage: Tensor) -> Tensor:
        """Get the age [sets, lineages, n] at which every lineage diverges from each `lineage` [sets, n]."""
        return self.divergence_age.gather(2, lineage[:, None].expand(-1, self.max_lineages, -1))


def compute_smoothstep(x: Tensor) -> Tensor:
    """Compute the cubic smoothstep, which is 0 for x <= 0 and 1 for x >= 1."""
    x = x.clamp(0, 1)
    return x * x * (3 - 2 * x)


def round_to_stage_onset(age: Tensor, n_stages: Tensor) -> Tensor:
    """Round `age` [sets, n] to the onset of its stage, in the data sets where `n_stages` [sets, 1] is positive."""
    divisor = n_stages.clamp(min=1)
    stage = (age.clamp(0, 0.999) * divisor + 1e-3).floor()
    return torch.where(n_stages > 0, (stage + ranges.STAGE_ONSET) / divisor, age)


def convert_age_to_position(age: Tensor) -> Tensor:
    """Convert `age` to a fractional step index below the last step."""
    return age.clamp(max=0.999) * (N_STEPS - 1)


def interpolate_table(table: Tensor, lineage: Tensor, position: Tensor) -> Tensor:
    """Interpolate `table` [sets, lineages, steps, n] at `lineage` and `position` [sets, cells]: [sets, cells, n]."""
    n_sets, max_lineages, n_steps, _ = table.shape
    set_index = torch.arange(n_sets, device=table.device)[:, None]
    row = (set_index * max_lineages + lineage) * n_steps + position.long()
    rows = table.flatten(0, 2)
    return embedding(row, rows).lerp_(embedding(row + 1, rows), position.frac()[..., None])


def sample_topology(prior: Prior, sampler: BatchedSampler, requires_full_length: Tensor) -> Topology:
    """Sample lineage trees. Where `requires_full_length` [sets, 1] is true, every lineage ends at age 1."""
    max_lineages = prior.max_lineages if prior.branching else 1
    lineage = torch.arange(max_lineages, device=sampler.device)
    age = torch.linspace(0, 1, N_STEPS, device=sampler.device)
    n_branches = 1 + (sampler.sample_uniform(0, 0.999, 1) ** ranges.BRANCH_COUNT_SKEW * (max_lineages - 1)).long()
    n_lineages = (1 + sampler.sample_bernoulli(prior.branching, 1) * n_branches).clamp(max=max_lineages)
    is_used = lineage < n_lineages
    n_stages = _sample_stage_count(prior, sampler)
    stem_probability = prior.stem_cells ** torch.where(n_lineages >= 3, *ranges.STEM_PROBABILITY_EXPONENTS)
    has_stem_cells = sampler.sample_bernoulli(stem_probability, 1) & (n_stages == 0)

    branch_age = round_to_stage_onset(_sample_branch_age(sampler, has_stem_cells, max_lineages), n_stages)
    is_parallel = sampler.sample_bernoulli(prior.parallel_lineages, 1) & (n_lineages > 1)
    branch_age = torch.where(is_used, branch_age * ~is_parallel, NEVER) * (lineage > 0)
    parent = sampler.sample_integers(lineage.clamp(min=1), max_lineages) * is_used
    divergence_age = _compute_divergence_age(branch_age, parent)

    converges = sampler.sample_bernoulli(prior.converging, 1) & (n_lineages > 1) & ~is_parallel
    second_branch_age = branch_age[:, 1:2] if max_lineages > 1 else branch_age
    convergence_delay = (1 - second_branch_age) * sampler.sample_uniform(*ranges.CONVERGENCE_AGE, 1)
    convergence_age = torch.where(converges, second_branch_age + convergence_delay, NEVER)

    is_full_length = sampler.sample_bernoulli(ranges.BRANCH_FULL_LENGTH_PROBABILITY, 1)
    is_full_length = is_full_length | converges | (n_lineages == 1) | (n_stages > 0) | requires_full_length
    branch_length = (1 - branch_age) * sampler.sample_uniform(*ranges.BRANCH_LENGTH, max_lineages).clamp(max=1)
    terminal_age = torch.where(is_full_length, 1.0, branch_age + branch_length)
    # A parent must continue past the branch points of its children.
    min_parent_age = torch.where(is_used, branch_age + 0.1, 0)
    terminal_age = terminal_age.scatter_reduce(1, parent, min_parent_age, "amax").clamp(max=1)
    amplification = _sample_amplification(sampler, age, terminal_age, divergence_age) * has_stem_cells[..., None]
    return Topology(
        age, n_lineages, branch_age, terminal_age, divergence_age, is_parallel, convergence_age, n_stages, amplification
    )


def _sample_stage_count(prior: Prior, sampler: BatchedSampler) -> Tensor:
    """Sample the number of stages [sets, 1], which is 0 in data sets that are not staged."""
    is_staged = sampler.sample_bernoulli(prior.staged, 1)
    n_stages = 1 + sampler.sample_integers(ranges.MAX_STAGES - 1, 1)
    return is_staged * (n_stages + sampler.sample_bernoulli(ranges.STAGE_EXTRA_PROBABILITY, 1))


def _sample_branch_age(sampler: BatchedSampler, has_stem_cells: Tensor, max_lineages: int) -> Tensor:
    """Sample branch ages [sets, lineages]: independent ones, or a multifurcation, which stem cells favor."""
    common_age = sampler.sample_uniform(*ranges.BRANCH_MULTIFURCATION_AGE, 1).clamp(min=0)
    common_age = common_age * torch.where(has_stem_cells, ranges.STEM_MULTIFURCATION_AGE_FACTOR, 1)
    offset = sampler.sample_uniform(0, 1, max_lineages) ** 2 * ranges.BRANCH_MULTIFURCATION_WIDTH
    extra_probability = ranges.STEM_EXTRA_MULTIFURCATION_PROBABILITY * has_stem_cells
    is_multifurcation = sampler.sample_bernoulli(ranges.BRANCH_MULTIFURCATION_PROBABILITY + extra_probability, 1)
    return torch.where(is_multifurcation, common_age + offset, sampler.sample_uniform(*ranges.BRANCH_AGE, max_lineages))


def _compute_divergence_age(branch_age: Tensor, parent: Tensor) -> Tensor:
    """Compute pairwise divergence ages [sets, lineages, lineages]. Both arguments are [sets, lineages]."""
    n_sets, max_lineages = branch_age.shape
    divergence_age = torch.full((n_sets, max_lineages, max_lineages), NEVER, device=branch_age.device)
    for child in range(1, max_lineages):
        parent_divergence = divergence_age[torch.arange(n_sets), parent[:, child], :child]
        child_divergence = parent_divergence.minimum(branch_age[:, child, None])
        divergence_age[:, child, :child] = child_divergence
        divergence_age[:, :child, child] = child_divergence
    return divergence_age


def _sample_amplification(sampler: BatchedSampler, age: Tensor, terminal_age: Tensor, divergence_age: Tensor) -> Tensor:
    """Sample the transit-amplifying phase [sets, lineages, steps]: a Gaussian on the first lineage and some others."""
    max_lineages = terminal_age.shape[1]
    center = sampler.sample_uniform(*ranges.STEM_PHASE_AGE, 1, 1)
    width = sampler.sample_uniform(*ranges.STEM_PHASE_WIDTH, 1, 1)
    is_first = torch.arange(max_lineages, device=sampler.device) == 0
    amplitude = (is_first | sampler.sample_bernoulli(ranges.STEM_LINEAGE_PROBABILITY, max_lineages)).float()
    separation = compute_smoothstep((age - divergence_age[:, 0, :, None]) / 0.2)
    amplitude = amplitude[:, :1, None].lerp(amplitude[..., None], separation)
    return torch.exp(-((age / terminal_age[..., None] - center) / width).square()) * amplitude
