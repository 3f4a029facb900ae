"""Fold changes, ranking scores and p-values of driver genes, from their window means."""

import numpy as np
from scipy.special import ndtr, ndtri

from pseudodiff._stats.intervals import get_interval_quantiles
from pseudodiff._stats.lineages.driver_windows import N_WINDOWS, WindowMeans

LOG_FOLD_CHANGE_THRESHOLD = 0.25  # log2, of the null hypothesis; library size normalization alone can cause this much
_MIN_NORMALIZATION_GENES = 20
_MIN_RELATIVE_MEAN = 1e-8  # of the largest mean; the weights of cells outside a window are small but not 0


def compute_driver_statistics(
    means: WindowMeans, edges: np.ndarray, shift_sd: float, confidence_level: float
) -> dict[str, np.ndarray]:
    """The result columns, each [genes]. `edges` [windows + 1] bounds the windows of `means`."""
    sqrt_composition_ratio = np.sqrt(_estimate_composition_ratio(means))
    lineage = means.lineage / sqrt_composition_ratio
    background = means.background * sqrt_composition_ratio
    alignment_error = _estimate_alignment_error(lineage, background, edges, shift_sd)
    window_error = np.sqrt(means.variance + alignment_error**2)
    overall_error = np.sqrt(means.overall_variance[0] + alignment_error.mean(0) ** 2)
    lineage_mean = lineage.mean(0)
    background_mean = background.mean(0)

    # Bonferroni correction over the windows, and then over the per-window and the overall test.
    window_p_value = N_WINDOWS * _compute_treat_p_values(lineage, background, window_error).min(0)
    overall_p_value = _compute_treat_p_values(lineage_mean, background_mean, overall_error)
    p_value = np.minimum(2 * np.minimum(overall_p_value, window_p_value), 1)

    pseudocount = _compute_pseudocount((lineage + background).mean(0))
    low, high = (
        _compute_log_fold_change(lineage_mean, background_mean, pseudocount, ndtri(quantile) * overall_error)
        for quantile in get_interval_quantiles(confidence_level)
    )

    # The score shrinks each difference toward 0 by one standard error, and gives early windows a higher weight.
    difference = lineage - background
    shrinkage = -np.sign(difference) * np.minimum(window_error, np.abs(difference))
    shrunk_fold_change = _compute_log_fold_change(lineage, background, pseudocount, shrinkage)
    window_weights = np.linspace(2, 0, N_WINDOWS, endpoint=False)
    score = window_weights @ shrunk_fold_change / window_weights.sum()
    log_fold_change = _compute_log_fold_change(lineage_mean, background_mean, pseudocount)
    return {
        "log_fold_change": log_fold_change,
        "log_fold_change_low": low,
        "log_fold_change_high": high,
        "score": np.where(score * log_fold_change > 0, score, 0),
        "p_value": p_value,
    }


def _estimate_composition_ratio(means: WindowMeans) -> np.ndarray:
    """Composition bias [windows, 1]: the ratio common to most genes, caused by a change in a few abundant genes.

    It is a ratio of weighted sums over genes. A mean of log ratios would be determined by the zeros of a shallow group.
    """
    is_expressed = (means.pooled > _MIN_RELATIVE_MEAN * means.pooled.max()).all(0)
    ratio = np.ones((N_WINDOWS, 1))
    if is_expressed.sum() < _MIN_NORMALIZATION_GENES:
        return ratio
    pooled = means.pooled[:, is_expressed]
    lineage = means.lineage[:, is_expressed] / pooled
    background = means.background[:, is_expressed] / pooled
    sampling_variance = (means.variance[:, is_expressed] / pooled**2).mean(0) + 1e-6
    squared_error = np.ones(len(sampling_variance))
    for _ in range(15):  # iteratively reweighted least squares; Cauchy weights reduce the influence of outlier genes
        gene_weights = 1 / (squared_error + 2 * sampling_variance)[:, None]
        # The pseudocount is the weight of one average gene, and keeps the ratio finite.
        ratio = (lineage @ gene_weights + gene_weights.mean()) / (background @ gene_weights + gene_weights.mean())
        squared_error = ((lineage - ratio * background) ** 2 / ratio).mean(0)
    return ratio


def _estimate_alignment_error(
    lineage: np.ndarray, background: np.ndarray, edges: np.ndarray, shift_sd: float
) -> np.ndarray:
    """Standard error [windows, genes] of the difference that is due to a pseudotime offset between the groups.

    Under such an offset, a gene with the same trend in both groups appears to differ.
    """
    spacing = np.diff(_compute_window_centers(edges)).clip(min=shift_sd + 1e-6)[:, None]
    lineage_slope = np.diff(lineage, axis=0) / spacing
    background_slope = np.diff(background, axis=0) / spacing
    min_slope = np.minimum(np.abs(lineage_slope), np.abs(background_slope))
    boundary_error = np.where(lineage_slope * background_slope > 0, min_slope, 0) * shift_sd  # [windows - 1, genes]
    interior_error = (boundary_error[1:] + boundary_error[:-1]) / 2
    return np.concatenate([boundary_error[:1], interior_error, boundary_error[-1:]])


def _compute_treat_p_values(lineage: np.ndarray, background: np.ndarray, standard_error: np.ndarray) -> np.ndarray:
    """P-values for an absolute fold change of at most `LOG_FOLD_CHANGE_THRESHOLD` (TREAT; McCarthy and Smyth, 2009)."""
    threshold = (lineage + background) * np.tanh(LOG_FOLD_CHANGE_THRESHOLD * np.log(2) / 2)
    difference = np.abs(lineage - background)
    scale = standard_error + 1e-12
    return ndtr((threshold - difference) / scale) + ndtr((-threshold - difference) / scale)


def _compute_pseudocount(total_expression: np.ndarray) -> np.ndarray | float:
    if not total_expression.any():
        return 1.0
    return 0.05 * total_expression + 0.1 * np.median(total_expression[total_expression > 0])


def _compute_log_fold_change(
    lineage: np.ndarray, background: np.ndarray, pseudocount: np.ndarray | float, perturbation: np.ndarray | float = 0.0
) -> np.ndarray:
    """Log2 fold change of `lineage` over `background`, after `perturbation` is added to their difference."""
    # The group with the higher mean has the higher variance, so it takes more of the perturbation.
    lineage_fraction = (lineage + pseudocount) / (lineage + background + 2 * pseudocount)
    numerator = (lineage + lineage_fraction * perturbation).clip(min=0) + pseudocount
    denominator = (background - (1 - lineage_fraction) * perturbation).clip(min=0) + pseudocount
    return np.log2(numerator / denominator)


def _compute_window_centers(edges: np.ndarray) -> np.ndarray:
    return (edges[1:] + edges[:-1]) / 2
