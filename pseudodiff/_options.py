"""Validation of the options that several public functions share."""

from numbers import Integral
from typing import Any

import numpy as np

from pseudodiff._errors import InputError
from pseudodiff._memory import require_memory

RandomSource = int | np.random.Generator | None

MIN_SAMPLES = 2
MAX_SAMPLES = 10_000
MAX_SEED = 2**32 - 1
BYTES_PER_SAMPLE = 8  # one float32, and a temporary copy while the samples are gathered and summarized


def validate_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return `value` as an `int`. Raise `InputError` for the parameter `name` unless it is in [minimum, maximum]."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and minimum <= int(value) <= maximum):
        raise InputError(
            f"`{name}` must be an integer from {minimum:,} to {maximum:,}, got {value!r}.", parameters=[name]
        )
    return int(value)


def resolve_seed(rng: RandomSource) -> int:
    """Return an integer seed that reproduces the call when it is passed as `rng`."""
    if rng is None or isinstance(rng, np.random.Generator):
        return int(np.random.default_rng(rng).integers(MAX_SEED))
    return validate_integer("rng", rng, 0, MAX_SEED)


def check_n_samples(n_samples: Any, n_obs: int) -> int:
    """Validate the number of posterior samples, and check that the samples of `n_obs` cells fit in memory."""
    sample_count = validate_integer("n_samples", n_samples, MIN_SAMPLES, MAX_SAMPLES)
    require_memory(
        sample_count * n_obs * BYTES_PER_SAMPLE,
        f"{sample_count:,} samples of {n_obs:,} cells",
        "Lower `n_samples`.",
        parameters=["n_samples"],
    )
    return sample_count
