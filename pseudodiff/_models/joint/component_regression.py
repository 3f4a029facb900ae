"""Refinement of pseudotime by a learned linear combination of principal components.

Graph distances are unreliable where time points form disconnected clusters, or where cell type or quality varies more
within a time point than between time points. Pseudotime is then nearly linear in a subset of the components.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pseudodiff._models.joint.features.extraction import N_COMPONENT_FEATURES, Features
from pseudodiff._models.joint.features.geometry import N_DISTANCES, scale_min_max
from pseudodiff._models.nn.layers import TransformerBlock, build_mlp, concatenate_features, zero_initialize

N_LANDMARK_COVARIATES = 6
N_LEARNED_TARGETS = 8  # projections of the tokens that each component is correlated with
N_COMBINATIONS = 4  # linear combinations of the components; the first corrects the pseudotime


class ComponentInputs(NamedTuple):
    scores: Tensor  # [batch, landmarks, components] standardized over the landmarks
    landmark_weight: Tensor  # [batch, landmarks, 1] sums to 1
    features: Tensor  # [batch, components, N_COMPONENT_FEATURES + 1]
    covariates: Tensor  # [batch, landmarks, N_LANDMARK_COVARIATES]


def _standardize_weighted(values: Tensor, weight: Tensor, epsilon: float = 1e-3) -> Tensor:
    """Z-scores of `values` [batch, landmarks, k] under `weight` [batch, landmarks, 1]."""
    centered = values - weight.mT @ values
    return centered * (weight.mT @ centered.square() + epsilon).rsqrt()


def build_component_inputs(features: Features, n_components: int) -> ComponentInputs:
    """The inputs of `ComponentRegression` for the first `n_components` principal components."""
    landmark_weight = torch.softmax(features.nodes["relative_cluster_size"] / 2, 1)
    scores = _standardize_weighted(features.centers[..., :n_components], landmark_weight)
    neighbor_scores = features.conductance @ scores / features.conductance.sum(-1, keepdim=True)
    smoothness = 3 * (landmark_weight.mT @ (scores * neighbor_scores)).mT - 1.5
    component_features = torch.cat([concatenate_features(features.components)[:, :n_components], smoothness], -1)
    covariates = [
        features.proliferation,
        features.quality["relative_detection"],
        features.nodes["relative_depth"],
        concatenate_features(features.conditioning, "root_weight", "terminal_weight", "stage_mean"),
    ]
    return ComponentInputs(scores, landmark_weight, component_features, torch.cat(covariates, -1))


class ComponentRegression(nn.Module):
    """A Transformer over principal components that predicts their regression coefficients.

    Its inputs are each component's correlations with the current pseudotime, the conditioning and cell quality.
    """

    def __init__(self, width: int, component_width: int) -> None:
        super().__init__()
        self.target_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, N_LEARNED_TARGETS))
        n_targets = 5 + N_DISTANCES + N_LANDMARK_COVARIATES + N_LEARNED_TARGETS
        self.embed = build_mlp(N_COMPONENT_FEATURES + 1 + n_targets + 4, 2 * component_width, component_width)
        self.blocks = nn.Sequential(TransformerBlock(component_width), nn.LayerNorm(component_width))
        self.coefficient_head = zero_initialize(nn.Linear(component_width, 2 * N_COMBINATIONS + 1))
        self.token_update = zero_initialize(nn.Linear(N_COMBINATIONS + 2, width))

    def forward(
        self, tokens: Tensor, pseudotime: Tensor, root_distances: Tensor, components: ComponentInputs
    ) -> tuple[Tensor, Tensor]:
        """Refine `tokens` [batch, landmarks, width] and `pseudotime` [batch, landmarks, 1]."""
        weight = components.landmark_weight
        centered_pseudotime = pseudotime - weight.mT @ pseudotime
        slope = (components.scores * weight).mT @ centered_pseudotime  # [batch, components, 1]
        # A component's sign is arbitrary. It is oriented to increase with pseudotime, and vanishes at zero slope.
        scores = components.scores * torch.tanh(200 * slope).mT
        slope = slope.abs()

        cosine_basis = torch.cos(torch.pi * pseudotime * torch.arange(1, 5, device=pseudotime.device))
        targets = [pseudotime, cosine_basis, root_distances, components.covariates, self.target_projection(tokens)]
        correlations = (scores * weight).mT @ _standardize_weighted(torch.cat(targets, -1), weight)
        endpoint_logits = torch.cat([-15 * pseudotime, 15 * pseudotime, -40 * root_distances[..., :1]], -1)
        endpoint_scores = scores.mT @ torch.softmax(endpoint_logits, 1)  # at the start, the end and the root
        skewness = (weight.mT @ (scores * scores.square())).mT.asinh()
        inputs = torch.cat([components.features, 3 * correlations, endpoint_scores, skewness], -1)
        component_tokens = self.blocks(self.embed(inputs))

        outputs = self.coefficient_head(component_tokens)
        coefficient_bias, slope_gain, shrinkage = outputs.split([N_COMBINATIONS, N_COMBINATIONS, 1], -1)
        combinations = scores @ (0.02 * coefficient_bias + 0.5 * slope_gain * slope)
        refined = pseudotime + combinations[..., :1] - 0.5 * shrinkage.mean(1, keepdim=True) * centered_pseudotime
        refined = scale_min_max(refined, dim=1, epsilon=1e-4)
        update_features = torch.cat([8 * combinations, 8 * (refined - pseudotime), 4 * refined - 2], -1)
        return tokens + self.token_update(update_features), refined
