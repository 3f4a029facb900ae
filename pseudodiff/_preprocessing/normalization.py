"""Size factors and depth normalization of counts.

The model uses size factors that are robust to abundant genes. The downstream tools report expression on the scale of
scanpy's `normalize_total`. Imports of torch are deferred: it is slow to import, and most plots do not need it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pseudodiff._preprocessing.sparse import CSRArrays, broadcast_to_entries, multiply_csr, with_data

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix
    from torch import Tensor

PSEUDOCOUNT = 2.0
SIZE_FACTOR_PRIOR_COUNTS = 20.0  # the size factor of a layer with fewer counts shrinks to the cell's overall depth


def normalize_total(counts: csr_matrix, totals: np.ndarray) -> csr_matrix:
    """Scale each row of `counts` in place by the median of the positive `totals` [cells] over its own total."""
    if counts.nnz:
        scale = np.median(totals[totals > 0]) / np.where(totals > 0, totals, 1)
        counts.data *= broadcast_to_entries(counts, scale.astype(np.float32))
    return counts


def compute_log_depth(layers: list[Tensor]) -> Tensor:
    """Return log1p of each cell's total count [..., cells, 1] over `layers` [..., cells, genes]."""
    import torch

    return torch.stack([layer.sum(-1, keepdim=True) for layer in layers]).sum(0).log1p()


def compute_size_factors(layers: list[Tensor]) -> list[Tensor]:
    """Return size factors [datasets, cells, 1], with mean about 1, for each of `layers` [datasets, cells, genes].

    Abundant genes are down-weighted, so that a single gene such as a hormone cannot determine a size factor. A gene
    has the same weight in both layers; otherwise a change in composition would resemble a splicing delay.
    """
    layer_means = [layer.mean(1, keepdim=True) + 1e-9 for layer in layers]
    mean_unspliced = layer_means[0]
    mean_spliced = layer_means[-1]
    mean_total = mean_unspliced + mean_spliced
    information = mean_unspliced * mean_spliced / mean_total + 1e-3 * mean_total
    gene_weight = information / (information + 0.15) ** 0.75
    gene_weight = gene_weight / gene_weight.sum(-1, keepdim=True)
    return [layer @ (gene_weight / mean).mT + 0.01 for layer, mean in zip(layers, layer_means, strict=True)]


def log_normalize_dense(layers: list[Tensor], mean_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return log-normalized expression [datasets, cells, layers * genes] and relative depth [datasets, cells, 1].

    `layers` are counts [datasets, cells, genes], and `mean_counts` has shape [datasets, layers, genes].
    """
    import torch

    layer_totals = [layer @ (1 / (1 + mean_counts[:, index, :, None])) for index, layer in enumerate(layers)]
    size_factors, depth = _shrink_size_factors(torch.cat(layer_totals, -1), mean_counts)
    normalized = torch.stack(layers, 2).div_(PSEUDOCOUNT * size_factors[..., None])
    return normalized.add_(1).log_().flatten(2), depth


def log_normalize_sparse(layers: Sequence[Any], mean_counts: Tensor) -> tuple[list[CSRArrays], Tensor]:
    """Return the log-normalized CSR `layers` [cells, genes] of one data set, and relative depth [cells, 1].

    The values are those of `log_normalize_dense`. This is much faster where most counts are 0.
    """
    import torch

    mean_counts = mean_counts.cpu()
    layer_totals = [
        multiply_csr(layer, 1 / (1 + mean[:, None])) for layer, mean in zip(layers, mean_counts[0], strict=True)
    ]
    size_factors, depth = _shrink_size_factors(torch.cat(layer_totals, 1)[None], mean_counts)
    scales = (1 / (PSEUDOCOUNT * size_factors[0].T)).numpy()
    log_layers = []
    for layer, scale in zip(layers, scales, strict=True):
        normalized = torch.from_numpy(broadcast_to_entries(layer, scale) * layer.data)
        log_layers.append(with_data(layer, normalized.add_(1).log_().numpy()))
    return log_layers, depth[0]


def _shrink_size_factors(weighted_totals: Tensor, mean_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return size factors [datasets, cells, layers] and the relative depth [datasets, cells, 1] that they shrink to.

    In `weighted_totals` [datasets, cells, layers] a gene has weight 1 / (1 + mean count), so that a single gene such
    as a hormone cannot determine a size factor.
    """
    expected_totals = (mean_counts / (1 + mean_counts)).sum(-1)[:, None].clamp(min=1)
    depth = (weighted_totals.sum(-1, keepdim=True) / expected_totals.sum(-1, keepdim=True)).clamp(min=1e-4)
    size_factors = (weighted_totals + SIZE_FACTOR_PRIOR_COUNTS * depth) / (expected_totals + SIZE_FACTOR_PRIOR_COUNTS)
    return size_factors, depth
