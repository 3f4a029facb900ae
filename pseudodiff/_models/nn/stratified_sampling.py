"""Stratified uniform sampling, which reduces the variance of fractions estimated from few samples."""

import torch
from torch import Tensor


def sample_stratified_uniform(generator: torch.Generator, *shape: int) -> Tensor:
    """Uniform samples on [0, 1). The last axis holds one sample of each equal-width stratum, in random order."""
    stratum_index = torch.rand(shape, generator=generator).argsort(-1)
    offset = torch.rand(*shape[:-1], 1, generator=generator)
    return (stratum_index + offset) / shape[-1]
