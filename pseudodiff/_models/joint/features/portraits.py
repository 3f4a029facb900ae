"""Features of each gene's phase portrait over the landmarks, independent of the gene's identity and scale.

In feature names, the suffixes `_u` and `_s` stand for unspliced and spliced.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pseudodiff._models.joint.features.landmarks import Landmarks
from pseudodiff._models.nn.layers import FeatureDict

N_PORTRAIT_FEATURES = 12
N_GENE_FEATURES = 11
VELOCITY_FEATURES = ("velocity_all_landmarks", "velocity_top_landmarks", "velocity_with_offset", "velocity_z_score")


class AggregatedCounts(NamedTuple):
    """One layer, averaged over each landmark's cells."""

    expression: Tensor  # [datasets, landmarks, genes] mean normalized count, divided by `scale`
    sampling_variance: Tensor  # [datasets, landmarks, genes] of `expression`, at an expression of 1
    scale: Tensor  # [datasets, 1, genes] root mean square of the landmarks' mean normalized counts
    dispersion: Tensor  # [datasets, 1, genes] within-cluster Fano factor; 1 for Poisson noise


def _compute_landmark_weights(landmarks: Landmarks, size_factors: Tensor) -> Tensor:
    """Weights [datasets, 1, landmarks] that sum to 1, proportional to the square root of the summed size factors."""
    return torch.nn.functional.normalize(landmarks.sum(size_factors).sqrt().mT, p=1, dim=-1)


def aggregate_counts(landmarks: Landmarks, counts: Tensor, size_factors: Tensor) -> AggregatedCounts:
    """Average `counts` [datasets, cells, genes] by landmark, normalized by `size_factors` [datasets, cells, 1]."""
    n_landmarks = landmarks.size.shape[1]
    n_cells = counts.shape[1]
    count_sums = landmarks.sum(counts)
    exposure = landmarks.sum(size_factors)
    mean_counts = count_sums / exposure

    total_sum_of_squares = size_factors.reciprocal().mT @ counts.square()
    within_sum_of_squares = total_sum_of_squares - (count_sums * mean_counts).sum(1, keepdim=True)
    within_variance = within_sum_of_squares / (n_cells - n_landmarks)
    dispersion = (within_variance / (counts.mean(1, keepdim=True) + 1e-6)).clamp(0.02, 1e3)
    scale = (_compute_landmark_weights(landmarks, size_factors) @ mean_counts.square()).sqrt() + 1e-4
    return AggregatedCounts(mean_counts / scale, dispersion / (scale * exposure), scale, dispersion)


def swap_layers(portraits: FeatureDict) -> FeatureDict:
    """`portraits` with the unspliced and spliced features swapped and the velocities negated."""
    swapped = {name: -portraits[name] for name in VELOCITY_FEATURES}
    for prefix in ("sqrt", "linear", "neighbor"):
        swapped[f"{prefix}_u"] = portraits[f"{prefix}_s"]
        swapped[f"{prefix}_s"] = portraits[f"{prefix}_u"]
    return portraits | swapped


def _fit_steady_state_ratio(unspliced: Tensor, spliced: Tensor, instrument: Tensor, weight: Tensor) -> Tensor:
    """Instrumental variable estimate [datasets, 1, genes] of the slope of `unspliced` on `spliced`."""
    return ((weight @ (unspliced * instrument)) / (weight @ (spliced * instrument) + 1e-4)).clamp(max=4)


def _remove_linear_trend(values: Tensor, predictor: Tensor, weight: Tensor) -> Tensor:
    """Residuals of the weighted regression of `values` on `predictor` [datasets, landmarks, genes], with intercept."""
    predictor = predictor - weight @ predictor
    values = values - weight @ values
    return values - predictor * (weight @ (values * predictor)) / (weight @ predictor.square() + 1e-3)


def _compute_correlation(left: Tensor, right: Tensor, weight: Tensor) -> Tensor:
    """Weighted Pearson correlation [datasets, 1, genes] over the landmarks."""
    left = left - weight @ left
    right = right - weight @ right
    return weight @ (left * right) / ((weight @ left.square()) * (weight @ right.square()) + 1e-8).sqrt()


def _compute_signal_to_noise(layer: AggregatedCounts, weight: Tensor) -> Tensor:
    """Variance between landmarks divided by the mean sampling variance, [datasets, 1, genes]."""
    signal_variance = weight @ (layer.expression - weight @ layer.expression).square()
    return signal_variance / (weight @ (layer.sampling_variance * layer.expression) + 1e-6)


def extract_gene_features(
    landmarks: Landmarks, layers: list[Tensor], size_factors: list[Tensor], conductance: Tensor
) -> tuple[FeatureDict, FeatureDict]:
    """`Features.portraits` and `Features.genes`, from `Cells.layers` and their `size_factors`.

    For expression-only data, the single layer is used as both, so that every velocity is zero.
    """
    weight = _compute_landmark_weights(landmarks, size_factors[-1])
    aggregated_layers = [
        aggregate_counts(landmarks, counts, factors) for counts, factors in zip(layers, size_factors, strict=True)
    ]
    unspliced_layer = aggregated_layers[0]
    spliced_layer = aggregated_layers[-1]
    unspliced = unspliced_layer.expression
    spliced = spliced_layer.expression

    # Neighbor means exclude the landmark itself, so their noise is independent of its noise.
    neighbor_weights = conductance * weight
    neighbor_weights = neighbor_weights / neighbor_weights.sum(-1, keepdim=True)
    neighbor_unspliced = neighbor_weights @ unspliced
    neighbor_spliced = neighbor_weights @ spliced

    # The total is a valid instrument: count noise in the sum of the layers is uncorrelated with that in the difference.
    total_scale = unspliced_layer.scale + spliced_layer.scale
    total = (unspliced * unspliced_layer.scale + spliced * spliced_layer.scale) / total_scale
    steady_state_ratio = _fit_steady_state_ratio(unspliced, spliced, total, weight)
    residual = unspliced - steady_state_ratio * spliced
    neighbor_residual = neighbor_unspliced - steady_state_ratio * neighbor_spliced
    smoothed_expression = 0.7 * total + 0.3 * neighbor_spliced + 0.03
    residual_variance = (unspliced_layer.sampling_variance + spliced_layer.sampling_variance) * smoothed_expression
    z_score = residual / residual_variance.sqrt()
    reliability = 1 / (1 + 5 * residual_variance)

    # The steady-state line is fitted to all landmarks, to those with the highest expression, and with an intercept.
    top_ratio = _fit_steady_state_ratio(unspliced, spliced, total.square().square(), weight)
    velocities = (
        2 * reliability * residual,
        2 * reliability * (unspliced - top_ratio * spliced),
        2 * reliability * _remove_linear_trend(residual, total, weight),
        z_score / 2,
    )
    portraits = {
        name: velocity / (1 + velocity.abs() / 5) for name, velocity in zip(VELOCITY_FEATURES, velocities, strict=True)
    }
    portraits |= {
        "position": 2 * (total + 0.05).sqrt(),
        "reliability": reliability,
        "sqrt_u": unspliced.sqrt(),
        "sqrt_s": spliced.sqrt(),
        "linear_u": unspliced.clamp(max=5) / 2,
        "linear_s": spliced.clamp(max=5) / 2,
        "neighbor_u": neighbor_unspliced.sqrt(),
        "neighbor_s": neighbor_spliced.sqrt(),
    }
    gene_features = {
        "scale_u": (unspliced_layer.scale + 0.01).log() / 3,
        "scale_s": (spliced_layer.scale + 0.01).log() / 3,
        "dispersion_u": (unspliced_layer.dispersion + 0.01).log() / 3,
        "dispersion_s": (spliced_layer.dispersion + 0.01).log() / 3,
        "signal_to_noise_u": _compute_signal_to_noise(unspliced_layer, weight).log1p() / 3,
        "signal_to_noise_s": _compute_signal_to_noise(spliced_layer, weight).log1p() / 3,
        "residual_power": (weight @ z_score.square()).log1p() / 2,
        "mean": weight @ spliced,
        "layer_correlation": _compute_correlation(unspliced, spliced, weight),
        "residual_smoothness": _compute_correlation(residual, neighbor_residual, weight),
        "smoothness": _compute_correlation(spliced, neighbor_spliced, weight),
    }
    return portraits, {name: values.mT for name, values in gene_features.items()}
