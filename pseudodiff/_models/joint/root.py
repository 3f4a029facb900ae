"""The root posterior: each landmark's root probability, the direction confidence, and its attribution to sources.

The leading axis of the tensors runs over landmark sets, which are independent clusterings of the same cells.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pseudodiff._models.joint.endpoints import compute_root_log_prior, compute_terminal_log_prior
from pseudodiff._models.joint.features.extraction import Features
from pseudodiff._models.joint.features.geometry import scale_min_max
from pseudodiff._models.joint.features.landmarks import Landmarks
from pseudodiff._models.joint.features.portraits import swap_layers
from pseudodiff._models.joint.trunk import Trunk, TrunkOutput
from pseudodiff._models.nn.layers import concatenate_features
from pseudodiff._models.nn.stratified_sampling import sample_stratified_uniform

# An ordering has the correct direction if it gives the true root a pseudotime below this value.
ROOT_PSEUDOTIME_THRESHOLD = 0.2
# Probability that cycling cells are early, as in 20 of 26 published experiments. It is also the maximum direction
# confidence from proliferation only.
EARLY_PROLIFERATION_PROBABILITY = 0.75
PROLIFERATION_SLOPE_SCALE = 0.15  # standard deviations of the proliferation score per standard deviation of distance
# A root is downweighted if its probability given only the conditioning is below this fraction of the maximum.
MIN_RELATIVE_ROOT_PROBABILITY = 0.05
# Fraction of the variance between the roots' orderings on the principal axis: the median of simulated single lineages.
SINGLE_LINEAGE_VARIANCE_FRACTION = 0.7
N_EVIDENCE_LANDMARK_SETS = 2


def has_conditioning(features: Features) -> bool:
    """Whether root cells, terminal cells or time points are set."""
    return bool(concatenate_features(features.conditioning).any())


def compute_root_probability(
    features: Features, trunk_output: TrunkOutput, cluster_size: Tensor, *, use_proliferation: bool = True
) -> Tensor:
    """Root probability [landmark_sets, landmarks], with `cluster_size` [landmark_sets, landmarks, 1] in cells.

    It is the mixture of the trunk's directed and undirected predictions, weighted by the probability that the data
    identifies the direction.
    """
    directed = trunk_output.root_log_probability.exp()
    undirected = trunk_output.undirected_root_log_probability.exp()
    directed_weight = trunk_output.direction_logit.sigmoid()
    cell_fraction = cluster_size / cluster_size.sum(1, keepdim=True)
    geodesic = features.distances["geodesic"]
    centered_distance = geodesic - geodesic @ cell_fraction  # each row is the ordering from one root
    single_lineage_weight = torch.zeros_like(cell_fraction[:, 0])

    if has_conditioning(features):
        # The conditioning must override splicing, so roots that it makes improbable lose the support of splicing too.
        relative_probability = undirected / undirected.amax(-1, keepdim=True)
        penalty = (relative_probability / MIN_RELATIVE_ROOT_PROBABILITY).clamp(max=1)
        terminal_log_prior = compute_terminal_log_prior(features)
        log_prior = compute_root_log_prior(features) + terminal_log_prior
        # The probability that splicing gives to roots at the terminal cells goes to the undirected prediction.
        directed_weight = directed_weight * (directed * terminal_log_prior.exp()).sum(-1)
        directed = (trunk_output.root_log_probability + penalty.clamp(min=1e-20).log() + log_prior).softmax(-1)
        undirected = (trunk_output.undirected_root_log_probability + log_prior).softmax(-1)
    else:
        # Both directions of the principal axis then get equal probability, regardless of the number of tips at each.
        eigenvalues, eigenvectors = torch.linalg.eigh((centered_distance * cell_fraction.mT) @ centered_distance.mT)
        is_positive = eigenvectors[..., -1] > 0
        has_same_sign = is_positive[..., None] == is_positive[:, None]
        direction_mass = (has_same_sign * undirected[:, None]).sum(-1)
        undirected = undirected / direction_mass.clamp(min=1e-20)
        variance_fraction = eigenvalues[:, -1:] / eigenvalues.sum(-1, keepdim=True)
        single_lineage_weight = ((variance_fraction - 0.5) / (SINGLE_LINEAGE_VARIANCE_FRACTION - 0.5)).clamp(0, 1)

    if use_proliferation:
        # On a single lineage, proliferation is evidence in addition to splicing. At a multifurcation the stem cells are
        # often quiescent, so the geometry determines the directed prediction.
        covariance = centered_distance @ (cell_fraction * features.proliferation)
        distance_sd = (centered_distance.square() @ cell_fraction + 1e-9).sqrt()
        slope = (covariance / distance_sd)[..., 0]
        likelihood = 1 - (2 * EARLY_PROLIFERATION_PROBABILITY - 1) * torch.tanh(slope / PROLIFERATION_SLOPE_SCALE)
        undirected = undirected * likelihood
        directed = directed * likelihood**single_lineage_weight

    undirected = normalize(undirected, p=1, dim=-1)
    directed = normalize(directed, p=1, dim=-1)
    return undirected.lerp(directed, directed_weight[:, None])


def sample_roots(features: Features, root_probability: Tensor, set_index: Tensor, generator: torch.Generator) -> Tensor:
    """Stratified samples [roots] of the root landmark, one for each landmark set in `set_index` [roots]."""
    # Landmarks are sorted by expected distance from the root, so that each stratum is a contiguous region.
    expected_distance = (root_probability[:, None] @ features.distances["geodesic"])[:, 0]
    landmark_order = expected_distance.argsort(-1)
    cumulative_probability = root_probability.gather(1, landmark_order).cumsum(-1)[set_index]
    uniform = sample_stratified_uniform(generator, len(set_index)).to(set_index.device)[:, None]
    sorted_index = (cumulative_probability < uniform).sum(-1).clamp(max=landmark_order.shape[1] - 1)
    return landmark_order[set_index, sorted_index]


class Consensus(NamedTuple):
    """The ordering that maximizes the probability of a root pseudotime below `ROOT_PSEUDOTIME_THRESHOLD`."""

    pseudotime: Tensor  # [landmark_sets, landmarks]
    direction_confidence: float  # that probability


def is_early_root(root_pseudotime: Tensor) -> Tensor:
    """Mask of the roots with a pseudotime of at most `ROOT_PSEUDOTIME_THRESHOLD`. It always includes the earliest."""
    return root_pseudotime <= root_pseudotime.min().clamp(min=ROOT_PSEUDOTIME_THRESHOLD)


def _compute_early_weight(pseudotime: Tensor) -> Tensor:
    """A smooth indicator of `pseudotime < ROOT_PSEUDOTIME_THRESHOLD`."""
    return torch.sigmoid(40 * (ROOT_PSEUDOTIME_THRESHOLD - pseudotime))


def find_consensus(
    landmarks: Landmarks, root_probability: Tensor, set_index: Tensor, root_index: Tensor, pseudotime: Tensor
) -> Consensus:
    """The consensus of the candidate orderings `pseudotime` [roots, landmarks].

    Candidate i is defined on the landmark set `set_index[i]`, and starts at the landmark `root_index[i]`.
    """
    cell_pseudotime = scale_min_max(pseudotime, dim=1).gather(1, landmarks.cluster_index[set_index])
    candidates = landmarks.mean(cell_pseudotime.T.contiguous()[None])  # [landmark_sets, landmarks, roots]
    best_index = (root_probability[..., None] * _compute_early_weight(candidates)).sum((0, 1)).argmax()
    is_consistent = is_early_root(candidates[set_index, root_index, best_index])
    consensus_pseudotime = scale_min_max(candidates[..., is_consistent].mean(-1), dim=1)
    confidence = (root_probability * (consensus_pseudotime < ROOT_PSEUDOTIME_THRESHOLD)).sum(1).mean()
    return Consensus(consensus_pseudotime, min(float(confidence), 1))


def compute_root_region_probability(features: Features, landmarks: Landmarks, root_probability: Tensor) -> Tensor:
    """Probability [landmarks] that the root is near each landmark of the first set, averaged over all sets."""
    is_near = _compute_early_weight(features.distances["geodesic"])
    landmark_probability = (root_probability[:, None] @ is_near).mT
    cell_probability = landmarks.broadcast_to_cells(landmark_probability).mean(0, keepdim=True)
    return landmarks.mean(cell_probability)[0, :, 0].clamp(max=1)


def compute_direction_evidence(
    trunk: Trunk, features: Features, trunk_output: TrunkOutput, cluster_size: Tensor, pseudotime: Tensor
) -> dict[str, float]:
    """Each source's contribution to the log odds that the root has a `pseudotime` [landmark_sets, landmarks] below 0.5.

    The contributions are found by ablation. "shape" is the part that is invariant to swapping the spliced and
    unspliced layers, and "splicing" is the part that changes sign. The keys are stored in the results.
    """
    subset = slice(N_EVIDENCE_LANDMARK_SETS)
    features = features.select_datasets(subset)
    trunk_output = TrunkOutput._make(field[subset] for field in trunk_output)
    cluster_size = cluster_size[subset]
    is_first_half = pseudotime[subset] < 0.5

    def compute_log_odds(inputs: Features, output: TrunkOutput, use_proliferation: bool = False) -> float:
        probability = compute_root_probability(inputs, output, cluster_size, use_proliferation=use_proliferation)
        return float((probability * is_first_half).sum(1).mean().logit(1e-4))

    conditioned_log_odds = compute_log_odds(features, trunk_output)
    evidence = {"splicing": 0.0, "shape": 0.0, "proliferation": 0.0, "hints": conditioned_log_odds}
    if features.proliferation.any():
        full_log_odds = compute_log_odds(features, trunk_output, use_proliferation=True)
        evidence["proliferation"] = full_log_odds - conditioned_log_odds
    if features.quality["is_expression_only"].any():
        return evidence

    unconditioned = features._replace(conditioning={name: 0 * values for name, values in features.conditioning.items()})
    swapped = unconditioned._replace(portraits=swap_layers(features.portraits))
    if has_conditioning(features):
        unconditioned_log_odds = compute_log_odds(unconditioned, trunk(unconditioned))
    else:
        unconditioned_log_odds = conditioned_log_odds
    swapped_log_odds = compute_log_odds(swapped, trunk(swapped))
    evidence["splicing"] = (unconditioned_log_odds - swapped_log_odds) / 2
    evidence["shape"] = unconditioned_log_odds - evidence["splicing"]
    evidence["hints"] = conditioned_log_odds - unconditioned_log_odds
    return evidence
