"""Pair features [nodes, nodes] from the pseudobulk expression of the nodes."""

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist

from pseudodiff._models.lineage.geometry import EPSILON, FeatureDict, compute_log_ratio
from pseudodiff._models.lineage.partition import Partition

_MAX_MARKER_GENES = 400


def compute_expression_profiles(partition: Partition) -> np.ndarray:
    """Log fold changes [nodes, genes] of the genes that vary most between nodes, shrunk by their sampling variance.

    Unlike principal components, pseudobulk counts retain the few markers of a small lineage, and are not biased for
    nodes with low sequencing depth.
    """
    weights = sp.csr_matrix(partition.membership.multiply(partition.normalized_weights))
    mean = (weights @ partition.subsample.expression).toarray()
    mean_square = (weights @ partition.subsample.squared_expression).toarray()
    overall_mean = mean.mean(0) + 1e-9

    # The variance of one more cell is added, because a gene may be undetected in a small node through sampling alone.
    inverse_size = np.asarray(weights.power(2).sum(1))
    within_variance = (mean_square - mean**2).clip(min=0)
    overall_variance = (mean_square.mean(0) - overall_mean**2).clip(min=0)
    sampling_variance = inverse_size * (within_variance + inverse_size * overall_variance)

    regularized_mean = mean + 0.3 * overall_mean + np.sqrt(np.median(sampling_variance, axis=0))
    log_fold_change = np.log(regularized_mean / overall_mean)
    noise_variance = sampling_variance / regularized_mean**2
    log_fold_change -= log_fold_change.mean(0)
    is_abundant = overall_mean >= np.median(overall_mean)
    log_fold_change -= np.median(log_fold_change[:, is_abundant], axis=1, keepdims=True)
    log_fold_change *= log_fold_change**2 / (log_fold_change**2 + 2 * noise_variance + EPSILON)
    log_fold_change *= (1 - noise_variance.mean(0) / (log_fold_change.var(0) + EPSILON)).clip(min=0.05)
    marker_indices = np.argsort(-log_fold_change.var(0))[:_MAX_MARKER_GENES]
    return 0.5 * log_fold_change[:, marker_indices]


def compute_marker_features(profiles: np.ndarray, root: int) -> FeatureDict:
    """Features of shared markers, from the `profiles` [nodes, genes].

    As in a phylogeny, descendants inherit the gains and losses of their ancestors, and relatives share rare markers.
    """
    return _compute_inheritance_features(profiles, root) | _compute_specificity_features(profiles)


def _compute_inheritance_features(profiles: np.ndarray, root: int) -> FeatureDict:
    """How much of the change from the root to `i` is also present in `j`."""
    features = {}
    for name, sign in {"gains": 1, "losses": -1}.items():
        change = (sign * (profiles - profiles[root])).clip(min=0) ** 2
        total = change.sum(1)
        shared = (total + total[:, None] - cdist(change, change, "cityblock")) / 2
        unshared = total[:, None] - shared
        features[f"inherited_{name}"] = 4 * (shared + EPSILON) / (total[:, None] + EPSILON) - 2
        features[f"unshared_{name}"] = compute_log_ratio(unshared + 0.01 * total.mean(), total.mean()) + 2
    return features


def _compute_specificity_features(profiles: np.ndarray) -> FeatureDict:
    """Scores of the genes that one node, or one pair of nodes, expresses more than all others."""
    n_nodes = len(profiles)
    top_nodes = np.argsort(-profiles, axis=0)[np.arange(3).clip(max=n_nodes - 1)]  # [3, genes]
    margins = np.diff(np.take_along_axis(profiles, top_nodes, 0), axis=0) ** 2  # [2, genes]
    node_score = np.bincount(top_nodes[0], margins[0], n_nodes)
    pair_score = np.bincount(top_nodes[0] * n_nodes + top_nodes[1], margins[1], n_nodes**2).reshape(n_nodes, n_nodes)
    mean_score = (node_score.sum() + pair_score.sum()) / n_nodes + EPSILON
    squared_distance = cdist(profiles, profiles, "sqeuclidean")
    return {
        "specific_markers": np.log(node_score[:, None] / mean_score + 0.05) + 1,
        "specific_marker_ratio": np.log(node_score[:, None] / (squared_distance + mean_score) + 0.005) + 3,
        "shared_markers": np.log1p(10 * pair_score / mean_score),
    }
