"""Find a closed loop of cells without prior information, and test it against paths, trees and clusters."""

from itertools import combinations

import numpy as np
from scipy.special import betainc, gammaincc

from pseudodiff._preprocessing.graph import build_knn_graph, normalize_rows
from pseudodiff._stats.cycles.curve import (
    HARMONIC_COUNTS,
    ClosedCurve,
    compute_angle,
    initialize_curve,
    refine_curve,
    run_em,
)

MIN_CYCLE_SUPPORT = 0.5
MAX_SEARCH_CELLS = 800
MAX_SCREEN_CELLS = 2000
MIN_INITIAL_SUPPORT = 0.2  # below it, `screen_for_loop` skips expectation maximization
N_SEARCH_COMPONENTS = 4
N_DIFFUSION_STEPS = 40
# Radii are relative to the curve, in the plane of its first harmonic.
HOLE_RADIUS = 0.5
RING_HALF_WIDTH = 0.25
MAX_HOLE_DENSITY = 0.5  # relative to the ring
MIN_ARC_DENSITY = 0.05  # relative to the median arc
OUTLIER_DENSITY = 0.1  # relative to an arc of at most `CELLS_PER_ARC` cells; outliers can explain fewer
CELLS_PER_ARC = 12
ARC_COUNT_RANGE = (10, 40)


def fit_loop(coordinates: np.ndarray, rng: np.random.Generator) -> tuple[ClosedCurve, float]:
    """Return the closed curve through the principal components `coordinates` [cells, dims], and its cycle support."""
    sample = coordinates[rng.permutation(len(coordinates))[:MAX_SEARCH_CELLS]]
    n_harmonics = HARMONIC_COUNTS[0]
    candidates = []
    for phase in _propose_phases(sample):
        curve, criterion = run_em(sample, initialize_curve(sample, phase, n_harmonics), n_harmonics)
        # A loop takes precedence over a curve that explains more variance, such as one through cell types.
        candidates.append((compute_loop_support(sample, curve) < MIN_CYCLE_SUPPORT, criterion, curve))
    *_, curve = min(candidates, key=lambda candidate: candidate[:2])
    curve = refine_curve(coordinates, curve)
    return curve, compute_loop_support(coordinates, curve)


def screen_for_loop(coordinates: np.ndarray) -> float:
    """Return the cycle support of a loop in the first two of the principal components `coordinates` [cells, dims].

    It fits one curve to a subsample, so it is faster and less sensitive than `fit_loop`.
    """
    sample = coordinates[np.random.default_rng(0).permutation(len(coordinates))[:MAX_SCREEN_CELLS]]
    phase = compute_angle(*np.linalg.qr(sample[:, :2] - sample[:, :2].mean(0)).Q.T)
    curve = initialize_curve(sample, phase, HARMONIC_COUNTS[1])
    if compute_loop_support(sample, curve) < MIN_INITIAL_SUPPORT:
        return 0.0
    return compute_loop_support(sample, refine_curve(sample, curve))


def compute_loop_support(coordinates: np.ndarray, curve: ClosedCurve) -> float:
    """Return the probability that `curve` encloses a region of low cell density, and that it crosses no gap."""
    phase = curve.project(coordinates)
    to_plane = np.linalg.pinv(curve.coefficients[1:3])  # [dims, 2]
    cell_radius = np.linalg.norm((coordinates - curve.coefficients[0]) @ to_plane, axis=1)
    curve_radius = np.linalg.norm((curve.evaluate(phase) - curve.coefficients[0]) @ to_plane, axis=1)
    return _compute_hole_probability(cell_radius / curve_radius.clip(min=1)) * _compute_closure_probability(phase)


def _compute_hole_probability(radius: np.ndarray) -> float:
    """Return the posterior probability that the density at the center is below `MAX_HOLE_DENSITY`."""
    n_hole_cells = (radius < HOLE_RADIUS).sum()
    n_ring_cells = (np.abs(radius - 1) < RING_HALF_WIDTH).sum()
    max_odds = MAX_HOLE_DENSITY * HOLE_RADIUS**2 / (4 * RING_HALF_WIDTH)  # times the ratio of the areas
    return float(betainc(n_hole_cells + 1, n_ring_cells + 1, max_odds / (1 + max_odds)))


def _compute_closure_probability(phase: np.ndarray) -> float:
    """Return the posterior probability that the density of the sparsest arc exceeds that of a gap."""
    n_arcs = int(np.clip(len(phase) // CELLS_PER_ARC, *ARC_COUNT_RANGE))
    starts = np.sort(phase)
    ends = np.searchsorted(np.concatenate([starts, starts + 1]), starts + 1 / n_arcs, side="right")
    min_count = (ends - np.searchsorted(starts, starts, side="right")).min()
    # The mean would be inflated by a stage in which cells accumulate. The median is 0 for separate clusters.
    median_count = np.median(np.histogram(phase, n_arcs, (0, 1))[0])
    outlier_count = OUTLIER_DENSITY * min(len(phase) / n_arcs, CELLS_PER_ARC)
    return float(gammaincc(min_count + 0.5, max(MIN_ARC_DENSITY * median_count, outlier_count)))


def _propose_phases(coordinates: np.ndarray) -> list[np.ndarray]:
    """Return initial phases [cells]: the angles in pairs of principal components and of diffusion components."""
    components = coordinates[:, :N_SEARCH_COMPONENTS] - coordinates[:, :N_SEARCH_COMPONENTS].mean(0)
    transitions = normalize_rows(build_knn_graph(coordinates))
    diffused = components
    for _ in range(N_DIFFUSION_STEPS):
        diffused = transitions @ diffused
    diffusion_components = np.linalg.svd(diffused - diffused.mean(0), full_matrices=False).U[:, :2]
    planes = [tuple(diffusion_components.T), *combinations(np.linalg.qr(components).Q.T, 2)]
    return [compute_angle(*plane) for plane in planes]
