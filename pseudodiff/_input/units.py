"""Fit the scale of each layer, which may concatenate samples of raw counts with log-transformed samples."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from pseudodiff._input.layers import MOMENT_LAYERS
from pseudodiff._preprocessing.sparse import broadcast_to_entries
from pseudodiff._preprocessing.units import MIN_NONZERO_VALUES, CountScale, fit_count_scale

_MAX_FIT_CELLS = 400


class MixedScale(NamedTuple):
    """Separate scales for the rows that contain only integers and for the other rows."""

    integer_scale: CountScale
    fractional_scale: CountScale

    def to_counts(self, matrix: csr_matrix) -> None:
        """Convert `matrix` [cells, genes] to counts in place."""
        is_fractional = find_fractional_rows(matrix)
        for scale, row_mask in ((self.integer_scale, ~is_fractional), (self.fractional_scale, is_fractional)):
            submatrix = matrix[row_mask]
            scale.to_counts(submatrix)
            matrix.data[broadcast_to_entries(matrix, row_mask)] = submatrix.data


LayerScales = dict[str, CountScale | MixedScale]  # by layer name


def find_fractional_rows(matrix: csr_matrix) -> np.ndarray:
    """Return the mask [cells] of the rows that contain a non-integer value."""
    is_nonempty = np.diff(matrix.indptr) > 0
    row_starts = matrix.indptr[:-1][is_nonempty]
    is_fractional = np.zeros(matrix.shape[0], bool)
    is_fractional[is_nonempty] = np.logical_or.reduceat(matrix.data != np.rint(matrix.data), row_starts)
    return is_fractional


def fit_layer_scales(values: Mapping[str, csr_matrix]) -> LayerScales:
    """Fit the transformation from stored values [cells, genes] to counts, for each layer."""
    return {name: _fit_layer_scale(matrix, allow_log=name not in MOMENT_LAYERS) for name, matrix in values.items()}


def _fit_layer_scale(matrix: csr_matrix, *, allow_log: bool) -> CountScale | MixedScale:
    def fit_rows(row_mask: np.ndarray) -> CountScale:
        rows = np.flatnonzero(row_mask)
        stride = 1 + len(rows) // _MAX_FIT_CELLS
        return fit_count_scale(matrix[rows[::stride]], may_be_logged=allow_log)

    row_nnz = np.diff(matrix.indptr)
    is_fractional = find_fractional_rows(matrix)
    is_integer = ~is_fractional & (row_nnz >= MIN_NONZERO_VALUES)
    # A low-depth cell may have only counts of 1 and 3, which log2(1 + x) maps to the integers 1 and 2.
    if is_integer.any() and is_fractional.any() and matrix[is_integer].data.max() > 2:
        fractional_scale = fit_rows(is_fractional)
        if fractional_scale.log_scale:
            return MixedScale(fit_rows(is_integer), fractional_scale)
    return fit_rows(row_nnz > 0)
