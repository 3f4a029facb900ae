"""The map from counts to the low-dimensional coordinates in which cells are compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pseudodiff._models.joint.cells import Cells, Conditioning
from pseudodiff._preprocessing.batch_correction import BatchFactors, fit_batch_factors
from pseudodiff._preprocessing.condition_correction import ConditionFactors, fit_condition_factors
from pseudodiff._preprocessing.pca import EmbeddingMap, Projection, fit_embedding_map, fit_projection, multiply_layers

MIN_EXPECTED_UNSPLICED = 12  # above this expected total, an observed total of 0 means that the layer was not measured
MAX_UNMEASURED_FRACTION = 0.01


@dataclass(frozen=True)
class CellEmbedder:
    """Condition and batch correction followed by PCA, or by a linear map of the user's embedding."""

    batch_factors: BatchFactors | None
    projection: Projection
    embedding_map: EmbeddingMap | None  # set if the run has `use_rep`
    condition_factors: ConditionFactors | None = None

    def __call__(self, layers: Sequence[Any], conditioning: Conditioning) -> tuple[Tensor, Tensor]:
        """Return the coordinates [1, cells, dims] and log depth [1, cells, 1] of the corrected CSR `layers`."""
        if self.condition_factors is not None and conditioning.condition is not None:
            layers = self.condition_factors.correct_sparse(layers, conditioning.condition.numpy())
        if self.batch_factors is not None and conditioning.batch is not None:
            layers = self.batch_factors.correct_sparse(layers, conditioning.batch.numpy())
        n_features = len(layers) * layers[0].shape[1]
        log_depth = multiply_layers(layers, torch.ones(n_features, 1)).log1p()[None]
        if self.embedding_map is not None and conditioning.embedding is not None:
            return self.embedding_map(conditioning.embedding.to(self.embedding_map.mean.device)), log_depth
        return self.projection(layers), log_depth

    def correct_batches(self, cells: Cells) -> Cells:
        """Return `cells` [1, cells, genes] with their counts divided by any condition and batch factors."""
        cells = _divide_counts(cells, self.condition_factors, cells.condition)
        return _divide_counts(cells, self.batch_factors, cells.batch)


def fit_cell_embedder(cells: Cells, generator: torch.Generator) -> tuple[CellEmbedder, Cells, Tensor, Tensor]:
    """Return the embedder, the corrected `cells`, their coordinates, and each gene's signal fraction."""
    is_spliced_only = cells.unspliced is None or has_unmeasured_unspliced(
        cells.unspliced.sum(-1), cells.spliced.sum(-1)
    )
    n_layers = 1 if is_spliced_only else 2
    condition_factors = fit_condition_factors(cells.layers[-n_layers:], cells.condition, generator)
    cells = _divide_counts(cells, condition_factors, cells.condition)
    batch_factors = fit_batch_factors(cells.layers[-n_layers:], cells.batch, generator)
    cells = _divide_counts(cells, batch_factors, cells.batch)
    projection, coordinates, signal_fraction = fit_projection(cells.layers[-n_layers:], generator)
    embedding_map = None
    if cells.embedding is not None:
        embedding_map = fit_embedding_map(cells.embedding, coordinates, generator)
        coordinates = embedding_map(cells.embedding)
    return (
        CellEmbedder(batch_factors, projection, embedding_map, condition_factors),
        cells,
        coordinates,
        signal_fraction,
    )


def has_unmeasured_unspliced(unspliced_totals: Tensor, spliced_totals: Tensor) -> bool:
    """Return whether the per-cell totals show cells whose unspliced counts were not measured, as after a merge."""
    expected = spliced_totals * unspliced_totals.sum() / spliced_totals[unspliced_totals > 0].sum()
    is_unmeasured = (unspliced_totals == 0) & (expected > MIN_EXPECTED_UNSPLICED)
    # Cells that downregulate transcription have a low unspliced total about as often as a total of 0.
    is_low = (unspliced_totals > 0) & (unspliced_totals < expected / 4)
    return bool(is_unmeasured.sum() > MAX_UNMEASURED_FRACTION * is_unmeasured.numel() + is_low.sum())


def _divide_counts(cells: Cells, factors: BatchFactors | None, codes: Tensor | None) -> Cells:
    if factors is None:
        return cells
    return cells.with_layers(factors.correct_dense(cells.layers, codes))
