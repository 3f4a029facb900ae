"""Landmarks: small k-means clusters of cells that cover every cell state, including rare ones."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pseudodiff._preprocessing.kmeans import ClusterMembers, cluster_cells

MAX_LANDMARKS = 64


@dataclass(frozen=True)
class Landmarks:
    cluster_index: Tensor  # [datasets, cells] each cell's landmark; every landmark has a cell
    size: Tensor  # [datasets, landmarks, 1] number of cells
    distance_scale: Tensor  # [datasets, 1, 1] root mean square distance of a cell from its landmark's center
    centers: Tensor  # [datasets, landmarks, dims] in units of `distance_scale`
    shrinkage: Tensor  # [datasets, 1, dims] near 1 for components that are signal, small for noise

    @cached_property
    def _members(self) -> ClusterMembers:
        return ClusterMembers.from_cluster_index(self.cluster_index, self.size.shape[1])

    def sum(self, values: Tensor) -> Tensor:
        """Return the sums [datasets, landmarks, n] of `values` [datasets or 1, cells, n] over each landmark's cells."""
        return self._members.sum_values(values)

    def mean(self, values: Tensor) -> Tensor:
        """Return the means of `values` over each landmark's cells, with the shapes of `sum`."""
        return self.sum(values) / self.size

    def broadcast_to_cells(self, values: Tensor) -> Tensor:
        """Return the row of `values` [datasets, landmarks, n] of each cell's landmark, as [datasets, cells, n]."""
        return values.take_along_dim(self.cluster_index[..., None], 1)


def sample_landmarks(coordinates: Tensor, log_depth: Tensor, generator: torch.Generator) -> Landmarks:
    """Sample one landmark set per data set from `coordinates` [datasets, cells, dims].

    `log_depth` has shape [datasets or 1, cells, 1].
    """
    n_datasets, n_cells, _ = coordinates.shape
    n_landmarks = min(MAX_LANDMARKS, n_cells // 3)
    clusters, metric = cluster_cells(coordinates, log_depth, n_landmarks, generator)
    centers = clusters.centers / metric.shrinkage
    residuals = coordinates - centers.take_along_dim(clusters.cluster_index[..., None], 1)
    sqrt_weight = metric.cell_weight.sqrt().expand(n_datasets, -1, -1)
    sum_of_squares = (sqrt_weight @ residuals.square()).sum(-1, keepdim=True)
    variance_floor = 1e-4 * metric.variance.sum(-1, keepdim=True)
    distance_scale = (sum_of_squares / (n_cells - n_landmarks) + variance_floor).sqrt()
    return Landmarks(clusters.cluster_index, clusters.size, distance_scale, centers / distance_scale, metric.shrinkage)
