"""The inputs of the lineage network: features of each node of a partition, and of each ordered pair of nodes.

All are invariant to the scale, the rotation and the dimension of the coordinates. In a pair feature, the row is node
`i` and the column is node `j`. The order of the features is part of the checkpoint format.
"""

from typing import NamedTuple

import numpy as np

from pseudodiff._models.lineage.geometry import (
    EPSILON,
    FeatureDict,
    compute_centroid_features,
    compute_connectivity_features,
    compute_orientation_features,
)
from pseudodiff._models.lineage.markers import compute_expression_profiles, compute_marker_features
from pseudodiff._models.lineage.partition import Partition

N_NODE_FEATURES = 19
N_PAIR_FEATURES = 56
_MAX_ABSOLUTE_VALUE = 5


class TreeFeatures(NamedTuple):
    nodes: np.ndarray  # [nodes, N_NODE_FEATURES]
    pairs: np.ndarray  # [nodes, nodes, N_PAIR_FEATURES]
    root: int


def extract_tree_features(partition: Partition, *, is_clustering: bool) -> TreeFeatures:
    """The network's inputs. `is_clustering` is true if the nodes are k-means clusters, false for labeled groups."""
    profiles = compute_expression_profiles(partition)
    pair_features = _compute_pseudotime_features(partition)
    pair_features |= compute_orientation_features(partition)
    pair_features |= compute_connectivity_features(partition)
    pair_features |= compute_marker_features(profiles, partition.root)
    spaces = {"embedding": partition.centroids, "whitened": _whiten_centroids(partition), "expression": profiles}
    for space, centroids in spaces.items():
        for name, values in compute_centroid_features(centroids, partition).items():
            pair_features[f"{space}_{name}"] = values

    node_features = _compute_node_features(partition)
    node_features |= _compute_successor_features(pair_features, partition)
    node_features["is_cluster"] = np.array(is_clustering)
    return TreeFeatures(_stack_features(node_features), _stack_features(pair_features), partition.root)


def _stack_features(features: FeatureDict) -> np.ndarray:
    stacked = np.stack(np.broadcast_arrays(*features.values()), -1)
    return stacked.clip(-_MAX_ABSOLUTE_VALUE, _MAX_ABSOLUTE_VALUE).astype(np.float32)


def _whiten_centroids(partition: Partition) -> np.ndarray:
    """[nodes, dims] in units of the within-node variation, which suppresses factors such as the cell cycle."""
    covariance = partition.residuals.T @ partition.residuals / len(partition.node_index)
    variances, axes = np.linalg.eigh(covariance)
    return partition.centroids @ axes / np.sqrt(variances + 0.5 * variances.mean() + EPSILON**2)


def _compute_node_features(partition: Partition) -> FeatureDict:
    subsample = partition.subsample
    pseudotime = partition.node_pseudotime
    n_nodes = len(pseudotime)
    radius = np.sqrt(partition.average_by_node(np.square(partition.residuals).sum(1)))
    displacement = partition.average_at_end(subsample.coordinates) - partition.average_at_start(subsample.coordinates)
    duration = partition.average_at_end(partition.pseudotime) - partition.average_at_start(partition.pseudotime)
    return {
        "pseudotime": 4 * pseudotime - 2,
        "pseudotime_rank": 2 * pseudotime.argsort().argsort() / n_nodes - 1,
        "duration": 10 * duration,
        "is_root": 2.0 * (np.arange(n_nodes) == partition.root),
        "size": np.log(partition.node_sizes / 30),
        "relative_size": np.log(partition.node_sizes / partition.node_sizes.mean()),
        "radius": 2 * np.log(radius + 0.2),
        "length": np.log(np.linalg.norm(displacement, axis=1) + 0.2),
        "neighbor_radius": 3 * partition.average_by_node(np.log(subsample.neighbor_radius)),
        "cell_weight": partition.average_by_node(np.log(subsample.weights)),
        "n_nodes": np.log(n_nodes / 10),
    }


def _compute_successor_features(pair_features: FeatureDict, partition: Partition) -> FeatureDict:
    """How well the best later node continues each node. A terminal node has no good successor."""
    is_later = partition.node_pseudotime > partition.node_pseudotime[:, None]

    def minimize_over_successors(values: np.ndarray, upper_bound: float) -> np.ndarray:
        return np.where(is_later, values, upper_bound).min(1).clip(max=upper_bound)

    return {
        "prominence": minimize_over_successors(pair_features["bottleneck_depth"], 2.5),
        "successor_distance": minimize_over_successors(pair_features["embedding_nearest_ratio"].T, 3),
        "path_excess": minimize_over_successors(pair_features["embedding_path_excess"], 2.5),
        "expression_path_excess": minimize_over_successors(pair_features["expression_path_excess"], 2.5),
        "reversal": minimize_over_successors(-pair_features["embedding_root_projection"], 2),
        "expression_reversal": minimize_over_successors(-pair_features["expression_root_projection"], 2),
        "successor_connectivity": np.sqrt((is_later * pair_features["end_connectivity"] ** 2).sum(1)),
    }


def _compute_pseudotime_features(partition: Partition) -> FeatureDict:
    pseudotime = partition.node_pseudotime
    start = partition.average_at_start(partition.pseudotime)
    end = partition.average_at_end(partition.pseudotime)
    duration = end - start
    difference = pseudotime - pseudotime[:, None]
    return {
        "pseudotime_difference": 4 * difference,
        "is_later": np.tanh(2 * difference / (duration + duration[:, None] + 0.02)),
        "pseudotime_gap": np.arcsinh(10 * (start - end[:, None])),
        "is_diagonal": 2 * np.eye(len(pseudotime)),
    }
