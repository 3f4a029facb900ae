"""Counts with a known phase, and counts with topologies other than a cycle."""

import anndata as ad
import numpy as np

from pseudodiff._input.cell_cycle import MARKERS_BY_PEAK_PHASE


def sample_counts(log_fold_change, rng, depth):
    """Return negative binomial counts with a mean of about `depth`, given `log_fold_change` [cells, genes]."""
    n_cells, n_genes = log_fold_change.shape
    mean = depth * np.exp(log_fold_change + rng.normal(-0.5, 1, n_genes) + rng.normal(0, 0.35, (n_cells, 1)))
    return ad.AnnData(rng.poisson(mean * rng.gamma(6, 1 / 6, mean.shape)).astype(np.float32))


def compute_periodic_pulses(phase, peak_phase, rng):
    concentration = rng.uniform(0.5, 3, len(peak_phase))
    pulses = np.exp(concentration * (np.cos(2 * np.pi * (phase[:, None] - peak_phase)) - 1))
    return pulses * rng.uniform(0.8, 2.2, len(peak_phase))


def simulate_topology(topology, seed=0, n_cells=600, depth=2.0):
    """Simulate 200 genes. The first 100 follow `topology`, and `obs["phase"]` holds the position on it."""
    rng = np.random.default_rng(seed)
    phase = rng.random(n_cells)
    peak_phase = rng.random(100)
    signal = np.zeros((n_cells, 200))
    if topology == "nonuniform_loop":
        phase = (phase + 0.11 * np.sin(2 * np.pi * phase)) % 1
    if topology == "arrested_loop":
        phase[::3] = rng.normal(0.5, 0.01, len(phase[::3]))
    if topology in ("loop", "nonuniform_loop", "arrested_loop", "loop_and_cell_types", "open_loop"):
        signal[:, :100] = compute_periodic_pulses(phase * (0.85 if topology == "open_loop" else 1), peak_phase, rng)
    if topology in ("path", "tree"):
        signal[:, :100] = 2 * np.exp(-np.square((phase[:, None] - peak_phase) / 0.25))
    if topology == "tree":
        branch_effects = rng.normal(0, 2, (3, 200))[rng.integers(3, size=n_cells)]
        signal += (phase[:, None] - 0.4).clip(min=0) * branch_effects
    if topology in ("clusters", "loop_and_cell_types"):
        n_types = 6 if topology == "clusters" else 3
        signal[:, 100:] = rng.normal(0, 0.8, (n_types, 100))[rng.integers(n_types, size=n_cells)]
    if topology == "plane":
        signal += rng.uniform(-1, 1, (n_cells, 2)) @ rng.normal(0, 0.5, (2, 200))
    adata = sample_counts(signal, rng, depth)
    adata.obs["phase"] = phase
    return adata


def simulate_tissue(cycling_fraction, seed=0, n_cells=600, depth=1.0):
    """Simulate three cell types with mouse symbols. `obs["phase"]` is NaN in quiescent cells."""
    rng = np.random.default_rng(seed)
    markers = {name.capitalize(): phase for phase, names in MARKERS_BY_PEAK_PHASE.items() for name in names.split()}
    peak_phase = np.array(list(markers.values())) + rng.normal(0, 0.05, len(markers))
    phase = rng.random(n_cells)
    is_cycling = rng.random(n_cells) < cycling_fraction
    signal = rng.normal(0, 0.8, (3, 300))[rng.integers(3, size=n_cells)]
    signal[:, : len(markers)] *= 0.25
    signal[:, : len(markers)] += np.where(is_cycling[:, None], compute_periodic_pulses(phase, peak_phase, rng), -1)
    adata = sample_counts(signal, rng, depth)
    adata.var_names = [*markers, *adata.var_names[len(markers) :]]
    adata.obs["phase"] = np.where(is_cycling, phase, np.nan)
    return adata


def compute_phase_residuals(true_phase, phase, signs=(1, -1)):
    """Return the circular residuals, in cycles, after the best rotation and the best of the directions `signs`."""
    rotations = [np.exp(2j * np.pi * (np.asarray(phase) - sign * np.asarray(true_phase))) for sign in signs]
    best = max(rotations, key=lambda rotation: abs(rotation.mean()))
    return np.angle(best / best.mean()) / (2 * np.pi)
