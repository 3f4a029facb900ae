"""The distribution of each cell's pseudotime given the landmarks' pseudotimes. The cost is linear in the cells."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, softplus

from pseudodiff._models.nn.layers import ChannelLinear, build_mlp, zero_initialize

N_KERNEL_KEYS = 4  # the biases of the narrow and wide attention kernels, then their log precisions
KEY_WIDTH = 12
HIDDEN_WIDTH = 32
NARROW_KERNEL_PRECISION = 8.0
WIDE_KERNEL_PRECISION = 1.5


class LandmarkContext(NamedTuple):
    """The landmarks that cells attend to."""

    centers: Tensor  # [batch, landmarks, dims]
    gradient_operator: Tensor  # [batch, dims, landmarks] maps the landmarks' pseudotimes to their global gradient
    keys: Tensor  # [batch, landmarks, N_KERNEL_KEYS + KEY_WIDTH] output of `Readout.keys`
    covariates: Tensor  # [batch, landmarks, covariates] mean over each landmark's cells


class TruncatedLogistic(NamedTuple):
    """A logistic distribution truncated to [0, 1], so that the pseudotime range does not depend on the cell count."""

    loc: Tensor
    scale: Tensor

    def compute_log_density(self, value: Tensor) -> Tensor:
        z_score = (value - self.loc) / self.scale
        lower_z = -self.loc / self.scale
        upper_z = (1 - self.loc) / self.scale
        log_normalizer = logsigmoid(upper_z) + logsigmoid(-lower_z) + torch.log(-torch.expm1(lower_z - upper_z))
        return logsigmoid(z_score) + logsigmoid(-z_score) - self.scale.log() - log_normalizer

    def compute_quantile(self, probability: Tensor) -> Tensor:
        """The inverse cumulative distribution function at `probability`."""
        lower_cdf = torch.sigmoid(-self.loc / self.scale)
        upper_cdf = torch.sigmoid((1 - self.loc) / self.scale)
        z_score = torch.logit(lower_cdf.lerp(upper_cdf, probability), 1e-7)
        return z_score.mul_(self.scale).add_(self.loc).clamp_(0, 1)


class _LocalMoments(NamedTuple):
    """Moments of the landmarks under each cell's attention weights."""

    mean_position: Tensor  # [batch, dims, cells]
    position_variance: Tensor  # [batch, 1, cells] summed over the dimensions
    mean_pseudotime: Tensor  # [batch, samples, cells]
    pseudotime_variance: Tensor  # [batch, samples, cells]

    @classmethod
    def from_raw_moments(
        cls, mean_position: Tensor, mean_squared_norm: Tensor, mean_pseudotime: Tensor, mean_squared_pseudotime: Tensor
    ) -> _LocalMoments:
        position_variance = (mean_squared_norm - mean_position.square().sum(1, keepdim=True)).clamp(min=0) + 0.1
        pseudotime_variance = mean_squared_pseudotime.addcmul(mean_pseudotime, mean_pseudotime, value=-1).clamp(min=0)
        return cls(mean_position, position_variance, mean_pseudotime, pseudotime_variance)


class Readout(nn.Module):
    """Local linear regression of pseudotime on the landmarks, with learned kernels, step sizes and scale.

    A cell's first covariate is its log depth. The others encode the conditioning, and can also shift its pseudotime.
    Results in AnnData store this module's parameters by name, so its attribute names are part of that format.
    """

    def __init__(self, width: int, n_covariates: int) -> None:
        super().__init__()
        self.keys = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, N_KERNEL_KEYS + KEY_WIDTH))
        self.sharpness = build_mlp(2, 16, 2, ChannelLinear)
        n_inputs = KEY_WIDTH + 2 * n_covariates + 5
        self.hidden = nn.Sequential(build_mlp(n_inputs, HIDDEN_WIDTH, HIDDEN_WIDTH, ChannelLinear), nn.SiLU())
        self.out = zero_initialize(ChannelLinear(HIDDEN_WIDTH, 7 + n_covariates - 1))

    def forward(
        self, landmarks: LandmarkContext, coordinates: Tensor, covariates: Tensor, landmark_pseudotime: Tensor
    ) -> TruncatedLogistic:
        """The distribution [batch, cells, samples] of the cells' pseudotimes.

        `coordinates` is [batch, cells, dims], `covariates` is [batch, cells, covariates], and `landmark_pseudotime`
        is [batch, landmarks, samples].
        """
        # Cells are moved to the last axis, because operations on short rows are several times slower.
        coordinates = coordinates.mT.contiguous()
        covariates = covariates.mT.contiguous()
        centers = landmarks.centers
        narrow_weights, wide_weights, log_distance = self._compute_attention(landmarks, coordinates, covariates[:, :1])

        moment_terms = [
            centers,
            centers.square().sum(-1, keepdim=True),
            landmark_pseudotime,
            landmark_pseudotime.square(),
        ]
        *narrow_raw_moments, mean_covariates, mean_keys = _compute_weighted_means(
            narrow_weights, *moment_terms, landmarks.covariates, landmarks.keys[..., N_KERNEL_KEYS:]
        )
        narrow = _LocalMoments.from_raw_moments(*narrow_raw_moments)
        wide = _LocalMoments.from_raw_moments(*_compute_weighted_means(wide_weights, *moment_terms))
        offset = coordinates - narrow.mean_position
        covariate_residuals = covariates - mean_covariates

        inputs = [
            mean_keys,
            covariates,
            covariate_residuals,
            log_distance,
            offset.square().sum(1, keepdim=True).log1p(),
            narrow_weights.amax(1, keepdim=True),
            narrow.position_variance.log(),
            wide.position_variance.log(),
        ]
        outputs = self.out(self.hidden(torch.cat(inputs, 1)))
        gains, raw_variance_weights, covariate_effects = outputs.split([4, 3, covariates.shape[1] - 1], 1)

        # Extrapolate from the local mean pseudotime to the cell, along the global gradient and two local gradients.
        wide_fraction, global_gain, narrow_gain, wide_gain = gains.split(1, 1)
        narrow_gain = (narrow_gain + 0.3) / narrow.position_variance
        wide_gain = (wide_gain + 0.3) / wide.position_variance
        slope_weights = torch.addcmul(narrow_weights * narrow_gain, wide_weights, wide_gain) * (centers @ offset)
        local_step = landmark_pseudotime.mT @ slope_weights
        global_step = (landmarks.gradient_operator @ landmark_pseudotime).mT @ offset
        loc = torch.addcmul(local_step, global_step, global_gain + 0.3)
        for fraction, gain, moments in ((1 - wide_fraction, narrow_gain, narrow), (wide_fraction, wide_gain, wide)):
            centering = gain * (offset * moments.mean_position).sum(1, keepdim=True)
            loc = loc.addcmul(moments.mean_pseudotime, fraction - centering)

        variance_weights = softplus(2 * raw_variance_weights - 1).square()
        variance_floor, narrow_variance_weight, wide_variance_weight = variance_weights.split(1, 1)
        variance = (0.003 * variance_floor + 4e-6).addcmul(narrow_variance_weight, narrow.pseudotime_variance)
        scale = variance.addcmul(0.3 * wide_variance_weight, wide.pseudotime_variance).sqrt()

        conditioning_shift = (2 * covariate_effects * covariate_residuals[:, 1:]).sum(1, keepdim=True)
        loc = loc.addcmul(scale, conditioning_shift)
        return TruncatedLogistic(loc.clamp(-4 * scale, 1 + 4 * scale).mT, scale.mT)

    def _compute_attention(
        self, landmarks: LandmarkContext, coordinates: Tensor, log_depth: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gaussian kernel attention of the cells at `coordinates` [batch, dims, cells] to the landmarks.

        Returns the narrow and the wide weights [batch, landmarks, cells], and the log squared distance to the nearest
        landmark [batch, 1, cells].
        """
        # Squared distances without the cell's squared norm, which is the same for all landmarks.
        center_norms = landmarks.centers.square().sum(-1, keepdim=True)
        partial_distance = torch.baddbmm(center_norms, landmarks.centers, coordinates, alpha=-2)
        min_partial_distance = partial_distance.amin(1, keepdim=True)
        nearest_distance = (min_partial_distance + coordinates.square().sum(1, keepdim=True)).clamp(min=0)
        excess_distance = partial_distance - min_partial_distance
        log_distance = (nearest_distance + 0.05).log()

        keys = landmarks.keys.split(1, -1)
        log_sharpness = self.sharpness(torch.cat([log_distance, log_depth], 1)).clamp(-4, 4)
        sharpness = log_sharpness.exp() / (nearest_distance + 0.5)
        weights = []
        for kernel_index, base_precision in enumerate((NARROW_KERNEL_PRECISION, WIDE_KERNEL_PRECISION)):
            scaled_distance = excess_distance * sharpness[:, kernel_index, None]
            landmark_precision = (keys[2 + kernel_index] / 3).exp()
            logits = torch.addcmul(keys[kernel_index], scaled_distance, landmark_precision, value=-base_precision)
            weights.append(logits.clamp_(min=-40).softmax(1))
        return weights[0], weights[1], log_distance


def _compute_weighted_means(weights: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
    """Means [batch, k, cells] of `values` [batch, landmarks, k] under `weights` [batch, landmarks, cells].

    All are computed in a single matrix product.
    """
    means = torch.cat(values, -1).mT @ weights
    return means.split([value.shape[-1] for value in values], 1)
