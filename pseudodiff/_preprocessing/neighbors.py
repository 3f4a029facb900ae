"""Euclidean nearest-neighbor search. scikit-learn is 5 times slower at 40,000 cells, and pynndescent must compile."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pseudodiff._progress import create_progress_bar

MAX_CANDIDATES = 6000  # the search is exact for up to this many points
MAX_LEAF_SIZE = 200
QUERY_CHUNK_SIZE = 4096


class Neighbors(NamedTuple):
    indices: np.ndarray  # [points, k] int64, nearest first
    distances: np.ndarray  # [points, k] float32


def compute_squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Return the squared distances [datasets, m, n] between `a` [datasets, m, dims] and `b` [datasets, n, dims]."""
    squared_norms = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :]
    return squared_norms.baddbmm_(a, b.mT, alpha=-2).clamp_(min=0)


def find_nearest_neighbors(points: np.ndarray, k: int, *, include_self: bool = True) -> Neighbors:
    """Find the `k` nearest neighbors of each row of `points` [points, dims], or all if there are fewer.

    With `include_self`, each point is its own first neighbor. The points of each leaf of a PCA tree are compared
    with about `MAX_CANDIDATES` points from the nearest leaves.
    """
    n_skipped = 0 if include_self else 1
    n_found = min(k + n_skipped, len(points))
    centered = torch.from_numpy(np.asarray(points - points.mean(0), np.float32))
    leaves = _partition_into_leaves(centered, torch.arange(len(centered)))
    leaf_centers = torch.stack([centered[leaf].mean(0) for leaf in leaves])
    n_candidates = max(MAX_CANDIDATES, 4 * n_found)
    n_searched_leaves = min(math.ceil(n_candidates / min(map(len, leaves))), len(leaves))

    indices = np.empty((len(points), n_found), np.int64)
    distances = np.empty((len(points), n_found), np.float32)
    for leaf_index, leaf in enumerate(create_progress_bar(leaves, desc="Neighbors", unit="leaf")):
        center = leaf_centers[leaf_index]
        leaf_distances = (leaf_centers - center).square().sum(1)
        leaf_distances[leaf_index] = -1  # sorts the leaf first, so that each query meets itself on the diagonal
        searched_leaves = leaf_distances.topk(n_searched_leaves, largest=False).indices
        candidates = torch.cat([leaves[index] for index in searched_leaves.tolist()])
        queries = centered[leaf] - center
        targets = centered[candidates] - center
        scores = _compute_ranking_scores(queries, targets).fill_diagonal_(-torch.inf)
        nearest_targets = scores.topk(n_found, largest=False).indices
        indices[leaf.numpy()] = candidates[nearest_targets].numpy()
        distances[leaf.numpy()] = (targets[nearest_targets] - queries[:, None]).norm(dim=-1).numpy()
    return Neighbors(indices[:, n_skipped:], distances[:, n_skipped:])


def find_nearest_index(queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the index [queries] of the row of `targets` [targets, dims] that is nearest to each of `queries`."""
    center = targets.mean(0)
    centered_queries = torch.from_numpy(np.asarray(queries - center, np.float32))
    centered_targets = torch.from_numpy(np.asarray(targets - center, np.float32))
    chunks = centered_queries.split(QUERY_CHUNK_SIZE)
    return np.concatenate([_compute_ranking_scores(chunk, centered_targets).numpy().argmin(1) for chunk in chunks])


def order_by_locality(points: np.ndarray) -> np.ndarray:
    """Return a permutation of `points` [points, dims] in which nearby points mostly have nearby indices."""
    return torch.cat(_partition_into_leaves(torch.from_numpy(points), torch.arange(len(points)))).numpy()


def _compute_ranking_scores(queries: Tensor, targets: Tensor) -> Tensor:
    """Return the squared distances [queries, targets] minus each query's squared norm, which does not affect ranks."""
    return torch.addmm(targets.square().sum(1), queries, targets.T, alpha=-2)


def _partition_into_leaves(points: Tensor, indices: Tensor) -> list[Tensor]:
    """Return the leaves of a PCA tree, which splits `indices` recursively at the median of the first component."""
    if len(indices) <= MAX_LEAF_SIZE:
        return [indices]
    node_points = points[indices]
    stride = 1 + len(node_points) // 2000
    covariance = node_points[::stride].T.cov().reshape(node_points.shape[1], -1)
    principal_axis = torch.linalg.eigh(covariance).eigenvectors[:, -1]
    halves = indices[(node_points @ principal_axis).argsort()].chunk(2)
    return [leaf for half in halves for leaf in _partition_into_leaves(points, half)]
