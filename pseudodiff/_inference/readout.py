"""Sample the pseudotime of every cell from a posterior, one block of rows at a time."""

from collections.abc import Iterable

import numpy as np

from pseudodiff._inference.context import ContextSet, InputTransform
from pseudodiff._inference.label_transfer import LabelTransfer, fit_label_transfer
from pseudodiff._input.blocks import BLOCK_ROWS, assemble_blocks, map_blocks
from pseudodiff._input.counts import CountReader, ValidatedBlock, convert_to_counts
from pseudodiff._models.joint.cells import Conditioning
from pseudodiff._models.joint.posterior import Posterior


def sample_all_cells(
    posterior: Posterior, context: ContextSet, reader: CountReader, cell_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return samples [cells, n_samples], root probability [cells] and landmark index [cells]; NaN if masked."""

    def select_conditioning(rows: np.ndarray) -> Conditioning:
        return context.conditioning.map(lambda field: field[rows])

    def get_block_arguments(rows: np.ndarray) -> tuple[int, Conditioning]:
        return get_block_index(rows), select_conditioning(rows)

    context_conditioning = select_conditioning(context.rows)
    label_transfer = fit_label_transfer(posterior, context.sparse_layers, context_conditioning)
    blocks: Iterable[tuple[np.ndarray, np.ndarray]]
    if len(context.rows) == cell_mask.sum():  # the context set holds every cell, so no counts are read again
        conditioning = label_transfer.transfer_labels(posterior, context.sparse_layers, context_conditioning)
        output = posterior.sample_pseudotime(context.sparse_layers, conditioning, 0)
        blocks = [(context.rows, output)]
    else:
        shared_arguments = (posterior, context.input_transform, label_transfer)
        blocks = map_blocks(
            reader, cell_mask, _sample_block, shared_arguments, get_block_arguments, "Sampling pseudotime"
        )
    column_counts = (posterior.landmark_samples.n_samples, 1, 1)
    samples, root_probability, landmark_index = assemble_blocks(blocks, reader.n_obs, column_counts)
    return samples, root_probability[:, 0], landmark_index[:, 0]


def get_block_index(rows: np.ndarray) -> int:
    """Return the index of the block that contains `rows`. It seeds that block's random numbers."""
    return int(rows[0]) // BLOCK_ROWS


def _sample_block(
    shared_arguments: tuple[Posterior, InputTransform, LabelTransfer],
    block_arguments: tuple[int, Conditioning],
    block: ValidatedBlock,
) -> np.ndarray:
    posterior, transform, label_transfer = shared_arguments
    block_index, conditioning = block_arguments
    spliced, unspliced = convert_to_counts(block.values, transform.choice, transform.layer_scales)
    layers = transform.select_layers(spliced, unspliced)
    conditioning = label_transfer.transfer_labels(posterior, layers, conditioning)
    return posterior.sample_pseudotime(layers, conditioning, block_index)
