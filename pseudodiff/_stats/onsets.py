"""The onset of a trend: the pseudotime at which it is halfway through its main change."""

import numpy as np

_PLATEAU_STANDARD_ERRORS = 3
_MAX_PLATEAU_FRACTION = 0.25  # of the height of the rise


def find_onsets(grid: np.ndarray, curves: np.ndarray, noise_sd: np.ndarray | float = 0.0) -> np.ndarray:
    """Return the pseudotime [samples, genes] at which each curve has made half of the rise to its maximum.

    `grid` [samples, bins] is evenly spaced, and `curves` is [samples, bins, genes]. The rise starts at the minimum
    before the maximum. Its duration below the half height is summed, so that repeated crossings due to noise average.
    `noise_sd` [samples, 1, genes] is the standard error of the curves.
    """
    bin_index = np.arange(curves.shape[1])[:, None]
    peak_index = curves.argmax(1, keepdims=True)
    trough_index = np.where(bin_index <= peak_index, curves, np.inf).argmin(1, keepdims=True)
    maximum = np.take_along_axis(curves, peak_index, 1)
    minimum = np.take_along_axis(curves, trough_index, 1)
    # The extreme of a noisy plateau is biased, so each level is the mean of the values within noise of the extreme.
    tolerance = np.minimum(_PLATEAU_STANDARD_ERRORS * noise_sd, _MAX_PLATEAU_FRACTION * (maximum - minimum))
    tolerance = tolerance.astype(curves.dtype)
    high_level = _average_selected_bins(curves, curves >= maximum - tolerance)
    low_level = _average_selected_bins(curves, (curves <= minimum + tolerance) & (bin_index <= peak_index))
    half_height = (high_level + low_level) / 2
    segment_minimum = np.minimum(curves[:, :-1], curves[:, 1:])
    segment_range = np.abs(np.diff(curves, axis=1))
    fraction_below = ((half_height - segment_minimum) / (segment_range + 1e-20)).clip(0, 1)
    is_rising = (bin_index[:-1] >= trough_index) & (bin_index[:-1] < peak_index)
    onset_index = trough_index[:, 0] + (fraction_below * is_rising).sum(1)
    return grid[:, :1] + onset_index * (grid[:, 1:2] - grid[:, :1])


def compute_order_probabilities(onsets: np.ndarray) -> np.ndarray:
    """Return the probability [genes, genes] that the row precedes the column, from `onsets` [samples, genes].

    A tie or an undefined onset counts as 1/2.
    """
    n_genes = onsets.shape[1]
    sign_sum = np.zeros((n_genes, n_genes))
    for sample in onsets:
        sign_sum += np.nan_to_num(np.sign(sample - sample[:, None]))
    return (1 + sign_sum / len(onsets)) / 2


def _average_selected_bins(curves: np.ndarray, is_selected: np.ndarray) -> np.ndarray:
    return (curves * is_selected).sum(1, keepdims=True) / is_selected.sum(1, curves.dtype, keepdims=True)
