"""Ground truth of simulated genes: the oracle posterior, and the self-intersections of the phase curve."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import norm

from pseudodiff._kinetics import RatePrior
from pseudodiff.simulation.single_gene import N_GRID_POINTS, GeneSimulation, simulate_genes

MIN_PSEUDOTIME_GAP = 0.3  # between the two curve segments of an intersection
MIN_LOOP_EXTENT = 4.0  # in noise standard deviations; a smaller loop cannot be distinguished from noise
MIN_INTERSECTION_CELLS = 5


class Intersection(NamedTuple):
    first_pseudotime: float
    second_pseudotime: float
    cell_mask: np.ndarray  # [cells] within one noise standard deviation of the intersection


def simulate_held_out_genes(n_genes: int, n_cells: int, seed: int) -> list[GeneSimulation]:
    """Simulate genes from the paper's prior. Each has NumPy arrays without the gene axis."""
    generator = torch.Generator().manual_seed(seed)
    batch = simulate_genes(RatePrior(), n_genes=n_genes, n_cells=n_cells, generator=generator)
    arrays = (tensor.numpy() for tensor in batch)
    return [GeneSimulation(*fields) for fields in zip(*arrays, strict=True)]


def _compute_midpoints(values: np.ndarray) -> np.ndarray:
    return (values[1:] + values[:-1]) / 2


def compute_oracle_posterior(gene: GeneSimulation) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean and variance [cells] of pseudotime, given the true curve, noise and cell density."""
    grid = _compute_midpoints(np.linspace(0, 1, N_GRID_POINTS))
    curve = _compute_midpoints(gene.curve)
    noise_sd = _compute_midpoints(gene.noise)
    values = gene.values[:, None].astype(float)
    z_scores = (values - curve) / noise_sd  # [cells, grid, 2]

    # Values are censored at 0.
    layer_log_likelihood = np.where(
        values > 0, -z_scores * z_scores / 2 - np.log(noise_sd), norm.logcdf(-curve / noise_sd)
    )
    log_likelihood = layer_log_likelihood.sum(-1)
    correlation = np.where((values > 0).all(-1), gene.correlation, 0)  # ignored for cells with a censored layer
    spliced_z = z_scores[..., 0]
    unspliced_z = z_scores[..., 1]
    log_likelihood += (unspliced_z**2 - (unspliced_z - correlation * spliced_z) ** 2 / (1 - correlation**2)) / 2

    posterior = gene.density * np.exp(log_likelihood - log_likelihood.max(1, keepdims=True))
    posterior /= posterior.sum(1, keepdims=True)
    mean = posterior @ grid
    return mean, posterior @ grid**2 - mean**2


def _find_intersecting_segments(curve: np.ndarray) -> np.ndarray:
    """Return the index pairs [pairs, 2] of intersecting segments of `curve` [grid, 2], `MIN_PSEUDOTIME_GAP` apart."""
    # For points as complex numbers, the cross product of a and b is the imaginary part of conj(a) * b.
    starts = curve[:-1] @ [1, 1j]
    directions = np.diff(curve, axis=0) @ [1, 1j]
    offsets = starts - starts[:, None]
    cross_products = (directions.conj()[:, None] * directions).imag
    with np.errstate(divide="ignore", invalid="ignore"):
        segment_fraction = (offsets.conj() * directions).imag / cross_products
    is_within_segment = (segment_fraction >= 0) & (segment_fraction < 1)
    min_index_gap = round(MIN_PSEUDOTIME_GAP * (N_GRID_POINTS - 1))
    return np.argwhere(np.triu(is_within_segment & is_within_segment.T, min_index_gap))


def find_self_intersection(gene: GeneSimulation) -> Intersection | None:
    """Return the self-intersection with the most cells, or None. Curve ends that meet at zero are not counted."""
    n_segments = N_GRID_POINTS - 1
    intersections = []
    for first_index, second_index in _find_intersecting_segments(gene.curve):
        point = gene.curve[first_index]
        noise_sd = gene.noise[first_index]
        cell_mask = np.linalg.norm((gene.values - point) / noise_sd, axis=1) < 1
        loop = slice(first_index, second_index)
        loop_extent = np.linalg.norm((gene.curve[loop] - point) / gene.noise[loop], axis=1).max()
        is_expressed = (point > 2 * noise_sd).all()
        if cell_mask.sum() >= MIN_INTERSECTION_CELLS and loop_extent >= MIN_LOOP_EXTENT and is_expressed:
            first_pseudotime = (first_index + 0.5) / n_segments
            second_pseudotime = (second_index + 0.5) / n_segments
            intersections.append(Intersection(first_pseudotime, second_pseudotime, cell_mask))
    return max(intersections, key=lambda intersection: intersection.cell_mask.sum(), default=None)
