"""The cells on which a tree is inferred: all cells of a small data set, or a stratified sample of a large one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from pseudodiff._preprocessing.kmeans import cluster_points
from pseudodiff._preprocessing.neighbors import find_nearest_neighbors

N_NEIGHBORS = 10
MAX_CLUSTERS = 36
CELLS_PER_CLUSTER = 12
N_AVERAGED_SAMPLES = 4


@dataclass(frozen=True)
class LineageSubsample:
    """The coordinates, pseudotime, expression and nearest neighbors of the subsampled cells."""

    coordinates: np.ndarray  # [cells, dims] float32, in units of the median neighbor radius
    pseudotime_samples: np.ndarray  # [cells, samples] of the dominant mode
    expression: sp.csr_matrix  # [cells, genes] normalized
    neighbor_indices: np.ndarray  # [cells, k]
    neighbor_radius: np.ndarray  # [cells] distance to the farthest neighbor

    @classmethod
    def from_cells(
        cls, coordinates: np.ndarray, pseudotime_samples: np.ndarray, expression: sp.csr_matrix
    ) -> LineageSubsample:
        """Center and rescale `coordinates` [cells, dims], and find each cell's neighbors."""
        centered = np.asarray(coordinates - coordinates.mean(0), np.float32)
        neighbors = find_nearest_neighbors(centered, N_NEIGHBORS, include_self=False)
        radius = neighbors.distances[:, -1] + 1e-4 * centered.std(ddof=1) + 1e-20
        median_radius = np.quantile(radius, 0.5, method="lower")
        return cls(centered / median_radius, pseudotime_samples, expression, neighbors.indices, radius / median_radius)

    @cached_property
    def weights(self) -> np.ndarray:
        """[cells] below 1 for cells with few detected genes, which any embedding biases toward its center."""
        n_detected_genes = self.expression.getnnz(axis=1) + 1
        return np.minimum(n_detected_genes / np.median(n_detected_genes), 1) ** 2

    @cached_property
    def squared_expression(self) -> sp.csr_matrix:
        return self.expression.power(2)

    def sample_pseudotime(self, rng: np.random.Generator) -> np.ndarray:
        """The mean [cells] of a few posterior samples.

        Averaging reduces the independent noise of each cell, and retains the uncertainty that whole states share.
        """
        sample_indices = rng.integers(self.pseudotime_samples.shape[1], size=N_AVERAGED_SAMPLES)
        return self.pseudotime_samples[:, sample_indices].mean(1)


def cluster_cells(coordinates: np.ndarray, pseudotime: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The cluster index [cells] of a random k-means partition of the coordinates and the pseudotime together.

    Because of k-means++ seeding, rare states get separate clusters.
    """
    scaled_pseudotime = pseudotime * coordinates.std(0).max() / (2 * pseudotime.std() + 1e-9)
    points = np.c_[coordinates, scaled_pseudotime].astype(np.float32)
    n_clusters = int(np.clip(len(points) // CELLS_PER_CLUSTER, 2, MAX_CLUSTERS))
    return cluster_points(points, n_clusters, rng)
