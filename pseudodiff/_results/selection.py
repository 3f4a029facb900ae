"""Select and weight the cells that an analysis uses, and read their group labels."""

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import CellSpec, build_not_found_error, get_obs_column, resolve_cell_mask
from pseudodiff._preprocessing.subsampling import subsample_by_priority
from pseudodiff._results.fates import read_fates
from pseudodiff._results.pseudotime import PseudotimeResult

MAX_GROUPS = 500
MAX_CELLS = 100_000  # for tools that hold the counts of all genes in memory
EARLY_QUANTILE = 0.05  # of pseudotime; the cells below it give a lineage's initial fate probability


def select_cells(
    adata: AnnData, result: PseudotimeResult, lineage: str | None = None, mask_obs: CellSpec | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the cells in `lineage` and `mask_obs` that have a pseudotime, and their weights (> 0)."""
    weights = np.isfinite(result.mean).astype(float)
    if lineage is not None:
        weights *= compute_lineage_weights(adata, result, str(lineage))
    if mask_obs is not None:
        weights *= resolve_cell_mask(adata, mask_obs)
    cell_indices = np.flatnonzero(weights)
    if not cell_indices.size:
        raise InputError(
            "None of the selected cells has a pseudotime. Select more cells with `mask_obs` or `lineage`.",
            parameters=["mask_obs", "lineage"],
        )
    return cell_indices, weights[cell_indices]


def subsample_selection(cell_indices: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `MAX_CELLS` cells with adjusted weights, by priority sampling.

    The few cells of a rare lineage are retained, and weighted means are preserved.
    """
    return subsample_by_priority(cell_indices, weights, MAX_CELLS)


def get_group_labels(adata: AnnData, groupby: str, cell_indices: np.ndarray) -> pd.Categorical:
    """Return `obs[groupby]` at `cell_indices`, without unused categories. Unlabeled cells have code -1."""
    labels = pd.Categorical(get_obs_column(adata, groupby))[cell_indices].remove_unused_categories()
    if not 0 < len(labels.categories) <= MAX_GROUPS:
        raise InputError(
            f"obs[{groupby!r}] has {len(labels.categories)} different values on these cells. "
            f"Choose a column with 1 to {MAX_GROUPS} group labels."
        )
    return labels


def compute_lineage_weights(adata: AnnData, result: PseudotimeResult, lineage: str) -> np.ndarray:
    """Return each cell's weight [cells] in `lineage`: its fate probability.

    A cell with less than half of the earliest cells' probability is committed to another lineage, and gets 0.
    """
    fates = read_fates(adata, result.keys.key)
    if lineage not in fates:
        raise build_not_found_error("lineage", lineage, fates)
    fate_probability = fates[lineage].fillna(0).to_numpy()
    is_early = result.mean <= np.nanquantile(result.mean, EARLY_QUANTILE)
    initial_probability = fate_probability[is_early].mean()
    return np.where(fate_probability >= initial_probability / 2, fate_probability, 0)
