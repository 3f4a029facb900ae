"""Geometric features of the landmark graph: distances and connectivity."""

from typing import NamedTuple

import torch
from torch import Tensor

from pseudodiff._models.joint.features.landmarks import Landmarks
from pseudodiff._models.nn.layers import FeatureDict
from pseudodiff._preprocessing.neighbors import compute_squared_distances

N_DISTANCES = 8
N_PAIR_FEATURES = 10


class GeometryFeatures(NamedTuple):
    """The fields of `Features` that depend only on the cells' coordinates."""

    distances: FeatureDict
    pairs: FeatureDict
    nodes: FeatureDict
    conductance: Tensor


def compute_laplacian(conductance: Tensor) -> Tensor:
    """The unnormalized graph Laplacian of the edge weights `conductance` [batch, landmarks, landmarks]."""
    return torch.diag_embed(conductance.sum(-1)) - conductance


def solve_potential(conductance: Tensor, inflow: Tensor) -> Tensor:
    """Potential [batch, landmarks, k] of an edge flow: the node values whose differences fit it in least squares.

    `inflow` [batch, landmarks, k] is the conductance-weighted sum of the flow into each node.
    """
    regularization = 1e-4 * torch.eye(conductance.shape[-1], device=conductance.device)
    return torch.linalg.solve_ex(compute_laplacian(conductance) + regularization, inflow).result


def compute_gradient_operator(centers: Tensor, cluster_size: Tensor) -> Tensor:
    """The matrix [batch, dims, landmarks] that maps values at `centers` to their ridge regression coefficients."""
    weight = cluster_size.sqrt() / cluster_size.sqrt().sum(1, keepdim=True)
    centered = centers - (weight * centers).sum(1, keepdim=True)
    weighted_design = (centered * weight).mT
    penalty = 0.03 * torch.eye(centers.shape[-1], device=centers.device)
    return torch.linalg.solve(weighted_design @ centered + penalty, weighted_design)


def scale_min_max(values: Tensor, dim: int, epsilon: float = 1e-6) -> Tensor:
    """Scale `values` to [0, 1] along `dim`."""
    minimum = values.amin(dim, keepdim=True)
    maximum = values.amax(dim, keepdim=True)
    return (values - minimum) / (maximum - minimum + epsilon)


def _compute_shortest_paths(length: Tensor, n_neighbors: int | None = None) -> Tensor:
    """All-pairs shortest path lengths (Floyd-Warshall) for the edge `length` [batch, landmarks, landmarks].

    With `n_neighbors`, edges outside the symmetrized nearest neighbor graph have three times their length.
    """
    n_landmarks = length.shape[-1]
    if n_neighbors:
        is_neighbor = length <= length.kthvalue(min(n_neighbors + 1, n_landmarks), keepdim=True).values
        length = torch.where(is_neighbor | is_neighbor.mT, length, 3 * length)
    for intermediate in range(n_landmarks):
        length = torch.minimum(length, length[:, :, intermediate, None] + length[:, None, intermediate])
    return length


def _compute_random_walk_distances(conductance: Tensor, identity: Tensor) -> tuple[Tensor, Tensor]:
    """Resistance and diffusion distances [batch, landmarks, landmarks], from the graph's Green's function."""
    greens_function = torch.linalg.inv(compute_laplacian(conductance.double()) + 1 / len(identity) + 1e-7 * identity)
    diagonal = greens_function.diagonal(dim1=1, dim2=2)
    resistance = (diagonal[..., None] + diagonal[:, None] - 2 * greens_function).clamp(min=0)
    diffusion = compute_squared_distances(greens_function, greens_function).sqrt()
    return resistance.float(), diffusion.float()


def _compute_overlap(cell_distances: Tensor) -> Tensor:
    """Overlap [batch, landmarks, landmarks]: the normalized soft count of cells that two landmarks have in common.

    `cell_distances` [batch, cells, landmarks] are squared distances.
    """
    soft_assignment = torch.softmax(-6 * cell_distances, -1)
    coassignment = soft_assignment.mT @ soft_assignment
    degree = coassignment.sum(-1, keepdim=True) + 1e-6
    return coassignment / (degree * degree.mT).sqrt()


def extract_geometry_features(landmarks: Landmarks, coordinates: Tensor) -> GeometryFeatures:
    """The features of the landmark graph, for cells with `coordinates` [datasets, cells, dims]."""
    centers = landmarks.centers
    cluster_size = landmarks.size
    n_landmarks = centers.shape[1]
    scaled_coordinates = coordinates / landmarks.distance_scale
    identity = torch.eye(n_landmarks, device=centers.device)
    off_diagonal = 1 - identity

    shrunk_centers = centers * landmarks.shrinkage
    unshrunk_euclidean = compute_squared_distances(centers, centers).sqrt() * off_diagonal
    euclidean = compute_squared_distances(shrunk_centers, shrunk_centers).sqrt() * off_diagonal
    sorted_distances = euclidean.sort(-1).values
    cell_distances = compute_squared_distances(scaled_coordinates, centers)
    overlap = _compute_overlap(cell_distances) * off_diagonal

    bandwidth = sorted_distances[..., 3:4] + 0.02
    kernel = torch.exp(-(euclidean.square() / (bandwidth * bandwidth.mT)).clamp(max=30))
    conductance = (kernel + 1e-4 / (1 + euclidean.square()) ** 2) * off_diagonal
    resistance, diffusion = _compute_random_walk_distances(conductance, identity)
    geodesic = _compute_shortest_paths(euclidean, n_neighbors=3)
    squared_edge_geodesic = _compute_shortest_paths(euclidean.square())
    diameter = geodesic.amax((1, 2), keepdim=True) + 1e-6
    leading_centers = centers[..., :3].contiguous()

    distances = {
        "unshrunk_geodesic": _compute_shortest_paths(unshrunk_euclidean, n_neighbors=5),
        "geodesic": geodesic,
        "squared_edge_geodesic": squared_edge_geodesic,
        "euclidean": euclidean,
        "resistance": resistance,
        "diffusion": diffusion,
        # Linear fits of the geodesic distance, to which scatter orthogonal to the trajectory does not contribute.
        "linear_3d": (leading_centers @ compute_gradient_operator(leading_centers, cluster_size) @ geodesic).mT,
        "linear": (centers @ compute_gradient_operator(centers, cluster_size) @ geodesic).mT,
    }
    pairs = {
        "unshrunk_euclidean": unshrunk_euclidean.log1p(),
        "euclidean": euclidean.log1p(),
        "geodesic": 2 * geodesic / diameter,
        "squared_edge_geodesic": squared_edge_geodesic.log1p() / 2,
        "kernel": kernel,
        "resistance": resistance.log1p() / 3,
        "overlap": 3 * overlap.sqrt(),
        "log_overlap": (overlap + 1e-5).log() / 6 + 1,
        "identity": identity.expand_as(kernel),
        "tortuosity": (geodesic / (euclidean + 0.05)).log1p(),
    }
    log_variances = ((scaled_coordinates.var(1, keepdim=True) + 1e-3).log() / 3).expand(-1, n_landmarks, -1)
    nodes = {
        "neighbor_distances": sorted_distances[..., [1, 3, 8]].log1p(),
        "within_cluster_variance": landmarks.mean(cell_distances.gather(2, landmarks.cluster_index[..., None])).log1p(),
        "radius": centers.norm(dim=-1, keepdim=True).log1p(),
        "eccentricity": geodesic.amax(-1, keepdim=True) / diameter,
        "mean_distance": 2 * geodesic @ cluster_size / cluster_size.sum(1, keepdim=True) / diameter,
        "overlap": 2 * overlap.sum(-1, keepdim=True),
        "degree": conductance.sum(-1, keepdim=True).log1p(),
        "diameter": (diameter.log1p() / 2).expand_as(cluster_size),
        "leading_variances": log_variances[..., :2],
        "trailing_variances": log_variances[..., [2, 4, 8, -1]],
    }
    scaled_distances = {name: scale_min_max(matrix, dim=-1) for name, matrix in distances.items()}
    return GeometryFeatures(scaled_distances, pairs, nodes, conductance)
