"""Statistics of the size and shape of each gene's trend along pseudotime."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

from pseudodiff._stats.association import FDR_THRESHOLD, compute_q_values
from pseudodiff._stats.composition import remove_common_trend
from pseudodiff._stats.intervals import compute_interval
from pseudodiff._stats.onsets import find_onsets
from pseudodiff._stats.trend_inputs import TrendInputs
from pseudodiff._stats.trends import Smoother, make_smoother

MIN_UNSPLICED_CELLS = 20
MIN_SIGNAL_TO_NOISE = 3  # explained variance / null explained variance; a trend below this is treated as noise
_MONOTONIC_CHANGE_THRESHOLD = 0.5
_GENE_CHUNK_SIZE = 128  # the curves of all samples then stay in the CPU cache
_MIN_RELATIVE_RANGE = 1e-3  # a curve whose range / maximum is lower is treated as constant
STATISTIC_RANGES = {"effect_size": (0, 1), "change": (-1, 1), "peak_time": (0, 1), "lead": (-1, 1), "onset": (0, 1)}

type Statistics = dict[str, np.ndarray]


def compute_detrended_effects(
    layers: list[sp.csr_matrix], pseudotime: np.ndarray, weights: np.ndarray
) -> tuple[list[sp.csr_matrix], dict[str, np.ndarray]]:
    """Remove the trend common to all genes, and compute the trend statistics along a single `pseudotime` [cells].

    `layers` are the spliced and unspliced expression [cells, genes]. Returns the detrended layers and the statistics
    of `estimate_trend_statistics`, each [genes].
    """
    spliced, unspliced = (remove_common_trend(layer, pseudotime, weights) for layer in layers)
    smoother = make_smoother(pseudotime[:, None], weights, bootstrap=False)
    return [spliced, unspliced], estimate_trend_statistics(smoother, spliced, unspliced)


def estimate_trend_statistics(smoother: Smoother, spliced: sp.csr_matrix, unspliced: sp.csr_matrix) -> Statistics:
    """Compute the statistics, each [genes], of `spliced` and `unspliced` [cells, genes] along a single pseudotime.

    Those in `STATISTIC_RANGES` are defined in `tl.rank_genes`. "signal" is the ratio of the explained variance to the
    null explained variance. "is_rising" is true for an increase or a pulse, and false for a decrease or a dip.
    """
    statistics = {name: values[0] for name, values in _compute_statistics(smoother, spliced, unspliced).items()}
    # The phase lead between two noise curves can be arbitrarily large, so it is shrunk by the evidence for each trend.
    statistics["lead"] *= _compute_shrinkage_factor(smoother, spliced) * _compute_shrinkage_factor(smoother, unspliced)
    return statistics


def sample_trend_statistics(lineage: TrendInputs) -> Statistics:
    """Compute the statistics, each [samples, genes], along each posterior sample, with a bootstrap of the cells."""
    smoother = lineage.make_posterior_smoother()
    spliced = lineage.spliced.tocsc()
    unspliced = lineage.unspliced.tocsc()
    gene_slices = [slice(start, start + _GENE_CHUNK_SIZE) for start in range(0, spliced.shape[1], _GENE_CHUNK_SIZE)]
    chunks = [_compute_statistics(smoother, spliced[:, genes], unspliced[:, genes]) for genes in gene_slices]
    return {name: np.hstack([chunk[name] for chunk in chunks]) for name in chunks[0]}


def summarize_trends(
    lineage: TrendInputs, p_values: np.ndarray | None, level: float, is_tested: np.ndarray | slice = slice(None)
) -> pd.DataFrame:
    """Build the table of `tl.rank_genes`, with one row per column of `lineage`. `is_tested` is a mask [columns]."""
    estimates = estimate_trend_statistics(lineage.make_mean_smoother(), lineage.spliced, lineage.unspliced)
    samples = sample_trend_statistics(lineage.subsample())
    table = pd.DataFrame()
    for name, (minimum, maximum) in STATISTIC_RANGES.items():
        if name == "lead" and not lineage.unspliced.nnz:
            continue
        bounds = compute_interval(samples[name], level)
        # A bound is NaN if the subsample has too few reads; the interval is then the full range.
        low, high = np.where(np.isnan(bounds), [[minimum], [maximum]], bounds)
        table[name] = estimates[name]
        table[f"{name}_low"] = np.minimum(low, estimates[name])
        table[f"{name}_high"] = np.maximum(high, estimates[name])
    if p_values is None:
        table = table.assign(p_value=np.nan, q_value=np.nan)
        is_dynamic = estimates["signal"] >= MIN_SIGNAL_TO_NOISE
    else:
        table = table.assign(p_value=p_values, q_value=compute_q_values(p_values, is_tested))
        is_dynamic = table["q_value"].to_numpy() < FDR_THRESHOLD
    table.insert(3, "direction", pd.Categorical(_classify_trends(estimates, is_dynamic)))
    return table


def _classify_trends(estimates: Statistics, is_dynamic: np.ndarray) -> np.ndarray:
    """Label each gene "up", "down", "pulse" or "dip", or "flat" outside the mask `is_dynamic` [genes]."""
    is_monotonic = np.abs(estimates["change"]) > _MONOTONIC_CHANGE_THRESHOLD
    conditions = {  # the first match applies
        "flat": ~is_dynamic,
        "up": is_monotonic & estimates["is_rising"],
        "down": is_monotonic,
        "pulse": estimates["is_rising"],
    }
    return np.select(list(conditions.values()), list(conditions), "dip")


def _compute_statistics(smoother: Smoother, spliced: sp.spmatrix, unspliced: sp.spmatrix) -> Statistics:
    _, total_variance = smoother.compute_moments(spliced + unspliced)
    spliced_curves = _center_curves(smoother, smoother.fit_curves(spliced))  # [samples, bins, genes]
    unspliced_curves = _center_curves(smoother, smoother.fit_curves(unspliced))
    trend_variance = _average_bins(smoother, (spliced_curves + unspliced_curves) ** 2)
    explained_fraction = _divide_or_zero(trend_variance, total_variance)
    null_fraction = smoother.null_explained_variance[:, None]

    phase_lead = _compute_phase_lead(smoother, spliced_curves, unspliced_curves)
    phase_lead[:, unspliced.getnnz(axis=0) < MIN_UNSPLICED_CELLS] = np.nan

    maximum = spliced_curves.max(1)
    minimum = spliced_curves.min(1)
    initial = spliced_curves[:, 0]
    final = spliced_curves[:, -1]
    peak_pseudotime = np.take_along_axis(smoother.grid, spliced_curves.argmax(1), 1)
    change = _divide_or_zero(final - initial, maximum - minimum)
    concavity = maximum + minimum - initial - final
    is_rising = np.where(np.abs(change) > _MONOTONIC_CHANGE_THRESHOLD, change, concavity) > 0
    noise_sd = np.sqrt((total_variance - trend_variance).clip(min=0) * null_fraction)[:, None]
    onset = find_onsets(smoother.grid, np.where(is_rising[:, None], spliced_curves, -spliced_curves), noise_sd)
    return {
        "effect_size": np.clip(explained_fraction - null_fraction, 0, 1),
        "signal": _divide_or_zero(explained_fraction, null_fraction),
        "change": change,
        "is_rising": is_rising,
        "onset": np.where(maximum > minimum, onset, np.nan),
        "peak_time": np.where(maximum > minimum, peak_pseudotime, np.nan),
        "lead": phase_lead,
    }


def _compute_phase_lead(smoother: Smoother, spliced_curves: np.ndarray, unspliced_curves: np.ndarray) -> np.ndarray:
    """Compute the phase lead [samples, genes] of unspliced over spliced, from centered curves [samples, bins, genes].

    It is the normalized covariance of the unspliced curve with the residual of the spliced derivative, after
    regressing out the spliced curve. For two sinusoids, this equals the sine of their phase difference.
    """
    derivative = _center_curves(smoother, np.gradient(spliced_curves, axis=1))
    spliced_variance = _average_bins(smoother, spliced_curves**2)
    coefficient = _divide_or_zero(_average_bins(smoother, derivative * spliced_curves), spliced_variance)
    residual_derivative = derivative - spliced_curves * coefficient[:, None]
    covariance = _average_bins(smoother, unspliced_curves * residual_derivative)
    unspliced_sd = np.sqrt(_average_bins(smoother, unspliced_curves**2))
    derivative_sd = np.sqrt(_average_bins(smoother, derivative**2))
    return _divide_or_zero(covariance, unspliced_sd * derivative_sd)


def _compute_shrinkage_factor(smoother: Smoother, expression: sp.csr_matrix) -> np.ndarray:
    """Compute the positive-part James-Stein factor [genes], 0 for a flat trend. `smoother` must have one sample."""
    (curves,) = smoother.fit_curves(expression)
    (total_variance,) = smoother.compute_moments(expression)[1]
    (bin_weights,) = smoother.bin_weights
    trend_variance = bin_weights @ (curves - bin_weights @ curves) ** 2
    noise_threshold = MIN_SIGNAL_TO_NOISE * smoother.null_explained_variance[0] * total_variance
    return (1 - noise_threshold / (trend_variance + 1e-30)).clip(0, 1)


def _average_bins(smoother: Smoother, values: np.ndarray) -> np.ndarray:
    """Return the weighted mean [samples, genes] of `values` [samples, bins, genes]."""
    return (smoother.bin_weights[:, None] @ values)[:, 0]


def _center_curves(smoother: Smoother, curves: np.ndarray) -> np.ndarray:
    """Subtract the weighted mean from `curves` [samples, bins, genes], and set the nearly constant ones to 0."""
    deviations = curves - _average_bins(smoother, curves)[:, None]
    is_variable = np.ptp(curves, axis=1) > _MIN_RELATIVE_RANGE * curves.max(1)
    return deviations * is_variable[:, None]


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.inf)
