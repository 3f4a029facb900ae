"""Select the cells that each gene trend is fitted to."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError, Parameter
from pseudodiff._input.lookup import CellSpec, get_obs_column, to_list
from pseudodiff._results.fates import read_fates
from pseudodiff._results.pseudotime import PseudotimeResult
from pseudodiff._results.selection import (
    MAX_CELLS,
    compute_lineage_weights,
    get_group_labels,
    select_cells,
    subsample_selection,
)
from pseudodiff._stats.curves import PseudotimeSamples, TrendCellSet
from pseudodiff._stats.trends import MAX_POSTERIOR_SAMPLES, MIN_CELLS

LineageSpec = str | Sequence[str] | bool | None

logger = logging.getLogger("pseudodiff")


def resolve_lineage_names(adata: AnnData, result: PseudotimeResult, lineage: LineageSpec) -> list[Any]:
    """Convert `lineage` to a list of names. True selects all lineages; the result `[None]` means all cells pooled."""
    if lineage is True:
        return list(read_fates(adata, result.keys.key))
    if lineage is False:
        return [None]
    return to_list(lineage) or [None]


def resolve_module_lineages(
    adata: AnnData, result: PseudotimeResult, lineage: LineageSpec, mask_obs: CellSpec | None
) -> list[Any]:
    """As `resolve_lineage_names`, but None selects all lineages with `MIN_CELLS` cells, if there are several."""
    if lineage is not None or result.keys.fates not in adata.obsm:
        return resolve_lineage_names(adata, result, lineage)
    cells, _ = select_cells(adata, result, mask_obs=mask_obs)
    names = [
        name
        for name in resolve_lineage_names(adata, result, True)
        if np.count_nonzero(compute_lineage_weights(adata, result, name)[cells]) >= MIN_CELLS
    ]
    return names if len(names) > 1 else [None]


def select_trend_cells(
    adata: AnnData,
    result: PseudotimeResult,
    lineage: LineageSpec,
    groupby: str | None,
    sample_key: str | None,
    mask_obs: CellSpec | None,
    x: str | None = None,
) -> tuple[PseudotimeSamples, list[TrendCellSet]]:
    """Return the posterior of the selected cells, and a cell set for each lineage, group and replicate.

    Cell sets with fewer than `MIN_CELLS` cells are dropped with a warning. The `obs` column `x` replaces
    pseudotime in every sample, and cells without a value in it are excluded.
    """
    cells, _ = select_cells(adata, result, mask_obs=mask_obs)
    x_values = None if x is None else _read_axis_column(adata, x)
    if x_values is not None:
        cells = cells[np.isfinite(x_values[cells])]
    lineage_names = resolve_lineage_names(adata, result, lineage)
    cell_sets = [_select_lineage_cells(adata, result, name, cells) for name in lineage_names]
    for field, column in (("group", groupby), ("sample", sample_key)):
        if column is not None:
            cell_sets = list(_split_cell_sets(cell_sets, field, get_group_labels(adata, column, cells)))
    cell_sets = _drop_small_cell_sets(cell_sets)
    if len(cells) > MAX_CELLS:
        cells, cell_sets = _subsample_cell_sets(cells, cell_sets)
    if x_values is not None:
        samples = np.broadcast_to(x_values[cells, None], (len(cells), MAX_POSTERIOR_SAMPLES))
        return PseudotimeSamples(cells, x_values[cells], samples, np.ones(MAX_POSTERIOR_SAMPLES, bool)), cell_sets
    samples = result.get_retained_samples(cells, MAX_POSTERIOR_SAMPLES)
    is_dominant_mode = result.retained_is_dominant_mode[:MAX_POSTERIOR_SAMPLES]
    return PseudotimeSamples(cells, result.mean[cells], samples, is_dominant_mode), cell_sets


def _read_axis_column(adata: AnnData, x: str) -> np.ndarray:
    column = get_obs_column(adata, x)
    if not pd.api.types.is_numeric_dtype(column) or column.nunique() < 2:
        raise InputError(
            f"{Parameter('x', x)} must name a numeric column of adata.obs with at least 2 different values; it has "
            f"{column.nunique()} of dtype {column.dtype}.",
            parameters=[Parameter("x", x)],
        )
    return column.to_numpy(float, na_value=np.nan)


def _select_lineage_cells(adata: AnnData, result: PseudotimeResult, name: Any, cells: np.ndarray) -> TrendCellSet:
    if name is None:
        return TrendCellSet(np.arange(len(cells)), np.ones(len(cells)))
    weights = compute_lineage_weights(adata, result, str(name))[cells]
    return TrendCellSet(np.flatnonzero(weights), weights[weights > 0], str(name))


def _split_cell_sets(cell_sets: list[TrendCellSet], field: str, labels: pd.Categorical) -> Iterator[TrendCellSet]:
    """Split each cell set by `labels` [cells], and store the label in its attribute `field`."""
    for cell_set in cell_sets:
        codes = labels.codes[cell_set.rows]
        for code, label in enumerate(labels.categories):
            members = np.flatnonzero(codes == code)
            if len(members):
                rows = cell_set.rows[members]
                yield replace(cell_set, rows=rows, weights=cell_set.weights[members], **{field: label})


def _drop_small_cell_sets(cell_sets: list[TrendCellSet]) -> list[TrendCellSet]:
    retained = [cell_set for cell_set in cell_sets if len(cell_set.rows) >= MIN_CELLS]
    if not retained:
        max_size = max((len(cell_set.rows) for cell_set in cell_sets), default=0)
        raise InputError(
            f"A trend needs at least {MIN_CELLS} cells with a pseudotime; the largest selected group has {max_size}."
        )
    if dropped := [_format_labels(cell_set) for cell_set in cell_sets if len(cell_set.rows) < MIN_CELLS]:
        logger.warning("No trend is fitted to groups with fewer than %d cells: %s.", MIN_CELLS, "; ".join(dropped))
    return retained


def _format_labels(cell_set: TrendCellSet) -> str:
    return " / ".join(str(label) for label in cell_set.labels.values() if label is not None)


def _subsample_cell_sets(cells: np.ndarray, cell_sets: list[TrendCellSet]) -> tuple[np.ndarray, list[TrendCellSet]]:
    """Subsample each cell set separately, so that a small group keeps all its cells, and drop the unused `cells`."""
    subsamples = [subsample_selection(cell_set.rows, cell_set.weights) for cell_set in cell_sets]
    used_rows = np.unique(np.concatenate([rows for rows, _ in subsamples]))
    reindexed = [
        replace(cell_set, rows=used_rows.searchsorted(rows), weights=weights)
        for cell_set, (rows, weights) in zip(cell_sets, subsamples, strict=True)
    ]
    return cells[used_rows], reindexed
