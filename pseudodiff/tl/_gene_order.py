from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.trends import read_trend_inputs
from pseudodiff._input.lookup import CellSpec, get_gene_indices, to_list
from pseudodiff._input.missing import check_missing_genes
from pseudodiff._results.pseudotime import read_result
from pseudodiff._stats.effects import sample_trend_statistics
from pseudodiff._stats.onsets import compute_order_probabilities


def gene_order(
    adata: AnnData,
    genes: Sequence[str],
    lineage: str | None = None,
    *,
    mask_obs: CellSpec | None = None,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Activation order: the probability that one gene switches before another.

    A gene switches at its `onset` in :func:`~pseudodiff.tl.rank_genes`, whether it rises or falls. Onsets are compared
    within each posterior sample and bootstrap replicate of the cells, so the order can be certain where the intervals
    of the onsets overlap. A random subsample of at most 10,000 cells is used.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.pseudotime`.
    genes
        The genes to compare. The onset of a gene that does not change is arbitrary.
    lineage, mask_obs, key
        As in :func:`~pseudodiff.tl.rank_genes`.
    gene_symbols
        The column of `var` with the symbols that select genes. By default common names are detected.

    Returns
    -------
    Genes by genes, in the order given: the probability that the row switches before the column. The diagonal is 0.5.
    `adata` is not modified.
    """
    result = read_result(adata, key).log_diagnostics()
    gene_names = to_list(genes)
    gene_indices = get_gene_indices(adata, gene_names, gene_symbols)
    config = ExpressionConfig.from_result(adata, result)
    inputs, is_missing = read_trend_inputs(adata, result, config, [lineage], mask_obs)
    check_missing_genes(adata, gene_indices[is_missing[gene_indices]])

    corrected = inputs.select_lineage().select_genes(gene_indices)
    onsets = sample_trend_statistics(corrected)["onset"]
    return pd.DataFrame(compute_order_probabilities(onsets), gene_names, gene_names)
