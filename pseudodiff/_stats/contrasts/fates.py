"""Differential fate proportions between conditions, among committed cells and stratified by pseudotime."""

import numpy as np
import pandas as pd

from pseudodiff._stats.contrasts.counts import compare_counts
from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.contrasts.windows import WindowCounts, compute_window_edges, count_cells_by_window

_MAX_COMMITMENT_THRESHOLD = 0.95


def assign_committed_fates(fates: np.ndarray, pseudotime: np.ndarray) -> np.ndarray:
    """Index [cells] of the fate that each cell is committed to, or -1.

    A cell is committed if the fate probability is at least halfway from its mean in the earliest cells to 1. `fates`
    [cells, fates] and `pseudotime` [cells] may contain NaN.
    """
    is_valid = np.isfinite(pseudotime) & np.isfinite(fates).all(1)
    if not is_valid.any():
        return np.full(len(pseudotime), -1)
    is_initial = is_valid & (pseudotime <= np.quantile(pseudotime[is_valid], 0.05))
    initial_probability = fates[is_initial].mean(0)
    is_committed = fates >= np.minimum((1 + initial_probability) / 2, _MAX_COMMITMENT_THRESHOLD)
    return np.where(is_committed.any(1), is_committed.argmax(1), -1)


def count_committed_cells(
    pseudotime: np.ndarray, replicate_index: np.ndarray, fate_index: np.ndarray, n_replicates: int, n_fates: int
) -> np.ndarray:
    """Counts [1 + samples, replicates, fates, windows] from the committed cells' `pseudotime` [cells, 1 + samples]."""
    weights = np.ones(len(pseudotime))
    edges = compute_window_edges(pseudotime[:, 0], weights, n_replicates)
    group_index = replicate_index * n_fates + fate_index
    counts = count_cells_by_window(pseudotime, weights, group_index, n_replicates * n_fates, edges).observed
    return counts.reshape(len(counts), n_replicates, n_fates, -1)


def compare_fate_proportions(design: Design, counts: np.ndarray, confidence_level: float) -> pd.DataFrame:
    """Effect table with one row per fate, from the `counts` of `count_committed_cells`.

    Expected counts use the pooled fate proportions of each window, so a pure pseudotime delay has no effect.
    """
    has_cells = counts[0].any((1, 2))
    counts = counts[:, has_cells]
    pooled_counts = counts.sum(1)
    proportions = pooled_counts / np.maximum(pooled_counts.sum(1, keepdims=True), 1)  # [1 + samples, fates, windows]
    window_totals = counts.sum(2)  # [1 + samples, replicates, windows]
    expected = window_totals @ proportions.transpose(0, 2, 1)
    other_fate_counts = window_totals[0, :, None] - counts[0]
    squared_residuals = counts[0] * (1 - proportions[0]) ** 2 + other_fate_counts * proportions[0] ** 2
    fate_counts = WindowCounts(observed=counts.sum(3), variance=squared_residuals.sum(2))
    return compare_counts(design[has_cells], fate_counts, expected, confidence_level)
