"""Parse masks and the model's conditioning: root cells, terminal cells, time points, batches, conditions, embedding."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import (
    CellSpec,
    MaskSpec,
    build_not_found_error,
    get_obs_column,
    resolve_boolean_mask,
    resolve_cell_mask,
)
from pseudodiff._input.storage import to_dense
from pseudodiff._input.timepoints import rank_timepoints
from pseudodiff._models.joint.cells import Conditioning
from pseudodiff._preprocessing.condition_correction import UNCORRECTED

MAX_BATCHES = 1000
MIN_MEAN_BATCH_SIZE = 3
MAX_EMBEDDING_WIDTH = 1024


def parse_mask(adata: AnnData, axis: str, spec: MaskSpec | None) -> np.ndarray:
    """Parse `mask_obs` (`axis="obs"`) or `mask_var` (`axis="var"`) into a boolean array; None selects everything."""
    if spec is None:
        return np.ones(adata.n_obs if axis == "obs" else adata.n_vars, bool)
    with _annotate_errors(f"mask_{axis}"):
        mask = resolve_boolean_mask(adata, axis, spec)
        if not mask.any():
            raise InputError(f"All {len(mask):,} values are False. At least one must be True (True means keep).")
    return mask


def parse_conditioning(
    adata: AnnData,
    cell_mask: np.ndarray,
    *,
    root: CellSpec | None = None,
    terminal: CellSpec | None = None,
    time_key: str | None = None,
    batch_key: str | None = None,
    condition_key: str | None = None,
    use_rep: str | None = None,
) -> Conditioning:
    """Validate the prior information and convert it to tensors with one row for each cell of `adata`.

    Only the rows where `cell_mask` [cells] is True are validated; the other rows are never used.
    """
    arrays = {}
    if root is not None:
        with _annotate_errors("root"):
            arrays["root"] = _select_boundary_cells(adata, root, cell_mask)
    if terminal is not None:
        with _annotate_errors("terminal"):
            arrays["terminal"] = _select_boundary_cells(adata, terminal, cell_mask)
            if root is not None:
                _check_disjoint(arrays["root"], arrays["terminal"])
    if time_key is not None:
        with _annotate_errors("time_key"):
            timepoint_ranks = rank_timepoints(get_obs_column(adata, time_key)[cell_mask])
        arrays["stage"] = _scatter_to_mask(timepoint_ranks, cell_mask)
    if batch_key is not None:
        with _annotate_errors("batch_key"):
            batch_codes = _encode_batches(get_obs_column(adata, batch_key)[cell_mask])
        arrays["batch"] = _scatter_to_mask(batch_codes, cell_mask)
    if condition_key is not None:
        with _annotate_errors("condition_key"):
            labels = get_obs_column(adata, condition_key)[cell_mask]
            condition_codes = _encode_conditions(labels, {field: values[cell_mask] for field, values in arrays.items()})
        arrays["condition"] = _scatter_to_mask(condition_codes, cell_mask)
    if use_rep is not None:
        with _annotate_errors("use_rep"):
            arrays["embedding"] = _read_embedding(adata, use_rep, cell_mask)
    return Conditioning(**{field: torch.tensor(values) for field, values in arrays.items()})


@contextmanager
def _annotate_errors(parameter: str) -> Iterator[None]:
    """Prefix the message of an `InputError` with the name of the parameter that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"`{parameter}`: {error}", parameters=[parameter, *error.parameters]) from None


def _scatter_to_mask(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return an array [len(mask)] that holds `values` where `mask` is True, and 0 elsewhere."""
    scattered = np.zeros(len(mask), values.dtype)
    scattered[mask] = values
    return scattered


def _select_boundary_cells(adata: AnnData, spec: CellSpec, cell_mask: np.ndarray) -> np.ndarray:
    """Return the mask [cells] of the root or terminal cells, which must be a proper subset of `cell_mask`."""
    selected = resolve_cell_mask(adata, spec)
    included = selected & cell_mask
    if not included.any():
        raise InputError(f"`mask_obs` excludes all {selected.sum():,} selected cells.", parameters=["mask_obs"])
    if included.sum() == cell_mask.sum():
        raise InputError(f"The selection contains every cell ({included.sum():,}), so it does not constrain the order.")
    return included


def _check_disjoint(is_root: np.ndarray, is_terminal: np.ndarray) -> None:
    if n_common := (is_root & is_terminal).sum():
        raise InputError(
            f"{n_common:,} selected cells are also in `root`. The two selections must be disjoint.", parameters=["root"]
        )


def _encode_batches(column: pd.Series) -> np.ndarray:
    """Return int64 codes [cells] that index the sorted batch labels."""
    codes, labels = pd.factorize(column, sort=True)
    if n_unlabeled := (codes < 0).sum():
        raise InputError(
            f"{n_unlabeled:,} cells have no batch label in obs[{column.name!r}]. "
            "Label them, or exclude them with `mask_obs`.",
            parameters=["mask_obs"],
        )
    _check_label_count(column, labels)
    return codes.astype(np.int64)


def _encode_conditions(column: pd.Series, fields: dict[str, np.ndarray]) -> np.ndarray:
    """Return int64 codes [cells] from 1, given the other `fields` of `Conditioning` for the same cells.

    A shared control is a stage of the trajectory, so its expression must not be corrected. Its cells have no label,
    are all root cells, or were collected before or after all other conditions.
    """
    codes, labels = pd.factorize(column, sort=True)
    if len(labels) < 2:
        raise InputError(f"obs[{column.name!r}] must have at least two conditions; it has {labels.tolist()}.")
    _check_label_count(column, labels)
    is_stage = np.zeros(len(labels), bool)

    def group_by_condition(values: np.ndarray) -> Any:
        return pd.Series(values[codes >= 0]).groupby(codes[codes >= 0])

    for field in fields.keys() & {"root", "terminal"}:
        is_stage |= group_by_condition(fields[field]).all().to_numpy()
    if "stage" in fields:
        first, last = group_by_condition(fields["stage"]).agg(["min", "max"]).to_numpy().T
        has_overlap = (first[:, None] <= last) & (last[:, None] >= first)
        is_stage |= has_overlap.sum(1) == 1  # only with itself
    return np.where(is_stage[codes] | (codes < 0), UNCORRECTED, codes + 1).astype(np.int64)


def _check_label_count(column: pd.Series, labels: pd.Index) -> None:
    if len(labels) > min(MAX_BATCHES, len(column) / MIN_MEAN_BATCH_SIZE):
        raise InputError(
            f"obs[{column.name!r}] has {len(labels):,} distinct values for {len(column):,} cells. "
            f"The limit is {MAX_BATCHES:,} groups, with a mean size of at least {MIN_MEAN_BATCH_SIZE} cells."
        )


def _read_embedding(adata: AnnData, key: str, cell_mask: np.ndarray) -> np.ndarray:
    """Return `adata.obsm[key]` as float32 [cells, dimensions]."""
    if not isinstance(key, str) or key not in adata.obsm:
        raise build_not_found_error("embedding in adata.obsm named", key, adata.obsm)
    stored: Any = adata.obsm[key]
    if len(stored.shape) != 2 or not 1 <= stored.shape[1] <= MAX_EMBEDDING_WIDTH:
        raise InputError(f"obsm[{key!r}] has shape {stored.shape}; it needs 1 to {MAX_EMBEDDING_WIDTH:,} columns.")
    try:
        embedding = to_dense(stored)
    except TypeError, ValueError:
        raise InputError(f"obsm[{key!r}] contains non-numeric values.") from None

    is_finite = np.isfinite(embedding).all(1)
    if n_nonfinite := (cell_mask & ~is_finite).sum():
        raise InputError(
            f"obsm[{key!r}] is NaN or infinite for {n_nonfinite:,} cells. Exclude them with `mask_obs`.",
            parameters=["mask_obs"],
        )
    first_row = embedding[cell_mask.argmax()]
    differs_from_first = (embedding != first_row).any(1)
    if not differs_from_first[cell_mask].any():
        raise InputError(f"obsm[{key!r}] is constant across cells.")
    return embedding
