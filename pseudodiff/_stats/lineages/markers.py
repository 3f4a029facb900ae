"""Marker genes that identify the numbered lineages of a tree without groups."""

import numpy as np
import scipy.sparse as sp

from pseudodiff._preprocessing.subsampling import subsample_stratified
from pseudodiff._stats.lineages.tree import NO_NODE

N_MARKERS = 2
_MAX_CELLS = 1000


def select_marker_cells(terminal_state: np.ndarray) -> np.ndarray:
    """Sorted indices of a stratified subsample of the cells that have a `terminal_state` [cells]."""
    candidates = np.flatnonzero(terminal_state != NO_NODE)
    return candidates[subsample_stratified(terminal_state[candidates], np.random.default_rng(0), _MAX_CELLS)]


def find_marker_genes(expression: sp.csr_matrix, terminal_state: np.ndarray) -> np.ndarray:
    """The indices [terminal states, N_MARKERS] of the genes that most exceed their level in every other state.

    `expression` [cells, genes] is normalized, and `terminal_state` [cells] has at least two distinct values.
    """
    log_expression = expression.log1p()
    means = np.array([np.ravel(log_expression[terminal_state == state].mean(0)) for state in np.unique(terminal_state)])
    second_highest = np.sort(means, axis=0)[-2]
    return np.argsort(second_highest - means, axis=1, kind="stable")[:, :N_MARKERS]
