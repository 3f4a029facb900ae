"""States (clusters of cells with similar pseudotime and fates), and pseudobulk expression by replicate and state."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from pseudodiff._stats.depth import estimate_count_units

_CELLS_PER_STATE = 20
_MIN_STATES = 4
_MAX_STATES = 64
_FATE_SCALE = 0.5  # makes the distance between two terminal states about 2/3 of the pseudotime range
_BANDWIDTH_NEIGHBORS = 4  # states within the kernel bandwidth of a gradient estimate


@dataclass(frozen=True)
class States:
    """A partition of the cells by pseudotime and fate probabilities."""

    state_index: np.ndarray  # [cells]
    centroids: np.ndarray  # [states, 1 + fates] pseudotime, then the scaled fate probabilities
    weights: np.ndarray  # [states] mean cell weight
    pseudotime_range: tuple[float, float]  # minimum and maximum over cells

    @property
    def pseudotime(self) -> np.ndarray:
        return self.centroids[:, 0]

    def average_by_state(self, values: np.ndarray) -> np.ndarray:
        """State means [states, columns] of `values` [cells, columns]."""
        return _average_by_group(self.state_index, values)


@dataclass(frozen=True)
class Pseudobulk:
    """Sufficient statistics of each replicate's cells in each state."""

    n_cells: np.ndarray  # [replicates, states]
    sums: np.ndarray  # [replicates, states, genes] float32
    sums_of_squares: np.ndarray  # [replicates, states, genes] float32, centered within replicate and state
    pseudotime_sums: np.ndarray  # [replicates, states, samples]
    unit_sums: np.ndarray  # [replicates, states] sum over cells of the normalized value of one count

    def __getitem__(self, rows: np.ndarray) -> Pseudobulk:
        return Pseudobulk(**{name: values[rows] for name, values in vars(self).items()})


def cluster_states(pseudotime: np.ndarray, fates: np.ndarray, cell_weights: np.ndarray) -> States:
    """Principal direction divisive partitioning of `pseudotime` [cells] and `fates` [cells, fates].

    Each step bisects the cluster with the largest inertia along its first principal component.
    """
    points = np.c_[pseudotime, _FATE_SCALE * fates]
    n_states = np.clip(len(points) // _CELLS_PER_STATE, _MIN_STATES, _MAX_STATES)
    state_index = np.zeros(len(points), np.int64)
    inertia = [_compute_inertia(points)]
    for new_state in range(1, n_states):
        parent_state = int(np.argmax(inertia))
        if inertia[parent_state] < 1e-9:
            break
        cell_indices = np.flatnonzero(state_index == parent_state)
        centered = points[cell_indices] - points[cell_indices].mean(0)
        principal_axis = np.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]
        in_new_state = centered @ principal_axis > 0
        state_index[cell_indices[in_new_state]] = new_state
        inertia[parent_state] = _compute_inertia(centered[~in_new_state])
        inertia.append(_compute_inertia(centered[in_new_state]))
    return States(
        state_index=state_index,
        centroids=_average_by_group(state_index, points),
        weights=_average_by_group(state_index, cell_weights[:, None])[:, 0],
        pseudotime_range=(pseudotime.min(), pseudotime.max()),
    )


def aggregate_pseudobulk(
    expression: sp.csr_matrix, pseudotime_samples: np.ndarray, replicate_index: np.ndarray, states: States
) -> Pseudobulk:
    """Sum `expression` [cells, genes] and `pseudotime_samples` [cells, samples] by replicate and state."""
    n_replicates = replicate_index.max() + 1
    n_states = len(states.pseudotime)
    n_cells = np.empty((n_replicates, n_states))
    unit_sums = np.empty_like(n_cells)
    pseudotime_sums = np.empty((n_replicates, n_states, pseudotime_samples.shape[1]))
    sums = np.empty((n_replicates, n_states, expression.shape[1]), np.float32)
    sums_of_squares = np.empty_like(sums)
    for replicate in range(n_replicates):
        cell_indices = np.flatnonzero(replicate_index == replicate)
        indicator = _build_indicator_matrix(states.state_index[cell_indices], n_states)
        n_cells[replicate] = indicator.getnnz(axis=1)
        pseudotime_sums[replicate] = indicator @ pseudotime_samples[cell_indices]
        values = expression[cell_indices]  # a copy, so it can be squared in place
        unit_sums[replicate] = indicator @ estimate_count_units(values)
        sums[replicate] = (indicator @ values).toarray()
        values.data **= 2
        centering_term = sums[replicate] ** 2 / np.maximum(n_cells[replicate, :, None], 1)
        sums_of_squares[replicate] = (indicator @ values).toarray() - centering_term
    np.maximum(sums_of_squares, 0, out=sums_of_squares)
    return Pseudobulk(n_cells, sums, sums_of_squares, pseudotime_sums, unit_sums)


def estimate_gradients(centroids: np.ndarray, n_cells: np.ndarray, mean_expression: np.ndarray) -> np.ndarray:
    """Gradient [states, 1 + fates, genes] of `mean_expression` [states, genes], by local linear regression."""
    offsets = centroids - centroids[:, None]  # [states, other states, 1 + fates]
    squared_distance = np.square(offsets).sum(2)
    neighbor_rank = min(_BANDWIDTH_NEIGHBORS, len(centroids) - 1)
    squared_bandwidth = np.sort(squared_distance)[:, neighbor_rank, None] + 1e-4
    kernel = n_cells * np.exp(-0.5 * squared_distance / squared_bandwidth)
    kernel /= kernel.sum(1, keepdims=True)
    offsets -= np.einsum("so,sod->sd", kernel, offsets)[:, None]
    weighted_offsets = (kernel[..., None] * offsets).transpose(0, 2, 1)
    # Shrinks the gradient to 0 along coordinates that are constant in the neighborhood.
    ridge = 0.02 * squared_bandwidth[..., None] * np.eye(centroids.shape[1])
    gradient_operator = np.linalg.solve(weighted_offsets @ offsets + ridge, weighted_offsets)
    return gradient_operator.astype(np.float32) @ mean_expression.astype(np.float32)


def _compute_inertia(points: np.ndarray) -> float:
    """Sum of squared distances of `points` [points, dimensions] from their centroid."""
    return points.var(0).sum() * len(points)


def _build_indicator_matrix(group_index: np.ndarray, n_groups: int) -> sp.csr_matrix:
    """One-hot matrix [groups, cells] of `group_index` [cells]."""
    n_cells = len(group_index)
    return sp.csr_matrix((np.ones(n_cells, np.float32), (group_index, np.arange(n_cells))), (n_groups, n_cells))


def _average_by_group(group_index: np.ndarray, values: np.ndarray) -> np.ndarray:
    indicator = _build_indicator_matrix(group_index, group_index.max() + 1)
    return indicator @ values / np.bincount(group_index)[:, None]
