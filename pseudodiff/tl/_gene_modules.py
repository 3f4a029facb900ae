import pandas as pd
from anndata import AnnData

from pseudodiff._expression.modules import compute_module_table
from pseudodiff._input.lookup import CellSpec, add_gene_symbols
from pseudodiff._results.curves import LineageSpec
from pseudodiff._results.pseudotime import read_result


def gene_modules(
    adata: AnnData,
    lineage: LineageSpec = None,
    n_modules: int | None = None,
    *,
    mask_obs: CellSpec | None = None,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Gene modules: clusters of dynamic genes whose trends along pseudotime have the same shape.

    A gene is dynamic if it passes the test of :func:`~pseudodiff.tl.rank_genes` in any lineage, at q < 0.05. Its trends
    in the lineages are concatenated, and clustered by correlation. A random subsample of at most 10,000 cells is used.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.pseudotime`.
    lineage
        One or several fates from :func:`~pseudodiff.tl.lineages`. By default all fates, if there are several. `False`
        pools all cells.
    n_modules
        Number of modules. By default, the number up to 20 with the highest silhouette, among those that explain 80% of
        the variance of the trends that is not noise.
    mask_obs, key
        As in :func:`~pseudodiff.tl.rank_genes`.
    gene_symbols
        The column of `var` with gene symbols, returned as `gene_symbol`. It is detected if `var_names` are IDs.

    Returns
    -------
    One row for each dynamic gene, sorted by module, decreasing membership and q-value. `adata` is not modified.

    `module`
        The module's number, from 1, in the order in which the modules are active.
    `membership`
        The probability that the gene is nearest to this module, over posterior samples of pseudotime and bootstrap
        replicates of the cells.
    `correlation`
        The correlation of the gene's trend with the mean trend of the module.
    `q_value`
        For the null hypothesis that the gene changes in none of the lineages.
    """
    result = read_result(adata, key).log_diagnostics()
    return add_gene_symbols(compute_module_table(adata, result, lineage, n_modules, mask_obs), adata, gene_symbols)
