"""Reading of depth-normalized, batch-corrected expression from any storage, without scanpy's slow import."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.coordinates import compute_cell_coordinates
from pseudodiff._expression.counts import find_zero_filled_genes, get_batch_codes, iter_count_chunks
from pseudodiff._input.counts import CountReader
from pseudodiff._preprocessing.normalization import normalize_total

ALL_GENES = slice(None)
MIN_GENES_FOR_DEPTH = 10  # the total of fewer genes measures their expression, not sequencing depth


class NormalizedExpression(NamedTuple):
    spliced: sp.csr_matrix  # [cells, genes]
    unspliced: sp.csr_matrix  # [cells, genes]; all zero for a run on expression alone
    missing: np.ndarray  # [genes] bool: not a gene, or not measured in some of the cells; all zero here


def read_normalized_expression(
    adata: AnnData,
    config: ExpressionConfig,
    cells: np.ndarray,
    genes: np.ndarray | slice = ALL_GENES,
    *,
    correct_batches: bool = True,
    condition_codes: np.ndarray | None = None,
) -> NormalizedExpression:
    """Read the sorted `cells`, and scale each layer to its median total over the genes measured in all of them.

    With `correct_batches`, the run's batch effects are removed. Differences in pseudotime or cell type are preserved.
    With `condition_codes` [len(cells)], a gene that a whole condition lacks is deleted there, and is not `missing`.
    """
    reader = config.create_reader(adata)
    batch = get_batch_codes(adata, config, cells) if correct_batches else None
    # Separating a batch effect from a change of state requires all genes.
    genes_to_read = genes if batch is None else ALL_GENES
    layers, is_missing = _read_normalized_layers(reader, cells, genes_to_read, np.ones(adata.n_vars, bool))
    is_missing |= find_zero_filled_genes(adata, config, cells, condition_codes)
    n_measured = (~is_missing).sum()
    if n_measured < MIN_GENES_FOR_DEPTH:
        raise InputError(
            f"Depth normalization needs at least {MIN_GENES_FOR_DEPTH} genes without NaN, and `adata` has "
            f"{n_measured}. Pass the object with all of its genes.",
            parameters=["adata"],
        )
    # Read again without the missing genes, which would inflate the depth of the cells that have them.
    if is_missing[reader.is_gene].any():
        layers, _ = _read_normalized_layers(reader, cells, genes_to_read, ~is_missing)
    if batch is not None:
        _remove_batch_effects(layers, batch, compute_cell_coordinates(adata, config, cells))
        layers = layers if genes is ALL_GENES else [layer[:, genes] for layer in layers]
    return NormalizedExpression(layers[0], layers[1], is_missing[genes])


def _remove_batch_effects(layers: list[sp.csr_matrix], batch: np.ndarray, coordinates: np.ndarray) -> None:
    """Divide the normalized `layers` [cells, genes] in place by their state-adjusted batch factors."""
    from pseudodiff._preprocessing import batch_correction  # deferred: imports torch

    state = batch_correction.assign_cell_states(coordinates)
    for layer in layers:
        factors = batch_correction.fit_state_adjusted_factors(layer, batch, state)
        layer.data /= batch_correction.get_entry_factors(layer, factors, batch)


def _read_normalized_layers(
    reader: CountReader, cells: np.ndarray, genes: np.ndarray | slice, is_included: np.ndarray
) -> tuple[list[sp.csr_matrix], np.ndarray]:
    """Return the normalized spliced and unspliced layers, and a mask [all genes] of the genes that hold NaN.

    Genes outside the mask `is_included` [all genes] are set to zero first.
    """
    layer_chunks: list[list[sp.csr_matrix]] = [[], []]
    layer_totals: list[list[np.ndarray]] = [[], []]
    has_nan = np.zeros(reader.n_vars, bool)
    for spliced, unspliced, chunk_has_nan in iter_count_chunks(reader, cells):
        has_nan |= chunk_has_nan
        for counts, chunks, totals in zip((spliced, unspliced), layer_chunks, layer_totals, strict=True):
            if not is_included.all():
                counts = counts @ sp.diags(is_included.astype(np.float32))
            chunks.append(counts if genes is ALL_GENES else counts[:, genes])
            totals.append(counts @ np.ones(reader.n_vars))
    layers = [
        normalize_total(sp.csr_matrix(sp.vstack(chunks)), np.concatenate(totals))
        for chunks, totals in zip(layer_chunks, layer_totals, strict=True)
    ]
    return layers, has_nan
