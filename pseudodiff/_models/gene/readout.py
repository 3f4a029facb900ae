"""The readout of the per-gene model, restricted to one curve segment where a phase portrait intersects itself."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pseudodiff._models.nn.layers import build_mlp
from pseudodiff._models.nn.readout import LandmarkContext, Readout, TruncatedLogistic
from pseudodiff._preprocessing.neighbors import compute_squared_distances

N_NEIGHBORS = 12
MAX_SEGMENT_DISTANCE = 0.15  # landmarks whose pseudotimes differ by more belong to different segments
DISTANCE_SCALE = 0.25  # a typical distance between neighbors, in standard deviations


class Neighborhood(NamedTuple):
    """Each cell's nearest landmarks. For `Readout`, each cell is a separate batch element, located at the origin."""

    landmark_index: Tensor  # [genes, cells, N_NEIGHBORS]
    landmark_context: LandmarkContext  # [genes * cells, N_NEIGHBORS, ...]
    anchor_logits: Tensor  # [genes * cells, N_NEIGHBORS] log probability that the cell is on this landmark's segment

    def gather_values(self, values: Tensor) -> Tensor:
        """The neighbors' rows [genes * cells, N_NEIGHBORS, k] of `values` [genes, landmarks, k]."""
        return _gather_neighbors(values, self.landmark_index)


def _gather_neighbors(values: Tensor, landmark_index: Tensor) -> Tensor:
    n_genes, n_landmarks, _ = values.shape
    flat_index = landmark_index + n_landmarks * torch.arange(n_genes, device=landmark_index.device)[:, None, None]
    return values.flatten(0, 1).index_select(0, flat_index.flatten()).unflatten(0, (-1, N_NEIGHBORS))


class SegmentReadout(nn.Module):
    """Each cell selects one neighboring landmark as its anchor, and uses only pseudotimes close to the anchor's."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.base = Readout(width, n_covariates=1)
        self.anchor_selector = build_mlp(6, 16, 1)

    def find_neighborhood(self, tokens: Tensor, landmarks: Tensor, points: Tensor) -> Neighborhood:
        """The neighbors of `points` [genes, cells, 2] among `landmarks` [genes, landmarks, 2], which have `tokens`."""
        all_distances = compute_squared_distances(points, landmarks) / DISTANCE_SCALE**2
        distance, landmark_index = all_distances.topk(N_NEIGHBORS, largest=False)
        distance = distance.flatten(0, 1)
        offsets = (_gather_neighbors(landmarks, landmark_index) - points.flatten(0, 1)[:, None]) / DISTANCE_SCALE
        keys = _gather_neighbors(self.base.keys(tokens), landmark_index)

        excess_distance = distance - distance[:, :1]
        min_distance = distance[:, :1].expand_as(distance)
        max_distance = distance[:, -1:].expand_as(distance)
        distance_features = torch.stack([excess_distance, min_distance, max_distance], -1).log1p()
        selector_inputs = torch.cat([distance_features, keys[..., -3:]], -1)
        anchor_logits = (self.anchor_selector(selector_inputs)[..., 0] - excess_distance.log1p()).log_softmax(-1)

        # A single gene has no global pseudotime gradient, and its smoothed values have no sequencing depth.
        landmark_context = LandmarkContext(
            centers=offsets,
            gradient_operator=torch.zeros_like(offsets.mT),
            keys=keys,
            covariates=torch.zeros_like(offsets[..., :1]),
        )
        return Neighborhood(landmark_index, landmark_context, anchor_logits)

    def forward(
        self, neighborhood: Neighborhood, neighbor_pseudotime: Tensor, anchor_pseudotime: Tensor
    ) -> TruncatedLogistic:
        """The distribution [cells, 1, samples] of the cells' pseudotimes.

        `neighbor_pseudotime` is [cells, N_NEIGHBORS, samples or 1], and `anchor_pseudotime` is [cells, 1, samples].
        """
        is_on_segment = (neighbor_pseudotime - anchor_pseudotime).abs() < MAX_SEGMENT_DISTANCE
        segment_pseudotime = torch.where(is_on_segment, neighbor_pseudotime, anchor_pseudotime)
        coordinates = torch.zeros_like(neighborhood.landmark_context.centers[:, :1])
        covariates = coordinates[..., :1]
        return self.base(neighborhood.landmark_context, coordinates, covariates, segment_pseudotime)

    def compute_log_density(
        self, neighborhood: Neighborhood, landmark_pseudotime: Tensor, pseudotime: Tensor
    ) -> Tensor:
        """Log density [genes, cells] of the cells' true `pseudotime` [genes, cells], marginalized over the anchors."""
        neighbor_pseudotime = neighborhood.gather_values(landmark_pseudotime[..., None])
        distribution = self(neighborhood, neighbor_pseudotime, neighbor_pseudotime.mT)
        log_density_by_anchor = distribution.compute_log_density(pseudotime.reshape(-1, 1, 1))[:, 0]
        return (log_density_by_anchor + neighborhood.anchor_logits).logsumexp(-1).view_as(pseudotime)

    def sample(
        self, neighborhood: Neighborhood, landmark_pseudotime: Tensor, anchor_bias: Tensor, uniform: Tensor
    ) -> Tensor:
        """Pseudotime samples [cells, samples] of one gene, given `landmark_pseudotime` [landmarks, samples].

        `anchor_bias` [cells, N_NEIGHBORS, samples] is added to the anchor logits. `uniform` is [2, cells, samples].
        """
        neighbor_pseudotime = neighborhood.gather_values(landmark_pseudotime[None])
        anchor_probability = (neighborhood.anchor_logits[..., None] + anchor_bias).softmax(1)
        anchor_index = (anchor_probability.cumsum(1)[:, :-1] < uniform[0, :, None]).sum(1, keepdim=True)
        distribution = self(neighborhood, neighbor_pseudotime, neighbor_pseudotime.gather(1, anchor_index))
        return distribution.compute_quantile(uniform[1, :, None])[:, 0]
