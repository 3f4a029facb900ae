"""Weighted k-means with k-means++ seeding, batched over data sets."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pseudodiff._preprocessing.pca import MAX_COMPONENT_SHRINKAGE


class Clusters(NamedTuple):
    cluster_index: Tensor  # [datasets, points]; no cluster is empty
    size: Tensor  # [datasets, clusters, 1] number of points
    centers: Tensor  # [datasets, clusters, dims]


class CellMetric(NamedTuple):
    """The weights of cells and of principal components in `cluster_cells`."""

    cell_weight: Tensor  # [datasets or 1, 1, cells]
    variance: Tensor  # [datasets, 1, dims] weighted variance of each component
    shrinkage: Tensor  # [datasets, 1, dims] near 1 for components that are signal, small for noise


class ClusterMembers(NamedTuple):
    """Cluster memberships in the layout of `embedding_bag`."""

    rows: Tensor  # [datasets * points] flat point indices, sorted by data set and cluster
    offsets: Tensor  # [datasets, clusters] the index in `rows` of each cluster's first point

    @classmethod
    def from_cluster_index(cls, cluster_index: Tensor, n_clusters: int) -> ClusterMembers:
        flat_ids = torch.arange(len(cluster_index) * n_clusters, device=cluster_index.device).view(-1, n_clusters)
        sorted_ids, rows = (cluster_index + flat_ids[:, :1]).flatten().sort(stable=True)
        return cls(rows, torch.searchsorted(sorted_ids, flat_ids))

    def sum_values(self, values: Tensor) -> Tensor:
        """Return the cluster sums [datasets, clusters, n] of `values` [datasets or 1, points, n]."""
        table = values.flatten(0, 1)
        sums = embedding_bag(self.rows % len(table), table, self.offsets.flatten(), mode="sum")
        return sums.unflatten(0, self.offsets.shape)


def fit_kmeans(
    points: Tensor, weight: Tensor, n_clusters: int, generator: torch.Generator, *, n_iterations: int
) -> Clusters:
    """Cluster `points` [datasets, points, dims] by Lloyd's algorithm.

    `weight` [datasets or 1, 1, points] scales a point's probability of being a seed, and its square root weights the
    point in its cluster's center. Each seed stays in its own cluster, so no cluster becomes empty.
    """
    n_datasets, _, n_dims = points.shape
    seeds = _sample_seeds(points, weight[:, 0], n_clusters, generator)
    centers = points.gather(1, seeds[..., None].expand(-1, -1, n_dims))
    seed_clusters = torch.arange(n_clusters, device=points.device).expand(n_datasets, -1)
    sqrt_weight = weight.sqrt().mT.expand(n_datasets, -1, -1)
    summands = torch.cat([points * sqrt_weight, sqrt_weight, torch.ones_like(sqrt_weight)], -1)
    for _ in range(n_iterations):
        similarity = torch.baddbmm(centers.square().sum(-1)[:, None], points, centers.mT, beta=-0.5)
        cluster_index = similarity.max(-1).indices.scatter_(1, seeds, seed_clusters)
        members = ClusterMembers.from_cluster_index(cluster_index, n_clusters)
        weighted_sums, total_weight, size = members.sum_values(summands).split([n_dims, 1, 1], -1)
        centers = weighted_sums / total_weight
    return Clusters(cluster_index, size, centers)


def cluster_points(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Return the cluster index [points] of unweighted k-means on `points` [points, dims]. No cluster is empty."""
    centered = torch.from_numpy(np.asarray(points - points.mean(0), np.float32))[None]
    generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
    weight = torch.ones_like(centered[..., :1]).mT
    clusters = fit_kmeans(centered, weight, min(n_clusters, len(points)), generator, n_iterations=3)
    return clusters.cluster_index[0].numpy()


def cluster_cells(
    coordinates: Tensor, log_depth: Tensor, n_clusters: int, generator: torch.Generator
) -> tuple[Clusters, CellMetric]:
    """Cluster cells by their principal components [datasets, cells, dims], down-weighting noisy cells and components.

    `log_depth` has shape [datasets or 1, cells, 1]. The centers are those of `coordinates * shrinkage`.
    """
    # Noise alone makes a low-depth cell an outlier, so it should rarely seed a cluster and barely move its center.
    relative_log_depth = log_depth - log_depth.median(1, keepdim=True).values
    cell_weight = (2 * relative_log_depth).clamp(-9, 0).exp().mT
    centered = coordinates - coordinates.mean(1, keepdim=True)
    variance = (cell_weight / cell_weight.sum(-1, keepdim=True)) @ centered.square() + 1e-9
    shrinkage = 1 - MAX_COMPONENT_SHRINKAGE * variance.amin(-1, keepdim=True) / variance
    clusters = fit_kmeans(coordinates * shrinkage, cell_weight, n_clusters, generator, n_iterations=2)
    return clusters, CellMetric(cell_weight, variance, shrinkage)


def _sample_seeds(points: Tensor, weight: Tensor, n_clusters: int, generator: torch.Generator) -> Tensor:
    """Return the indices [datasets, clusters] of distinct k-means++ seeds.

    A point's probability is proportional to its `weight` times its squared distance to the nearest earlier seed.
    """
    n_datasets, n_points, n_dims = points.shape
    squared_norms = points.square().sum(-1)
    transposed = points.mT.contiguous()
    min_squared_distance = torch.full_like(squared_norms, 1e6)
    quantiles = torch.rand(n_clusters, n_datasets, 1, generator=generator, device=generator.device)
    seeds = []
    for quantile in quantiles.clamp(1e-6, 1 - 1e-6).to(points.device):
        cumulative_mass = (min_squared_distance * weight).cumsum(1, dtype=torch.float64)
        seed = torch.searchsorted(cumulative_mass, quantile * cumulative_mass[:, -1:]).clamp(max=n_points - 1)
        seed_point = points.gather(1, seed[..., None].expand(-1, -1, n_dims))
        squared_distance = squared_norms + squared_norms.gather(1, seed) - 2 * (seed_point @ transposed)[:, 0]
        min_squared_distance = min_squared_distance.minimum(squared_distance.clamp(min=1e-6)).scatter_(1, seed, 0)
        seeds.append(seed)
    return torch.cat(seeds, 1)
