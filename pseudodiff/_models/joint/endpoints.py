"""Conditioning on the user's root and terminal cells, which may form several separate groups."""

import torch
from torch import Tensor, nn

from pseudodiff._models.joint.features.extraction import Features
from pseudodiff._models.joint.features.geometry import N_DISTANCES, scale_min_max
from pseudodiff._models.nn.layers import zero_initialize

# Scale of the root prior: the geodesic distance from the root cells, as a fraction of the maximum distance.
ROOT_RADIUS = 0.15
# The root is excluded within this distance of a terminal cell, in the same unit.
TERMINAL_RADIUS = 0.3


def find_endpoint_landmarks(features: Features, endpoint: str) -> Tensor:
    """Mask [datasets, landmarks] of the landmarks that represent `endpoint`, which is "root" or "terminal".

    Such a landmark has at least a quarter of the maximum count of labeled cells, or a majority of labeled cells. A few
    mislabeled cells therefore do not create an endpoint.
    """
    has_high_count = features.conditioning[f"{endpoint}_weight"] >= 1
    has_majority = features.conditioning[f"{endpoint}_fraction"] > 1
    return (has_high_count | has_majority)[..., 0]


def compute_endpoint_distances(features: Features) -> Tensor:
    """Distances [datasets, landmarks, 2, N_DISTANCES] to the nearest root and the nearest terminal landmark.

    They are scaled to [0, 1], and are 0 if no such cells are labeled.
    """
    distances = torch.stack(list(features.distances.values()), -1)  # [datasets, sources, landmarks, N_DISTANCES]
    nearest_distances = []
    for endpoint in ("root", "terminal"):
        is_endpoint = find_endpoint_landmarks(features, endpoint)
        nearest_distances.append(distances.masked_fill(~is_endpoint[..., None, None], 1).amin(1))
    return scale_min_max(torch.stack(nearest_distances, 2), dim=1)


def compute_root_log_prior(features: Features) -> Tensor:
    """Unnormalized log prior [datasets, landmarks] that confines the root to the root cells; 0 if none are labeled."""
    is_root = find_endpoint_landmarks(features, "root")
    distance = _compute_nearest_distance(features, is_root)
    return -(distance / ROOT_RADIUS).square() * is_root.any(1, keepdim=True)


def compute_terminal_log_prior(features: Features) -> Tensor:
    """Log prior [datasets, landmarks] that excludes roots near terminal cells; 0 if root cells are labeled."""
    has_root = find_endpoint_landmarks(features, "root").any(1, keepdim=True)
    terminal_distance = _compute_nearest_distance(features, find_endpoint_landmarks(features, "terminal"))
    overlap = (TERMINAL_RADIUS - terminal_distance).clamp(min=0)
    return -(3 * overlap / ROOT_RADIUS).square() * ~has_root


def _compute_nearest_distance(features: Features, is_source: Tensor) -> Tensor:
    """Geodesic distance [datasets, landmarks] from the nearest landmark in `is_source`; 1 if there is none."""
    return features.distances["geodesic"].masked_fill(~is_source[..., None], 1).amin(1)


class EndpointConditioning(nn.Module):
    """Lets pseudotime increase from the nearest of several labeled roots, instead of from the single sampled root.

    In both methods, `root_distances` [batch, landmarks, N_DISTANCES] are the distances from the sampled root, and
    `endpoint_distances` is from `compute_endpoint_distances`.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.Linear(3 * N_DISTANCES, width), nn.SiLU(), zero_initialize(nn.Linear(width, width))
        )
        self.gate = nn.Sequential(nn.LayerNorm(width), zero_initialize(nn.Linear(width, 1)))

    def embed_distances(self, root_distances: Tensor, endpoint_distances: Tensor) -> Tensor:
        """The embedding [batch, landmarks, width] of both kinds of distance."""
        is_labeled = endpoint_distances.amax(1, keepdim=True) > 0
        centered = (4 * endpoint_distances - 2) * is_labeled
        difference = 4 * (root_distances - endpoint_distances[:, :, 0]) * is_labeled[:, :, 0]
        return self.embed(torch.cat([centered.flatten(2), difference], -1))

    def interpolate_distances(self, tokens: Tensor, root_distances: Tensor, endpoint_distances: Tensor) -> Tensor:
        """A learned interpolation between `root_distances` and the distances from the nearest labeled root."""
        labeled_root_distances = endpoint_distances[:, :, 0]
        is_labeled = labeled_root_distances.amax(1, keepdim=True) > 0
        weight = torch.sigmoid(3 * self.gate(tokens).mean(1, keepdim=True) - 2)
        return root_distances.lerp(labeled_root_distances, weight * is_labeled)
