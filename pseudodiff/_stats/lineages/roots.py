"""Find the groups that a run's root cells specify, and divide the groups among disconnected roots."""

import numpy as np
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial.distance import cdist

from pseudodiff._models.lineage.partition import Partition


def find_named_roots(group_index: np.ndarray, is_root_cell: np.ndarray) -> np.ndarray:
    """[groups] bool: the groups whose union is exactly the root cells, if there are such groups.

    Cells with a `group_index` [cells] of -1 are ignored.
    """
    is_labeled = group_index >= 0
    labeled_groups = group_index[is_labeled]
    root_fraction = np.bincount(labeled_groups, is_root_cell[is_labeled]) / np.bincount(labeled_groups)
    return (root_fraction == 1) & np.isin(root_fraction, [0, 1]).all()


def find_root_groups(
    partition: Partition, group_index: np.ndarray, is_root_cell: np.ndarray, is_connected: np.ndarray
) -> np.ndarray:
    """[groups] bool: the earliest group of each connected set of groups that are rich in root cells.

    `group_index` and `is_root_cell` [cells] cover all cells, and not only those of the subsample.
    """
    root_counts = np.bincount(group_index, is_root_cell)
    is_rich = (root_counts > np.bincount(group_index) / 2) | (root_counts >= max(root_counts.max() / 2, 1))
    if not is_rich.any():
        return is_rich
    candidates = np.flatnonzero(is_rich)
    candidates = candidates[np.argsort(partition.node_pseudotime[candidates])]
    _, component = connected_components(is_connected[np.ix_(candidates, candidates)])
    _, first_indices = np.unique(component, return_index=True)
    return np.isin(np.arange(len(root_counts)), candidates[first_indices])


def split_by_root(partition: Partition, is_root: np.ndarray, is_connected: np.ndarray) -> list[np.ndarray]:
    """Masks [groups] that partition the groups into sets that share no lineage, from the largest to the smallest.

    Each connected component with a root and another group starts a set. Other components join the nearest one.
    """
    n_components, component = connected_components(is_connected, directed=False)
    seed_components = np.intersect1d(component[is_root], component[~is_root])
    if len(seed_components) < 2:
        return [np.ones(len(is_root), bool)]
    cost = np.full((n_components, n_components), np.inf)
    squared_distance = cdist(partition.centroids, partition.centroids, "sqeuclidean")
    np.minimum.at(cost, (component[:, None], component), squared_distance + 1e-6)
    *_, nearest_seed = dijkstra(cost, indices=seed_components, min_only=True, return_predecessors=True)
    masks = [nearest_seed[component] == seed for seed in seed_components]
    return sorted(masks, key=lambda mask: -partition.node_sizes[mask].sum())
