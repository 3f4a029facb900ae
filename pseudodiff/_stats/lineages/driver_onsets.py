"""The onset of a driver gene: when the difference between its trends in a lineage and the background arises."""

import numpy as np

from pseudodiff._stats.curves import interpolate_curves
from pseudodiff._stats.intervals import compute_interval
from pseudodiff._stats.onsets import find_onsets
from pseudodiff._stats.trend_inputs import TrendInputs
from pseudodiff._stats.trends import N_BINS, Smoother

_MAX_POSTERIOR_SAMPLES = 40


def estimate_driver_onsets(inputs: TrendInputs, genes: np.ndarray, signs: np.ndarray, level: float) -> np.ndarray:
    """Return the onset and its bounds [3, len(genes)]. `inputs` has two lineages: the tested one and the background.

    `signs` [len(genes)] is 1 for a gene that is higher in the lineage, and -1 for one that is lower.
    """
    groups = [group.select_genes(genes) for group in inputs.select_lineages()]
    (onset,) = _find_difference_onsets(groups, [group.make_mean_smoother() for group in groups], signs)
    smoothers = [group.make_posterior_smoother(_MAX_POSTERIOR_SAMPLES) for group in groups]
    low, high = compute_interval(_find_difference_onsets(groups, smoothers, signs), level)
    return np.stack([onset, np.minimum(low, onset), np.maximum(high, onset)])


def _find_difference_onsets(groups: list[TrendInputs], smoothers: list[Smoother], signs: np.ndarray) -> np.ndarray:
    """Return onsets [samples, genes] on the lineage's grid. A shorter background is extended by its last value."""
    lineage, background = (
        smoother.fit_curves(group.spliced) for group, smoother in zip(groups, smoothers, strict=True)
    )
    lineage_grid, background_grid = (smoother.grid for smoother in smoothers)
    # [samples, bins, bins] interpolates linearly from the background's grid to the lineage's.
    interpolation = [
        interpolate_curves(target, source, np.eye(N_BINS))
        for target, source in zip(lineage_grid, background_grid, strict=True)
    ]
    difference = lineage - np.array(interpolation, np.float32) @ background
    return find_onsets(lineage_grid, difference * signs.astype(np.float32))
