"""Simulate the output of a pseudotime method, so that the lineage model does not depend on one joint checkpoint."""

import numpy as np

from pseudodiff.simulation.trees.ground_truth import GroundTruth

_N_ROOT_CELLS = 15
_N_WARP_SEGMENTS = 5


def simulate_pseudotime_estimate(
    truth: GroundTruth, coordinates: np.ndarray, neighbor_indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The true pseudotime [cells] with systematic errors. `neighbor_indices` has shape [cells, k]."""
    # Lineages advance at different speeds after they diverge.
    last_branch_time = np.where(truth.is_reachable, 0, truth.branch_time[truth.lineage]).max(1).clip(0, 1)
    lineage_speed_error = rng.normal(0, rng.uniform(0, 0.3), truth.n_lineages)
    speed_error = truth.is_reachable @ lineage_speed_error / truth.is_reachable.sum(1).clip(min=1)
    pseudotime = truth.pseudotime + speed_error * (truth.pseudotime - last_branch_time)

    # Pseudotime is identifiable only to the resolution of the expression state.
    for _ in range(2):
        pseudotime = pseudotime[neighbor_indices].mean(1)

    # Many methods are biased toward the distance from the root.
    connected_cells = np.flatnonzero(truth.is_connected)
    root_cells = connected_cells[np.argsort(truth.pseudotime[connected_cells])[:_N_ROOT_CELLS]]
    root_offsets = coordinates - coordinates[root_cells].mean(0)
    distance_weight = max(rng.uniform(-0.4, 0.7), 0)
    pseudotime = _scale_to_unit_interval(pseudotime)
    pseudotime = pseudotime + distance_weight * _scale_to_unit_interval(np.linalg.norm(root_offsets, axis=1))

    random_axes = rng.normal(size=(coordinates.shape[1], 4))
    smooth_error = np.tanh(root_offsets @ random_axes / np.linalg.norm(coordinates.std(0))).sum(1)
    pseudotime += np.exp(rng.uniform(-5, -2.2)) * smooth_error
    pseudotime += rng.normal(0, np.exp(rng.uniform(-5.5, -3.5)), len(pseudotime))

    # A random monotone, piecewise linear warp.
    knots = np.r_[0, np.exp(rng.normal(0, rng.uniform(0, 0.6), _N_WARP_SEGMENTS)).cumsum()]
    return np.interp(_scale_to_unit_interval(pseudotime), np.linspace(0, 1, len(knots)), knots / knots[-1])


def _scale_to_unit_interval(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / (np.ptp(values) + 1e-9)
