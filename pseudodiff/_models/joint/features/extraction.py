"""Assembly of all inputs of the joint network. Simulated and real cells use the same code."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pseudodiff._models.joint.cells import Cells, Conditioning
from pseudodiff._models.joint.features.geometry import compute_gradient_operator, extract_geometry_features
from pseudodiff._models.joint.features.landmarks import Landmarks
from pseudodiff._models.joint.features.portraits import extract_gene_features
from pseudodiff._models.nn.layers import FeatureDict
from pseudodiff._preprocessing.normalization import compute_size_factors

N_ENCODED_GENES = 256
N_NODE_FEATURES = 23
N_CONDITIONING_FEATURES = 9
N_CELL_COVARIATES = 5
N_QUALITY_FEATURES = 3
N_COMPONENT_FEATURES = 7


class Features(NamedTuple):
    """The features of one landmark set per dataset."""

    portraits: FeatureDict  # each [datasets, landmarks, genes]
    genes: FeatureDict  # each [datasets, genes, 1]
    nodes: FeatureDict  # each [datasets, landmarks, k]
    conditioning: FeatureDict  # each [datasets, landmarks, 1]; zero without conditioning
    quality: FeatureDict  # each [datasets, landmarks, 1]
    proliferation: Tensor  # [datasets, landmarks, 1] mean z-score of the cells; zero where unknown
    components: FeatureDict  # each [datasets, dims, 1] statistics of the axes of `centers`
    pairs: FeatureDict  # each [datasets, landmarks, landmarks]
    distances: FeatureDict  # each [datasets, landmarks, landmarks] with rows scaled to [0, 1]
    conductance: Tensor  # [datasets, landmarks, landmarks] edge weights of the landmark graph
    centers: Tensor  # [datasets, landmarks, dims]
    gradient_operator: Tensor  # [datasets, dims, landmarks] maps values at the landmarks to their gradient

    def select_datasets(self, index: Tensor | slice) -> Features:
        """Apply `index` to the leading axis of every tensor."""
        return Features._make(
            {name: values[index] for name, values in field.items()} if isinstance(field, dict) else field[index]
            for field in self
        )


def build_cell_covariates(conditioning: Conditioning, log_depth: Tensor) -> FeatureDict:
    """The readout's per-cell inputs other than the coordinates. Each has the shape of `log_depth` [..., cells, 1]."""

    def encode_mask(mask: Tensor | None) -> Tensor:
        return 0 * log_depth if mask is None else mask[..., None].float()

    timepoint_rank = log_depth + torch.nan if conditioning.stage is None else conditioning.stage[..., None]
    return {
        "depth": log_depth,
        "root": encode_mask(conditioning.root),
        "terminal": encode_mask(conditioning.terminal),
        "stage": (2 * timepoint_rank - 1).nan_to_num(),
        "stage_known": timepoint_rank.isfinite().float(),
    }


def _extract_conditioning_features(mean_covariates: FeatureDict, cluster_size: Tensor) -> FeatureDict:
    """`Features.conditioning`, from the landmarks' mean covariates.

    Each name starts with the `Conditioning` field that it is derived from. Training masks them by this prefix.
    """

    def compute_label_weight(covariate_name: str) -> Tensor:
        n_labeled_cells = mean_covariates[covariate_name] * cluster_size
        return 2 * (n_labeled_cells / n_labeled_cells.amax(1, keepdim=True).clamp(min=1)).sqrt()

    def encode_presence(covariate_name: str) -> Tensor:
        is_present = mean_covariates[covariate_name].amax(1, keepdim=True) > 0
        return is_present.expand_as(cluster_size) / 2

    return {
        "root_fraction": 2 * mean_covariates["root"],
        "terminal_fraction": 2 * mean_covariates["terminal"],
        "stage_mean": 2 * mean_covariates["stage"] / mean_covariates["stage_known"].clamp(min=1e-6),
        "stage_known": mean_covariates["stage_known"],
        "root_weight": compute_label_weight("root"),
        "terminal_weight": compute_label_weight("terminal"),
        "root_present": encode_presence("root"),
        "terminal_present": encode_presence("terminal"),
        "stage_present": encode_presence("stage_known"),
    }


def _standardize_over_cells(values: Tensor) -> Tensor:
    """Z-scores of `values` [datasets, cells, k]."""
    centered = values - values.mean(1, keepdim=True)
    return centered / (centered.square().mean(1, keepdim=True) + 1e-8).sqrt()


def _extract_component_features(coordinates: Tensor, landmarks: Landmarks, log_detected_genes: Tensor) -> FeatureDict:
    """Sign-invariant statistics that distinguish components of differentiation from noise, outliers and quality."""
    variance = (coordinates - coordinates.mean(1, keepdim=True)).square().mean(1, keepdim=True) + 1e-9
    scores = _standardize_over_cells(coordinates)
    n_cells = scores.shape[1]
    cell_fraction = landmarks.size.mT / n_cells
    detection_correlation = _standardize_over_cells(log_detected_genes).mT @ scores / n_cells
    statistics = {
        "log_relative_variance": (variance / variance.amax(-1, keepdim=True)).clamp(min=1e-4).log() / 2 + 1,
        "signal_to_noise": (variance / landmarks.distance_scale.square() * 24).log1p() / 2,
        "between_cluster_variance": 3 * cell_fraction @ landmarks.mean(scores).square() - 1.5,
        "skewness": (scores * scores.square()).mean(1, keepdim=True).abs().log1p(),
        "kurtosis": scores.square().square().mean(1, keepdim=True).add(0.1).log() - 1,
        "mean_absolute_deviation": 4 * scores.abs().mean(1, keepdim=True) - 3,
        "detection_correlation": 3 * detection_correlation.abs(),
    }
    return {name: values.mT for name, values in statistics.items()}


def extract_features(
    cells: Cells, coordinates: Tensor, structure_scores: Tensor, landmarks: Landmarks, n_genes: int = N_ENCODED_GENES
) -> Features:
    """The features of `cells` [datasets or 1, cells, genes] with `coordinates` [datasets, cells, dims].

    Only the `n_genes` genes with the highest `structure_scores` [datasets or 1, genes] are encoded.
    """
    n_cells = coordinates.shape[1]
    geometry = extract_geometry_features(landmarks, coordinates)
    size_factors = compute_size_factors(cells.layers)
    n_genes = min(n_genes, structure_scores.shape[1])
    gene_indices = structure_scores.topk(n_genes).indices[:, None]
    selected_layers = [layer.gather(2, gene_indices.expand(-1, n_cells, -1)) for layer in cells.layers]
    portraits, gene_features = extract_gene_features(landmarks, selected_layers, size_factors, geometry.conductance)

    covariates = build_cell_covariates(cells, cells.compute_log_depth())
    mean_covariates = {name: landmarks.mean(values) for name, values in covariates.items()}
    log_depth = mean_covariates["depth"]
    log_cluster_size = landmarks.size.log()
    log_unspliced_size_factor = landmarks.mean(size_factors[0]).log()
    log_spliced_size_factor = landmarks.mean(size_factors[-1]).log()
    nodes = geometry.nodes | {
        "cluster_size": log_cluster_size / 3,
        "relative_cluster_size": log_cluster_size - log_cluster_size.mean(1, keepdim=True),
        "depth": log_depth / 3 - 2,
        "relative_depth": log_depth - log_depth.mean(1, keepdim=True),
        "unspliced_ratio": log_unspliced_size_factor - log_spliced_size_factor,
        "size_factor": log_spliced_size_factor,
        "n_cells": torch.full_like(log_depth, math.log(n_cells / 500) / 2),
    }

    log_detected_genes = selected_layers[-1].sign().sum(-1, keepdim=True).log1p()
    mean_log_detected = landmarks.mean(log_detected_genes)
    quality = {
        "is_expression_only": torch.full_like(log_depth, 2.0 * (cells.unspliced is None)),
        "detected_fraction": 2 * mean_log_detected.exp() / n_genes - 1,
        "relative_detection": 3 * (mean_log_detected - mean_log_detected.mean(1, keepdim=True)),
    }
    proliferation = log_depth.new_zeros(1, n_cells) if cells.proliferation is None else cells.proliferation
    return Features(
        portraits=portraits,
        genes=gene_features,
        nodes=nodes,
        conditioning=_extract_conditioning_features(mean_covariates, landmarks.size),
        quality=quality,
        proliferation=landmarks.mean(_standardize_over_cells(proliferation.nan_to_num()[..., None])),
        components=_extract_component_features(coordinates, landmarks, log_detected_genes),
        pairs=geometry.pairs,
        distances=geometry.distances,
        conductance=geometry.conductance,
        centers=landmarks.centers,
        gradient_operator=compute_gradient_operator(landmarks.centers, landmarks.size),
    )
