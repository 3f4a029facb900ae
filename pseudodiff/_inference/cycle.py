"""Fit a closed curve to a context set, and infer the phase of every cell."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pseudodiff._inference.context import ContextSet, InputTransform
from pseudodiff._input.blocks import assemble_blocks, map_blocks
from pseudodiff._input.counts import CountReader, ValidatedBlock, convert_to_counts
from pseudodiff._models.joint.cell_embedder import CellEmbedder, fit_cell_embedder
from pseudodiff._models.joint.cells import Conditioning
from pseudodiff._precision import use_float32
from pseudodiff._preprocessing.normalization import log_normalize_dense
from pseudodiff._preprocessing.pca import Projection, compute_principal_axes
from pseudodiff._stats.cycles.curve import ClosedCurve
from pseudodiff._stats.cycles.loop import fit_loop, screen_for_loop
from pseudodiff._stats.cycles.markers import compute_marker_support, fit_cell_cycle


@dataclass(frozen=True)
class CycleModel:
    """The map from counts to phase. The reported phase is `sign * curve phase + offset`."""

    embedder: CellEmbedder
    curve: ClosedCurve
    support: float
    sign: int = 1
    offset: float = 0

    def infer_phase(self, layers: list, conditioning: Conditioning) -> np.ndarray:
        """Return the posterior mean and variance [cells, 2] of the phase, given the CSR counts `layers`."""
        coordinates, _ = self.embedder(layers, conditioning)
        mean, variance = self.curve.infer_phase(coordinates[0].numpy())
        mean = (self.sign * mean + self.offset) % 1 % 1  # the first remainder of a tiny negative value rounds to 1
        is_empty = sum(layer.getnnz(axis=1) for layer in layers) == 0
        return np.column_stack([mean, np.where(is_empty, 1 / 12, variance)])


@use_float32()
def fit_cycle_model(
    context: ContextSet, is_selected: np.ndarray | None, peak_phase: np.ndarray | None, seed: int
) -> CycleModel:
    """Fit the cycle in the genes `is_selected` [context genes], or in all genes.

    For the cell cycle, `peak_phase` [selected genes] determines the origin and the direction.
    """
    generator = torch.Generator().manual_seed(seed)
    rng = np.random.default_rng(seed)
    embedder, cells, coordinates, _ = fit_cell_embedder(context.cells.map(lambda field: field[None]), generator)
    if is_selected is None:
        return CycleModel(embedder, *fit_loop(coordinates[0].numpy(), rng))

    projection, expression = _fit_subset_projection(cells.layers, embedder.projection, is_selected, generator)
    embedder = replace(embedder, projection=projection)
    components = _embed_context(embedder, context)
    if peak_phase is None:
        return CycleModel(embedder, *fit_loop(components, rng))

    curve, sign, offset = fit_cell_cycle(components, expression, peak_phase)
    return CycleModel(embedder, curve, compute_marker_support(expression, peak_phase, rng), sign, offset)


@use_float32()
def compute_context_cycle_support(embedder: CellEmbedder, context: ContextSet) -> float:
    """Return the support for a closed loop in the leading components of a pseudotime run's `embedder`."""
    return screen_for_loop(_embed_context(embedder, context))


def infer_all_phases(
    model: CycleModel, context: ContextSet, reader: CountReader, cell_mask: np.ndarray
) -> list[np.ndarray]:
    """Return the posterior mean [cells] and variance [cells] of the phase; NaN outside `cell_mask`."""

    def select_conditioning(rows: np.ndarray) -> Conditioning:
        return context.conditioning.map(lambda field: field[rows])

    shared_arguments = (model, context.input_transform)
    blocks = map_blocks(reader, cell_mask, _infer_block, shared_arguments, select_conditioning, "Inferring phase")
    return [column[:, 0] for column in assemble_blocks(blocks, reader.n_obs, (1, 1))]


@use_float32()
def _infer_block(
    shared_arguments: tuple[CycleModel, InputTransform], conditioning: Conditioning, block: ValidatedBlock
) -> np.ndarray:
    model, transform = shared_arguments
    spliced, unspliced = convert_to_counts(block.values, transform.choice, transform.layer_scales)
    return model.infer_phase(transform.select_layers(spliced, unspliced), conditioning)


@torch.inference_mode()
def _embed_context(embedder: CellEmbedder, context: ContextSet) -> np.ndarray:
    """Return the coordinates [context cells, dims]."""
    conditioning = context.conditioning.map(lambda field: field[context.rows])
    coordinates, _ = embedder(context.sparse_layers, conditioning)
    return coordinates[0].cpu().numpy()


def _fit_subset_projection(
    layers: list[torch.Tensor], projection: Projection, is_selected: np.ndarray, generator: torch.Generator
) -> tuple[Projection, np.ndarray]:
    """Refit the axes of `projection` to the standardized genes `is_selected` [genes] of `layers` [1, cells, genes].

    Size factors still come from all genes, because the total of the selected genes may vary with the phase. Also
    returns the standardized log expression [cells, selected genes] of the last layer.
    """
    log_expression, _ = log_normalize_dense(layers[-projection.n_layers :], projection.mean_counts)
    mean = log_expression.mean(1, keepdim=True)
    is_feature = torch.from_numpy(is_selected).repeat(projection.n_layers)
    centered = (log_expression - mean)[..., is_feature]
    scale = centered.std(1, keepdim=True).clamp(min=1e-3)
    standardized = centered / scale
    axes = torch.zeros_like(projection.axes)
    axes[:, is_feature] = compute_principal_axes(standardized, generator) / scale.mT
    return replace(projection, axes=axes, mean=mean), standardized[0, :, -is_selected.sum() :].numpy()
