"""Low-rank effects on log expression: factors per cell times loadings per gene."""

from typing import NamedTuple

import torch
from torch import Tensor

from pseudodiff.simulation.sampler import BatchedSampler


class Effect(NamedTuple):
    """A low-rank term of the log abundances."""

    unspliced: Tensor  # [sets, cells, factors]
    spliced: Tensor  # [sets, cells, factors]
    loadings: Tensor  # [sets, factors, genes]


def sum_effects(effects: list[Effect], n_layers: int) -> Tensor:
    """Sum `effects` to a log factor [sets, cells, layers, genes]. A single layer uses the spliced factors."""
    *layers, loadings = zip(*effects, strict=True)
    factors = torch.stack([torch.cat(layer, 2) for layer in layers[-n_layers:]], 2)
    return (factors.flatten(1, 2) @ torch.cat(loadings, 1)).unflatten(1, (-1, n_layers)).clamp_(-5, 5)


def sample_sparse_loadings(sampler: BatchedSampler, gene_fraction: Tensor, n_factors: int, n_genes: int) -> Tensor:
    """Sample loadings [sets, factors, genes] that are standard normal with probability `gene_fraction`, else 0."""
    return sampler.sample_bernoulli(gene_fraction, n_factors, n_genes) * sampler.sample_normal(n_factors, n_genes)
