"""Driver genes: differential expression between a lineage and background lineages, matched by pseudotime.

Pseudotime and fates were inferred from the tested counts, so both are cross-fitted.
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from pseudodiff._errors import InputError, Parameter
from pseudodiff._preprocessing.subsampling import subsample_stratified
from pseudodiff._stats.cross_fitting import N_FOLDS, split_gene_folds
from pseudodiff._stats.depth import estimate_count_units
from pseudodiff._stats.lineages.driver_statistics import compute_driver_statistics
from pseudodiff._stats.lineages.driver_windows import (
    N_WINDOWS,
    LineageContrast,
    WindowMeans,
    compute_weighted_quantiles,
    compute_window_means,
)
from pseudodiff._stats.trends import MIN_CELLS

MAX_CELLS = 4000
_MIN_FATE_BIAS = 0.1  # in absolute value, for a cell to count toward `MIN_CELLS`
_MIN_TOTAL_FATE_PROBABILITY = 0.1


def compute_fate_bias(
    lineage_probability: np.ndarray, background_probability: np.ndarray, pseudotime: np.ndarray
) -> np.ndarray:
    """Fate bias [cells]: the lineage's fate probability in excess of the earliest cells' odds, scaled to [-1, 1]."""
    total_probability = lineage_probability + background_probability
    is_relevant = total_probability > 0
    initial_cutoff = np.quantile(pseudotime[is_relevant] if is_relevant.any() else pseudotime, 0.05)
    is_initial = is_relevant & (pseudotime <= initial_cutoff)
    n_uncommitted = (np.minimum(lineage_probability, background_probability)[is_initial] > 0).sum()
    # If the earliest cells are already committed, they are uninformative about the prior odds.
    initial_fraction = 0.5
    if n_uncommitted > 0.9 * is_initial.sum():
        initial_fraction = lineage_probability[is_initial].sum() / total_probability[is_initial].sum()
    excess_probability = lineage_probability - initial_fraction * total_probability
    return excess_probability / np.where(excess_probability > 0, 1 - initial_fraction, initial_fraction)


def check_biased_cell_counts(fate_bias: np.ndarray, lineage: str, background: Sequence[str]) -> None:
    """Raise `InputError` unless both `lineage` and `background` have `MIN_CELLS` fate-biased cells."""
    n_lineage_cells = (fate_bias > _MIN_FATE_BIAS).sum()
    n_background_cells = (fate_bias < -_MIN_FATE_BIAS).sum()
    if min(n_lineage_cells, n_background_cells) < MIN_CELLS:
        raise InputError(
            f"Too few fate-biased cells: {Parameter('lineage', lineage)} has {n_lineage_cells} and "
            f"{Parameter('against', list(background))} has {n_background_cells} with an absolute fate bias above "
            f"{_MIN_FATE_BIAS}. Each group needs at least {MIN_CELLS}."
        )


def select_biased_cells(fate_bias: np.ndarray, total_probability: np.ndarray, pseudotime: np.ndarray) -> np.ndarray:
    """Sorted indices of at most `MAX_CELLS` cells to test. `total_probability` is that of lineage plus background."""
    # Cells that precede the first lineage-biased cells are uninformative, as are cells committed to other lineages.
    lineage_start = compute_weighted_quantiles(pseudotime, fate_bias.clip(min=0) ** 2, np.array(0.01))
    min_pseudotime = min(lineage_start, np.quantile(pseudotime[fate_bias < 0], 0.9))
    candidates = np.flatnonzero((total_probability > _MIN_TOTAL_FATE_PROBABILITY) & (pseudotime >= min_pseudotime))
    strata = np.digitize(fate_bias[candidates], [-0.5, 0.5])
    return candidates[subsample_stratified(strata, np.random.default_rng(0), MAX_CELLS)]


def estimate_shift_sd(pseudotime_samples: np.ndarray, fate_bias: np.ndarray) -> float:
    """Posterior standard deviation of the mean pseudotime of lineage minus background, from [cells, samples]."""
    lineage_means = np.average(pseudotime_samples, 0, weights=fate_bias.clip(min=0))
    background_means = np.average(pseudotime_samples, 0, weights=(-fate_bias).clip(min=0))
    return float(np.std(lineage_means - background_means))


def find_drivers(
    expression: sp.csr_matrix, contrast: LineageContrast, confidence_level: float
) -> dict[str, np.ndarray]:
    """The result columns, each [genes], from normalized `expression` [cells, genes]."""
    expression_csc = expression.tocsc()
    folds = split_gene_folds(expression_csc)
    pseudotime = folds.predict_out_of_fold(contrast.pseudotime)
    fate_bias = folds.predict_out_of_fold(contrast.fate_bias)
    count_units = estimate_count_units(expression)
    fold_means = []
    for fold in range(N_FOLDS):
        fold_contrast = LineageContrast(pseudotime[fold], fate_bias[fold] * np.abs(fate_bias[fold]), contrast.shift_sd)
        fold_means.append(compute_window_means(expression_csc[:, folds.fold_index == fold], count_units, fold_contrast))
    original_order = np.argsort(folds.fold_index, kind="stable").argsort()
    means = WindowMeans(*(np.concatenate(field, 1)[:, original_order] for field in zip(*fold_means, strict=True)))

    lineage_weights = contrast.fate_bias.clip(min=0) ** 2
    edges = compute_weighted_quantiles(contrast.pseudotime, lineage_weights, np.linspace(0.01, 0.99, N_WINDOWS + 1))
    return compute_driver_statistics(means, edges, contrast.shift_sd, confidence_level)
