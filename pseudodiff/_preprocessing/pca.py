"""Principal components of log-normalized counts: the space in which cells are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pseudodiff._preprocessing.normalization import PSEUDOCOUNT, log_normalize_dense, log_normalize_sparse
from pseudodiff._preprocessing.sparse import multiply_csr

N_COMPONENTS = 24
N_OVERSAMPLED_COMPONENTS = 8
N_POWER_ITERATIONS = 3
MEAN_COUNT_OFFSET = 0.02  # bounds the weight of genes with a lower mean count
OVERDISPERSION = 0.15  # the squared coefficient of variation that is assumed for high counts
MAX_COMPONENT_SHRINKAGE = 0.8  # applies to the component of least variance, which is assumed to be noise

# The stored key of each field of `Projection`. These are part of the result format.
_STORED_KEYS = {"mean_counts": "level", "axes": "axes", "mean": "mean"}


@dataclass(frozen=True)
class Projection:
    """A fitted PCA of log-normalized counts. Genes are scaled by their noise, so that rare markers contribute too."""

    mean_counts: Tensor  # [datasets, layers, genes]
    axes: Tensor  # [datasets, layers * genes, N_COMPONENTS]
    mean: Tensor  # [datasets, 1, layers * genes] of the log-normalized expression

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Projection:
        """Restore the output of `to_arrays`."""
        return cls(**{field: torch.tensor(np.asarray(arrays[key])).float() for field, key in _STORED_KEYS.items()})

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return copies of the fields under their stored keys."""
        return {key: getattr(self, field).detach().cpu().numpy().copy() for field, key in _STORED_KEYS.items()}

    @property
    def n_layers(self) -> int:
        return self.mean_counts.shape[1]

    def __call__(self, layers: Sequence[Any]) -> Tensor:
        """Return the coordinates [1, cells, N_COMPONENTS], on the CPU, of the last `n_layers` of the CSR `layers`."""
        log_layers, depth = log_normalize_sparse(layers[-self.n_layers :], self.mean_counts)
        scores = multiply_layers(log_layers, self.axes[0]) - (self.mean @ self.axes).cpu()
        return scores * compute_depth_shrinkage(depth)

    def compute_precision(self) -> Tensor:
        """Return the inverse noise standard deviation [datasets, 1, layers * genes] of the log expression."""
        return _compute_precision(self.mean_counts)

    def compute_basis(self) -> Tensor:
        """Return the orthonormal axes [datasets, layers * genes, N_COMPONENTS + 1] in noise-scaled space.

        The last one is the axis of sequencing depth.
        """
        depth_axis = _compute_depth_axis(self.mean_counts, self.mean)
        return torch.cat([self.axes / self.compute_precision().mT, depth_axis], -1)

    def decompose(self, layers: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the coordinates of dense `layers`, and the noise-scaled residual [datasets, cells, layers * genes]."""
        log_expression, depth = log_normalize_dense(layers[-self.n_layers :], self.mean_counts)
        standardized = log_expression.sub_(self.mean).mul_(self.compute_precision())
        basis = self.compute_basis()
        scores = standardized @ basis
        coordinates = scores[..., :-1] * compute_depth_shrinkage(depth)
        return coordinates, standardized.baddbmm_(scores, basis.mT, alpha=-1)


def fit_projection(layers: list[Tensor], generator: torch.Generator) -> tuple[Projection, Tensor, Tensor]:
    """Fit the PCA to the counts `layers` [datasets, cells, genes].

    Returns the projection, the coordinates [datasets, cells, N_COMPONENTS], and the signal fraction [datasets, genes]:
    the fraction of each gene's variance that the components explain in all layers.
    """
    mean_counts = torch.stack([layer.mean(1) for layer in layers], 1)
    precision = _compute_precision(mean_counts)
    log_expression, depth = log_normalize_dense(layers, mean_counts)
    cell_weight = depth.clamp(max=1).pow(0.4)  # keeps the noise of low-depth cells out of the axes
    mean = cell_weight.square().mT @ log_expression / cell_weight.square().sum(1, keepdim=True)
    standardized = log_expression.sub_(mean).mul_(precision).mul_(cell_weight)
    depth_axis = _compute_depth_axis(mean_counts, mean)  # a technical effect, not cell state
    standardized.baddbmm_(standardized @ depth_axis, depth_axis.mT, alpha=-1)
    axes = compute_principal_axes(standardized, generator)
    scores = standardized @ axes

    variance = scores.square().mean(1, keepdim=True)
    signal_variance = (variance - 1.5 * variance[..., -1:]).clamp(min=0) + 0.02 * variance
    explained = (axes.square() * signal_variance).sum(-1) / (standardized.square_().mean(1) + 0.1)
    n_genes = mean_counts.shape[2]
    explained_unspliced = explained[:, :n_genes]
    explained_spliced = explained[:, -n_genes:]
    geometric_mean = (explained_unspliced * explained_spliced).sqrt()
    signal_fraction = geometric_mean + 0.05 * (explained_unspliced + explained_spliced)

    # With few genes, an axis beyond the rank of the data may be parallel to the depth axis.
    axes = (axes - depth_axis @ (depth_axis.mT @ axes)) * precision.mT
    coordinates = scores / cell_weight * compute_depth_shrinkage(depth)
    return Projection(mean_counts, axes, mean), coordinates, signal_fraction


@dataclass(frozen=True)
class EmbeddingMap:
    """A linear map from a user's embedding to the principal components of the expression that it explains.

    The coordinates then have the decaying spectrum that the network was trained on, whatever the embedding's scaling.
    """

    mean: Tensor  # [datasets, 1, dims]
    axes: Tensor  # [datasets, dims, N_COMPONENTS]

    def __call__(self, embedding: Tensor) -> Tensor:
        return (embedding - self.mean) @ self.axes


def fit_embedding_map(embedding: Tensor, coordinates: Tensor, generator: torch.Generator) -> EmbeddingMap:
    """Regress the PCA `coordinates` [datasets, cells, N_COMPONENTS] on `embedding` [datasets, cells, dims]."""
    mean = embedding.mean(1, keepdim=True)
    left_vectors, singular_values, right_vectors = torch.linalg.svd(embedding - mean, full_matrices=False)
    # A dimension without variance is rounding error, and too many dimensions for the cells would overfit.
    has_variance = singular_values > 1e-4 * singular_values[:, :1]
    is_within_rank_limit = torch.arange(singular_values.shape[1]).to(singular_values) < embedding.shape[1] / 3
    is_retained = has_variance & is_within_rank_limit
    coefficients = left_vectors.mT @ (coordinates - coordinates.mean(1, keepdim=True)) * is_retained[..., None]
    coefficients = coefficients @ compute_principal_axes(coefficients, generator)
    return EmbeddingMap(mean, right_vectors.mT @ (coefficients / (singular_values[..., None] + 1e-30)))


def compute_principal_axes(centered: Tensor, generator: torch.Generator) -> Tensor:
    """Return the axes [datasets, columns, N_COMPONENTS] of `centered` [datasets, rows, columns], by randomized SVD.

    Axes beyond the number of rows or columns are zero.
    """
    n_datasets, n_rows, n_columns = centered.shape
    rank = min(N_COMPONENTS + N_OVERSAMPLED_COMPONENTS, n_rows, n_columns)
    basis = torch.randn(n_datasets, n_columns, rank, generator=generator, device=generator.device).to(centered.device)
    for _ in range(N_POWER_ITERATIONS):
        basis = _make_orthonormal(((centered @ basis).mT @ centered).mT)
    scores = centered @ basis
    rotation = torch.linalg.eigh(scores.mT @ scores).eigenvectors.flip(-1)
    return torch.nn.functional.pad(basis @ rotation, (0, N_COMPONENTS - rank))


def multiply_layers(layers: Sequence[Any], dense: Tensor) -> Tensor:
    """Return the product [cells, k] of the horizontally stacked CSR `layers` and `dense` [layers * genes, k]."""
    blocks = dense.chunk(len(layers))
    return torch.stack([multiply_csr(layer, block) for layer, block in zip(layers, blocks, strict=True)]).sum(0)


def compute_depth_shrinkage(depth: Tensor) -> Tensor:
    """Return the factor that shrinks the coordinates of cells of low relative `depth`, which are mostly noise."""
    return (1 + 1 / (8 * depth)).rsqrt()


def estimate_score_inflation(scores: Tensor, residual_variance: Tensor, n_cells: int) -> Tensor:
    """Return the factor [components] by which the scores of the `n_cells` training cells exceed those of new cells.

    A training cell's own noise pulls the axes toward it. This is the asymptotic factor in the spiked covariance model
    (Lee, Zou and Wright 2010), from `scores` [cells, components] and `residual_variance` [features].
    """
    noise_variance = residual_variance.square().sum() / residual_variance.sum()
    aspect_ratio = residual_variance.sum() / noise_variance / n_cells  # effective features per cell
    noise_edge = (1 + aspect_ratio.sqrt()).square()
    sample_eigenvalue = (scores.square().mean(0) / noise_variance).clamp(min=noise_edge)
    half_sum = (sample_eigenvalue + 1 - aspect_ratio) / 2
    population_eigenvalue = half_sum + (half_sum.square() - sample_eigenvalue).clamp(min=0).sqrt()
    return 1 + (aspect_ratio / (population_eigenvalue - 1)).nan_to_num(posinf=0)


def shrink_noise_components(components: np.ndarray) -> np.ndarray:
    """Scale down the low-variance columns of `components` [cells, dims], as the clustering into landmarks does."""
    variance = components.var(0) + 1e-9
    return components * (1 - MAX_COMPONENT_SHRINKAGE * variance.min() / variance)


def _make_orthonormal(columns: Tensor) -> Tensor:
    """Orthonormalize `columns` [datasets, rows, k]. CUDA runs QR serially, so a batch there uses the Gram matrix."""
    if columns.is_cpu or len(columns) == 1:
        return torch.linalg.qr(columns).Q
    columns = torch.nn.functional.normalize(columns.double(), dim=1)
    eigenvalues, eigenvectors = torch.linalg.eigh(columns.mT @ columns)
    return (columns @ eigenvectors * eigenvalues.clamp(min=1e-14).rsqrt()[:, None]).float()


def _compute_precision(mean_counts: Tensor) -> Tensor:
    offset_mean = mean_counts.flatten(1)[:, None] + MEAN_COUNT_OFFSET
    return (offset_mean + PSEUDOCOUNT) / offset_mean * (1 / offset_mean + OVERDISPERSION).rsqrt()


def _compute_depth_axis(mean_counts: Tensor, mean: Tensor) -> Tensor:
    """Return the unit vector [datasets, layers * genes, 1] of the bias in the log expression of low-depth cells.

    The bias is negative, and largest in lowly expressed genes.
    """
    bias = mean * _compute_precision(mean_counts) / (mean_counts.flatten(1)[:, None] + MEAN_COUNT_OFFSET + PSEUDOCOUNT)
    return torch.nn.functional.normalize(bias.mT, dim=1)
