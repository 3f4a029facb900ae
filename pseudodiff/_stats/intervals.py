"""Equal-tailed intervals and bootstrap weights."""

import numpy as np

from pseudodiff._errors import InputError


def get_interval_quantiles(level: float) -> tuple[float, float]:
    """Validate the coverage `level`, and return the probabilities of the bounds of an equal-tailed interval."""
    if not 0 < level < 1:
        raise InputError(f"`level` must be between 0 and 1, such as 0.95; got {level!r}.", parameters=["level"])
    return (1 - level) / 2, (1 + level) / 2


def compute_interval(samples: np.ndarray, level: float) -> np.ndarray:
    """Return the lower and upper bounds [2, ...] of the equal-tailed interval of `samples` [samples, ...]."""
    # Weibull plotting positions preserve the coverage for small numbers of samples.
    return np.quantile(samples, get_interval_quantiles(level), axis=0, method="weibull")


def draw_bootstrap_weights(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw one Bayesian bootstrap replicate of `weights` [cells], so that intervals include sampling variability."""
    return weights * rng.standard_exponential(len(weights))
