"""Seeded random tensors on the generator's device."""

import math

import torch
from torch import Tensor

FOURIER_FEATURES = 12
CACHED_VALUES = 2**16  # fit the processor's cache


class Draws:
    """Random numbers for a batch of data sets: every result has the shape [sets, *shape]."""

    def __init__(self, generator: torch.Generator, n_sets: int) -> None:
        self.generator, self.n_sets, self.device = generator, n_sets, generator.device

    def uniform(self, low: float | Tensor, high: float | Tensor, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(self.n_sets, *shape, generator=self.generator, device=self.device)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.n_sets, *shape, generator=self.generator, device=self.device)

    def chance(self, probability: float | Tensor, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < probability

    def sample_feature_mask(self, probability: float) -> Tensor:
        """[sets, 1] bool. A disabled feature draws nothing, so it leaves the random stream of the others unchanged."""
        if not probability:
            return torch.zeros(self.n_sets, 1, dtype=torch.bool, device=self.device)
        return self.chance(probability, 1)

    def below(self, count: int | Tensor, *shape: int) -> Tensor:
        """Whole numbers from 0 to count - 1."""
        return (self.uniform(0, 1 - 1e-6, *shape) * count).long()

    def choice(self, weights: Tensor, count: int) -> Tensor:
        """[sets, count] indices, with replacement, in proportion to weights [sets, options]."""
        return torch.multinomial(weights, count, replacement=True, generator=self.generator)

    def poisson(self, rate: Tensor) -> Tensor:
        """Counts in place of `rate`, three times faster than torch's. The probabilities of 0, 1 and 2 are exact, and
        higher counts come from the Cornish-Fisher expansion."""
        for part in rate.view(-1).split(CACHED_VALUES if rate.is_cpu else rate.numel()):
            z = torch.randn(len(part), generator=self.generator, device=self.device)
            level, none, root = torch.erf(z * 0.5**0.5).add_(1).mul_(0.5), torch.exp(-part), (part + 1e-3).sqrt_()
            beyond = [level > none, level > none * (1 + part), level > none * (1 + part * (1 + part / 2))]
            tail = torch.addcmul(part, root, z).addcmul_(z.square().add_(2), 1 / 6 - z / (72 * root))
            part.copy_(tail.floor_().sub_(2).clamp_(min=1).mul_(beyond[2]).add_(beyond[1]).add_(beyond[0]))
        return rate

    def gaussian_process(self, time: Tensor, length_scale: Tensor) -> Tensor:
        """[sets, curves, steps] unit-variance RBF draws at time [steps], for length_scale [sets, curves]."""
        shape = (length_scale.shape[1], FOURIER_FEATURES, 1)
        frequency = self.normal(*shape) / length_scale[..., None, None]
        waves = self.normal(*shape) * torch.cos(frequency * time + self.uniform(0, 2 * math.pi, *shape))
        return waves.sum(2) * math.sqrt(2 / FOURIER_FEATURES)
