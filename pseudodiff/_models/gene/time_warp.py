"""The error of a fitted curve's pseudotime: a phase portrait determines the cells' order better than their spacing."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pseudodiff._models.gene.curve import N_BINS, PhaseCurveMixture
from pseudodiff._models.nn.layers import TransformerBlock, build_mlp, zero_initialize

MIN_BIN_PROBABILITY = 1e-7  # keeps the log probability of every pseudotime finite
WARP_SCALE = 0.9  # in units of `TimeWarp.scale`; calibrated for interval coverage on simulations
MIN_WARP_SLOPE = 0.1  # keeps the warp strictly increasing, so that it creates no ties


class TimeWarp(NamedTuple):
    """The distribution of the error in each bin's pseudotime, in units of bins."""

    shift: Tensor  # [curves, N_BINS, 1]
    scale: Tensor  # [curves, N_BINS, 1]

    def compute_bin_logits(self, responsibilities: Tensor) -> Tensor:
        """Log probability [curves, cells, N_BINS] of the true bin, from `responsibilities` [curves, N_BINS, cells]."""
        bin_index = torch.arange(N_BINS, device=responsibilities.device)
        z_score = (bin_index - bin_index[:, None] - self.shift) / self.scale
        error_kernel = (-3 * (z_score.square() / 5).log1p()).softmax(-1)  # Student's t with 5 degrees of freedom
        return (responsibilities.mT @ error_kernel + MIN_BIN_PROBABILITY).log()

    def transform_pseudotime(self, pseudotime: Tensor, curve_index: Tensor, noise: Tensor) -> Tensor:
        """Apply a random monotonic warp to each sample of `pseudotime` [cells, samples].

        `curve_index` is [samples], and `noise` is standard normal, [samples, 2]. A warp displaces all cells together.
        The diffusion cannot sample such a global mode in a few steps, because its first step already fixes it.
        """
        bin_edges = torch.linspace(0, 1, N_BINS + 1, device=pseudotime.device)
        bin_scale = nn.functional.pad(self.scale[curve_index, :, 0], (1, 1))  # the zero padding fixes 0 and 1
        edge_scale = (bin_scale[:, 1:] * bin_scale[:, :-1]).sqrt()
        cosine_basis = torch.stack([torch.ones_like(bin_edges), torch.cos(math.pi * bin_edges)])
        displacement = WARP_SCALE * (noise @ cosine_basis) * edge_scale / N_BINS
        sorted_edges = (bin_edges + displacement).sort(-1).values  # sorting preserves the order of the cells
        warped_edges = sorted_edges.clamp(0, 1).lerp(bin_edges, MIN_WARP_SLOPE).T

        bin_index = (pseudotime * N_BINS).long().clamp(max=N_BINS - 1)
        lower_edge = warped_edges.gather(0, bin_index)
        upper_edge = warped_edges.gather(0, bin_index + 1)
        return lower_edge.lerp(upper_edge, pseudotime * N_BINS - bin_index)


class TimeWarpNetwork(nn.Module):
    """A Transformer whose tokens are a curve's bins."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = build_mlp(11, 2 * width, width)
        self.blocks = nn.Sequential(
            TransformerBlock(width),
            TransformerBlock(width),
            nn.LayerNorm(width),
            zero_initialize(nn.Linear(width, 2)),
        )

    def forward(self, curves: PhaseCurveMixture, n_cells: int) -> TimeWarp:
        """The error distribution of `curves` [curves, N_BINS, ...] that were fitted to `n_cells` cells."""
        weights = curves.weights[..., None]
        tangent = torch.gradient(curves.mean, dim=1)[0]
        bin_separation = (tangent.square() / curves.variance).sum(-1, keepdim=True)
        bin_position = 4 * torch.arange(N_BINS, device=weights.device)[:, None] / N_BINS - 2
        features = [
            curves.mean,
            3 * tangent,
            curves.variance.log() / 2 + 1.3,
            (bin_separation + 0.01).log() / 2,
            (N_BINS * weights).log(),
            4 * weights.cumsum(1) - 2,
            bin_position.expand_as(weights),
            torch.full_like(weights, math.log(n_cells / 500)),
        ]
        tokens = self.embed(torch.asinh(torch.cat(features, -1)))
        shift, log_scale = self.blocks(tokens).clamp(-3, 3).split(1, -1)
        return TimeWarp(shift, (log_scale + 0.5).exp())
