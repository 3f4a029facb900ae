"""Validate all counts in one pass, and read a random sample of the non-empty cells."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix, vstack

from pseudodiff._errors import InputError
from pseudodiff._input.blocks import map_blocks
from pseudodiff._input.counts import CountReader, ValidatedBlock, convert_to_counts
from pseudodiff._input.layers import LayerChoice, format_layer_sum
from pseudodiff._input.sampling import subsample_context_rows
from pseudodiff._input.units import LayerScales, fit_layer_scales
from pseudodiff._models.joint.cells import Conditioning
from pseudodiff._models.joint.sampling import MIN_CELLS

OVERSAMPLING_FACTOR = 1.25  # the extra cells replace empty ones without a second pass


class CountSample(NamedTuple):
    """The molecule counts of a sample of non-empty cells."""

    rows: np.ndarray  # sorted indices into adata.obs
    spliced: csr_matrix  # [len(rows), genes]
    unspliced: csr_matrix  # [len(rows), genes]
    layer_scales: LayerScales
    has_missing_values: np.ndarray  # [genes] bool: NaN in any cell of the mask, sampled or not


class _ScanResult(NamedTuple):
    is_nonempty: np.ndarray  # [rows] bool
    has_missing_values: np.ndarray  # [genes] bool
    values: dict[str, csr_matrix]  # per layer, [sampled rows, genes] on the stored scale


def read_count_sample(
    reader: CountReader,
    cell_mask: np.ndarray,
    conditioning: Conditioning,
    max_cells: int,
    *,
    seed: int,
    min_cells: int = MIN_CELLS,
) -> CountSample:
    """Validate the values of all cells in `cell_mask`, and return up to `max_cells` non-empty ones."""
    candidate_rows = subsample_context_rows(cell_mask, conditioning, max_cells, seed, oversampling=OVERSAMPLING_FACTOR)
    scan = _scan_counts(reader, cell_mask, candidate_rows)
    if cell_mask.all() and not scan.is_nonempty.any() and not reader.choice.has_unspliced:
        raise build_all_zero_error(reader.choice)
    check_minimum_count(scan.is_nonempty.sum(), min_cells, "cells with counts")

    rows = subsample_context_rows(scan.is_nonempty, conditioning, max_cells, seed)
    if np.isin(rows, candidate_rows).all():
        values = _select_rows(scan.values, np.isin(candidate_rows, rows))
    else:
        values = _scan_counts(reader, np.isin(np.arange(reader.n_obs), rows), rows).values
    layer_scales = fit_layer_scales(values)
    spliced, unspliced = convert_to_counts(values, reader.choice, layer_scales)
    return CountSample(rows, spliced, unspliced, layer_scales, scan.has_missing_values)


def select_informative_layers(sample: CountSample, choice: LayerChoice) -> LayerChoice:
    """Return `choice` without its unspliced layers, if they are all zero or a copy of the spliced counts."""
    is_copy = sample.spliced.nnz == sample.unspliced.nnz and (sample.spliced != sample.unspliced).nnz == 0
    return choice if sample.unspliced.nnz and not is_copy else LayerChoice(choice.spliced)


def check_minimum_count(count: int, minimum: int, description: str) -> None:
    """Raise InputError if there are fewer than `minimum` of the cells or genes that `description` names."""
    if count < minimum:
        raise InputError(f"The model needs at least {minimum} {description}, and there are {count}.")


def build_all_zero_error(choice: LayerChoice) -> InputError:
    """Build the error for a spliced or expression-only layer without counts. It names the parameter that selects it."""
    parameter = "spliced" if choice.has_unspliced else "layer"
    return InputError(
        f"{format_layer_sum(choice.spliced)} is all zero. Select another layer with `{parameter}`.",
        parameters=[parameter],
    )


def _scan_counts(reader: CountReader, cell_mask: np.ndarray, sampled_rows: np.ndarray) -> _ScanResult:
    """Read all cells in `cell_mask` once, and keep the values of `sampled_rows`."""
    is_sampled = np.isin(np.arange(reader.n_obs), sampled_rows)
    is_nonempty = np.zeros(reader.n_obs, bool)
    has_missing_values = np.zeros(reader.n_vars, bool)
    block_values = []
    for rows, scan in map_blocks(reader, cell_mask, _scan_block, None, is_sampled.__getitem__, "Reading counts"):
        is_nonempty[rows] = scan.is_nonempty
        has_missing_values |= scan.has_missing_values
        block_values.append(scan.values)
    values = block_values[0]
    if len(block_values) > 1:
        values = {name: vstack([block[name] for block in block_values]) for name in values}
    return _ScanResult(is_nonempty, has_missing_values, values)


def _scan_block(_: None, is_sampled: np.ndarray, block: ValidatedBlock) -> _ScanResult:
    is_nonempty = np.any([np.diff(matrix.indptr) > 0 for matrix in block.values.values()], axis=0)
    return _ScanResult(is_nonempty, block.missing, _select_rows(block.values, is_sampled))


def _select_rows(values: dict[str, csr_matrix], row_mask: np.ndarray) -> dict[str, csr_matrix]:
    return values if row_mask.all() else {name: matrix[row_mask] for name, matrix in values.items()}
