import logging

import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.trends import read_trend_inputs, select_test_config
from pseudodiff._input.lookup import CellSpec, add_gene_symbols
from pseudodiff._input.missing import warn_missing_genes
from pseudodiff._results import selection
from pseudodiff._results.pseudotime import read_result
from pseudodiff._stats.association import compute_cross_fit, compute_gene_p_values
from pseudodiff._stats.effects import (
    summarize_trends,
)
from pseudodiff._stats.intervals import get_interval_quantiles

logger = logging.getLogger("pseudodiff")


def rank_genes(
    adata: AnnData,
    *,
    lineage: str | None = None,
    mask_obs: CellSpec | None = None,
    level: float = 0.95,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Test which genes change along pseudotime, rank them by the size of the change, and estimate its onset.

    Pseudotime was inferred from the same counts, so each gene is tested against a pseudotime that is cross-fitted
    from other genes. Shallow cells have a lower weight. A random subsample of at most 100,000 cells is used.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.pseudotime`.
    lineage
        Weight the cells by their fate probability for this lineage, from :func:`~pseudodiff.tl.lineages`.
    mask_obs
        Use only these cells: names, a boolean mask, or `{"clusters": "Beta"}`.
    level
        Coverage of the intervals, which include the posterior uncertainty of pseudotime and sampling variability.
        Above 10,000 cells, they and the test use a random subsample of 10,000, and are therefore conservative.
    gene_symbols
        The column of `var` with gene symbols, returned as `gene_symbol`. It is detected if `var_names` are IDs.
    key
        The `key_added` of the run.

    Returns
    -------
    One row for each gene, sorted by decreasing effect size. Each estimate has an interval in `<name>_low` and
    `<name>_high`. Genes that are NaN in any selected cell are excluded. `adata` is not modified.

    `effect_size`
        The fraction of the variance of the normalized counts, spliced plus unspliced, that pseudotime explains.
    `change`
        The final minus the initial value of the spliced trend, divided by its range: 1 for a monotonic increase, -1
        for a monotonic decrease, and 0 for a pulse or a dip.
    `direction`
        `"up"`, `"down"`, `"pulse"`, `"dip"`, or `"flat"` if `q_value` is 0.05 or more.
    `peak_time`
        The pseudotime at the maximum of the spliced trend.
    `lead`
        The phase lead of the unspliced over the spliced trend, from -1 to 1. Positive values support the direction of
        pseudotime, and negative values contradict it. It is shrunk toward 0 if either trend is weak, and NaN if fewer
        than 20 cells have an unspliced read. The column is absent if there are no unspliced counts.
    `onset`
        The pseudotime at which the spliced trend is halfway through its rise (up, pulse) or its fall (down, dip).
    `p_value`, `q_value`
        For the null hypothesis that the standard deviation of the trend is at most 5% of its mean, which normalization
        alone can cause. The q-value controls the false discovery rate. Both are NaN if `adata` has only smoothed or
        imputed values.
    """
    get_interval_quantiles(level)  # validates `level` before the expression is read
    result = read_result(adata, key).log_diagnostics()
    try:
        config = select_test_config(adata, result)
        is_testable = True
    except InputError as error:
        logger.warning("No genes are tested. %s", error)
        config = ExpressionConfig.from_result(adata, result)
        is_testable = False
    inputs, is_missing = read_trend_inputs(adata, result, config, [lineage], mask_obs, selection.MAX_CELLS)
    warn_missing_genes(adata, is_missing)

    corrected = inputs.select_lineage()
    p_values = None
    if is_testable:
        subsample = corrected.subsample()
        p_values = compute_gene_p_values(subsample, compute_cross_fit(subsample))
    table = summarize_trends(corrected, p_values, level, ~is_missing).set_axis(adata.var_names)
    table = table[~is_missing].sort_values("effect_size", ascending=False, kind="stable")
    return add_gene_symbols(table, adata, gene_symbols)
