"""Batch correction by a multiplicative factor per batch and gene, estimated from cells in matching states.

The estimation has two stages. `fit_batch_factors` needs no cell states and is conservative: it removes enough of the
batch effect to compare cells, and the model uses it. `fit_state_adjusted_factors` takes the states that are found
after that correction, and removes the batch effect from each gene, as tests of gene trends require.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from pseudodiff._preprocessing.kmeans import cluster_cells
from pseudodiff._preprocessing.neighbors import compute_squared_distances, find_nearest_index
from pseudodiff._preprocessing.normalization import compute_log_depth, compute_size_factors
from pseudodiff._preprocessing.pca import compute_principal_axes, fit_projection
from pseudodiff._preprocessing.sparse import CSRArrays, broadcast_to_entries, with_data
from pseudodiff._preprocessing.subsampling import subsample_uniform

CELLS_PER_CLUSTER = 20
MAX_CLUSTERS = 64
MAX_CLUSTERED_CELLS = 6000
N_STATE_AXES = 10
# Pseudocounts that shrink the factor of a rarely detected gene toward 1, in the first and the second stage.
INITIAL_PRIOR_COUNTS = 4.0
ADJUSTED_PRIOR_COUNTS = 2.0
STATE_EFFECT_VARIANCE = 0.25  # of the log difference between batches that their states cause in a variable gene
CHI_SQUARED_MEDIAN = 0.455  # with one degree of freedom


@dataclass(frozen=True)
class BatchFactors:
    factors: Tensor  # [batches, layers * genes]

    def correct_dense(self, layers: list[Tensor], batch: Tensor | None) -> list[Tensor]:
        """Return `layers` [1, cells, genes] divided by the factors of the codes `batch` [1, cells]."""
        assert batch is not None
        return [layer / factors[batch] for layer, factors in zip(layers, self._split_by_layer(layers), strict=True)]

    def correct_sparse(self, layers: Sequence[Any], batch: np.ndarray) -> list[CSRArrays]:
        """Return the CSR `layers` [cells, genes] divided by the factors of the codes `batch` [cells]."""
        return [
            with_data(layer, layer.data / get_entry_factors(layer, factors.cpu().numpy(), batch))
            for layer, factors in zip(layers, self._split_by_layer(layers), strict=True)
        ]

    def _split_by_layer(self, layers: Sequence[Any]) -> list[Tensor]:
        """Return the factors [batches, genes] of each layer. Factors that were fitted to one layer apply to both."""
        n_genes = layers[0].shape[-1]
        return [self.factors[:, :n_genes], self.factors[:, -n_genes:]][-len(layers) :]


def get_entry_factors(matrix: Any, factors: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """Return the element of `factors` [batches, genes] for each stored entry of the CSR `matrix` [cells, genes]."""
    return factors[broadcast_to_entries(matrix, batch), matrix.indices]


def fit_batch_factors(layers: list[Tensor], batch: Tensor | None, generator: torch.Generator) -> BatchFactors | None:
    """Fit factors to the counts `layers` [1, cells, genes] by matching metacells across batches.

    `batch` holds codes [1, cells]. Returns None if there are fewer than two batches.

    Metacells are matched on the principal axes of the variation within batches. A factor per gene is nearly orthogonal
    to these axes and a difference in pseudotime is not, so batches that are time points keep their differences.
    """
    if batch is None or len(batch.unique()) < 2:
        return None
    expression, exposure, metacell_batch = aggregate_metacells(layers, batch[0], generator)
    membership = torch.nn.functional.one_hot(metacell_batch).T.float()  # [batches, metacells]
    profiles, precision = compute_log_profiles(expression)
    batch_profiles = membership @ profiles / membership.sum(1, keepdim=True).clamp(min=1)
    residuals = (profiles - batch_profiles[metacell_batch]) * exposure.pow(0.25)
    state_axes = compute_principal_axes(residuals[None], generator)[0, :, :N_STATE_AXES]
    match_weights = _compute_match_weights(profiles @ state_axes, metacell_batch, exposure)

    observed = membership @ (expression * match_weights.sum(1, keepdim=True))
    batch_match_weights = membership @ match_weights
    batch_fraction = membership @ exposure / exposure.sum()
    log_factors = torch.zeros_like(observed)
    for _ in range(30):
        expected = batch_match_weights @ (expression * torch.exp(-log_factors)[metacell_batch])
        log_ratio = ((observed + INITIAL_PRIOR_COUNTS) / (expected + INITIAL_PRIOR_COUNTS)).log()
        log_factors = log_factors.lerp(log_ratio, 0.5)
        log_factors = log_factors - batch_fraction.T @ log_factors

    # The component along the state axes, and any factor far beyond those of most genes, is biological variation.
    state_component = (log_factors * precision) @ state_axes @ state_axes.T * precision / (precision.square() + 0.5)
    log_factors = log_factors - state_component
    is_abundant = precision >= precision.median()
    median_magnitude = log_factors[:, is_abundant].abs().median(1, keepdim=True).values + 1e-3
    log_factors = log_factors / (1 + (log_factors / (6 * median_magnitude)) ** 8)
    return BatchFactors(log_factors.exp())


def compute_log_profiles(expression: Tensor) -> tuple[Tensor, Tensor]:
    """Return the noise-scaled log of metacell `expression` [metacells, features], and the scale factor [features]."""
    gene_mean = expression.mean(0) + 1e-4
    precision = (1 / (CELLS_PER_CLUSTER * gene_mean) + 0.1).rsqrt()
    return (expression + 0.3 * gene_mean).log() * precision, precision


def assign_cell_states(coordinates: np.ndarray) -> np.ndarray:
    """Return consecutive state codes [cells]: small k-means clusters of `coordinates` that cover rare types too."""
    sample = torch.from_numpy(coordinates[subsample_uniform(len(coordinates), MAX_CLUSTERED_CELLS)])[None]
    n_clusters = int(np.clip(len(coordinates) // CELLS_PER_CLUSTER, 1, MAX_CLUSTERS))
    equal_log_depth = torch.zeros_like(sample[..., :1])
    clusters, metric = cluster_cells(sample, equal_log_depth, n_clusters, torch.Generator().manual_seed(0))
    nearest_center = find_nearest_index(coordinates * metric.shrinkage[0].numpy(), clusters.centers[0].numpy())
    return np.unique(nearest_center, return_inverse=True)[1]


def fit_state_adjusted_factors(expression: sp.csr_matrix, batch: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Return factors [batches, genes] with mean 1 over cells, by comparing batches within cell states.

    `expression` [cells, genes] is depth-normalized, and `batch` and `state` hold codes [cells].
    """
    n_cells, n_genes = expression.shape
    batch_indicator = _build_indicator_matrix(batch)
    state_indicator = _build_indicator_matrix(state)
    batch_sums = (batch_indicator @ expression).toarray()
    state_sums = (state_indicator @ expression).toarray()
    contingency = (state_indicator @ batch_indicator.T).toarray()  # [states, batches] numbers of cells
    batch_size = contingency.sum(0)[:, None]
    gene_totals = batch_sums.sum(0) + ADJUSTED_PRIOR_COUNTS
    sum_of_squares = np.bincount(expression.indices, np.square(expression.data, dtype=float), n_genes)
    within_state_squares = sum_of_squares - (1 / contingency.sum(1)) @ state_sums**2
    # [genes] the squared coefficient of variation of one cell within its state
    relative_variance = (within_state_squares.clip(0) + ADJUSTED_PRIOR_COUNTS) * n_cells / gene_totals**2

    contrasts, overlap = _build_batch_contrasts(contingency)
    n_iterations = int(np.clip(5 / overlap.min(), 10, 300))
    state_matched = _fit_poisson_log_factors(batch_sums, state_sums, contingency, n_iterations)
    expected_sums = batch_size * gene_totals / n_cells
    marginal = np.log((batch_sums + ADJUSTED_PRIOR_COUNTS) / (expected_sums + ADJUSTED_PRIOR_COUNTS))
    squared_norm = np.square(contrasts).sum(1, keepdims=True)  # a contrast's variance if each log factor's is 1
    norm = np.sqrt(squared_norm)
    estimate = norm * _shrink_batch_contrasts(
        contrasts @ state_matched / norm, contrasts @ marginal / norm, relative_variance / squared_norm, overlap
    )
    factors = np.exp(contrasts.T @ estimate / batch_size)
    return (factors / (batch_size.T @ factors / n_cells)).astype(np.float32)


class Metacells(NamedTuple):
    expression: Tensor  # [metacells, layers * genes] counts per unit of size factor
    exposure: Tensor  # [metacells, 1] sum of size factors
    batch: Tensor  # [metacells]


def aggregate_metacells(layers: list[Tensor], batch: Tensor, generator: torch.Generator) -> Metacells:
    """Cluster the cells of each batch separately, and aggregate each cluster."""
    _, coordinates, _ = fit_projection(layers, generator)
    log_depth = compute_log_depth(layers)
    size_factors = compute_size_factors(layers)
    expression = []
    exposure = []
    metacell_batch = []
    for code in batch.unique():
        rows = (batch == code).nonzero()[:, 0]
        membership = torch.ones(1, len(rows), device=rows.device)
        if len(rows) >= 6:
            n_clusters = min(max(len(rows) // CELLS_PER_CLUSTER, 8), len(rows) // 3, MAX_CLUSTERS)
            clusters, _ = cluster_cells(coordinates[:, rows], log_depth[:, rows], n_clusters, generator)
            membership = torch.nn.functional.one_hot(clusters.cluster_index[0]).T.float()
        layer_exposures = [membership @ size_factor[0][rows] for size_factor in size_factors]
        layer_means = [
            membership @ counts[0][rows] / layer_exposure
            for counts, layer_exposure in zip(layers, layer_exposures, strict=True)
        ]
        expression.append(torch.cat(layer_means, 1))
        exposure.append(layer_exposures[-1])
        metacell_batch.append(code.expand(len(membership)))
    return Metacells(torch.cat(expression), torch.cat(exposure), torch.cat(metacell_batch))


def _compute_match_weights(coordinates: Tensor, batch: Tensor, exposure: Tensor) -> Tensor:
    """Return the evidence [metacells, metacells], in cells, that two metacells of different batches share a state."""
    squared_distance = compute_squared_distances(coordinates[None], coordinates[None])[0].fill_diagonal_(torch.inf)
    bandwidth = squared_distance.topk(min(3, len(coordinates) - 1), largest=False).values[:, -1:] + 1e-6
    affinity = torch.exp(-2 * squared_distance / (bandwidth + bandwidth.T)) * (batch[:, None] != batch)
    degree = affinity.sum(1, keepdim=True).clamp(min=1)
    return affinity / (degree * degree.T).sqrt() * exposure.minimum(exposure.T)


def _build_indicator_matrix(codes: np.ndarray) -> sp.csr_matrix:
    """Return the one-hot matrix [categories, cells] of `codes` [cells]."""
    return sp.csr_matrix((np.ones(len(codes)), (codes, np.arange(len(codes)))))


def _build_batch_contrasts(contingency: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return independent contrasts [batches - 1, batches] and their overlap [batches - 1, 1].

    The overlap is 0 if the two groups of a contrast have no state in common, and 1 if they have the same composition.
    """
    sqrt_batch_size = np.sqrt(contingency.sum(0))
    size_products = np.outer(sqrt_batch_size, sqrt_batch_size)
    confounding = (contingency / contingency.sum(1, keepdims=True)).T @ contingency / size_products
    # The last term gives the intercept, which is not a contrast, the largest eigenvalue.
    information = np.eye(len(sqrt_batch_size)) - confounding + 2 * size_products / contingency.sum()
    overlap, eigenvectors = np.linalg.eigh(information)
    return eigenvectors.T[:-1] * sqrt_batch_size, overlap[:-1, None].clip(1e-6)


def _fit_poisson_log_factors(
    batch_sums: np.ndarray, state_sums: np.ndarray, contingency: np.ndarray, n_iterations: int
) -> np.ndarray:
    """Return log factors [batches, genes]: Poisson regression on state and batch, by iterative proportional fitting."""
    factors = np.ones_like(batch_sums)
    for _ in range(n_iterations):
        state_means = state_sums / (contingency @ factors)
        factors = (batch_sums + ADJUSTED_PRIOR_COUNTS) / (contingency.T @ state_means + ADJUSTED_PRIOR_COUNTS)
    return np.log(factors)


def _shrink_batch_contrasts(
    state_matched: np.ndarray, marginal: np.ndarray, marginal_variance: np.ndarray, overlap: np.ndarray
) -> np.ndarray:
    """Combine two estimates [contrasts, genes] of unit-norm contrasts of log factors by empirical Bayes shrinkage.

    `state_matched` is adjusted for cell state. It is unbiased, but as `overlap` approaches 0 its variance grows until
    the correction would create spurious trends. `marginal` ignores cell state. It has low variance, but is biased for
    genes whose expression depends on the state.
    """
    matched_variance = marginal_variance / overlap
    is_precise = marginal_variance[0] <= np.quantile(marginal_variance[0], 0.25)
    total_variance = np.median(state_matched[:, is_precise] ** 2, 1) / CHI_SQUARED_MEDIAN
    excess_variance = total_variance - np.median(matched_variance[:, is_precise], 1)
    effect_variance = max(np.average(excess_variance, weights=overlap[:, 0] ** 2), 0)  # of batch effects over genes
    # An effect beyond 4 standard errors gets a wider prior, as it may be far larger than most.
    prior_variance = effect_variance + (state_matched**2 - 16 * matched_variance).clip(0)
    shrinkage_factor = prior_variance / (prior_variance + matched_variance)
    posterior_mean = shrinkage_factor * state_matched

    difference = marginal - posterior_mean
    null_variance = shrinkage_factor * matched_variance + marginal_variance
    # Constant genes all decrease where other genes take more reads. Estimate that offset with Cauchy weights.
    for _ in range(10):
        gene_weights = 1 / (difference**2 + 2 * null_variance).mean(0)
        difference -= np.average(difference, axis=1, weights=gene_weights, keepdims=True)
    precision_difference = 1 / null_variance - 1 / (null_variance + STATE_EFFECT_VARIANCE)
    twice_log_odds = np.log1p(STATE_EFFECT_VARIANCE / null_variance) - difference**2 * precision_difference
    is_constant_gene = twice_log_odds.sum(0) > 0
    return posterior_mean + is_constant_gene * difference
