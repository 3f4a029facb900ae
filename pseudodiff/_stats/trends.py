"""Smooth expression along pseudotime, separately for each posterior sample."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from pseudodiff._errors import InputError
from pseudodiff._preprocessing.subsampling import subsample_uniform
from pseudodiff._stats.intervals import draw_bootstrap_weights
from pseudodiff._stats.products import multiply_sparse_sparse

N_BINS = 48
MIN_CELLS = 10
MAX_POSTERIOR_SAMPLES = 100
MAX_SUBSAMPLE_CELLS = 10_000  # for estimates that more cells would not noticeably change
_MIN_RELATIVE_VARIANCE = 1e-6  # a gene whose variance / mean**2 is lower is treated as constant


@dataclass(frozen=True)
class Smoother:
    """A Whittaker smoother: a penalized least-squares fit to expression in pseudotime bins.

    The fit is linear in the expression, so all genes share these operators.
    """

    grid: np.ndarray  # [samples, bins] pseudotime at the bin centers
    bin_weights: np.ndarray  # [samples, bins], rows sum to 1
    cell_weights: np.ndarray  # [samples, cells], rows sum to 1
    binning: sp.csr_matrix  # [samples * bins, cells] weighted sum of the cells in each bin
    inverse_normal_matrix: np.ndarray  # [samples, bins, bins] inverse of diag(bin_weights) + penalty

    @property
    def null_explained_variance(self) -> np.ndarray:
        """The expected fraction of variance [samples] that the fit explains in pure noise.

        It is the effective degrees of freedom, without the intercept, divided by the effective number of cells.
        """
        effective_dof = np.einsum("sbb,sb->s", self.inverse_normal_matrix, self.bin_weights) - 1
        return effective_dof * np.square(self.cell_weights).sum(1)

    def fit_curves(self, expression: sp.csr_matrix) -> np.ndarray:
        """Return the fitted values [samples, bins, genes] of `expression` [cells, genes]."""
        if len(self.grid) == 1 or not expression.nnz:  # the sparse product is then faster than a dense kernel
            bin_sums = (self.binning @ expression).toarray()
        else:
            bin_sums = multiply_sparse_sparse(self.binning, expression)
        return self.inverse_normal_matrix @ bin_sums.reshape(*self.grid.shape, -1)

    def compute_moments(self, expression: sp.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted mean and variance, each [samples, genes], of `expression` [cells, genes]."""
        weights = self.cell_weights.astype(np.float64)
        values = expression.astype(np.float64)
        mean = weights @ values
        values.data **= 2
        variance = weights @ values - mean**2
        return mean, np.where(variance > _MIN_RELATIVE_VARIANCE * mean**2, variance, 0)


def check_cell_count(n_cells: int) -> None:
    if n_cells < MIN_CELLS:
        raise InputError(f"A trend needs at least {MIN_CELLS} cells with a pseudotime; {n_cells} were selected.")


def make_smoother(
    samples: np.ndarray, weights: np.ndarray, *, bootstrap: bool = True, period: float | None = None
) -> Smoother:
    """Build the smoother for pseudotime `samples` [cells, samples] and cell `weights` [cells].

    With `bootstrap`, each sample uses an independent Bayesian bootstrap replicate of the weights. With `period`,
    the bins cover [0, period) and the fit is periodic.
    """
    n_cells, n_samples = samples.shape
    check_cell_count(n_cells)
    rng = np.random.default_rng(0)
    cell_weights = np.stack([draw_bootstrap_weights(weights, rng) if bootstrap else weights for _ in range(n_samples)])
    cell_weights = (cell_weights / cell_weights.sum(1, keepdims=True)).astype(np.float32)

    grid, bin_indices = _bin_pseudotime(samples, weights) if period is None else _bin_phase(samples, period)
    row_indices = bin_indices + N_BINS * np.arange(n_samples)
    indptr = np.arange(n_cells + 1) * n_samples
    shape = (n_samples * N_BINS, n_cells)
    binning = sp.csc_matrix((cell_weights.T.ravel(), row_indices.ravel(), indptr), shape).tocsr()
    bin_weights = np.asarray(binning.sum(1)).reshape(n_samples, N_BINS)

    normal_matrix = bin_weights[:, :, None] * np.eye(N_BINS) + _build_roughness_penalty(weights, period is not None)
    return Smoother(grid, bin_weights, cell_weights, binning, np.linalg.inv(normal_matrix).astype(np.float32))


def compute_precision_weights(expression: sp.csr_matrix) -> np.ndarray:
    """Return weights [cells] in (0, 1] for normalized `expression` [cells, all genes].

    The variance of a shallow cell's normalized counts is inversely proportional to its number of detected genes.
    """
    n_detected = expression.getnnz(axis=1).clip(min=1)
    return np.minimum(n_detected / np.median(n_detected), 1)


def subsample_cells(n_cells: int) -> np.ndarray:
    """Return the sorted indices of a reproducible uniform subsample of at most `MAX_SUBSAMPLE_CELLS` cells."""
    return subsample_uniform(n_cells, MAX_SUBSAMPLE_CELLS)


def _bin_pseudotime(samples: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centers [samples, bins] of equal-width bins, and the bin index of each cell [cells, samples]."""
    # The extreme cells are clipped into the outer bins; in bins of their own they would have high leverage.
    tail_fraction = max(0.005, 2 / len(samples))
    subsample = subsample_cells(len(samples))
    start, end = np.quantile(
        samples[subsample], [tail_fraction, 1 - tail_fraction], 0, weights=weights[subsample], method="inverted_cdf"
    )
    bin_width = np.maximum(end - start, 1e-6) / N_BINS
    grid = start[:, None] + bin_width[:, None] * (np.arange(N_BINS) + 0.5)
    bin_indices = np.clip((samples - start) / bin_width, 0, N_BINS - 1).astype(np.int64)
    return grid, bin_indices


def _bin_phase(samples: np.ndarray, period: float) -> tuple[np.ndarray, np.ndarray]:
    """As `_bin_pseudotime`, for bins that cover one `period`."""
    bin_width = period / N_BINS
    grid = np.tile(bin_width * (np.arange(N_BINS) + 0.5), (samples.shape[1], 1))
    return grid, (samples // bin_width).astype(np.int64) % N_BINS


def _build_roughness_penalty(weights: np.ndarray, is_periodic: bool) -> np.ndarray:
    """Return the penalty matrix [bins, bins] for cells with `weights` [cells]."""
    effective_n_cells = weights.sum() ** 2 / np.square(weights).sum()
    bandwidth = 4.5 * effective_n_cells ** (-1 / 9)  # in bins; the standard rate for smoothing splines
    identity = np.pad(np.eye(N_BINS), ((0, 2 if is_periodic else 0), (0, 0)), "wrap")
    first_difference = np.diff(identity, 1, axis=0)[:N_BINS]
    second_difference = np.diff(identity, 2, axis=0)
    curvature_penalty = bandwidth**4 * second_difference.T @ second_difference
    # The weak slope penalty flattens the curve where there are no cells.
    slope_penalty = 0.1 * bandwidth**2 * first_difference.T @ first_difference
    return (curvature_penalty + slope_penalty) / N_BINS
