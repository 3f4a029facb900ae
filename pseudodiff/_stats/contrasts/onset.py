"""Change point estimation: the pseudotime at which a gene starts to differ between two conditions."""

import numpy as np
from scipy.special import softmax

from pseudodiff._stats.contrasts.moderated import DEFAULT_REPLICATE_SD
from pseudodiff._stats.intervals import get_interval_quantiles

_GRID_SIZE = 30  # candidate onsets
_PULSE_LENGTHS = np.array([1, 2, 3, 4]) / 6  # fractions of the pseudotime range
_TEMPLATE_PRIOR = np.array([0.6, 0.1, *[0.3 / len(_PULSE_LENGTHS)] * len(_PULSE_LENGTHS)])  # step, ramp, pulses
_TEMPLATE_RESIDUAL_SD = 0.1  # deviation of a state's true difference from the template


def fit_onset(
    difference: np.ndarray,
    variance: np.ndarray,
    mean_expression: np.ndarray,
    state_pseudotime: np.ndarray,
    pseudotime_range: tuple[float, float],
    confidence_level: float,
) -> np.ndarray:
    """Onset [3, genes]: the posterior median of the start of a step, ramp or pulse, and the bounds of its interval.

    The relative `difference`, its `variance` and `mean_expression` are [states, genes]. `state_pseudotime` is
    [states, 1 + samples]: the posterior mean, then the posterior samples.
    """
    pseudotime = state_pseudotime[:, 0]
    range_length = max(pseudotime_range[1] - pseudotime_range[0], 1e-6)
    grid = pseudotime_range[0] + range_length * np.arange(_GRID_SIZE) / _GRID_SIZE
    elapsed = (pseudotime - grid[:, None]) / range_length  # [grid, states]
    cdf = _compute_onset_posterior(difference, variance, mean_expression, elapsed).cumsum(0)

    def compute_quantile(probability: float) -> np.ndarray:
        return grid[(cdf < probability).sum(0).clip(max=_GRID_SIZE - 1)]

    quantiles = get_interval_quantiles(confidence_level)
    median = compute_quantile(0.5)
    low = compute_quantile(quantiles[0])
    high = compute_quantile(quantiles[1])

    # Widen the interval by the grid spacing, and by the pseudotime uncertainty of the state at the onset.
    onset_state = np.abs(pseudotime[:, None] - median).argmin(0)
    deviations = state_pseudotime[:, 1:] - pseudotime[:, None]
    lower_deviation, upper_deviation = np.quantile(deviations, quantiles, axis=1)[:, onset_state]
    grid_spacing = range_length / _GRID_SIZE
    low = median - np.hypot(median - low + grid_spacing, np.minimum(lower_deviation, 0))
    high = median + np.hypot(high - median + grid_spacing, np.maximum(upper_deviation, 0))
    return np.clip([median, low, high], 0, 1)


def _compute_onset_posterior(
    difference: np.ndarray, variance: np.ndarray, mean_expression: np.ndarray, elapsed: np.ndarray
) -> np.ndarray:
    """Posterior [grid, genes], marginalized over templates. `elapsed` [grid, states] is relative to each onset."""
    step = elapsed >= 0
    ramp = step * elapsed
    pulses = [step & (elapsed < pulse_length) for pulse_length in _PULSE_LENGTHS]
    templates = np.stack([step, ramp, *pulses])  # [templates, grid, states]

    # Replicate effects add an offset to the difference that all states share. It is marginalized out.
    precision = 1 / (variance + _TEMPLATE_RESIDUAL_SD**2)
    offset_variance = 1 / (precision.sum(0) + DEFAULT_REPLICATE_SD**-2)
    offset = offset_variance * (precision * difference).sum(0)
    score = templates @ (precision * (difference - offset))  # [templates, grid, genes]
    information = templates**2 @ precision - offset_variance * (templates @ precision) ** 2 + 1e-9
    # The conditions can only diverge where the gene is expressed.
    local_expression = softmax(-0.5 * (elapsed * _GRID_SIZE) ** 2, axis=1) @ mean_expression + 1e-30
    log_prior = np.log(_TEMPLATE_PRIOR)[:, None, None] + np.log(local_expression)
    return softmax(score**2 / information / 2 + log_prior, axis=(0, 1)).sum(0)
