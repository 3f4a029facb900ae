"""Shared programmes, and the rates of the genes that follow them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pseudodiff.simulation import ranges as r
from pseudodiff.simulation.lineages import NEVER, Tree, ramp
from pseudodiff.simulation.prior import Prior
from pseudodiff.simulation.ranges import DOMINANT_GENES
from pseudodiff.simulation.sampler import Draws

Sampler = Callable[[Tensor], Tensor]
"""Takes values along the tree [sets, lineages, steps, n] to the places that are wanted, in the same four axes."""


@dataclass(frozen=True)
class Transcription:
    rate: Tensor  # [sets, lineages, steps, genes]
    drive: Tensor  # the same shape, in [0, 1]
    dynamic: Tensor  # [sets, genes] whether it follows time
    dominant: Tensor  # [sets, genes] whether the gene is one of the few that some cells make in bulk
    selected: Tensor  # [sets, 1, 1, 1] whether the genes were chosen for their variance


def _count_programmes(tree: Tree) -> int:
    return max(r.PROGRAMMES, r.PROGRAMMES_PER_LINEAGE * tree.fork.shape[1])


def draw_programmes(draw: Draws, tree: Tree) -> tuple[Tensor, Tensor]:
    """Activities [sets, lineages, steps, programmes], and the share of genes that each raises [sets, programmes]."""
    index, stem_cells = (
        torch.arange(_count_programmes(tree), device=draw.device),
        tree.amplification.amax((1, 2))[:, None] > 0,
    )
    founding = index < 2 * tree.count  # two for each lineage: its own fate, and the one that the first lineage takes
    home = draw.below(tree.count, _count_programmes(tree)) * draw.chance(
        r.PROGRAMME_ANY_LINEAGE_CHANCE, _count_programmes(tree)
    )
    home = torch.where(founding, index // 2, home)
    fork, end = tree.fork.gather(1, home), tree.end.gather(1, home)
    onset = draw.uniform(
        torch.where(home > 0, fork, r.ONSET_EARLIEST), end - r.ONSET_BEFORE_TIP, _count_programmes(tree)
    )
    curve, onset, wanders = _courses(draw, tree, torch.where(founding, fork, onset), founding)
    home = torch.where(founding & (index % 2 == 1), 0, home)
    common = (home == 0) & ~founding & draw.chance(draw.uniform(*r.COMMON_SHARE, 1), _count_programmes(tree)) | (
        index == 1
    )
    activity, follows = _along_lineages(draw, tree, curve, onset, home, common)

    # Primed progenitors express a little of every fate, and lose the fates that they do not take.
    primed = draw.chance(r.PRIMING_CHANCE + r.STEM_EXTRA_PRIMING_CHANCE * stem_cells, 1)
    priming = primed * draw.uniform(*r.PRIMING_LEVEL, _count_programmes(tree)) * founding
    activity = activity - priming[:, None, None] * (curve.mT[:, None] - activity)
    activity = activity * _shutting_down(draw, tree)
    if activity.shape[1] > 1:
        merged = ramp((tree.age - tree.merge) / r.MERGE_DURATION + 1)
        activity[:, 1] = activity[:, 1].lerp(activity[:, 0], merged[..., None])

    # Along one lineage genes rise or fall alike, so that only the lag tells the direction. In a tree, one fate may turn
    # genes on and its sister turn them off, as the fates of stem cells mostly do. All branches lose progenitor genes.
    most = torch.where(stem_cells, r.STEM_MOST_RISING, r.RISING_IN_FATE[1])
    of_fate = draw.uniform(r.RISING_IN_FATE[0], most, activity.shape[1]).gather(1, home)
    rising = torch.where(~follows.all(1) & ~wanders, of_fate, draw.uniform(*r.RISING_SHARE, 1))
    return activity, torch.where(common & (tree.count > 1), draw.uniform(*r.RISING_IN_COMMON, 1), rising)


def add_return_to_start(prior: Prior, draw: Draws, tree: Tree, activity: Tensor) -> Tensor:
    """Move activity [sets, lineages, steps, programmes] of some single lineages back towards its first value."""
    if not prior.returning:
        return activity
    is_returning = draw.chance(prior.returning, 1) & (tree.count == 1) & (tree.stages == 0)
    onset, fraction = draw.uniform(*r.RETURN_ONSET, 1), draw.uniform(*r.RETURN_FRACTION, 1)
    weight = is_returning * fraction * ramp((tree.age - onset) / (1 - onset))
    return activity.lerp(activity[:, :, :1], weight[:, None, :, None])


def _shutting_down(draw: Draws, tree: Tree) -> Tensor:
    """[sets, lineages, steps, programmes] factors: many programmes peak in amplifying cells, and then fade."""
    past_the_peak = tree.amplification.cummax(2).values - tree.amplification
    last_parting = tree.divergence.where(tree.divergence <= 1, 0).amax(2, keepdim=True)
    past_the_peak *= ramp((tree.age - last_parting) / r.STEM_FADING_DELAY)  # lineages must agree while they are one
    fades = draw.chance(draw.uniform(*r.STEM_FADING_SHARE, 1), _count_programmes(tree))
    return 1 - past_the_peak[..., None] * (fades * draw.uniform(*r.STEM_FADING, _count_programmes(tree)))[:, None, None]


def _courses(draw: Draws, tree: Tree, onset: Tensor, founding: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Switches, pulses and waves [sets, programmes, steps]; when each begins and if it is a wave [sets, programmes]."""
    staged = tree.stages > 0
    delay = draw.uniform(*r.ONSET_DELAY, _count_programmes(tree)) * draw.chance(r.ONSET_DELAY_CHANCE, 1)
    on, smoothness = (tree.snapped(onset) + delay)[..., None], draw.log_uniform(*r.SWITCH_WIDTH, 1)
    width = torch.where(staged, draw.log_uniform(*r.STAGE_JUMP_WIDTH, 1), smoothness)
    width = (width * draw.log_uniform(*r.SWITCH_JITTER, _count_programmes(tree)))[..., None]
    later = draw.uniform(*r.PULSE_LENGTH, _count_programmes(tree)) + on[..., 0]
    off = torch.where(staged, tree.snapped(later) + delay, later + width[..., 0] / 2)[..., None]
    pulses = draw.chance(draw.uniform(*r.PULSE_SHARE, 1), _count_programmes(tree))[..., None] & (off > on + 0.04)
    curve = ramp((tree.age - on) / width) * (1 - pulses * ramp((tree.age - off) / width))
    wanders = draw.chance(draw.uniform(*r.WANDERING_SHARE, 1), _count_programmes(tree)) & ~founding & ~staged
    wave = draw.gaussian_process(tree.age, smoothness * draw.log_uniform(*r.WANDERING_JITTER, _count_programmes(tree)))
    onset = torch.where(wanders, draw.uniform(*r.WANDERING_ONSET, _count_programmes(tree)), on[..., 0])
    return torch.where(wanders[..., None], r.WANDERING_HEIGHT * wave, curve), onset, wanders


def _along_lineages(
    draw: Draws, tree: Tree, curve: Tensor, onset: Tensor, home: Tensor, common: Tensor
) -> tuple[Tensor, Tensor]:
    """Activities, and whether a lineage follows a programme to the end [sets, lineages, programmes]."""
    # A lineage that left before a programme began keeps the activity that it left with, unless all share the programme.
    parting = tree.divergence.gather(2, home[:, None].expand(-1, tree.fork.shape[1], -1))
    begun = onset[:, None] < parting - 1e-3
    follows = begun & draw.chance(r.CARRY_ON_CHANCE, 1, _count_programmes(tree)) | (parting >= NEVER) | common[:, None]
    last_step = torch.where(follows, len(tree.age), parting * (len(tree.age) - 1)).long()
    step = torch.arange(len(tree.age), device=draw.device)[:, None].minimum(last_step[:, :, None])
    return curve.mT[:, None].expand(-1, tree.fork.shape[1], -1, -1).gather(2, step), follows


def _drive(draw: Draws, tree: Tree, activity: Tensor, rising: Tensor, n_genes: int, at: Sampler) -> Tensor:
    """[sets, lineages, steps, genes] in [0, 1]: each gene's sparse mix of programmes, plus a wave of its own."""
    active = torch.arange(_count_programmes(tree), device=draw.device) < 2 * tree.count + draw.uniform(
        *r.PROGRAMME_COUNT, 1
    )
    popularity = torch.exp(r.PROGRAMME_POPULARITY_SPREAD * draw.normal(_count_programmes(tree))) * active
    loading = torch.zeros(draw.n_sets, _count_programmes(tree), n_genes, device=draw.device)
    mixing = draw.uniform(*r.MIXING_CHANCE, 1) + r.STAGE_EXTRA_MIXING * (tree.stages > 0)
    for rank, weight in enumerate(r.MIXING_WEIGHTS):
        chosen = draw.choice(popularity, n_genes)
        sign = 2.0 * draw.chance(rising.gather(1, chosen), n_genes) - 1
        value = sign * draw.chance(mixing**rank, n_genes) * weight * draw.uniform(*r.LOADING, n_genes)
        loading.scatter_add_(1, chosen[:, None], value[:, None])
    waves = draw.gaussian_process(tree.age, draw.uniform(*r.WAVE_LENGTH_SCALE, r.GENE_WAVES)).mT[:, None]
    own = draw.normal(r.GENE_WAVES, n_genes) * (
        r.WAVE_HEIGHT * draw.uniform(0, 1, 1, 1) * (tree.stages[..., None] == 0)
    )
    places = at(torch.cat([activity, waves.expand(*activity.shape[:3], -1)], -1))
    drive = (places.flatten(1, 2) @ torch.cat([loading, own], 1)).unflatten(1, places.shape[1:3])
    low, high = drive.amin((1, 2), keepdim=True), drive.amax((1, 2), keepdim=True)
    return drive.sub_(low).div_((high - low).clamp(min=0.2))


def _bulk_transcription(draw: Draws, tree: Tree, n_genes: int) -> Tensor:
    """[sets, lineages, steps, genes]: a steep climb to one tip, which others may share, or a fall from the root."""
    home = draw.below(tree.count, n_genes)
    end, span = tree.end.gather(1, home)[:, None, None], draw.uniform(*r.DOMINANT_DURATION, 1, 1, n_genes)
    parting = tree.divergence.gather(2, home[:, None].expand(-1, tree.fork.shape[1], -1))[:, :, None]
    age = tree.age[:, None].minimum(parting.masked_fill(draw.chance(r.DOMINANT_SHARED_CHANCE, 1, 1, n_genes), NEVER))
    away = torch.where(draw.chance(r.DOMINANT_ROOT_CHANCE, 1, 1, n_genes), tree.age[:, None] - 0.1, end - age)
    return torch.exp(-draw.uniform(*r.DOMINANT_LOG_FOLD, 1, 1, n_genes) * (away / span).clamp(0, 1))


def _with_late_boost(prior: Prior, draw: Draws, alpha: Tensor, age: Tensor) -> tuple[Tensor, Tensor]:
    """Transcription [sets, lineages, steps, genes] at `age` [..., 1], and the boosted genes [sets, 1, 1, genes]."""
    per_set, per_gene = (1, 1, 1), (1, 1, alpha.shape[-1])
    late = ramp((age - draw.uniform(*r.BOOST_TIME, *per_set)) / draw.log_uniform(*r.BOOST_DURATION, *per_set))
    share = draw.chance(prior.late_boost, *per_set) * draw.uniform(*prior.boost_share, *per_set)
    boosted, log_fold = draw.chance(share, *per_gene), draw.uniform(*r.BOOST_LOG_FOLD, *per_gene)
    some = boosted.flatten(1).any(1)
    climbing = (r.BOOST_BASELINE + (1 - r.BOOST_BASELINE) * age[some]) * torch.exp(late[some] * log_fold[some])
    alpha[some] = torch.where(boosted[some], climbing, alpha[some])
    return alpha, boosted


def draw_transcription(
    prior: Prior, draw: Draws, tree: Tree, programmes: tuple[Tensor, Tensor], n_genes: int, at: Sampler = lambda x: x
) -> Transcription:
    drive = _drive(draw, tree, *programmes, n_genes, at)
    per_set, per_gene = (1, 1, 1), (1, 1, n_genes)
    selected = draw.chance(prior.selected_genes, *per_set)
    dynamic = ~draw.chance(draw.uniform(*prior.static_share, *per_set) * r.SELECTED_STATIC_FACTOR**selected, *per_gene)
    steepness = draw.log_uniform(*r.RESPONSE_STEEPNESS, *per_gene)
    threshold = draw.uniform(*r.RESPONSE_THRESHOLD, *per_gene) + r.SELECTED_THRESHOLD_SHIFT * selected
    lowest, highest = softplus(-steepness * threshold), softplus(steepness * (1 - threshold))
    response = (softplus(steepness * (drive - threshold)) - lowest) / (highest - lowest)
    log_fold = draw.log_uniform(*prior.log_fold_change, *per_set) * draw.log_uniform(*r.LOG_FOLD_JITTER, *per_gene)
    alpha = torch.lerp(response, torch.ones_like(response), torch.exp(-log_fold * dynamic))
    alpha, boosted = _with_late_boost(prior, draw, alpha, at(tree.age[:, None].expand(*programmes[0].shape[:3], 1)))

    index = torch.arange(n_genes, device=draw.device)
    dominant = draw.chance(prior.dominant_genes, 1) & (index <= draw.below(DOMINANT_GENES, 1))
    first = min(DOMINANT_GENES, n_genes)
    bulk = at(_bulk_transcription(draw, tree, first))
    alpha[..., :first] = bulk.where(dominant[:, None, None, :first], alpha[..., :first])
    return Transcription(alpha, drive, (dynamic | boosted)[:, 0, 0] | dominant, dominant, selected)


def draw_decay(prior: Prior, draw: Draws, tree: Tree) -> Tensor:
    """[sets, 1, 1, 1] of the median gene."""
    decay = draw.log_uniform(*prior.degradation, 1, 1, 1)
    stages = tree.stages[..., None, None]  # each must be long enough for most genes to settle, but not at once
    return torch.where(stages > 0, decay.clamp(3 * stages, 6 + 6 * stages), decay)


def draw_turnover(prior: Prior, draw: Draws, tree: Tree, transcription: Transcription) -> tuple[Tensor, Tensor]:
    """The rates of splicing and of decay, each [sets, lineages, steps, genes]."""
    drive, dynamic = transcription.drive, transcription.dynamic[:, None, None]
    per_set, per_gene, median_gamma = (1, 1, 1), (1, 1, drive.shape[-1]), draw_decay(prior, draw, tree)
    gamma = median_gamma * torch.exp(draw.uniform(*r.DECAY_SPREAD, *per_set) * draw.normal(*per_gene))
    beta = draw.log_uniform(*prior.splicing_ratio, *per_set) * (gamma * median_gamma).sqrt()
    beta = beta * torch.exp(draw.uniform(*r.SPLICING_SPREAD, *per_set) * draw.normal(*per_gene))

    # Rates follow the gene's own drive or a neighbour's. The former bends the phase portrait as a lag would.
    varies = draw.chance(prior.varying_rates, *per_set) * draw.uniform(*r.VARYING_GENES, *per_set)
    regulator = torch.where(draw.chance(0.5, *per_gene), drive, drive.roll(1, -1)) - 0.5
    own, common = r.VARYING_OWN_STRENGTH, r.VARYING_SHARED_STRENGTH
    of_beta = draw.chance(varies, *per_gene) * (own * draw.normal(*per_gene) + common * draw.normal(*per_set))
    of_gamma = draw.chance(varies, *per_gene) * (own * draw.normal(*per_gene) + common * draw.normal(*per_set))
    return beta * torch.exp(of_beta * regulator), gamma * torch.exp(of_gamma * dynamic * regulator)
