"""The replicates of an experiment, and the design that compares each condition with the control."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError, Parameter
from pseudodiff._input.lookup import build_not_found_error, get_obs_column, to_list
from pseudodiff._results.conditions import select_comparable_conditions
from pseudodiff._results.pseudotime import PseudotimeResult
from pseudodiff._results.selection import get_group_labels, select_cells
from pseudodiff._stats.contrasts.collection_time import standardize_timepoints
from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.real_time import bin_timepoints
from pseudodiff._stats.trends import MAX_POSTERIOR_SAMPLES

Covariates = str | Sequence[str] | None
TimeKey = str | Literal[False] | None

logger = logging.getLogger("pseudodiff")


@dataclass(frozen=True)
class ReplicateAssignment:
    """Cells grouped into replicates. A replicate consists of one sample's cells of one condition."""

    cell_indices: np.ndarray  # [cells] the selected cells that have both a condition and a sample label
    weights: np.ndarray  # [cells]
    replicate_index: np.ndarray  # [cells]
    conditions: pd.Categorical  # [replicates], without unused categories
    samples: pd.Categorical  # [replicates]

    def __len__(self) -> int:
        return len(self.conditions)

    def stack_pseudotime(self, result: PseudotimeResult) -> np.ndarray:
        """[cells, 1 + samples]: the posterior mean, which has a lower error than any sample, then the samples."""
        posterior_mean = result.mean[self.cell_indices].astype(np.float32)
        return np.c_[posterior_mean, result.get_retained_samples(self.cell_indices, MAX_POSTERIOR_SAMPLES)]


@dataclass(frozen=True)
class Replicates(ReplicateAssignment):
    """Replicates with one design for each condition other than the control."""

    control: Any
    designs: dict[Any, Design]  # by condition, with the rows `get_comparison_rows(condition)`

    def get_comparison_rows(self, condition: Any) -> np.ndarray:
        """Indices of the replicates of `condition` and of the control."""
        return np.flatnonzero((self.conditions == condition) | (self.conditions == self.control))

    def iter_comparisons(self) -> Iterator[tuple[np.ndarray, Design]]:
        return ((self.get_comparison_rows(condition), design) for condition, design in self.designs.items())

    def concat_tables(self, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Concatenate one table per comparison, with a first column `condition`. Warns of untested conditions."""
        combined = pd.concat(tables)
        codes = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        combined.insert(0, "condition", pd.Categorical.from_codes(codes, pd.Index(list(self.designs))))
        reasons = [
            f"{condition!r} ({_describe_untested_design(design)})"
            for (condition, design), table in zip(self.designs.items(), tables, strict=True)
            if table["q_value"].isna().all()
        ]
        if reasons:
            logger.warning("No q-values against %r for %s.", self.control, "; ".join(reasons))
        return combined


def assign_replicates(
    adata: AnnData, selection: tuple[np.ndarray, np.ndarray], groupby: str, sample_key: str | None
) -> ReplicateAssignment:
    """Group the `selection` (cell indices and weights) by condition and sample. Unlabeled cells are excluded."""
    cell_indices, weights = selection
    conditions = get_group_labels(adata, groupby, cell_indices)
    samples = get_group_labels(adata, sample_key or groupby, cell_indices)
    is_labeled = (conditions.codes >= 0) & (samples.codes >= 0)
    conditions = conditions[is_labeled].remove_unused_categories()
    samples = samples[is_labeled]
    combined_codes = conditions.codes.astype(np.int64) * len(samples.categories) + samples.codes
    _, first_cell, replicate_index = np.unique(combined_codes, return_index=True, return_inverse=True)
    return ReplicateAssignment(
        cell_indices[is_labeled], weights[is_labeled], replicate_index, conditions[first_cell], samples[first_cell]
    )


def read_replicates(
    adata: AnnData,
    result: PseudotimeResult,
    selection: tuple[np.ndarray, np.ndarray],
    groupby: str,
    sample_key: str | None,
    reference: Any,
    covariates: Covariates,
    paired: str | bool | None,
    time_key: TimeKey = False,
) -> Replicates:
    """Group the `selection` (cell indices and weights) into replicates, and build the design of each comparison.

    The comparisons are adjusted for the collection times in `time_key`: None selects the run's, and False none.
    """
    assignment = assign_replicates(adata, selection, groupby, sample_key)
    condition_names = assignment.conditions.categories.tolist()
    if len(condition_names) < 2:
        raise InputError(
            f"{Parameter('groupby', groupby)} must have at least two conditions among the selected cells; "
            f"got {condition_names}."
        )
    control = _resolve_control(reference, condition_names)

    terms = _build_pairing_term(adata, assignment, sample_key, paired)
    if covariates is None:
        terms |= _build_batch_term(adata, assignment, result.params.get("batch_key", groupby), groupby)
    else:
        for column in to_list(covariates):
            values = _read_replicate_values(adata, column, assignment)
            terms[f"the covariate obs[{column!r}]"] = _encode_term(values, allow_continuous=True)

    if time_key is None and result.params.get("time_key") in adata.obs.columns:
        time_key = result.params["time_key"]
    time_strata = np.empty((len(assignment), 0))
    if time_key and time_key != groupby:
        assignment, time_strata = _adjust_for_collection_time(adata, assignment, time_key)

    replicates = Replicates(**vars(assignment), control=control, designs={})
    treatments = [condition for condition in condition_names if condition != control]
    for condition in select_comparable_conditions(adata, result, groupby, treatments, control):
        rows = replicates.get_comparison_rows(condition)
        comparison_terms = {label: columns[rows] for label, columns in terms.items()}
        description = f"{Parameter('groupby', groupby)} ({condition!r} vs {control!r})"
        is_treated = assignment.conditions[rows] == condition
        if not Design(is_treated, time_strata[rows]).is_estimable:
            logger.warning("%s is confounded with the time points in obs[%r].", description, time_key)
        elif time_strata.shape[1] > 1:
            label = f"the time points in obs[{time_key!r}] (`time_key=False` ignores them)"
            comparison_terms[label] = time_strata[rows]
        replicates.designs[condition] = _build_design(is_treated, comparison_terms, description)
    return replicates


def select_lineage_weights(
    adata: AnnData, result: PseudotimeResult, lineage: str | None, cell_indices: np.ndarray
) -> np.ndarray | None:
    """The weight of each of `cell_indices` in `lineage`, which is 0 outside it. None if `lineage` is None."""
    if lineage is None:
        return None
    cell_mask = np.isin(np.arange(adata.n_obs), cell_indices)
    lineage_indices, weights = select_cells(adata, result, lineage, cell_mask)
    return np.bincount(lineage_indices, weights, adata.n_obs)[cell_indices]


def _adjust_for_collection_time(
    adata: AnnData, assignment: ReplicateAssignment, time_key: str
) -> tuple[ReplicateAssignment, np.ndarray]:
    """The assignment with standardized cell weights, and the design columns [replicates, strata] of the time points."""
    labels = get_obs_column(adata, time_key).iloc[assignment.cell_indices]
    timepoint_index = bin_timepoints(pd.factorize(labels, sort=True)[0])  # unlabeled cells form one more time point
    cell_weights, strata = standardize_timepoints(timepoint_index, assignment.replicate_index, assignment.weights)
    columns = _encode_term(pd.Series(strata), allow_continuous=False)
    return replace(assignment, weights=assignment.weights * cell_weights), columns


def _resolve_control(reference: Any, condition_names: list[Any]) -> Any:
    """The condition that equals `reference` by value or as a string; the first condition if `reference` is None."""
    if reference is None:
        return condition_names[0]
    for name in condition_names:
        if name == reference or str(name) == str(reference):
            return name
    raise build_not_found_error("selected cell has the `reference` condition", reference, condition_names)


def _build_pairing_term(
    adata: AnnData, assignment: ReplicateAssignment, sample_key: str | None, paired: str | bool | None
) -> dict[str, np.ndarray]:
    """Design columns [replicates, pairs] by description; empty for an unpaired design."""
    if not paired:
        return {}
    column = sample_key if paired is True else paired
    if column is None:
        raise InputError(
            "`paired=True` pairs replicates by their labels in `sample_key`, which is None.", parameters=["sample_key"]
        )
    pair_labels = _read_replicate_values(adata, column, assignment)
    return {f"the pairs in obs[{column!r}]": _encode_term(pair_labels, allow_continuous=False)}


def _build_batch_term(
    adata: AnnData, assignment: ReplicateAssignment, batch_key: str | None, groupby: str
) -> dict[str, np.ndarray]:
    """Design columns [replicates, batches] by description; empty unless the replicates are nested in the batches.

    Batches that only relabel the replicates or the samples are not used, so that pairing is never implicit.
    """
    if batch_key is None or batch_key == groupby or batch_key not in adata.obs.columns:
        return {}
    batch_labels = get_obs_column(adata, batch_key).iloc[assignment.cell_indices]
    cell_batch = pd.factorize(batch_labels, use_na_sentinel=False)[0]
    first_cell = np.unique(assignment.replicate_index, return_index=True)[1]
    replicate_batch = cell_batch[first_cell]
    is_nested = (cell_batch == replicate_batch[assignment.replicate_index]).all()
    n_batches = len(set(replicate_batch))
    n_samples = len(set(assignment.samples.codes))
    n_combinations = len(set(zip(replicate_batch, assignment.samples.codes, strict=True)))
    relabels_samples = n_combinations == n_batches == n_samples
    if not is_nested or n_batches >= len(assignment) or relabels_samples:
        return {}
    description = f"the run's batches in obs[{batch_key!r}] (`covariates=[]` ignores them)"
    return {description: _encode_term(pd.Series(replicate_batch), allow_continuous=False)}


def _read_replicate_values(adata: AnnData, column: str, assignment: ReplicateAssignment) -> pd.Series:
    """[replicates]: the value of `obs[column]`, which must be finite and constant within each replicate."""
    values = get_obs_column(adata, column).iloc[assignment.cell_indices]
    n_invalid = (values.isna() | values.isin([np.inf, -np.inf])).sum()
    if n_invalid:
        raise InputError(
            f"obs[{column!r}] is missing or infinite for {n_invalid:,} cells, but columns in `covariates` and `paired` "
            "must be finite. Impute the values, or exclude these cells with `mask_obs`.",
            parameters=["mask_obs"],
        )
    grouped = values.groupby(assignment.replicate_index)
    if grouped.nunique().max() > 1:
        raise InputError(
            f"obs[{column!r}] varies within a replicate, but columns in `covariates` and `paired` must be constant in "
            "each. Remove the column, or pass a `sample_key` that separates these cells if they are distinct samples.",
            parameters=["sample_key"],
        )
    return grouped.first()


def _encode_term(values: pd.Series, *, allow_continuous: bool) -> np.ndarray:
    """Design columns [replicates, columns]: one scaled column for numeric `values` if allowed, otherwise one-hot."""
    if allow_continuous and pd.api.types.is_numeric_dtype(values):
        column = values.to_numpy(float)[:, None]
        return (column - column.mean()) / (np.ptp(column) or 1)
    return pd.get_dummies(values).to_numpy(float)


def _build_design(is_treated: np.ndarray, terms: dict[str, np.ndarray], description: str) -> Design:
    """Raises `InputError` if the comparison named in `description` is confounded with `terms`."""
    design = Design(is_treated, np.hstack([np.empty((len(is_treated), 0)), *terms.values()]))
    if not design.is_estimable:
        confounders = [label for label, columns in terms.items() if not Design(is_treated, columns).is_estimable]
        raise InputError(
            f"The design matrix is rank deficient: {description} is confounded with "
            f"{' and '.join(confounders or terms)}. Remove the confounded terms from `covariates` or `paired`, or add "
            "replicates so that both conditions occur at the same values of these terms."
        )
    return design


def _describe_untested_design(design: Design) -> str:
    if design.min_group_size < 2:
        return "a group has only one replicate, so the condition is confounded with between-replicate variation"
    if not design.is_testable:
        return "the covariates and pairs leave no residual degrees of freedom"
    return "too few replicates have cells in comparable states"
