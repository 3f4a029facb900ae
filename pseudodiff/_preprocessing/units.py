"""Recovery of molecule counts, exact where possible, from scaled or log-transformed values.

A cell's values are divided by its size factor, the value of one molecule in that cell. This is the quantization step
if the values are integer multiples of one; else the minimum, if many genes have that value; else a low quantile.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_MINIMUM_COUNT = 24  # the largest count that is tested as the count behind a cell's minimum value
N_SAMPLED_VALUES = 24  # per cell
MIN_TIED_FRACTION = 0.15  # of the sampled values must equal the minimum for it to be one molecule
MIN_NONZERO_VALUES = 10  # fewer counts can have a common divisor by coincidence
MAX_COUNT = 20_000  # larger ratios are indistinguishable from integers in float32
MOLECULE_QUANTILE = 0.25  # the quantile of the positive values that is one molecule if there is no step and no tie
MAX_LOG_VALUE = 35
MAX_LOG_TO_MEDIAN_RATIO = 10  # of the maximum of log-transformed values to their median
DEFAULT_MAX_NATURAL_LOG = 10  # determines the base of the logarithm if nothing else does
COMMON_LOG_SCALES = (1.0, math.log(2), math.log(10))


class _CellValues:
    """The positive values of the nonempty cells, with an evenly spaced sample from each cell."""

    def __init__(self, values: np.ndarray, indptr: np.ndarray) -> None:
        is_nonempty = np.diff(indptr) > 0
        self.values = values  # [entries]
        self.offsets = indptr[:-1][is_nonempty]  # [cells]
        self.n_nonzero = np.diff(indptr)[is_nonempty]  # [cells]
        self.minimum = np.minimum.reduceat(values, self.offsets)  # [cells]
        sampled_offsets = self.n_nonzero[:, None] * np.arange(N_SAMPLED_VALUES) // N_SAMPLED_VALUES
        self.sample = values[self.offsets[:, None] + sampled_offsets]  # [cells, N_SAMPLED_VALUES]
        self.tied_fraction = (self.sample == self.minimum[:, None]).mean(1)  # [cells]

    def broadcast_to_entries(self, cell_values: np.ndarray) -> np.ndarray:
        return np.repeat(cell_values, self.n_nonzero)

    def compute_geometric_mean(self) -> np.ndarray:
        return np.exp(np.add.reduceat(np.log(self.values), self.offsets) / self.n_nonzero)

    def get_tied_minimum(self) -> np.ndarray:
        """Return each cell's minimum if at least `MIN_TIED_FRACTION` of its values equal it, else 0."""
        return self.minimum * (self.tied_fraction >= MIN_TIED_FRACTION)

    def find_quantization_step(self) -> np.ndarray:
        """Return the number [cells] that a cell's values are integer multiples of: 1 for raw counts, and 0 if none."""
        # Quantifiers that split multimapping reads between genes leave a few fractions among integer counts.
        is_integer = (self.sample == np.rint(self.sample)).mean(1) >= 0.75
        step = (is_integer & (self.minimum <= 1)).astype(np.float32)
        rows = np.flatnonzero(step == 0)
        for minimum_count in range(1, MAX_MINIMUM_COUNT + 1):
            # Many genes rarely tie at a high count, and a few values fit some small step by coincidence.
            has_plausible_ties = minimum_count * self.tied_fraction[rows] < 3 + 20 / self.n_nonzero[rows]
            rows = rows[has_plausible_ties & (minimum_count <= 2 * self.n_nonzero[rows])]
            counts = self.sample[rows] * (minimum_count / self.minimum[rows, None].astype(np.float64))
            is_match = (np.abs(counts - np.rint(counts)) <= 5e-6 * counts).all(1) & (counts.max(1) < MAX_COUNT)
            step[rows[is_match]] = self.minimum[rows[is_match]] / minimum_count
            rows = rows[~is_match]
        is_unresolved_integer = is_integer & (step == 0)
        if np.mean(is_unresolved_integer) > 0.5 and self.n_nonzero.min() > 0.8 * self.n_nonzero.max():
            step[is_unresolved_integer] = 1  # raw counts at a depth where every gene is detected
        return step


@dataclass(frozen=True)
class CountScale:
    """The transform from molecule counts to the stored values of one layer."""

    log_scale: float = 0.0  # the natural logarithm of the base of its log1p; 0 for linear values
    is_raw: bool = True  # most cells hold unscaled counts
    is_discrete: bool = True  # most cells have a quantization step or a tied minimum
    relative_size_factor: float = 1.0  # the value of one molecule over the geometric mean of a cell's positive values

    def to_counts(self, matrix: Any) -> None:
        """Convert the float32 CSR `matrix` [cells, genes] to counts in place."""
        if not matrix.data.size:
            return
        if self.log_scale:
            np.expm1(np.minimum(matrix.data * self.log_scale, 60), out=matrix.data)
        cells = _CellValues(matrix.data, matrix.indptr)
        step = cells.find_quantization_step() * self.is_discrete
        if self.is_raw:
            is_step_unreliable = (cells.n_nonzero < MIN_NONZERO_VALUES) | (step == 0)
            step[(cells.minimum == np.rint(cells.minimum)) & is_step_unreliable] = 1
            if (step == 1).all() and not self.log_scale:
                return
        size_factor = np.where(step > 0, step, cells.get_tied_minimum() * self.is_discrete)
        if not size_factor.all():
            default_size_factor = self.relative_size_factor * cells.compute_geometric_mean()
            size_factor = np.where(size_factor > 0, size_factor, default_size_factor)
        np.divide(matrix.data, cells.broadcast_to_entries(size_factor), out=matrix.data)
        rounded = np.rint(matrix.data)
        np.copyto(matrix.data, rounded, where=np.abs(matrix.data - rounded) <= 1e-5 * rounded)


def fit_count_scale(matrix: Any, *, may_be_logged: bool = True) -> CountScale:
    """Infer the scale of the CSR `matrix` [cells, genes]. A few hundred cells suffice."""
    if not matrix.data.size:
        return CountScale()
    cells = _CellValues(matrix.data, matrix.indptr)
    if np.median(cells.n_nonzero) < MIN_NONZERO_VALUES and (cells.sample == np.rint(cells.sample)).all():
        return CountScale()
    log_scale = _infer_log_scale(cells) if may_be_logged else 0.0
    if log_scale:
        cells = _CellValues(np.expm1(matrix.data * log_scale), matrix.indptr)
    step = cells.find_quantization_step()
    geometric_mean = cells.compute_geometric_mean()
    size_factor = np.where(step > 0, step, cells.get_tied_minimum())
    is_informative = cells.n_nonzero >= min(MIN_NONZERO_VALUES, np.median(cells.n_nonzero))
    if np.mean(size_factor[is_informative] > 0) <= 0.5:
        relative_size_factor = float(np.quantile(cells.sample / geometric_mean[:, None], MOLECULE_QUANTILE))
        return CountScale(log_scale, is_raw=False, is_discrete=False, relative_size_factor=relative_size_factor)
    is_raw = bool(np.mean(step[is_informative] == 1) > 0.5)
    relative_size_factor = float(np.median((size_factor / geometric_mean)[size_factor > 0]))
    return CountScale(log_scale, is_raw=is_raw, is_discrete=True, relative_size_factor=relative_size_factor)


def _infer_log_scale(cells: _CellValues) -> float:
    """Return `CountScale.log_scale`. The recovered counts do not depend on the base that the values were stored in."""
    maximum = float(cells.values.max())
    if maximum > MAX_LOG_VALUE or _has_linear_quantization(cells):
        return 0.0
    # Cells that were normalized to one total, and have all their genes, sum to that total on the correct scale.
    for log_scale in (0.0, *COMMON_LOG_SCALES):
        linear_values = np.expm1(cells.values.astype(float) * log_scale) if log_scale else cells.values
        totals = np.add.reduceat(linear_values, cells.offsets)
        if np.median(np.abs(totals / np.median(totals) - 1)) < 0.004:
            return log_scale
    if (fitted_scale := _fit_log_scale_to_smallest_values(cells)) is not None:
        return fitted_scale
    has_short_tail = maximum < MAX_LOG_TO_MEDIAN_RATIO * np.median(cells.sample)
    return DEFAULT_MAX_NATURAL_LOG / maximum if has_short_tail else 0.0


def _has_linear_quantization(cells: _CellValues) -> bool:
    """Return whether most values are multiples of a quantization step that rounding does not explain."""
    step = cells.find_quantization_step()
    median_step = np.median(step)
    # Rounding also produces a step, but one that is equal in all cells and far below most values.
    is_rounded = np.median(cells.sample) > 20 * median_step and np.median(np.abs(step - median_step)) < 1e-6
    counts = cells.sample / np.where(step > 0, step, np.nan)[:, None]
    is_multiple = np.abs(counts - np.rint(counts)) < 1e-4 * counts
    is_above_minimum = cells.sample > cells.minimum[:, None]
    is_quantized = is_multiple[is_above_minimum].sum() >= 0.5 * is_above_minimum.sum()
    return bool(is_quantized and (median_step == 1 or not is_rounded))


def _fit_log_scale_to_smallest_values(cells: _CellValues) -> float | None:
    """Return the log scale that maps each cell's two smallest values to counts of 1 and 2; None if cells disagree."""
    is_above_minimum = cells.values > cells.broadcast_to_entries(cells.minimum)
    second_smallest = np.minimum.reduceat(np.where(is_above_minimum, cells.values, np.inf), cells.offsets)
    has_two_values = np.isfinite(second_smallest)
    smallest = cells.minimum.astype(float)[has_two_values]
    ratio = second_smallest[has_two_values] / smallest
    if len(ratio) < 3:
        return None
    if np.median(ratio) > 1.95:
        return 0.0 if np.median(cells.tied_fraction) >= MIN_TIED_FRACTION else None
    size_factor_grid = np.geomspace(1e-2, 1e6, 400)
    ratio_grid = np.log1p(2 * size_factor_grid) / np.log1p(size_factor_grid)
    cell_scales = np.interp(-ratio, -ratio_grid, np.log1p(size_factor_grid)) / smallest
    lower_quartile, log_scale, upper_quartile = np.quantile(cell_scales, [0.25, 0.5, 0.75])
    if upper_quartile > 1.3 * lower_quartile or log_scale * cells.values.max() > 20 or np.median(ratio) < 1.04:
        return None
    return next((common for common in COMMON_LOG_SCALES if abs(log_scale / common - 1) < 0.12), float(log_scale))
