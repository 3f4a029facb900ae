import pandas as pd
from anndata import AnnData

from pseudodiff._expression.trends import read_trend_inputs, select_test_config
from pseudodiff._input.gene_sets import GeneSetSpec, match_gene_sets, parse_gene_sets
from pseudodiff._input.lookup import CellSpec
from pseudodiff._options import validate_integer
from pseudodiff._results.pseudotime import read_result
from pseudodiff._stats.association import compute_cross_fit
from pseudodiff._stats.effects import summarize_trends
from pseudodiff._stats.gene_sets import compute_gene_set_p_values, compute_score_coefficients, score_gene_sets
from pseudodiff._stats.intervals import get_interval_quantiles


def gene_set_trends(
    adata: AnnData,
    gene_sets: GeneSetSpec,
    lineage: str | None = None,
    *,
    min_genes: int = 3,
    mask_obs: CellSpec | None = None,
    level: float = 0.95,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Test which pathways or regulons change their activity along pseudotime, and estimate when.

    A set's activity in a cell is the weighted mean of its genes' standardized expression. The test is that of
    :func:`~pseudodiff.tl.rank_genes`. It treats the cells as the observations, and therefore allows for correlated
    genes. It is self-contained: a set is not compared with other genes. A random subsample of at most 10,000 cells
    is used.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.pseudotime`.
    gene_sets
        A dict of gene lists; a table with the columns `source` (the set), `target` (the gene) and optionally `weight`,
        as in decoupler; or the path of a `.gmt` file, or of such a table as `.csv` or `.tsv`. A repressed target has
        a negative weight. Genes that are absent from `adata` are ignored.
    lineage, mask_obs, level, key
        As in :func:`~pseudodiff.tl.rank_genes`.
    min_genes
        Sets with fewer expressed genes are omitted.
    gene_symbols
        The column of `var` with the symbols that select genes. By default common names are detected.

    Returns
    -------
    One row for each set, sorted by decreasing effect size: `n_genes`, the number of its genes that were used, and the
    columns of :func:`~pseudodiff.tl.rank_genes` except `lead`, for its activity. `adata` is not modified.
    """
    get_interval_quantiles(level)  # validates `level` before the expression is read
    min_genes = validate_integer("min_genes", min_genes, 1, 10**6)
    set_table = parse_gene_sets(gene_sets)
    result = read_result(adata, key).log_diagnostics()
    inputs, _ = read_trend_inputs(adata, result, select_test_config(adata, result), [lineage], mask_obs)
    sets = match_gene_sets(adata, set_table, inputs.spliced.getnnz(axis=0) > 0, gene_symbols, min_genes)

    corrected = inputs.select_lineage()
    coefficients = compute_score_coefficients(corrected.spliced, corrected.weights[0], sets.weights)
    p_values = compute_gene_set_p_values(corrected, coefficients, compute_cross_fit(inputs))
    table = summarize_trends(score_gene_sets(corrected, coefficients), p_values, level).set_axis(sets.names)
    table.insert(0, "n_genes", sets.weights.getnnz(axis=0))
    return table.rename_axis("gene_set").sort_values("effect_size", ascending=False, kind="stable")
