from collections.abc import Sequence
from typing import Literal

import pandas as pd
from anndata import AnnData

from pseudodiff._expression.trends import FeatureSpec, compute_trends
from pseudodiff._input.lookup import CellSpec
from pseudodiff._results.curves import select_trend_cells
from pseudodiff._results.cycle import read_plotted_result
from pseudodiff._stats.curves import TrendOptions, build_trend_table


def gene_trends(
    adata: AnnData,
    genes: FeatureSpec,
    *,
    lineage: str | Sequence[str] | bool | None = None,
    groupby: str | None = None,
    sample_key: str | None = None,
    mask_obs: CellSpec | None = None,
    x: str | None = None,
    period: float | None = None,
    bands: Literal["shape", "time"] = "shape",
    level: float = 0.95,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Get the fitted trends and uncertainty bands that :func:`pseudodiff.pl.gene_trends` plots.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.pseudotime`.
    genes, lineage, groupby, sample_key, mask_obs, x, period, bands, level, key
        As in :func:`pseudodiff.pl.gene_trends`.
    gene_symbols
        The column of `var` with the symbols that select genes. By default common names are detected.

    Returns
    -------
    One row for each gene, trend and point on a grid of 100 pseudotimes, with the columns `gene`, `time`,
    `expression`, `expression_low` and `expression_high`. The columns `lineage`, `group` and `sample` identify the
    trends if `lineage`, `groupby` and `sample_key` are given. `sample` is missing for the mean of a group's replicates.
    For gene sets and modules, `gene` is the name of the set and `expression` is its activity.
    """
    result = read_plotted_result(adata, key).log_diagnostics()
    x, period = result.resolve_axis(x, period)
    options = TrendOptions(bands, level, period)
    posterior, cell_sets = select_trend_cells(adata, result, lineage, groupby, sample_key, mask_obs, x)
    fitted = compute_trends(adata, result, genes, posterior, cell_sets, options, gene_symbols)
    return build_trend_table(fitted.trends, fitted.names)
