"""Detect empty cells: they have almost no counts, so their pseudotime posterior is the uniform prior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.counts import CountReader
from pseudodiff._input.layers import LayerChoice, relocate_layers

MAX_DETECTED_FRACTION = 0.03  # genes detected in an empty cell, relative to the baseline
BASELINE_QUANTILE = 0.75  # the baseline is this quantile of the number of detected genes per cell
MIN_BASELINE_GENES = 20  # with a lower baseline, as in a subset of genes, non-empty cells can appear empty
N_BASELINE_CELLS = 200
CELL_CHUNK_SIZE = 8192

UNIFORM_VARIANCE = 1 / 12
UNIFORM_VARIANCE_SD = 0.105  # divided by sqrt(n_samples), the standard error of the sample variance
MAX_CANDIDATE_THRESHOLD = 0.01  # every cell with a higher variance is a candidate
ANTITHETIC_TOLERANCE = 0.1
MIN_ANTITHETIC_VARIANCE = 0.03


def detect_empty_cells(
    adata: AnnData, params: Mapping[str, Any], variance: np.ndarray, samples: np.ndarray, *, has_trajectory: bool
) -> np.ndarray:
    """Return a mask [cells] of the empty cells, given a run's `variance` [cells] and `samples` [cells, samples].

    Counts are read only for the candidates, which have a high variance, and for a baseline of low-variance cells.
    """
    uniform_lower_bound = UNIFORM_VARIANCE - 5 * UNIFORM_VARIANCE_SD / np.sqrt(samples.shape[1])
    candidates = np.flatnonzero(variance > min(uniform_lower_bound, MAX_CANDIDATE_THRESHOLD))
    is_empty = np.zeros(len(variance), bool)
    if not candidates.size:
        return is_empty

    has_few_genes = _classify_by_counts(adata, params, variance, candidates)
    if has_few_genes is not None:
        is_empty[candidates] = has_few_genes
    elif has_trajectory:  # without a trajectory, the samples of every cell are uniform
        is_empty[candidates] = _classify_by_samples(samples[candidates], variance[candidates])
    return is_empty


def exclude_empty_cells(adata: AnnData, choice: LayerChoice, cell_mask: np.ndarray) -> np.ndarray:
    """Return `cell_mask` [cells] without the empty cells, for a tool that has no posterior samples."""
    n_detected = np.zeros(adata.n_obs)
    n_detected[cell_mask] = _count_detected_genes(CountReader(adata, choice), np.flatnonzero(cell_mask))
    baseline = np.quantile(n_detected[cell_mask], BASELINE_QUANTILE)
    if baseline < MIN_BASELINE_GENES:
        return cell_mask
    return n_detected > MAX_DETECTED_FRACTION * baseline


def _classify_by_counts(
    adata: AnnData, params: Mapping[str, Any], variance: np.ndarray, candidates: np.ndarray
) -> np.ndarray | None:
    """Return a mask [candidates] of cells with almost no detected genes, or None if the counts cannot decide."""
    n_baseline_cells = min(np.isfinite(variance).sum(), N_BASELINE_CELLS)
    baseline_cells = np.sort(np.argsort(variance)[:n_baseline_cells])
    try:
        reader = CountReader(adata, relocate_layers(adata, LayerChoice.from_params(params)))
        baseline = np.quantile(_count_detected_genes(reader, baseline_cells), BASELINE_QUANTILE)
        if baseline < MIN_BASELINE_GENES:
            return None
        return _count_detected_genes(reader, candidates) <= MAX_DETECTED_FRACTION * baseline
    except InputError:  # the counts were removed or overwritten after the run
        return None


def _classify_by_samples(samples: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return a mask [cells] of cells whose samples are antithetic uniform pairs (u, 1 - u), as an empty cell's are."""
    pair_sums = samples[:, :-1:2] + samples[:, 1::2]
    is_antithetic = np.abs(pair_sums - 1).max(1) < ANTITHETIC_TOLERANCE
    return is_antithetic & (variance > MIN_ANTITHETIC_VARIANCE)


def _count_detected_genes(reader: CountReader, cell_indices: np.ndarray) -> np.ndarray:
    """Return [cells]: the number of non-zero genes, maximized over the layers."""
    n_detected = []
    for rows in np.array_split(cell_indices, 1 + len(cell_indices) // CELL_CHUNK_SIZE):
        layers = reader.read_values(rows).values()
        n_detected.append(np.max([layer.getnnz(axis=1) for layer in layers], axis=0))
    return np.concatenate(n_detected)
