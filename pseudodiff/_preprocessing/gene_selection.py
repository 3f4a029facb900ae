"""Selection of expressed and highly variable genes. Counts are `CSRArrays` or SciPy CSR matrices [cells, genes]."""

from typing import Any

import numpy as np

from pseudodiff._preprocessing.sparse import broadcast_to_entries

MAX_GENES = 2000
MIN_DETECTED_CELLS = 3
MIN_DETECTED_FRACTION = 0.002
BASELINE_DISPERSION = 0.1  # the squared coefficient of variation of a constant gene, beyond sampling noise
N_OUTLIER_CELLS = 10  # residuals are clipped so that this many outliers add as much variance as sampling noise


def find_expressed_genes(*layers: Any) -> np.ndarray:
    """Return a mask [genes] of the genes that are detected in enough cells of at least one layer."""
    n_cells, n_genes = layers[0].shape
    n_detected = np.max([np.bincount(counts.indices, minlength=n_genes) for counts in layers], axis=0)
    return n_detected >= max(MIN_DETECTED_CELLS, MIN_DETECTED_FRACTION * n_cells)


def select_variable_genes(counts: Any, n_genes: int = MAX_GENES) -> np.ndarray:
    """Return the sorted indices of the `n_genes` columns of `counts` with the largest excess variance."""
    return np.sort(np.argsort(-compute_excess_variance(counts), kind="stable")[:n_genes])


def compute_excess_variance(counts: Any) -> np.ndarray:
    """Return the excess variance [genes].

    It is the variance of the Pearson residuals minus the sampling noise, divided by the variance of a constant gene.
    """
    n_cells, n_genes = counts.shape
    cell_totals = np.bincount(broadcast_to_entries(counts, np.arange(n_cells)), counts.data, n_cells)
    gene_totals = np.bincount(counts.indices, counts.data, n_genes)
    null_variance = _estimate_reads_per_molecule(counts, gene_totals) + BASELINE_DISPERSION * gene_totals / n_cells
    expected = broadcast_to_entries(counts, cell_totals / cell_totals.sum()) * gene_totals[counts.indices]
    max_squared_residual = null_variance * n_cells / N_OUTLIER_CELLS
    squared_residuals = np.minimum((counts.data - expected) ** 2 / expected, max_squared_residual[counts.indices])
    # The squared residual of a zero is its expected count, and the expected counts of a gene sum to its total.
    dispersion = (np.bincount(counts.indices, squared_residuals - expected, n_genes) + gene_totals) / n_cells
    noise_variance = min(null_variance.min(), np.median(dispersion))  # smoothed values are less noisy than counts
    return (dispersion - noise_variance) / null_variance


def _estimate_reads_per_molecule(counts: Any, gene_totals: np.ndarray) -> float:
    """Return the median gene's sampling variance over its mean: about 1 for UMIs, and far more for amplified reads."""
    n_cells, n_genes = counts.shape
    detection_rate = np.bincount(counts.indices, minlength=n_genes) / n_cells
    is_informative = (detection_rate > 0.1) & (detection_rate < 0.9)
    if is_informative.sum() < 20:
        return 1.0
    n_molecules = -np.log1p(-detection_rate[is_informative]) * n_cells  # under Poisson sampling
    return max(1.0, float(np.median(gene_totals[is_informative] / n_molecules)) / 1.5)
