import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError, Parameter
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.normalization import read_normalized_expression
from pseudodiff._expression.trends import read_trend_inputs
from pseudodiff._expression.unsmoothed import select_unsmoothed_config
from pseudodiff._input.lookup import add_gene_symbols, build_not_found_error, get_obs_column, to_list
from pseudodiff._input.missing import warn_missing_genes
from pseudodiff._results.fates import has_tree, read_fates, read_tree
from pseudodiff._results.pseudotime import PseudotimeResult, read_result
from pseudodiff._results.selection import get_group_labels
from pseudodiff._stats.association import FDR_THRESHOLD
from pseudodiff._stats.contrasts.table import adjust_p_values
from pseudodiff._stats.intervals import get_interval_quantiles
from pseudodiff._stats.lineages.driver_onsets import estimate_driver_onsets
from pseudodiff._stats.lineages.driver_replicates import build_replicate_design, compute_replicate_p_values
from pseudodiff._stats.lineages.driver_windows import LineageContrast
from pseudodiff._stats.trends import MAX_POSTERIOR_SAMPLES

# The siblings share a lineage's program if they yield fewer drivers than this, and the outgroup this many times more.
_MIN_SIBLING_DRIVERS = 10
_MIN_OUTGROUP_DRIVER_RATIO = 4
_MAX_ONSET_CELLS = 4000

logger = logging.getLogger("pseudodiff")


def driver_genes(
    adata: AnnData,
    lineage: str,
    *,
    against: str | Sequence[str] | None = None,
    sample_key: str | Literal[False] | None = None,
    level: float = 0.95,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Driver genes: those that diverge earliest and most between a lineage and its siblings, at matched pseudotime.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.lineages`. Smoothed or imputed values are replaced by
        the object's counts, and raise an `InputError` if it has none.
    lineage
        Name of a fate.
    against
        The background fates. Defaults to the siblings of `lineage`: those from which it diverges last in the tree.
        If they share its expression program, so that few genes differ, the default is all remaining fates.
    sample_key
        Column of `obs` with the biological samples. A driver must then also be significant with the sample as the unit
        of replication. Defaults to the run's `batch_key` if the lineage and the background each have at least two
        batches. Otherwise, or with `False`, the unit is the cell, and sample effects can appear as drivers.
    level
        Confidence level of the intervals.
    gene_symbols
        The column of `var` with gene symbols, returned as `gene_symbol`. It is detected if `var_names` are IDs.
    key
        The `key_added` of the run.

    Returns
    -------
    One row per gene, in rank order: genes that are upregulated in the lineage at q < 0.05, then downregulated genes,
    then all others. Genes that are NaN in some cells are excluded. `adata` is not modified.

    `log_fold_change`, with `_low` and `_high`
        Log2 ratio of the lineage to the background, after the branch point.
    `onset`, with `_low` and `_high`
        The pseudotime at which the difference between the trends of the lineage and the background is half complete.
    `score`
        The ranking statistic: the log fold change shrunk by one standard error, with early pseudotime weighted most.
        It is 0 if its sign would differ from that of `log_fold_change`.
    `p_value`, `q_value`
        For the null hypothesis that the absolute log fold change never exceeds 0.25. The q-value controls the false
        discovery rate.
    `against`
        The background fates, separated by commas.
    """
    get_interval_quantiles(level)  # validates `level`
    result = read_result(adata, key).log_diagnostics()
    fates = read_fates(adata, key)
    lineage = str(lineage)
    background = _resolve_background_lineages(adata, key, list(fates), lineage, against)
    config = select_unsmoothed_config(adata, ExpressionConfig.from_result(adata, result), result.valid_cell_indices)
    cell_indices, contrast = _build_contrast(result, fates, lineage, background)
    if sample_key is None:  # resolved once, so that the siblings and the outgroup are tested with the same unit
        sample_key = _get_default_sample_key(adata, config, cell_indices, contrast)
    elif sample_key is False:
        sample_key = None
    test_contrast = partial(_test_contrast, adata, config, sample_key=sample_key, confidence_level=level)
    table, is_missing = test_contrast(cell_indices, contrast)

    outgroup = [name for name in fates if name != lineage and name not in background]
    if against is None and outgroup and _count_drivers(table) < _MIN_SIBLING_DRIVERS:
        with suppress(InputError):  # the outgroup has too few cells or samples
            outgroup_table, is_outgroup_missing = test_contrast(*_build_contrast(result, fates, lineage, outgroup))
            if _count_drivers(outgroup_table) > _MIN_OUTGROUP_DRIVER_RATIO * _count_drivers(table):
                logger.info("%r shares its program with %s, so it is compared with %s.", lineage, background, outgroup)
                background = outgroup
                table = outgroup_table
                is_missing = is_outgroup_missing
    warn_missing_genes(adata, is_missing)
    inputs, _ = read_trend_inputs(adata, result, config, [lineage, background], None, _MAX_ONSET_CELLS)
    signs = np.where(table["log_fold_change"] > 0, 1, -1)
    onsets = estimate_driver_onsets(inputs, np.flatnonzero(~is_missing), signs, level)
    for offset, name in enumerate(["onset", "onset_low", "onset_high"]):
        table.insert(3 + offset, name, onsets[offset])
    is_significant = (table["q_value"] < FDR_THRESHOLD).to_numpy()
    # Upregulated (0), downregulated (1), then nonsignificant genes by p-value (2 to 3).
    primary_sort_key = np.where(is_significant, table["log_fold_change"] <= 0, 2 + table["p_value"])
    table = table.iloc[np.lexsort((-table["score"].abs(), primary_sort_key))]
    return add_gene_symbols(table.assign(against=", ".join(background)), adata, gene_symbols)


def _build_contrast(
    result: PseudotimeResult, fates: pd.DataFrame, lineage: str, background: list[str]
) -> tuple[np.ndarray, LineageContrast]:
    """The indices of the cells to test, and their contrast of `lineage` with `background`."""
    from pseudodiff._stats.lineages import drivers  # lazy import: torch loads slowly

    valid_indices = result.valid_cell_indices
    pseudotime = result.mean[valid_indices]
    lineage_probability = fates[lineage].fillna(0).to_numpy()[valid_indices]
    background_probability = fates[background].sum(axis=1).to_numpy()[valid_indices]
    fate_bias = drivers.compute_fate_bias(lineage_probability, background_probability, pseudotime)
    drivers.check_biased_cell_counts(fate_bias, lineage, background)
    selected = drivers.select_biased_cells(fate_bias, lineage_probability + background_probability, pseudotime)
    cell_indices = valid_indices[selected]

    posterior_samples = result.get_retained_samples(cell_indices, MAX_POSTERIOR_SAMPLES)
    is_dominant_mode = result.retained_is_dominant_mode[:MAX_POSTERIOR_SAMPLES]
    shift_sd = drivers.estimate_shift_sd(posterior_samples[:, is_dominant_mode], fate_bias[selected])
    return cell_indices, LineageContrast(pseudotime[selected], fate_bias[selected], shift_sd)


def _get_default_sample_key(
    adata: AnnData, config: ExpressionConfig, cell_indices: np.ndarray, contrast: LineageContrast
) -> str | None:
    """The run's `batch_key` if its batches replicate both groups of `contrast`, and otherwise None."""
    if config.batch_key is None or config.batch_key not in adata.obs:
        return None
    batch_index = pd.factorize(get_obs_column(adata, config.batch_key).iloc[cell_indices])[0]
    design, _ = build_replicate_design(contrast, batch_index)
    if design.is_testable:
        return config.batch_key
    logger.warning(
        "The lineage has %d and its background %d batches of obs[%r], and each needs 2. The unit of replication is "
        "therefore the cell, and differences between batches can appear as drivers.",
        *design.group_sizes,
        config.batch_key,
    )
    return None


def _test_contrast(
    adata: AnnData,
    config: ExpressionConfig,
    cell_indices: np.ndarray,
    contrast: LineageContrast,
    *,
    sample_key: str | None,
    confidence_level: float,
) -> tuple[pd.DataFrame, np.ndarray]:
    """The unsorted result table, and the mask [genes] of the unmeasured genes that it excludes."""
    from pseudodiff._stats.lineages import drivers  # lazy import: torch loads slowly

    expression, _, is_missing = read_normalized_expression(adata, config, cell_indices)
    columns = drivers.find_drivers(expression[:, ~is_missing], contrast, confidence_level)
    if sample_key is not None:
        sample_index = get_group_labels(adata, sample_key, cell_indices).codes
        if config.batch_key is not None:
            expression = read_normalized_expression(adata, config, cell_indices, correct_batches=False).spliced
        replicate_p_values = compute_replicate_p_values(expression[:, ~is_missing], contrast, sample_index)
        columns["p_value"] = np.maximum(columns["p_value"], replicate_p_values)
    table = pd.DataFrame(columns, adata.var_names[~is_missing])
    return table.assign(q_value=adjust_p_values(columns["p_value"])), is_missing


def _count_drivers(table: pd.DataFrame) -> int:
    return int(((table["q_value"] < FDR_THRESHOLD) & (table["log_fold_change"] > 0)).sum())


def _resolve_background_lineages(
    adata: AnnData, key: str, fate_names: list[str], lineage: str, against: str | Sequence[str] | None
) -> list[str]:
    background = [] if against is None else list(dict.fromkeys(map(str, to_list(against))))
    for name in (lineage, *background):
        if name not in fate_names:
            raise build_not_found_error("lineage", name, fate_names)
    if against is None and has_tree(adata, key):
        tree = read_tree(adata, key)
        background = [tree.names[node] for node in tree.find_sibling_terminals(tree.names.index(lineage))]
    elif against is None:
        background = [name for name in fate_names if name != lineage]
    if not background or lineage in background:
        raise InputError(
            f"{Parameter('lineage', lineage)} must be compared with another lineage, but `against` resolves to "
            f"{background}. To rank genes by their change along pseudotime, use `tl.rank_genes`."
        )
    return background
