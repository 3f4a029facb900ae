"""Project query cells onto a reference model through the features that both have, and score their novelty.

A feature is one gene in one layer, as in the reference's projection.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from pseudodiff._inference.mapping.similarity import is_unrelated_query
from pseudodiff._models.joint.features.extraction import N_CELL_COVARIATES
from pseudodiff._models.joint.reference_model import ReferenceModel
from pseudodiff._precision import use_float32
from pseudodiff._preprocessing.normalization import PSEUDOCOUNT, log_normalize_sparse
from pseudodiff._preprocessing.pca import N_COMPONENTS, compute_depth_shrinkage, compute_principal_axes, multiply_layers
from pseudodiff._preprocessing.sparse import CSRArrays, with_data

RIDGE_PENALTY = 0.01

N_BATCH_FACTOR_STEPS = 2
BATCH_FACTOR_PRIOR_CELLS = 10.0  # shrinks a feature's batch factor toward 1 if few cells express it
MAX_BATCH_FACTOR_Z_SCORE = 3.0  # robust; a larger difference is attributed to biology, not to batch
MAD_TO_SD = 1.48
MIN_EXPECTED_COUNTS = 50  # a feature with this many expected counts and none observed was not measured

N_NOVEL_AXES = 8
NOISE_EDGE_FACTOR = 1.5  # a novel axis has a variance above this multiple of the Marchenko-Pastur upper edge
NOVEL_AXIS_Z_THRESHOLD = 6.0  # standard deviations of the noise
MODE_Z_THRESHOLD = 4.0  # standard deviations of the densest group of cells, which a novel cell must exceed too
NORMAL_SHORTEST_QUARTER = 0.637  # the width of the central quarter of a standard normal distribution
RESIDUAL_RATIO_THRESHOLD = 2.5  # of a cell's squared residual to the reference's mean
MAX_JITTER_WIDTH = 0.9  # of the uniform noise that is added to a novel cell's pseudotime

ENDPOINT_COVARIATES = slice(1, 3)  # the root and terminal indicators of `build_cell_covariates`
LOG_EXPRESSION_OFFSET = 0.01  # bounds the fold change of genes with almost no expression


class _QueryScores(NamedTuple):
    components: Tensor  # [1, cells, components]
    novel_axis_scores: Tensor  # [cells, N_NOVEL_AXES]
    squared_residual: Tensor  # [cells, 1] summed over the shared features, in units of the noise variance


@dataclass(frozen=True)
class QueryModel:
    """A reference model adapted to one query batch."""

    reference: ReferenceModel
    is_shared: Tensor  # [features] bool
    log_batch_factor: Tensor  # [features] of the query relative to the reference
    novel_axes: Tensor  # [features, N_NOVEL_AXES] along which the query varies and the reference does not
    is_unrelated: bool = False  # the query's mean expression contradicts the reference, so every cell is novel

    def normalize_counts(self, layers: list[sp.csr_matrix]) -> tuple[list[CSRArrays], Tensor, Tensor]:
        """Return batch-corrected log expression as in the reference, with relative depth and log total [cells, 1]."""
        mean_counts = self.reference.projection.mean_counts
        corrections = (self.is_shared * (-self.log_batch_factor).exp()).view(len(layers), -1).numpy()
        corrected = [
            with_data(layer, layer.data * correction[layer.indices])
            for layer, correction in zip(layers, corrections, strict=True)
        ]
        shared_mean_counts = mean_counts * self.is_shared.view_as(mean_counts)
        shared_total = multiply_layers(corrected, torch.ones(len(self.is_shared), 1))
        extrapolated_total = shared_total * mean_counts.sum() / shared_mean_counts.sum()
        log_expression, relative_depth = log_normalize_sparse(corrected, shared_mean_counts)
        return log_expression, relative_depth, extrapolated_total.log1p()

    def compute_shared_basis(self) -> tuple[Tensor, Tensor]:
        """Return the reference's basis on the shared features and its ridge inverse, [features, components + 1].

        The last column is the depth axis.
        """
        basis = self.reference.projection.compute_basis()[0] * self.is_shared[:, None]
        regularized_gram = basis.T @ basis + RIDGE_PENALTY * torch.eye(basis.shape[1])
        return basis, (1 + RIDGE_PENALTY) * basis @ torch.linalg.inv(regularized_gram)

    @use_float32()
    @torch.inference_mode()
    def map_block(self, layers: list[sp.csr_matrix], block_index: int, landmark_annotations: Tensor) -> np.ndarray:
        """Return [cells, n_samples + 3 + k] for one block of aligned layers.

        The columns are those of `LandmarkSamples.sample_pseudotime`, the novelty score, and the weighted mean of
        `landmark_annotations` [landmarks, k].
        """
        landmark_samples = self.reference.landmark_samples
        basis, basis_inverse = self.compute_shared_basis()
        log_expression, relative_depth, log_total = self.normalize_counts(layers)
        scores = self.project_cells(log_expression, relative_depth, basis, basis_inverse)
        is_empty = log_total == 0
        novelty = self._score_novelty(scores, relative_depth, basis).masked_fill(is_empty | self.is_unrelated, 1)

        coordinates = self.compute_coordinates(scores)
        landmark_weights = landmark_samples.compute_landmark_weights(coordinates)
        covariates = self._impute_covariates(landmark_weights, log_total)
        jitter_width = MAX_JITTER_WIDTH * (5 * novelty - 1.75).clamp(0, 1)  # a ramp from novelty 0.35 to 0.55
        output = landmark_samples.sample_pseudotime(coordinates, covariates, is_empty, block_index, jitter_width)
        return torch.cat([output, novelty, landmark_weights @ landmark_annotations], 1).numpy()

    def compute_coordinates(self, scores: _QueryScores) -> Tensor:
        """Return the coordinates [1, cells, dims] that the cells would have as part of the reference."""
        return scores.components * self.reference.score_inflation @ self.reference.components_to_coordinates

    def project_cells(
        self, log_expression: list[CSRArrays], relative_depth: Tensor, basis: Tensor, basis_inverse: Tensor
    ) -> _QueryScores:
        """Project the centered, standardized expression, without densifying it."""
        projection = self.reference.projection
        precision = projection.compute_precision()[0].T * self.is_shared[:, None]  # [features, 1]
        mean = projection.mean[0].T  # [features, 1]
        axes = torch.cat([basis_inverse, basis, self.novel_axes, precision * mean], 1) * precision
        products = multiply_layers(log_expression, axes) - mean.T @ axes
        column_counts = [N_COMPONENTS + 1, N_COMPONENTS + 1, N_NOVEL_AXES, 1]
        coefficients, basis_scores, novel_axis_scores, mean_product = products.split(column_counts, 1)
        components = coefficients[:, :N_COMPONENTS] * compute_depth_shrinkage(relative_depth)

        # |x - mean|^2 = |x|^2 - |mean|^2 - 2 (x - mean) . mean, of which the basis explains a part.
        squared_expression = [with_data(layer, layer.data**2) for layer in log_expression]
        norm_difference = multiply_layers(squared_expression, precision.square()) - (precision * mean).square().sum()
        explained = (coefficients * basis_scores).sum(1, keepdim=True)
        squared_residual = (norm_difference - 2 * mean_product - explained).clamp(min=1e-6)
        return _QueryScores(components[None], novel_axis_scores, squared_residual)

    def _impute_covariates(self, landmark_weights: Tensor, log_total: Tensor) -> Tensor:
        """Return the readout's covariates [landmark sets, cells, covariates]. Time points are encoded as unknown.

        The readout shifts labeled root cells earlier, and their unlabeled neighbors later. A query cell's label is
        unknown, so it is marginalized: the cell is labeled in the same fraction of the landmark sets as similar
        reference cells are. The same holds for terminal cells.
        """
        landmark_samples = self.reference.landmark_samples
        landmark_covariates = landmark_samples.landmark_context.covariates
        n_sets = len(landmark_covariates)
        label_probability = landmark_weights @ landmark_covariates[0, :, ENDPOINT_COVARIATES]
        thresholds = (torch.arange(n_sets) + 0.5) / n_sets
        covariates = torch.zeros(n_sets, len(log_total), N_CELL_COVARIATES)
        covariates[..., :1] = (log_total - landmark_samples.mean_log_depth[0]).clamp(-3, 1)
        covariates[..., ENDPOINT_COVARIATES] = label_probability > thresholds[:, None, None]
        return covariates

    def _score_novelty(self, scores: _QueryScores, relative_depth: Tensor, basis: Tensor) -> Tensor:
        """Return the novelty score [cells, 1] in (0, 1), which exceeds 0.5 if any of three ratios exceeds 1.

        Each ratio compares a statistic with its threshold: the distance to the nearest landmark and the score on a
        novel axis, both relative to the cell's own noise, and that noise relative to the reference's.
        """
        reference = self.reference
        relative_noise = scores.squared_residual / (reference.residual_variance @ self.is_shared.float())
        shared_fraction = basis.square().sum() / reference.projection.compute_basis().square().sum()
        # Without `score_inflation`, which would make the reference's own cells novel if they are part of the query.
        coordinates = scores.components @ reference.components_to_coordinates
        squared_distance = reference.landmark_samples.compute_squared_distance(coordinates)[:, None]
        distance_ratio = squared_distance * shared_fraction / (reference.distance_threshold * relative_noise)
        squared_z_scores = scores.novel_axis_scores.square() * self.is_shared.sum() / scores.squared_residual
        novel_axis_ratios = squared_z_scores / NOVEL_AXIS_Z_THRESHOLD**2
        residual_ratio = relative_noise * relative_depth.clamp(max=1) / RESIDUAL_RATIO_THRESHOLD
        max_ratio = torch.cat([distance_ratio, novel_axis_ratios, residual_ratio], 1).amax(1, keepdim=True)
        return torch.sigmoid(6 * max_ratio.clamp(min=1e-3).log())


@use_float32()
@torch.inference_mode()
def fit_query_model(reference: ReferenceModel, layers: list[sp.csr_matrix], is_shared: np.ndarray) -> QueryModel:
    """Fit batch factors and novel axes to the aligned `layers` of some query cells, given `is_shared` [features].

    Only the residual of the reference's basis counts as a batch effect. A query of a single stage of the trajectory is
    therefore not corrected toward the reference's mean.
    """
    n_features = len(is_shared)
    model = QueryModel(
        reference=reference,
        is_shared=torch.from_numpy(is_shared),
        log_batch_factor=torch.zeros(n_features),
        novel_axes=torch.zeros(n_features, N_NOVEL_AXES),
    )
    is_detected = torch.from_numpy(np.hstack([layer.getnnz(axis=0) > 0 for layer in layers]))
    for _ in range(N_BATCH_FACTOR_STEPS):
        model = _update_batch_factors(model, layers, is_detected)
    return replace(model, novel_axes=_fit_novel_axes(model, layers), is_unrelated=_detect_unrelated(model, layers))


def _detect_unrelated(model: QueryModel, layers: list[sp.csr_matrix]) -> bool:
    """Compare the query's spliced counts with those of the landmarks that its cells are assigned to."""
    reference = model.reference
    projection = reference.projection
    landmark_samples = reference.landmark_samples
    log_expression, relative_depth, _ = model.normalize_counts(layers)
    scores = model.project_cells(log_expression, relative_depth, *model.compute_shared_basis())
    landmark_fractions = landmark_samples.compute_landmark_weights(model.compute_coordinates(scores)).mean(0)

    centers = landmark_samples.landmark_context.centers[0] * landmark_samples.distance_scale[0]
    components = centers @ torch.linalg.pinv(reference.components_to_coordinates, rtol=1e-4)
    deviations = components @ projection.compute_basis()[0, :, :N_COMPONENTS].T / projection.compute_precision()[0]
    expected_log_expression = landmark_fractions @ (projection.mean[0] + deviations).clamp(min=0)
    fold_change = (expected_log_expression + LOG_EXPRESSION_OFFSET) / (projection.mean[0, 0] + LOG_EXPRESSION_OFFSET)
    expected_counts = projection.mean_counts[0] * fold_change.view(len(layers), -1)  # [layers, genes]
    is_shared_gene = model.is_shared.view(len(layers), -1)[-1].numpy()
    return is_unrelated_query(layers[-1][:, is_shared_gene], expected_counts[-1].numpy()[is_shared_gene])


def _update_batch_factors(model: QueryModel, layers: list[sp.csr_matrix], is_detected: Tensor) -> QueryModel:
    """Take one Gauss-Newton step on the log batch factors, and exclude features that the query did not measure."""
    precision = model.reference.projection.compute_precision()[0, 0]
    expected, residual, relative_depth = _decompose_expression(model, layers)
    jacobian = -torch.expm1(-expected.clamp(min=0))  # of the log expression with respect to the log batch factor
    information = jacobian.square().sum(0) * precision.square()
    step = (residual * jacobian).sum(0) * precision / (information + BATCH_FACTOR_PRIOR_CELLS)
    log_batch_factor = model.log_batch_factor + step

    is_informative = model.is_shared & (information >= information[model.is_shared].median())
    limit = MAX_BATCH_FACTOR_Z_SCORE * MAD_TO_SD * log_batch_factor[is_informative].abs().median()
    expected_counts = PSEUDOCOUNT * (relative_depth * expected.expm1()).sum(0)
    is_measured = is_detected | (expected_counts < MIN_EXPECTED_COUNTS)
    return replace(
        model, is_shared=model.is_shared & is_measured, log_batch_factor=log_batch_factor.clamp(-limit, limit)
    )


def _fit_novel_axes(model: QueryModel, layers: list[sp.csr_matrix]) -> Tensor:
    """Return the residual's principal axes [features, N_NOVEL_AXES]. Those that noise explains are set to zero.

    The reference varies beyond its components too. An axis is therefore scaled down if the densest group of cells is
    wide along it, so that a separate group has large scores, but the tails of a continuum do not.
    """
    _, residual, relative_depth = _decompose_expression(model, layers)
    residual = residual * relative_depth.clamp(max=1).sqrt()
    axes = compute_principal_axes(residual[None], torch.Generator().manual_seed(0))[0, :, :N_NOVEL_AXES]
    noise_variance = residual.square().mean(0)[model.is_shared].mean()
    noise_edge = noise_variance * (1 + (model.is_shared.sum() / len(residual)).sqrt()) ** 2
    scores = residual @ axes
    axis_variance = scores.square().mean(0)
    signal_fraction = (1 - NOISE_EDGE_FACTOR * noise_edge / axis_variance).nan_to_num()
    z_scores = scores / residual[:, model.is_shared].square().mean(1, keepdim=True).sqrt().clamp(min=1e-6)
    relative_threshold = _estimate_mode_scale(z_scores) * MODE_Z_THRESHOLD / NOVEL_AXIS_Z_THRESHOLD
    return axes * (signal_fraction > 0) / relative_threshold.clamp(min=1)


def _estimate_mode_scale(values: Tensor) -> Tensor:
    """Return the standard deviation [k] of the densest mode of `values` [cells, k], from their shortest quarter."""
    sorted_values = values.sort(0).values
    n_steps = len(values) // 4
    widths = sorted_values[n_steps:] - sorted_values[: len(values) - n_steps]
    return widths.amin(0) / NORMAL_SHORTEST_QUARTER


def _decompose_expression(model: QueryModel, layers: list[sp.csr_matrix]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log expression that the reference's basis explains, the residual, and the relative depth [cells, 1].

    The first two are [cells, features]. The residual is in standard deviations of the noise.
    """
    mean = model.reference.projection.mean[0]
    precision = model.reference.projection.compute_precision()[0]
    basis, basis_inverse = model.compute_shared_basis()
    log_expression, relative_depth, _ = model.normalize_counts(layers)
    dense_layers = [
        sp.csr_matrix((layer.data, layer.indices, layer.indptr), layer.shape).toarray() for layer in log_expression
    ]
    standardized = (torch.from_numpy(np.hstack(dense_layers)) - mean) * precision * model.is_shared
    explained = standardized @ basis_inverse @ basis.T
    return mean + explained / precision, standardized - explained, relative_depth
