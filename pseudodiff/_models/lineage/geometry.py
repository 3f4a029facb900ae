"""Pair features [nodes, nodes] from the coordinates and the neighbor graph. The row is node `i`, the column `j`."""

import numpy as np
from scipy.sparse.csgraph import floyd_warshall
from scipy.spatial.distance import cdist

from pseudodiff._models.lineage.partition import Partition

FeatureDict = dict[str, np.ndarray]

EPSILON = 1e-3
_MASKED_DISTANCE = 1e6
_MIN_CONNECTIVITY = 0.02  # summed over both directions, for two nodes to be adjacent


def compute_log_ratio(numerator: np.ndarray, denominator: np.ndarray | float) -> np.ndarray:
    return np.log((numerator + EPSILON) / (denominator + EPSILON))


def compute_centroid_features(centroids: np.ndarray, partition: Partition) -> FeatureDict:
    """Features of the `centroids` [nodes, dims].

    A parent is close to its child, lies on the path from the root to it, and has no other node in between.
    """
    root = partition.root
    distance = cdist(centroids, centroids)
    diagonal_mask = np.where(np.eye(len(centroids)), np.inf, 0)
    predecessor_mask = np.where(partition.node_pseudotime[:, None] < partition.node_pseudotime, 0, np.inf)
    nearest_distance = np.minimum((distance + diagonal_mask).min(0), distance.max(0))
    step_length = np.minimum((distance + predecessor_mask).min(0), distance.max(0))  # from the nearest earlier node

    root_offsets = centroids - centroids[root]
    inner_products = root_offsets @ root_offsets.T
    root_distance = distance[root] + 0.1 * np.median(step_length) + EPSILON

    # The cost of the cheapest two-edge path from i to j whose middle node precedes j.
    edge_cost = distance**2 + diagonal_mask
    two_edge_cost = np.array([(row[:, None] + edge_cost + predecessor_mask).min(0) for row in edge_cost])
    # With squared distances as costs, shortest paths follow the manifold.
    path_cost = floyd_warshall(distance**2 + EPSILON)
    path_excess = path_cost[root, :, None] + path_cost - path_cost[root]
    return {
        "distance": np.log(distance + 0.2) - 1,
        "mean_distance_ratio": compute_log_ratio(distance, distance.mean()),
        "median_step_ratio": compute_log_ratio(distance, np.median(step_length)),
        "step_ratio": 2 * compute_log_ratio(distance, step_length),
        "nearest_ratio": compute_log_ratio(distance, nearest_distance),
        "two_edge_ratio": compute_log_ratio(two_edge_cost, distance**2).clip(max=2),
        "root_projection": np.arcsinh(3 * (inner_products / root_distance[:, None] ** 2 - 1)),
        "root_cosine": 2 * inner_products / root_distance / root_distance[:, None] - 1,
        "path_excess": np.arcsinh(10 * path_excess / (path_cost[root].max() + EPSILON)),
        "shortest_path_ratio": compute_log_ratio(path_cost, distance**2),
    }


def compute_orientation_features(partition: Partition) -> FeatureDict:
    """The distribution of the cells of `i` along the axis to `j`, and the position of the start of `j`."""
    node_index = partition.node_index
    centroids = partition.centroids
    coordinates = partition.subsample.coordinates
    distance = cdist(centroids, centroids) + EPSILON

    # [cells, nodes]: each cell's residual, projected on the unit vector from its centroid to each other centroid.
    products = partition.residuals @ centroids.T
    projection = (products - products[np.arange(len(node_index)), node_index, None]) / distance[node_index]
    projection_sd = np.sqrt(partition.average_by_node(projection**2)) + EPSILON
    start_projection = partition.average_at_start(projection) / projection_sd
    end_projection = partition.average_at_end(projection) / projection_sd

    start_centroids = partition.average_at_start(coordinates)
    end_centroids = partition.average_at_end(coordinates)
    is_earlier = partition.node_pseudotime < partition.node_pseudotime[node_index, None]
    cell_distance = cdist(coordinates, centroids) + np.where(is_earlier, 0, _MASKED_DISTANCE)
    is_nearest_predecessor = (cell_distance == cell_distance.min(1, keepdims=True)) & (cell_distance < _MASKED_DISTANCE)
    return {
        "projection_sd": compute_log_ratio(projection_sd, distance).clip(min=-4) + 2,
        "separation": np.log(distance / (projection_sd + projection_sd.T) + 0.3),
        "skewness": np.arcsinh(partition.average_by_node(projection**2 * projection) / projection_sd**3),
        "tail_fraction": 3 * np.sqrt(partition.average_by_node(projection > 0.35 * distance[node_index])),
        "drift": end_projection - start_projection,
        "end_to_start": 2 * compute_log_ratio(cdist(end_centroids, start_centroids), distance),
        "centroid_to_start": 3 * compute_log_ratio(cdist(centroids, start_centroids), distance),
        "nearest_predecessor": 2 * partition.average_by_node(is_nearest_predecessor),
        "start_nearest_predecessor": 2 * partition.average_at_start(is_nearest_predecessor),
    }


def compute_connectivity_features(partition: Partition) -> FeatureDict:
    """The fraction of the neighbors of `i` that lie in `j`, and the bottleneck of the paths between the two.

    The bottleneck is the lowest pseudotime on a path of adjacent nodes, maximized over paths; -1 if there is no path.
    """
    connectivity = partition.average_by_node(partition.neighbor_fractions)
    pseudotime = partition.node_pseudotime
    min_pseudotime = np.minimum.outer(pseudotime, pseudotime)
    bottleneck = np.where(connectivity + connectivity.T > _MIN_CONNECTIVITY, min_pseudotime, -1)
    for intermediate in range(len(pseudotime)):
        bottleneck = np.maximum(bottleneck, np.minimum.outer(bottleneck[intermediate], bottleneck[intermediate]))
    return {
        "connectivity": 3 * np.sqrt(connectivity),
        "log_connectivity": np.log1p(200 * connectivity) / 2,
        "start_connectivity": 3 * np.sqrt(partition.average_at_start(partition.neighbor_fractions)),
        "end_connectivity": 3 * np.sqrt(partition.average_at_end(partition.neighbor_fractions)),
        "is_connected": 1.0 * (bottleneck > -1),
        "bottleneck_depth": np.arcsinh(10 * (min_pseudotime - bottleneck.clip(min=0))),
    }
