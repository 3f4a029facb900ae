"""Select the context set: the cells and genes of an AnnData object that the joint model is conditioned on."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from anndata import AnnData
from scipy.sparse import csr_matrix

from pseudodiff._errors import FunctionCall, InputError, Parameter
from pseudodiff._inference.count_sample import (
    CountSample,
    build_all_zero_error,
    check_minimum_count,
    read_count_sample,
    select_informative_layers,
)
from pseudodiff._input.counts import CountReader
from pseudodiff._input.layers import LayerChoice, format_layer_names, format_layer_sum
from pseudodiff._input.proliferation import compute_proliferation_score
from pseudodiff._input.units import LayerScales
from pseudodiff._input.unmeasured import find_unmeasured_genes
from pseudodiff._models.joint.cells import Cells, Conditioning
from pseudodiff._models.joint.sampling import MAX_CONTEXT_CELLS, MIN_CELLS, MIN_GENES
from pseudodiff._preprocessing.condition_correction import UNCORRECTED
from pseudodiff._preprocessing.gene_selection import MAX_GENES, find_expressed_genes, select_variable_genes

logger = logging.getLogger("pseudodiff")


@dataclass(frozen=True)
class InputTransform:
    """Defines how any rows of the stored layers become model input. It is small enough to send to Dask workers."""

    choice: LayerChoice
    layer_scales: LayerScales
    gene_indices: np.ndarray  # into adata.var

    def select_layers(self, spliced: csr_matrix, unspliced: csr_matrix) -> list[csr_matrix]:
        """Subset counts [cells, all genes] to the model's genes, and order the layers as `Cells.layers`."""
        layers = (unspliced, spliced) if self.choice.has_unspliced else (spliced,)
        return [_select_columns(layer, self.gene_indices) for layer in layers]


@dataclass(frozen=True)
class ContextSet:
    """The cells that the joint model is conditioned on, and what is needed to apply it to the remaining cells."""

    cells: Cells  # [len(rows), selected genes]
    sparse_layers: list[csr_matrix]  # the same counts as `cells.layers`
    rows: np.ndarray  # sorted indices into adata.obs
    input_transform: InputTransform
    conditioning: Conditioning  # of all cells, with the batch codes of `cells`
    n_unmeasured_genes: int


def select_context_set(
    reader: CountReader,
    conditioning: Conditioning | None = None,
    *,
    cell_mask: np.ndarray | None = None,
    gene_mask: np.ndarray | None = None,
    is_cell_cycle_gene: np.ndarray | None = None,
    is_required_gene: np.ndarray | None = None,
    seed: int,
    max_cells: int = MAX_CONTEXT_CELLS,
) -> ContextSet:
    """Validate all counts, and return up to `max_cells` non-empty cells on the genes that the model can use.

    Usable genes in the mask `is_required_gene` are kept even if they are not highly variable.
    """
    conditioning = conditioning or Conditioning()
    cell_mask = np.ones(reader.n_obs, bool) if cell_mask is None else cell_mask
    gene_mask = reader.is_gene if gene_mask is None else gene_mask & reader.is_gene
    check_minimum_count(cell_mask.sum(), MIN_CELLS, "cells")
    check_minimum_count(gene_mask.sum(), MIN_GENES, "genes")

    sample = read_count_sample(reader, cell_mask, conditioning, max_cells, seed=seed)
    batch = None if conditioning.batch is None else conditioning.batch.numpy()[sample.rows]
    is_unmeasured = find_unmeasured_genes(sample.spliced, batch)
    is_usable = _find_usable_genes(sample, gene_mask, sample.has_missing_values | is_unmeasured)
    gene_indices = np.flatnonzero(is_usable)
    if len(gene_indices) > MAX_GENES:
        total_counts = _select_columns(sample.spliced + sample.unspliced, gene_indices)
        gene_indices = gene_indices[select_variable_genes(total_counts)]
    if is_required_gene is not None:
        gene_indices = np.union1d(gene_indices, np.flatnonzero(is_required_gene & is_usable))

    spliced_checksum, unspliced_checksum = _compute_cell_checksums(sample, gene_indices)
    is_nonempty = spliced_checksum + unspliced_checksum > 0
    # Complex numbers let `np.unique` compare both checksums of a cell at once.
    n_distinct_cells = len(np.unique((spliced_checksum + 1j * unspliced_checksum)[is_nonempty]))
    check_minimum_count(n_distinct_cells, MIN_CELLS, "cells with different counts in the usable genes")
    if not spliced_checksum.any():
        raise build_all_zero_error(reader.choice)
    choice = select_informative_layers(sample, reader.choice)
    if not unspliced_checksum.any():
        choice = LayerChoice(choice.spliced)
    input_transform = InputTransform(choice, sample.layer_scales, gene_indices)

    if not is_nonempty.all():
        sample = sample._replace(
            rows=sample.rows[is_nonempty], spliced=sample.spliced[is_nonempty], unspliced=sample.unspliced[is_nonempty]
        )
    _check_endpoint_cells(conditioning, sample.rows)
    conditioning = _reindex_batches(conditioning, sample.rows)
    conditioning = _exclude_unsampled_conditions(conditioning, sample.rows)
    sparse_layers = input_transform.select_layers(sample.spliced, sample.unspliced)
    cells = _build_cells(sparse_layers, conditioning.map(lambda field: field[sample.rows]))
    if is_cell_cycle_gene is not None:
        proliferation = compute_proliferation_score(sample.spliced, is_cell_cycle_gene & is_usable)
        if proliferation is not None:
            cells = replace(cells, proliferation=torch.from_numpy(proliferation))
    return ContextSet(cells, sparse_layers, sample.rows, input_transform, conditioning, int(is_unmeasured.sum()))


def check_direction_identifiable(
    adata: AnnData, conditioning: Conditioning, *, requested: LayerChoice, available: LayerChoice
) -> None:
    """Raise InputError if neither unspliced counts nor prior information determine the direction of pseudotime."""
    if available.has_unspliced or conditioning.specifies_direction:
        return
    if requested.has_unspliced:
        cause = f"{format_layer_sum(requested.unspliced)} is all zero or identical to the spliced counts"
    else:
        cause = f"There are no unspliced counts to use (the layers are: {format_layer_names(adata)})"
    example_call = FunctionCall("pseudotime", Parameter("root", {"cell_type": "Stem cells"}))
    raise InputError(
        f"{cause}, so the direction of pseudotime is not identifiable. Specify root cells, as in {example_call}, or "
        "pass `terminal` or `time_key`. Select counts under other layer names with `spliced` and `unspliced`; "
        "velocyto, STARsolo, kb-python and simpleaf can quantify them.",
        parameters=[example_call, "terminal", "time_key", "spliced", "unspliced"],
    )


def _find_usable_genes(sample: CountSample, gene_mask: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return a mask [genes] of the genes in `gene_mask` that are expressed, and were measured in all cells."""
    is_usable = gene_mask & ~is_missing & find_expressed_genes(sample.spliced, sample.unspliced)
    n_usable = is_usable.sum()
    n_missing = (gene_mask & is_missing).sum()
    if n_usable < MIN_GENES:
        n_unexpressed = gene_mask.sum() - n_missing - n_usable
        raise InputError(
            f"The model needs at least {MIN_GENES} usable genes, and there are {n_usable}. Of {gene_mask.sum():,} "
            f"genes, {n_missing:,} hold NaN or were not measured in some cells (exclude those cells with `mask_obs`) "
            f"and {n_unexpressed:,} have too few counts.",
            parameters=["mask_obs"],
        )
    if n_missing:
        logger.info("Excluded %d genes that were not measured in some cells, as after an outer join.", n_missing)
    return is_usable


def _compute_cell_checksums(sample: CountSample, gene_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return randomly weighted totals [cells] of the spliced and of the unspliced counts in `gene_indices`.

    The weights are positive, so a total is 0 only without counts, and two totals are equal only for duplicate cells.
    """
    weights = np.zeros(sample.spliced.shape[1], np.float32)
    weights[gene_indices] = np.random.default_rng(0).uniform(1, 2, len(gene_indices))
    return sample.spliced @ weights, sample.unspliced @ weights


def _check_endpoint_cells(conditioning: Conditioning, rows: np.ndarray) -> None:
    for parameter, is_endpoint in (("root", conditioning.root), ("terminal", conditioning.terminal)):
        if is_endpoint is not None and not is_endpoint[rows].any():
            raise InputError(
                f"`{parameter}`: The selected cells have no counts in the usable genes. Select other cells.",
                parameters=[parameter],
            )


def _reindex_batches(conditioning: Conditioning, rows: np.ndarray) -> Conditioning:
    """Number the batches that occur in `rows` from 0. Any other batch has no counts to correct, and gets code 0."""
    if conditioning.batch is None:
        return conditioning
    sampled_batches = conditioning.batch[rows].unique()
    if len(sampled_batches) == 1:
        return replace(conditioning, batch=None)
    new_codes = torch.zeros_like(conditioning.batch).index_copy(0, sampled_batches, torch.arange(len(sampled_batches)))
    return replace(conditioning, batch=new_codes[conditioning.batch])


def _exclude_unsampled_conditions(conditioning: Conditioning, rows: np.ndarray) -> Conditioning:
    """Mark the conditions that do not occur in `rows` as uncorrected. They have no counts to fit factors to."""
    if conditioning.condition is None:
        return conditioning
    is_sampled = torch.isin(conditioning.condition, conditioning.condition[rows].unique())
    return replace(conditioning, condition=conditioning.condition.where(is_sampled, UNCORRECTED))


def _build_cells(sparse_layers: list[csr_matrix], conditioning: Conditioning) -> Cells:
    dense_layers = [torch.from_numpy(layer.toarray()) for layer in sparse_layers]
    return Cells(dense_layers[-1], **conditioning.to_dict()).with_layers(dense_layers)


def _select_columns(matrix: csr_matrix, column_indices: np.ndarray) -> csr_matrix:
    return matrix if len(column_indices) == matrix.shape[1] else matrix[:, column_indices]
