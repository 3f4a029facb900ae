"""The Transformer over landmarks, which predicts the root and whether the data contains a trajectory."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pseudodiff._models.joint.features.extraction import (
    N_COMPONENT_FEATURES,
    N_CONDITIONING_FEATURES,
    N_NODE_FEATURES,
    N_QUALITY_FEATURES,
    Features,
)
from pseudodiff._models.joint.features.geometry import N_PAIR_FEATURES, solve_potential
from pseudodiff._models.joint.gene_encoder import N_PAIR_OUTPUTS, N_VELOCITY_CHANNELS, GeneEncoder
from pseudodiff._models.nn.layers import (
    N_HEADS,
    ChannelLinear,
    TransformerBlock,
    build_mlp,
    concatenate_features,
    zero_initialize,
)

PAIR_WIDTH = 16
N_FLOW_NEIGHBORS = 8  # edges per landmark whose precedence contributes to the root scores
N_ROOT_SCORES = 6
N_CONDITIONING_DISTANCES = 6
# Node features that distinguish tips from interior landmarks, but not one tip from another.
TIP_FEATURES = ("eccentricity", "diameter", "leading_variances")


class TrunkOutput(NamedTuple):
    tokens: Tensor  # [datasets, landmarks, width]
    pairs: Tensor  # [datasets, PAIR_WIDTH, landmarks, landmarks]
    root_log_probability: Tensor  # [datasets, landmarks] given that the data identifies the direction
    undirected_root_log_probability: Tensor  # [datasets, landmarks] given that it does not
    precedence_logits: Tensor  # [datasets, landmarks, landmarks] that the row precedes the column, from splicing only
    auxiliary_pseudotime: Tensor  # [datasets, landmarks] used only by an auxiliary loss
    direction_logit: Tensor  # [datasets] that the splicing delay or the geometry identifies the direction
    trajectory_logit: Tensor  # [datasets] that the data contains a trajectory


def _center_over_landmarks(values: Tensor) -> Tensor:
    return values - values.mean(1, keepdim=True)


def _compute_outward_flow(precedence: Tensor, features: Features) -> Tensor:
    """Outward flow [datasets, landmarks, 4] from each candidate root.

    It is the agreement of `precedence` [datasets, landmarks, landmarks] on the graph's edges with increasing distance
    from the root. Each of two distances gives two scores: with edges weighted equally, and by their distance increment.
    """
    edge_weight, neighbor_index = features.conductance.topk(N_FLOW_NEIGHBORS)  # [datasets, landmarks, neighbors]
    edge_flow = precedence.gather(2, neighbor_index) * edge_weight / edge_weight.sum(-1, keepdim=True)
    edge_flow = edge_flow.flatten(1)[:, None, :, None]

    distance = torch.stack([features.distances[name] for name in ("geodesic", "squared_edge_geodesic")], 1)
    n_landmarks = distance.shape[2]
    neighbor_distance = distance.gather(3, neighbor_index.flatten(1)[:, None, None].expand(-1, 2, n_landmarks, -1))
    # [datasets, 2, roots, landmarks, neighbors]
    increment = neighbor_distance.unflatten(3, (-1, N_FLOW_NEIGHBORS)) - distance[..., None]
    normalized_increment = increment / (increment.abs().amax(2, keepdim=True) + 0.02)

    unweighted_flow = normalized_increment.flatten(3) @ edge_flow
    weighted_flow = 8 * increment.flatten(3) @ edge_flow
    return torch.cat([unweighted_flow, weighted_flow], 1)[..., 0].mT / n_landmarks


def _compute_root_scores(precedence_logits: Tensor, features: Features) -> tuple[Tensor, Tensor]:
    """Parameter-free root scores [datasets, landmarks, N_ROOT_SCORES] from the precedence of landmarks.

    Also returns the standardized potential [datasets, landmarks, 1] of the precedence flow.
    """
    conductance = features.conductance
    geodesic = features.distances["geodesic"]
    soft_sign = torch.tanh(precedence_logits / 2)
    inflow = (soft_sign * conductance * (geodesic + geodesic.mT)).sum(1)[..., None]
    potential = _center_over_landmarks(solve_potential(conductance, inflow))

    centered_geodesic = _center_over_landmarks(geodesic.mT).mT
    long_range_score = 8 * centered_geodesic @ soft_sign.mean(1)[..., None] / geodesic.shape[1]
    outward_flow = _compute_outward_flow(4 * torch.tanh(precedence_logits / 4), features)
    scores = torch.cat([outward_flow, long_range_score, -potential], -1)
    return scores, potential / (potential.square().mean(1, keepdim=True) + 1e-4).sqrt()


def _compute_conditioning_distances(features: Features, transition_matrix: Tensor) -> Tensor:
    """Proximity [datasets, landmarks, N_CONDITIONING_DISTANCES] to the root, terminal and time point labels.

    For each label, these are the label-weighted mean geodesic distance, and the label's mean over the neighbors.
    """
    labels = concatenate_features(features.conditioning, "root_weight", "terminal_weight", "stage_mean")
    mean_distance = features.distances["geodesic"] @ labels / (labels.abs().sum(1, keepdim=True) + 1e-3)
    return torch.cat([mean_distance, transition_matrix @ labels], -1)


class Trunk(nn.Module):
    """A Transformer whose tokens are landmarks, with pair features as the attention bias."""

    def __init__(self, width: int, depth: int, gene_width: int) -> None:
        super().__init__()
        self.gene_encoder = GeneEncoder(gene_width)
        self.embed_pairs = ChannelLinear(N_PAIR_FEATURES + N_PAIR_OUTPUTS, PAIR_WIDTH)
        self.edge_gate = ChannelLinear(PAIR_WIDTH, N_VELOCITY_CHANNELS)
        self.node_gate = build_mlp(self.gene_encoder.n_node_outputs, 32, N_VELOCITY_CHANNELS)

        n_node_inputs = N_NODE_FEATURES + N_CONDITIONING_FEATURES + self.gene_encoder.n_node_outputs + PAIR_WIDTH
        n_root_inputs = 2 * N_ROOT_SCORES + 3 + N_CONDITIONING_DISTANCES
        self.embed = build_mlp(n_node_inputs + n_root_inputs, 2 * width, width)
        self.embed_quality = zero_initialize(nn.Linear(N_QUALITY_FEATURES, width))
        self.pair_bias = nn.ModuleList(ChannelLinear(PAIR_WIDTH, 2 * N_HEADS) for _ in range(depth))
        self.blocks = nn.ModuleList(TransformerBlock(width, use_pair_values=True) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

        self.root_head = zero_initialize(nn.Linear(width, 5))
        self.root_score_weights = nn.Linear(width, N_ROOT_SCORES)
        self.undirected_root_head = build_mlp(4 + N_CONDITIONING_FEATURES + N_CONDITIONING_DISTANCES, 32, 1)
        self.classifier = build_mlp(2 * width + 8, width, 2)
        n_residual_inputs = 2 * width + 4 * N_COMPONENT_FEATURES + 3
        self.residual_classifier = nn.Sequential(build_mlp(n_residual_inputs, width, width), nn.SiLU())
        self.residual_classifier_out = zero_initialize(nn.Linear(width, 2))

    def forward(self, features: Features) -> TrunkOutput:
        flow, gene_pairs, gene_nodes = self.gene_encoder(features.portraits, features.genes)
        pairs = torch.cat([torch.stack(list(features.pairs.values()), 1), gene_pairs], 1)
        pairs = nn.functional.silu(self.embed_pairs(pairs))
        gate = self.edge_gate(pairs) + self.node_gate(gene_nodes).mT[..., None]
        has_unspliced = features.quality["is_expression_only"] == 0
        precedence_logits = (flow * nn.functional.softplus(gate + gate.mT)).sum(1) * has_unspliced

        transition_matrix = features.conductance / features.conductance.sum(-1, keepdim=True)
        soft_sign = torch.tanh(precedence_logits / 2)
        root_scores, potential = _compute_root_scores(precedence_logits, features)
        conditioning_distances = _compute_conditioning_distances(features, transition_matrix)
        inputs = [
            concatenate_features(features.nodes),
            concatenate_features(features.conditioning),
            gene_nodes,
            (pairs * transition_matrix[:, None]).sum(-1).mT,
            2 * root_scores,
            4 * (root_scores - root_scores.amax(1, keepdim=True)).clamp(min=-1),
            potential,
            *((values * transition_matrix).sum(-1, keepdim=True) for values in (soft_sign, soft_sign.abs())),
            conditioning_distances,
        ]
        tokens = self.embed(torch.cat(inputs, -1)) + self.embed_quality(concatenate_features(features.quality))
        for pair_bias, block in zip(self.pair_bias, self.blocks, strict=True):
            attention_bias, pair_values = pair_bias(pairs).chunk(2, 1)
            tokens = block(tokens, 3 * attention_bias, pair_values)

        normalized_tokens = self.norm(tokens)
        root_log_probability, auxiliary_pseudotime = self._predict_root(normalized_tokens, root_scores, features)
        undirected_root_log_probability = self._predict_undirected_root(features, conditioning_distances)
        output_pairs = torch.cat([pairs[:, :-1], soft_sign[:, None]], 1)
        direction_logit, trajectory_logit = self._classify_dataset(normalized_tokens, features)
        return TrunkOutput(
            tokens=tokens,
            pairs=output_pairs,
            root_log_probability=root_log_probability,
            undirected_root_log_probability=undirected_root_log_probability,
            precedence_logits=precedence_logits,
            auxiliary_pseudotime=auxiliary_pseudotime,
            direction_logit=direction_logit,
            trajectory_logit=trajectory_logit,
        )

    def _predict_root(self, tokens: Tensor, root_scores: Tensor, features: Features) -> tuple[Tensor, Tensor]:
        """Root log probability and auxiliary pseudotime, each [datasets, landmarks].

        A root logit sums a per-landmark term, a learned weighting of its distances to the other landmarks, and a
        learned weighting of `root_scores`.
        """
        raw_pseudotime, node_term, *distance_weights = self.root_head(tokens).split(1, -1)
        distance_names = ("unshrunk_geodesic", "geodesic", "diffusion")
        distance_term = sum(
            features.distances[name] @ _center_over_landmarks(weight)
            for name, weight in zip(distance_names, distance_weights, strict=True)
        )
        score_weights = self.root_score_weights(tokens.mean(1, keepdim=True))
        score_term = (score_weights * root_scores).sum(-1, keepdim=True)
        logits = (2 * node_term + distance_term / 4 + score_term)[..., 0]
        return logits.log_softmax(-1), 0.5 + raw_pseudotime[..., 0] / 2

    def _predict_undirected_root(self, features: Features, conditioning_distances: Tensor) -> Tensor:
        """Root log probability [datasets, landmarks] for data that does not identify the direction.

        Only the conditioning may determine the direction here, so the head receives no other directional feature.
        """
        inputs = [
            concatenate_features(features.nodes, *TIP_FEATURES),
            concatenate_features(features.conditioning),
            conditioning_distances,
        ]
        logits = 4 * self.undirected_root_head(torch.cat(inputs, -1))[..., 0]
        # The density is divided out, so that a tip does not become more probable by having more landmarks.
        log_landmark_density = torch.logsumexp(-features.distances["geodesic"] / 0.1, -1)
        return (logits - log_landmark_density).log_softmax(-1)

    def _classify_dataset(self, tokens: Tensor, features: Features) -> tuple[Tensor, Tensor]:
        """The direction logit and the trajectory logit, each [datasets]."""
        statistic_names = ("residual_power", "layer_correlation", "residual_smoothness", "smoothness")
        gene_statistics = 3 * concatenate_features(features.genes, *statistic_names)
        pooled_tokens = torch.cat([tokens.mean(1), tokens.amax(1)], -1)
        logits = self.classifier(torch.cat([pooled_tokens, gene_statistics.mean(1), gene_statistics.std(1)], -1))

        leading_components = concatenate_features(features.components)[:, :4].flatten(1)
        flag_names = ("root_present", "terminal_present", "stage_present")
        conditioning_flags = concatenate_features(features.conditioning, *flag_names)[:, 0]
        residual_inputs = torch.cat([pooled_tokens, leading_components, 4 * conditioning_flags], -1)
        logits = logits + self.residual_classifier_out(self.residual_classifier(residual_inputs))
        return logits[:, 0], logits[:, 1]
