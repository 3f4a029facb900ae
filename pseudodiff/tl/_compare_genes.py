import logging
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.normalization import read_normalized_expression
from pseudodiff._expression.unsmoothed import select_unsmoothed_config
from pseudodiff._input.lookup import CellSpec, add_gene_symbols
from pseudodiff._input.missing import warn_missing_genes
from pseudodiff._results.fates import has_tree, read_fates, read_nodes, read_tree
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.replicates import Covariates, read_replicates
from pseudodiff._results.selection import select_cells
from pseudodiff._stats.contrasts.fates import assign_committed_fates
from pseudodiff._stats.contrasts.genes import compare_expression
from pseudodiff._stats.contrasts.regions import build_region_masks
from pseudodiff._stats.contrasts.states import aggregate_pseudobulk, cluster_states
from pseudodiff._stats.intervals import get_interval_quantiles

logger = logging.getLogger("pseudodiff")


def compare_genes(
    adata: AnnData,
    groupby: str,
    *,
    sample_key: str | None,
    reference: Any = None,
    lineage: str | None = None,
    covariates: Covariates = None,
    paired: str | bool | None = None,
    mask_obs: CellSpec | None = None,
    level: float = 0.95,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """State-matched differential expression between each condition and the reference, with each gene's onset.

    A state is defined by pseudotime and, if :func:`~pseudodiff.tl.lineages` has run, by the fate probabilities. A
    condition that changes only the abundance of states has no differentially expressed genes. The unit of replication
    is the biological sample, never the cell. The test assumes that most genes are unchanged.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`. The run's spliced counts, or its single
        expression matrix, are tested without batch correction. If those values are smoothed or imputed, the object's
        counts are tested, and an `InputError` is raised if it has none.
    groupby, sample_key, reference, lineage, covariates, paired, mask_obs, level, key
        As in :func:`~pseudodiff.tl.compare_abundance`.
    gene_symbols
        The column of `var` with gene symbols, returned as `gene_symbol`. It is detected if `var_names` are IDs.

    Returns
    -------
    One row per non-reference `condition` and gene, indexed by gene and sorted by significance within each condition.
    Genes with too few counts to test have missing values, and genes that were not measured in some cells are excluded
    and named in a warning. A gene that is zero in a whole condition is tested. `adata` is not modified.

    `log_fold_change`, with `_low` and `_high`
        Log2 ratio of the condition to the reference, in the region with the largest absolute z-score.
    `onset`, with `_low` and `_high`
        The pseudotime at which the two trends diverge. It is meaningful only for a differentially expressed gene.
    `p_value`, `q_value`
        For a difference in any region. The q-value controls the false discovery rate among that condition's genes. If
        either group has only one replicate, both values and the intervals are missing.
    `measured_in`
        The region of the fold change: all cells, a pseudotime interval, or the cells committed to a lineage.
    `pattern`
        How the condition's curve differs from the reference's: "shifted" in pseudotime, "scaled" by a constant factor,
        or changed in "shape". It is meaningful only for a differentially expressed gene.
    `pseudotime_shift`
        For a shifted gene, how much later its curve is in the condition.
    """
    get_interval_quantiles(level)  # validates `level`
    result = read_result(adata, key).log_diagnostics()
    has_fates = result.keys.lineages in adata.uns and result.keys.fates in adata.obsm
    fates = read_fates(adata, key) if has_fates else pd.DataFrame(index=adata.obs_names)
    coordinates = _build_state_coordinates(adata, key, fates.to_numpy(float))
    selection = _exclude_unassigned_cells(*select_cells(adata, result, lineage, mask_obs), coordinates)
    replicates = read_replicates(adata, result, selection, groupby, sample_key, reference, covariates, paired)
    cell_indices = replicates.cell_indices
    pseudotime = replicates.stack_pseudotime(result)
    config = select_unsmoothed_config(adata, ExpressionConfig.from_result(adata, result), cell_indices)
    condition_codes = replicates.conditions.codes[replicates.replicate_index]
    # Batch correction would remove the between-replicate variance that the test estimates.
    expression, _, is_missing = read_normalized_expression(
        adata, config, cell_indices, correct_batches=False, condition_codes=condition_codes
    )
    warn_missing_genes(adata, is_missing)

    states = cluster_states(result.mean[cell_indices], np.nan_to_num(coordinates[cell_indices]), replicates.weights)
    lineage_masks = {}
    if fates.shape[1] > 1:
        fate_index = assign_committed_fates(fates.to_numpy(), result.mean)[cell_indices]
        committed_fraction = states.average_by_state(fate_index[:, None] == np.arange(fates.shape[1]))
        lineage_masks = dict(zip(fates.columns, committed_fraction.T > 0.5, strict=True))
    region_masks = build_region_masks(states, lineage_masks)
    pseudobulk = aggregate_pseudobulk(expression, pseudotime[:, 1:], replicates.replicate_index, states)
    state_pseudotime = states.average_by_state(pseudotime)
    tables = []
    for rows, design in replicates.iter_comparisons():
        table = compare_expression(design, pseudobulk[rows], states, region_masks, state_pseudotime, level)
        table = table.set_axis(adata.var_names)[~is_missing]
        table = table.sort_values(["q_value", "p_value", "z_score"], ascending=[True, True, False])
        tables.append(table.drop(columns="z_score"))
    return add_gene_symbols(replicates.concat_tables(tables), adata, gene_symbols)


def _build_state_coordinates(adata: AnnData, key: str, fates: np.ndarray) -> np.ndarray:
    """`fates` [cells, fates], plus an indicator column for each tree node that leads to no fate.

    Rows are NaN for cells that are not assigned to a node.
    """
    if not (fates.size and has_tree(adata, key)):
        return fates
    node_index = read_nodes(adata, key, read_tree(adata, key))
    fateless_node = np.where(np.isnan(fates[:, 0]), node_index, -1)
    node_indicators = fateless_node[:, None] == np.unique(fateless_node[fateless_node >= 0])
    return np.c_[np.where(fateless_node[:, None] < 0, fates, 0), node_indicators]


def _exclude_unassigned_cells(
    cell_indices: np.ndarray, weights: np.ndarray, coordinates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Exclude cells with NaN `coordinates`, whose state is unknown, unless the selection has no other cells."""
    is_assigned = np.isfinite(coordinates[cell_indices]).all(1)
    if is_assigned.all() or not is_assigned.any():
        return cell_indices, weights
    logger.info("Excluded %d cells that are not assigned to a node of the lineage tree.", (~is_assigned).sum())
    return cell_indices[is_assigned], weights[is_assigned]
