"""Differential abundance between conditions in pseudotime windows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from pseudodiff._stats.contrasts.counts import compare_counts
from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.contrasts.scan import scan_intervals
from pseudodiff._stats.contrasts.windows import WindowCounts, compute_window_edges, count_cells_by_window

_MIN_HYPOTHESIS_WEIGHT = 0.1  # of a window that the scan finds unchanged; that of a changed window is larger by 1
_BASELINE_PSEUDOCOUNT = 0.5  # for a replicate with no cells in the unchanged windows


class WindowTest(NamedTuple):
    """The result of one comparison."""

    table: pd.DataFrame  # one row per window
    baseline_counts: np.ndarray  # [replicates] cells in the unchanged windows


def compare_window_abundance(
    pseudotime: np.ndarray,
    replicate_index: np.ndarray,
    cell_weights: np.ndarray,
    comparisons: Iterable[tuple[np.ndarray, Design]],
    lineage_weights: np.ndarray | None,
    n_windows: int | None,
    confidence_level: float = 0.95,
) -> list[WindowTest]:
    """Test each window of `pseudotime` [cells, 1 + samples], for each pair of replicate rows and design.

    A scan statistic over intervals of consecutive windows tests the global null hypothesis and identifies the unchanged
    windows. Their counts normalize the per-window tests, because proportions of all cells are compositional: an
    increase in one window would appear as a decrease in all others. With `lineage_weights`, the baseline still comes
    from all cells, so that the loss of a whole lineage is detected.
    """
    n_replicates = replicate_index.max() + 1

    def bin_cells(weights: np.ndarray) -> tuple[np.ndarray, WindowCounts]:
        edges = compute_window_edges(pseudotime[weights > 0, 0], weights[weights > 0], n_replicates, n_windows)
        return edges, count_cells_by_window(pseudotime, weights, replicate_index, n_replicates, edges)

    total_edges, total_counts = bin_cells(cell_weights)
    edges = total_edges
    tested_counts = total_counts
    if lineage_weights is not None:
        edges, tested_counts = bin_cells(cell_weights * lineage_weights)
    windows = pd.DataFrame({"start": edges[:-1], "end": edges[1:]})
    tests = []
    for rows, design in comparisons:
        global_p_value, null_probability = scan_intervals(design, total_counts.observed[0, rows], total_edges)
        baseline_counts = total_counts.observed[:, rows] @ null_probability + _BASELINE_PSEUDOCOUNT
        size_factors = baseline_counts / baseline_counts.sum(1, keepdims=True)  # [1 + samples, replicates]
        counts = tested_counts.select_groups(rows)
        expected = size_factors[..., None] * counts.observed.sum(1, keepdims=True)
        weights = 1 - null_probability + _MIN_HYPOTHESIS_WEIGHT if lineage_weights is None else None
        table = compare_counts(design, counts, expected, confidence_level, weights)
        if lineage_weights is None:
            # Benjamini-Hochberg assumes a null proportion of 1, whereas the scan estimates it.
            min_q_value = table["p_value"].clip(global_p_value)
            table["q_value"] = (table["q_value"] * null_probability.mean()).clip(min_q_value)
        tests.append(WindowTest(windows.join(table), baseline_counts[0]))
    return tests
