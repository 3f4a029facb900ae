"""Read a stored run as a mapping reference, and write mapped query cells as part of that run."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from anndata import AnnData

from pseudodiff._errors import FunctionCall, InputError, Parameter
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._results.fates import has_tree, read_fates, read_nodes, read_tree, write_node_assignment
from pseudodiff._results.keys import Keys
from pseudodiff._results.pseudotime import check_version, read_result, write_result
from pseudodiff._results.real_time import get_stored_calibration, write_real_time
from pseudodiff._stats.lineages.tree import NO_PARENT, NodeAssignment

if TYPE_CHECKING:
    from pseudodiff._inference.mapping.transfer import MappingResult

NOVELTY_THRESHOLD = 0.5  # a cell with a higher novelty score is novel
NOVEL_FRACTION_THRESHOLD = 0.5  # a higher fraction of novel cells triggers a warning
MIN_ANNOTATED_FRACTION = 0.25  # of the similar reference cells must have fates, for a query cell to get any
REFERENCE_ONLY_PARAMS = ("batch_key", "condition_key", "use_rep")  # later tools would look these up in the query

logger = logging.getLogger("pseudodiff")


class StoredReference(NamedTuple):
    """The parts of a stored run that reference mapping uses."""

    keys: Keys
    summary: Mapping[str, Any]  # uns[key]
    lineage_summary: Mapping[str, Any] | None  # uns[key + "_lineages"], if it holds a tree
    landmark_annotations: np.ndarray  # [landmarks, nodes + fates], from `_average_by_landmark`

    @property
    def model_genes(self) -> np.ndarray:
        return np.asarray(self.summary["atlas"]["genes"])


def read_reference(adata: AnnData, key: str) -> StoredReference:
    """Read the run stored under `key`, or raise InputError if cells cannot be mapped onto it."""
    keys = Keys(key)
    keywords = [] if key == "pseudotime" else [Parameter("key_added", key)]
    pseudotime_call = FunctionCall("pseudotime", *keywords)
    if not isinstance(adata, AnnData) or key not in adata.uns:
        raise InputError(
            f"The reference has no pseudotime under {key!r}. Run {pseudotime_call} on it.", parameters=[pseudotime_call]
        )
    summary = adata.uns[key]
    check_version(summary, key)
    if "atlas" not in summary:
        raise InputError(
            f"The reference was written by pseudodiff 0.1, which stored no reference model in uns[{key!r}]. "
            f"Run {pseudotime_call} on it again.",
            parameters=[pseudotime_call],
        )
    if keys.run_id in adata.obs and set(get_obs_column(adata, keys.run_id).dropna()) - {summary["run"]}:
        raise InputError(
            f"The reference is a concatenation of separate runs (see obs[{keys.run_id!r}]). "
            f"Map onto one of them, or run {pseudotime_call} on all of its cells.",
            parameters=[pseudotime_call],
        )

    n_landmarks = len(summary["atlas"]["times"]["start"])
    if not has_tree(adata, key) or keys.fates not in adata.obsm or keys.landmark not in adata.obs:
        return StoredReference(keys, summary, None, np.zeros((n_landmarks, 1)))
    tree = read_tree(adata, key)
    one_hot_nodes = read_nodes(adata, key, tree)[:, None] == np.arange(len(tree.names))
    cell_annotations = np.c_[one_hot_nodes, read_fates(adata, key)]
    landmark_index = get_obs_column(adata, keys.landmark).to_numpy(int)
    landmark_annotations = _average_by_landmark(cell_annotations, landmark_index, n_landmarks)
    return StoredReference(keys, summary, adata.uns[keys.lineages], landmark_annotations)


def write_mapping(adata: AnnData, reference: StoredReference, mapping: MappingResult) -> None:
    """Store the query's samples under the reference's summary, and its fates if the reference has a tree."""
    summary = {name: value for name, value in reference.summary.items() if name != "derived"}
    params = {name: value for name, value in summary["params"].items() if name not in REFERENCE_ONLY_PARAMS}
    summary["params"] = params | mapping.params | {"n_cells": adata.n_obs}
    write_result(
        adata,
        reference.keys.key,
        mapping.samples,
        summary,
        start=mapping.root_probability,
        landmark=mapping.landmark_index,
        novelty=mapping.novelty,
    )

    is_novel = mapping.novelty > NOVELTY_THRESHOLD
    if reference.lineage_summary is not None:
        _write_transferred_fates(adata, reference.keys, reference.lineage_summary, mapping.annotations, is_novel)
    if calibration := get_stored_calibration(adata, reference.keys.key):
        write_real_time(adata, read_result(adata, reference.keys.key), calibration)
    if mapping.is_unrelated:
        logger.warning(
            "The mean expression of the query is unlike any in the reference, as in another tissue, species or assay: "
            "all of its cells are novel, have no fates, and their pseudotime is unreliable."
        )
    elif is_novel.mean() > NOVEL_FRACTION_THRESHOLD:
        logger.warning(
            "%.0f%% of the query cells are unlike any in the reference (novelty above %.1f): "
            "their pseudotime is unreliable.",
            100 * is_novel.mean(),
            NOVELTY_THRESHOLD,
        )


def _average_by_landmark(cell_annotations: np.ndarray, landmark_index: np.ndarray, n_landmarks: int) -> np.ndarray:
    """Return the mean [landmarks, k] of `cell_annotations` [cells, k]. A cell without fates contributes zeros."""
    has_landmark = landmark_index >= 0
    is_annotated = np.isfinite(cell_annotations).all(1) & has_landmark
    sums = np.zeros((n_landmarks, cell_annotations.shape[1]))
    np.add.at(sums, landmark_index[is_annotated], cell_annotations[is_annotated])
    cell_counts = np.bincount(landmark_index[has_landmark], minlength=n_landmarks)
    return sums / np.maximum(cell_counts, 1)[:, None]


def _write_transferred_fates(
    adata: AnnData, keys: Keys, lineage_summary: Mapping[str, Any], annotations: np.ndarray, is_novel: np.ndarray
) -> None:
    """Store the tree node and fate probabilities of non-novel cells, from `annotations` [cells, nodes + fates]."""
    n_fates = len(lineage_summary["names"])
    node_weights, fate_weights = np.hsplit(annotations, [-n_fates])
    cell_indices = np.flatnonzero((node_weights.sum(1) > MIN_ANNOTATED_FRACTION) & ~is_novel)
    nodes = node_weights[cell_indices].argmax(1)
    fates = fate_weights[cell_indices] / fate_weights[cell_indices].sum(1, keepdims=True)
    no_state = np.full(len(cell_indices), NO_PARENT)  # query cells are never initial or terminal states
    write_node_assignment(adata, keys, cell_indices, NodeAssignment(nodes, no_state, no_state, fates), lineage_summary)
