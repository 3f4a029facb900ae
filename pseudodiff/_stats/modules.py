"""Cluster genes by the shape of their trends in one or several lineages."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pseudodiff._stats.trend_inputs import TrendInputs
from pseudodiff._stats.trends import Smoother

MAX_AUTOMATIC_MODULES = 20
MAX_CLUSTERED_GENES = 2000  # the least noisy genes define the modules, and the others join the nearest one
_MIN_EXPLAINED_FRACTION = 0.8  # of the variance between the genes' shapes that is not noise
_MIN_MEAN_MODULE_SIZE = 5
_N_SEGMENTS = 16  # per lineage; divides N_BINS
_MAX_POSTERIOR_SAMPLES = 40


class Modules(NamedTuple):
    module_index: np.ndarray  # [genes] modules are sorted by the pseudotime at which they are active
    membership: np.ndarray  # [genes]
    correlation: np.ndarray  # [genes] with the mean shape of the module


def find_modules(lineages: list[TrendInputs], genes: np.ndarray, n_modules: int | None) -> Modules:
    """Cluster the columns `genes` by Ward's method, refined by k-means. None selects the number of modules."""
    expression = [lineage.spliced[:, genes] for lineage in lineages]
    mean_smoothers = [lineage.make_mean_smoother() for lineage in lineages]
    posterior_smoothers = [lineage.make_posterior_smoother(_MAX_POSTERIOR_SAMPLES) for lineage in lineages]
    (shapes,), (segment_weights,) = _compute_shapes(mean_smoothers, expression)
    sampled_shapes, _ = _compute_shapes(posterior_smoothers, expression)

    noise_variance = _estimate_shape_noise(mean_smoothers, expression)
    clustered = np.argsort(noise_variance, kind="stable")[:MAX_CLUSTERED_GENES]
    centers = _fit_centers(shapes[clustered], noise_variance[clustered], n_modules)
    segment_times = np.concatenate([smoother.grid.reshape(_N_SEGMENTS, -1).mean(1) for smoother in mean_smoothers])
    # Modules are sorted by the center of mass of their excess over the mean, because many peak at the same end.
    excess = centers.clip(min=0) * np.sqrt(segment_weights) + 1e-12
    centers = centers[np.argsort(excess @ segment_times / excess.sum(1))]
    similarity = shapes @ _normalize_rows(centers).T
    module_index = np.unique(similarity.argmax(1), return_inverse=True)[1]

    # Centers are refitted in each sample, because a change of the pseudotime scale deforms all shapes alike.
    is_member = module_index[clustered] == np.arange(module_index.max() + 1)[:, None]
    sampled_centers = _normalize_rows(is_member.astype(np.float32) @ sampled_shapes[:, clustered])
    sampled_index = (sampled_shapes @ sampled_centers.mT).argmax(2)
    return Modules(module_index, (sampled_index == module_index).mean(0), similarity.max(1))


def _compute_shapes(smoothers: list[Smoother], expression: list[sp.csr_matrix]) -> tuple[np.ndarray, np.ndarray]:
    """Return unit vectors [samples, genes, segments] whose dot products are the weighted correlations of the trends.

    The segments of all lineages are concatenated. Their weights [samples, segments] are also returned.
    """
    means = []
    weights = []
    for smoother, values in zip(smoothers, expression, strict=True):
        n_samples = len(smoother.grid)
        bin_weights = smoother.bin_weights.reshape(n_samples, _N_SEGMENTS, 1, -1) + np.float32(1e-9)
        curves = smoother.fit_curves(values).reshape(n_samples, _N_SEGMENTS, -1, values.shape[1])
        means.append((bin_weights @ curves)[:, :, 0] / bin_weights.sum(3))
        weights.append(bin_weights.sum((2, 3)) / len(smoothers))
    segment_means = np.concatenate(means, 1).mT
    segment_weights = np.concatenate(weights, 1)
    centered = segment_means - segment_means @ segment_weights[..., None]
    return _normalize_rows(centered * np.sqrt(segment_weights)[:, None]), segment_weights


def _estimate_shape_noise(smoothers: list[Smoother], expression: list[sp.csr_matrix]) -> np.ndarray:
    """Return the fraction [genes] of each shape's variance that is expected from sampling noise."""
    noise_variance = 0.0
    means = []
    second_moments = []
    for smoother, values in zip(smoothers, expression, strict=True):
        (curves,) = smoother.fit_curves(values).astype(np.float64)
        (mean,), (variance,) = smoother.compute_moments(values)
        second_moment = smoother.bin_weights[0] @ curves**2
        residual_variance = variance - (second_moment - mean**2)
        noise_variance += residual_variance * smoother.null_explained_variance[0] / len(smoothers)
        means.append(mean)
        second_moments.append(second_moment)
    trend_variance = np.mean(second_moments, 0) - np.mean(means, 0) ** 2
    return np.where(trend_variance > 0, noise_variance / trend_variance.clip(min=1e-30), 1).clip(0, 1)


def _fit_centers(shapes: np.ndarray, noise_variance: np.ndarray, n_modules: int | None) -> np.ndarray:
    """Return the cluster centers [modules, segments] of `shapes` [genes, segments].

    Without `n_modules`, it is the partition with the highest silhouette of those that explain enough variance.
    """
    from scipy.cluster.hierarchy import fcluster, ward  # deferred: slow to import
    from scipy.cluster.vq import kmeans
    from scipy.spatial.distance import cdist

    if len(shapes) == 1:
        return shapes
    dendrogram = ward(shapes)

    def fit_partition(n_clusters: int) -> np.ndarray:
        labels = fcluster(dendrogram, n_clusters, "maxclust")
        return kmeans(shapes, np.stack([shapes[labels == label].mean(0) for label in np.unique(labels)]))[0]

    if n_modules is not None:
        return fit_partition(n_modules)
    max_residual = 1 - _MIN_EXPLAINED_FRACTION * (1 - noise_variance.mean())
    max_clusters = np.clip(len(shapes) // _MIN_MEAN_MODULE_SIZE, 2, MAX_AUTOMATIC_MODULES)
    candidates = []
    for n_clusters in range(1, max_clusters + 1):
        centers = fit_partition(n_clusters)
        distances = np.sort(cdist(shapes, centers), 1)
        if np.square(distances[:, 0]).mean() > max_residual:
            continue
        if len(centers) == 1:
            return centers
        silhouette = 1 - (distances[:, 0] / (distances[:, 1] + 1e-12)).mean()
        candidates.append((silhouette, centers))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else centers


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + np.float32(1e-20))
