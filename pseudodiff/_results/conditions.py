"""The stored condition factors of a run, and the check that conditions are comparable."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError, Parameter
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._results.pseudotime import PseudotimeResult

MIN_SHARED_FRACTION = 0.2  # of the cells of either condition must be in states that the other has
MIN_RELATIVE_FREQUENCY = 0.25  # a condition has a state if its frequency there is this fraction of the expected one
N_PSEUDOTIME_STATES = 20
MAX_RANK_BISERIAL_CORRELATION = 0.3  # between condition and pseudotime, for conditions that share no states

logger = logging.getLogger("pseudodiff")


def serialize_condition_factors(
    column: pd.Series, codes: np.ndarray, factors: np.ndarray, is_matched: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the entry `atlas["conditions"]`. `codes` [cells] index `factors` and `is_matched`, with 0 for no label."""
    used_codes, first_cell = np.unique(codes, return_index=True)
    has_label = used_codes > 0
    used_codes = used_codes[has_label]
    return {
        "labels": column.iloc[first_cell[has_label]].astype(str).to_numpy(object),
        "factors": factors[np.r_[0, used_codes]],  # the first row applies to cells with any other label
        "is_matched": is_matched[used_codes],
    }


def read_condition_factors(
    reference_arrays: Mapping[str, Any], labels: pd.Series, gene_names: pd.Index
) -> tuple[np.ndarray, np.ndarray]:
    """Return factors [conditions, layers * len(gene_names)] and each cell's row in them, given its `labels` [cells]."""
    stored = reference_arrays["conditions"]
    stored_genes = pd.Index(reference_arrays["genes"])
    factors = np.asarray(stored["factors"]).reshape(len(stored["factors"]), -1, len(stored_genes))
    is_unique = ~stored_genes.duplicated()
    padded_factors = np.pad(factors[..., is_unique], ((0, 0), (0, 0), (0, 1)), constant_values=1)
    gene_factors = padded_factors[..., stored_genes[is_unique].get_indexer(gene_names)]  # -1 selects the padding
    rows = pd.Index(stored["labels"]).get_indexer(labels.astype(str)) + 1
    return gene_factors.reshape(len(factors), -1), rows


def select_comparable_conditions(
    adata: AnnData, result: PseudotimeResult, groupby: str, conditions: list[Any], control: Any
) -> list[Any]:
    """Return those of `conditions` that share states with `control`. Raises `InputError` if none does."""
    if result.keys.landmark not in adata.obs or groupby == result.params.get("time_key"):
        return conditions
    is_corrected = groupby == result.params.get("condition_key")
    cell_indices = result.valid_cell_indices
    labels = pd.Categorical(get_obs_column(adata, groupby))[cell_indices]
    pseudotime = result.mean[cell_indices]
    # After the correction, what still separates the conditions in expression is not part of the ordering.
    if is_corrected:
        state_labels = (N_PSEUDOTIME_STATES * pseudotime).astype(int)
    else:
        state_labels = get_obs_column(adata, result.keys.landmark).to_numpy()[cell_indices]
    state_index = pd.factorize(state_labels, use_na_sentinel=False)[0]
    is_control = labels == control
    sorted_control_pseudotime = np.sort(pseudotime[is_control])

    def is_comparable(condition: Any) -> bool:
        is_member = labels == condition
        if _compute_shared_fraction(state_index, is_member, is_control) >= MIN_SHARED_FRACTION:
            return True
        # An expression shift that separates the conditions is harmless if it does not change their pseudotime.
        later_probability = sorted_control_pseudotime.searchsorted(pseudotime[is_member]).mean() / is_control.sum()
        return abs(2 * later_probability - 1) <= MAX_RANK_BISERIAL_CORRELATION

    comparable = [condition for condition in conditions if is_comparable(condition)]
    excluded = ", ".join(repr(condition) for condition in conditions if condition not in comparable)
    condition_key = Parameter("condition_key", groupby)
    remedy = "Choose a control condition that has the same cell states."
    if not is_corrected:
        remedy = f"If the condition shifts expression, infer the pseudotime again with {condition_key}. {remedy}"
    message = (
        f"Fewer than {MIN_SHARED_FRACTION:.0%} of the cells of {excluded} and of {control!r} in obs[{groupby!r}] are "
        f"in shared states, so they cannot be compared. {remedy}"
    )
    if not comparable:
        raise InputError(message)
    if excluded:
        logger.warning("%s", message)
    elif is_corrected:
        _warn_unmatched_conditions(adata.uns[result.keys.key].get("atlas", {}), [*conditions, control])
    return comparable


def _compute_shared_fraction(state_index: np.ndarray, is_first: np.ndarray, is_second: np.ndarray) -> float:
    """Return the fraction of one group's cells in states that the other group has, maximized over the two groups.

    It is 1 if the states of one group are a subset of the other's, as after an arrest.
    """
    n_states = state_index.max() + 1
    frequencies = np.array(
        [np.bincount(state_index[mask], minlength=n_states) / mask.sum() for mask in (is_first, is_second)]
    )
    is_shared = frequencies[::-1] >= MIN_RELATIVE_FREQUENCY * frequencies.clip(max=1 / n_states)
    return (frequencies * is_shared).sum(1).max()


def _warn_unmatched_conditions(reference_arrays: Mapping[str, Any], conditions: list[Any]) -> None:
    if "conditions" not in reference_arrays:
        return
    stored = reference_arrays["conditions"]
    unmatched_labels = np.asarray(stored["labels"])[~np.asarray(stored["is_matched"])]
    if labels := sorted(set(unmatched_labels) & set(map(str, conditions))):
        logger.warning(
            "The states of %s could not be matched with those of the largest condition, so the run equalized their "
            "mean expression. Differences in pseudotime and abundance are underestimated.",
            ", ".join(map(repr, labels)),
        )
