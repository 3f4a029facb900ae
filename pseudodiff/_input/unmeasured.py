"""Detect structural zeros: genes that were not measured in a sample, and that a sparse outer join filled with zeros.

In a cell type, detection rates vary continuously: besides the undetected genes, even more are strongly depleted. In a
joined sample, the unmeasured genes are exactly zero and the other genes are detected at their normal rates.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_matrix

from pseudodiff._precision import use_float32
from pseudodiff._preprocessing.pca import compute_principal_axes
from pseudodiff._preprocessing.subsampling import subsample_uniform

MAX_SEARCH_CELLS = 2000
MAX_SEARCH_GENES = 400
N_SEARCH_COMPONENTS = 8
INITIAL_GROUP_SIZE = 10
N_REFINEMENT_STEPS = 4
# Expected numbers of detections of a gene in a group of cells:
MIN_INFORMATIVE_DETECTIONS = 10  # for the gene to count as evidence of a block of structural zeros
MIN_REPORTED_DETECTIONS = 3  # for the gene to be reported as part of such a block
# Ratios of observed to expected detections:
DEPLETION_RATIO = 0.2
MAX_CONTAMINATION_RATIO = 0.02  # above 0, because the group may include a low-depth cell of another sample
# A block with fewer genes does not affect the results.
MIN_BLOCK_GENES = 4
MIN_BLOCK_FRACTION = 0.02


@use_float32()
def find_unmeasured_genes(counts: csr_matrix, batch_codes: np.ndarray | None = None) -> np.ndarray:
    """Return the mask [genes] of the genes that are structurally zero in some group of cells.

    `counts` [cells, genes] must store only positive values. The candidate groups are inferred from the pattern of
    zeros; each batch in `batch_codes` [cells] is a further candidate.
    """
    n_cells, n_genes = counts.shape
    rows = subsample_uniform(n_cells, MAX_SEARCH_CELLS)
    if len(rows) < n_cells:
        counts = counts[rows]
    detected = csr_matrix((np.ones_like(counts.data), counts.indices, counts.indptr), counts.shape)
    gene_totals = np.ones(len(rows), np.float32) @ counts
    abundant_genes = np.argsort(-gene_totals, kind="stable")[:MAX_SEARCH_GENES]

    groups = list(_find_candidate_groups(detected[:, abundant_genes].toarray()))
    if batch_codes is not None:
        groups += [batch_codes[rows] == code for code in np.unique(batch_codes[rows])]
    unique_groups = {group.tobytes(): group for group in groups if not group.all()}

    is_unmeasured = np.zeros(n_genes, bool)
    for group in unique_groups.values():
        is_unmeasured |= _find_structural_zeros(detected, group)
    return is_unmeasured


def find_unmeasured_genes_by_condition(
    counts: csr_matrix, batch_codes: np.ndarray | None, condition_codes: np.ndarray, has_annotation: np.ndarray
) -> np.ndarray:
    """As `find_unmeasured_genes`, but a gene that a whole condition lacks counts as deleted, and so as measured.

    The exceptions are the traces of an outer join: every condition lacks a block of genes, or a column of
    `has_annotation` [genes, columns] is False only for genes that a condition lacks.
    """
    conditions = [condition_codes == code for code in np.unique(condition_codes)]
    is_absent = np.array([counts[condition].getnnz(axis=0) == 0 for condition in conditions])  # [conditions, genes]
    is_zero_filled = find_unmeasured_genes(counts, batch_codes)
    if ((is_absent & is_zero_filled).sum(1) >= MIN_BLOCK_GENES).all():
        return is_zero_filled
    is_join_column = has_annotation[~is_absent.any(0)].all(0)
    is_unmeasured = is_zero_filled & ~has_annotation[:, is_join_column].all(1)
    for condition in conditions:
        if condition.sum() >= 3 * INITIAL_GROUP_SIZE:
            condition_batches = None if batch_codes is None else batch_codes[condition]
            is_unmeasured |= find_unmeasured_genes(counts[condition], condition_batches)
    return is_unmeasured


def _find_candidate_groups(detected: np.ndarray) -> Iterator[np.ndarray]:
    """Yield masks [cells] of groups that lack the same genes, given the binary matrix `detected` [cells, genes]."""
    cell_detections = detected.sum(1)
    gene_detections = detected.sum(0)
    groups = _initialize_groups(detected, cell_detections, gene_detections)  # [cells, groups]
    is_informative = gene_detections[:, None] >= MIN_INFORMATIVE_DETECTIONS
    # Alternate between the genes that each group lacks and the cells that nearly lack those genes.
    for _ in range(N_REFINEMENT_STEPS):
        is_absent = (detected.T @ groups.astype(np.float32) == 0) & is_informative  # [genes, groups]
        # [cells, groups]: the fraction of a cell's detections that are in the group's absent genes
        fractions = detected @ is_absent.astype(np.float32) / (cell_detections[:, None] + 1)
        upper_quantile = np.sort(fractions, axis=0)[-len(detected) // 20]  # the 95th percentile
        groups = fractions <= DEPLETION_RATIO * upper_quantile

    for group, absent_genes, fraction in zip(groups.T, is_absent.T, fractions.T, strict=True):
        if absent_genes.sum() < MIN_BLOCK_GENES or not group.any() or group.all():
            continue
        # If dropout or cell type explains the zeros, a similar number of cells has a small but nonzero fraction.
        n_intermediate = ((fraction > 0) & (fraction < np.median(fraction[~group]) / 3)).sum()
        median_outside_detections = np.median((fraction * cell_detections)[~group])
        if n_intermediate <= DEPLETION_RATIO * group.sum() and median_outside_detections >= MIN_BLOCK_GENES:
            yield group


def _initialize_groups(detected: np.ndarray, cell_detections: np.ndarray, gene_detections: np.ndarray) -> np.ndarray:
    """Return masks [cells, groups] of the cells at either extreme of each principal component of the detections."""
    expected = np.outer(cell_detections / max(cell_detections.sum(), 1), gene_detections)
    residuals = torch.from_numpy(detected - expected)[None]
    axes = compute_principal_axes(residuals, torch.Generator().manual_seed(0))
    scores = (residuals @ axes)[0, :, :N_SEARCH_COMPONENTS].numpy()
    signed_scores = np.hstack([scores, -scores])
    group_size = min(INITIAL_GROUP_SIZE, len(detected) // 3)
    return signed_scores <= np.sort(signed_scores, axis=0)[group_size - 1]


def _find_structural_zeros(detected: csr_matrix, group: np.ndarray) -> np.ndarray:
    """Return the mask [genes] of the genes that `group` [cells] lacks; all False unless the zeros are structural."""
    observed, observed_outside = np.stack([group, ~group]).astype(np.float32) @ detected
    expected = observed_outside * observed.sum() / max(observed_outside[observed > 0].sum(), 1)
    is_informative = expected >= MIN_INFORMATIVE_DETECTIONS
    n_absent = (is_informative & (observed == 0)).sum()
    n_depleted = (is_informative & (observed > 0) & (observed < DEPLETION_RATIO * expected)).sum()

    is_block = n_absent > 2 * n_depleted and n_absent >= max(MIN_BLOCK_GENES, MIN_BLOCK_FRACTION * is_informative.sum())
    has_counts = observed.sum() >= MIN_INFORMATIVE_DETECTIONS * group.sum()  # empty cells also lack genes
    is_absent = (observed <= MAX_CONTAMINATION_RATIO * expected) & (expected >= MIN_REPORTED_DETECTIONS)
    return is_block & has_counts & is_absent
