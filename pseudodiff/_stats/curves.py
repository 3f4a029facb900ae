"""Fit gene trends and their uncertainty bands, by lineage, group and replicate."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.ndimage import gaussian_filter1d
from scipy.special import stdtrit

from pseudodiff._errors import InputError
from pseudodiff._stats.intervals import compute_interval, get_interval_quantiles
from pseudodiff._stats.trends import make_smoother

BAND_TYPES = ("shape", "time")
_N_GRID_POINTS = 100
_BAND_SMOOTHING_SD = 3  # in grid points


class PseudotimeSamples(NamedTuple):
    """The pseudotime posterior of the selected cells."""

    cells: np.ndarray  # [cells] sorted indices into adata.obs
    mean: np.ndarray  # [cells]
    samples: np.ndarray  # [cells, samples]
    is_dominant_mode: np.ndarray  # [samples] bool


@dataclass(frozen=True)
class TrendCellSet:
    """The weighted cells that one trend is fitted to, and the labels of that trend."""

    rows: np.ndarray  # indices into `PseudotimeSamples.cells`
    weights: np.ndarray  # [len(rows)]
    lineage: str | None = None
    group: Any = None
    sample: Any = None  # the replicate

    @property
    def labels(self) -> dict[str, Any]:
        """The labels by their column name in `get.gene_trends`."""
        return {"lineage": self.lineage, "group": self.group, "sample": self.sample}


class Trend(NamedTuple):
    labels: dict[str, Any]  # as `TrendCellSet.labels`
    pseudotime: np.ndarray  # [points]
    values: np.ndarray  # [3, points, genes]: the estimate, the lower bound and the upper bound


@dataclass(frozen=True)
class TrendOptions:
    bands: Any  # one of `BAND_TYPES`
    level: float
    period: float | None = None

    def __post_init__(self) -> None:
        get_interval_quantiles(self.level)
        if not isinstance(self.bands, str) or self.bands not in BAND_TYPES:
            raise InputError(f"`bands` must be 'shape' or 'time'; got {self.bands!r}.", parameters=["bands"])
        if self.period is not None and not (isinstance(self.period, Real) and 0 < float(self.period) < np.inf):
            raise InputError(f"`period` must be a positive number; got {self.period!r}.", parameters=["period"])


def fit_trends(
    posterior: PseudotimeSamples,
    cell_sets: list[TrendCellSet],
    expression: dict[str | None, sp.csr_matrix],
    options: TrendOptions,
) -> list[Trend]:
    """Fit one trend to each cell set, given the `expression` [cells, genes] for each lineage.

    The replicates of each group are followed by their mean, whose "sample" label is None.
    """
    trends = [_fit_trend(cell_set, posterior, expression[cell_set.lineage], options) for cell_set in cell_sets]
    has_replicates = cell_sets[0].sample is not None
    return list(_insert_replicate_means(trends, options.level)) if has_replicates else trends


def build_trend_table(trends: list[Trend], genes: list[str]) -> pd.DataFrame:
    """Build a table with one row for each gene, trend and grid point. Labels that are always None are omitted."""
    label_names = [name for name in trends[0].labels if any(trend.labels[name] is not None for trend in trends)]
    tables = []
    for gene_index, gene in enumerate(genes):
        for trend in trends:
            estimate, low, high = trend.values[..., gene_index]
            labels = {name: trend.labels[name] for name in label_names}
            values = {"time": trend.pseudotime, "expression": estimate, "expression_low": low, "expression_high": high}
            tables.append(pd.DataFrame({"gene": gene, **labels, **values}))
    return pd.concat(tables, ignore_index=True)


def _normalize_quantiles(samples: np.ndarray, mean: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `samples` [cells, samples] with their own ranks, but the weighted distribution of `mean` [cells]."""
    mean_order = mean.argsort()
    mean_cdf = weights[mean_order].cumsum() - weights[mean_order] / 2
    sample_order = samples.argsort(0)
    sample_cdf = weights[sample_order].cumsum(0) - weights[sample_order] / 2
    normalized = np.empty(samples.shape)
    np.put_along_axis(normalized, sample_order, np.interp(sample_cdf, mean_cdf, mean[mean_order]), 0)
    return normalized


def _build_common_grid(grids: np.ndarray) -> np.ndarray:
    """Return an even grid [points] from the median start to the median end of `grids` [grids, any length]."""
    return np.linspace(np.median(grids[:, 0]), np.median(grids[:, -1]), _N_GRID_POINTS)


def interpolate_curves(
    target_grid: np.ndarray, source_grid: np.ndarray, curves: np.ndarray, period: float | None = None
) -> np.ndarray:
    """Interpolate `curves` [len(source_grid), genes] linearly to [len(target_grid), genes]."""
    return np.stack([np.interp(target_grid, source_grid, curve, period=period) for curve in curves.T], 1)


def _fit_trend(
    cell_set: TrendCellSet, posterior: PseudotimeSamples, expression: sp.csr_matrix, options: TrendOptions
) -> Trend:
    """Fit one curve per sample. The estimate is the mean of the dominant mode; the band covers all samples."""
    period = options.period
    samples = posterior.samples[cell_set.rows]
    is_dominant_mode = posterior.is_dominant_mode
    if options.bands == "shape":  # for each cell set, because the scale of one lineage varies against the others
        samples = _normalize_quantiles(samples[:, is_dominant_mode], posterior.mean[cell_set.rows], cell_set.weights)
        is_dominant_mode = is_dominant_mode[is_dominant_mode]
    smoother = make_smoother(samples, cell_set.weights, period=period)
    common_grid = _build_common_grid(smoother.grid[is_dominant_mode])
    if period is not None:
        common_grid = np.linspace(0, period, _N_GRID_POINTS)
    fits = smoother.fit_curves(expression[cell_set.rows])  # [samples, bins, genes]
    curves = np.array(
        [interpolate_curves(common_grid, grid, fit, period) for grid, fit in zip(smoother.grid, fits, strict=True)]
    )
    estimate = curves[is_dominant_mode].mean(0)
    # An extreme quantile follows single curves, so its distance from the estimate is smoothed.
    offsets = compute_interval(curves, options.level) - estimate
    low, high = estimate + gaussian_filter1d(offsets, _BAND_SMOOTHING_SD, 1, mode="wrap" if period else "nearest")
    return Trend(cell_set.labels, common_grid, np.stack([estimate, low, high]))


def _insert_replicate_means(trends: list[Trend], level: float) -> Iterator[Trend]:
    """Yield the replicates of each lineage and group, and then their mean."""
    for _, group_trends in groupby(trends, lambda trend: (trend.labels["lineage"], trend.labels["group"])):
        replicates = list(group_trends)
        yield from replicates
        yield _average_replicates(replicates, level)


def _average_replicates(replicates: list[Trend], level: float) -> Trend:
    """Return the mean trend with a Student's t interval, on the pseudotime range that half of the replicates cover."""
    common_grid = _build_common_grid(np.array([trend.pseudotime for trend in replicates]))
    curves = np.array([interpolate_curves(common_grid, trend.pseudotime, trend.values[0]) for trend in replicates])
    n_replicates = len(replicates)
    mean = curves.mean(0)
    if n_replicates == 1:
        half_width = np.nan
    else:
        critical_value = stdtrit(n_replicates - 1, get_interval_quantiles(level)[1])
        half_width = critical_value * curves.std(0, ddof=1) / np.sqrt(n_replicates)
    values = np.stack([mean, mean - half_width, mean + half_width])
    return Trend(replicates[0].labels | {"sample": None}, common_grid, values)
