"""Read the expression that gene trends are fitted to, and fit the trends of chosen genes or gene sets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.normalization import read_normalized_expression
from pseudodiff._expression.unsmoothed import select_unsmoothed_config
from pseudodiff._input.gene_sets import GeneSetSpec, is_gene_set_spec, match_gene_sets, parse_gene_sets
from pseudodiff._input.lookup import CellSpec, get_gene_indices, to_list
from pseudodiff._input.missing import check_missing_genes
from pseudodiff._results.pseudotime import PseudotimeResult
from pseudodiff._results.selection import select_cells
from pseudodiff._stats.composition import remove_common_trend
from pseudodiff._stats.curves import PseudotimeSamples, Trend, TrendCellSet, TrendOptions, fit_trends
from pseudodiff._stats.gene_sets import compute_score_coefficients
from pseudodiff._stats.trend_inputs import TrendInputs, subsample_lineages
from pseudodiff._stats.trends import (
    MAX_POSTERIOR_SAMPLES,
    MAX_SUBSAMPLE_CELLS,
    check_cell_count,
    compute_precision_weights,
)

type FeatureSpec = str | Sequence[str] | GeneSetSpec


class FeatureTrends(NamedTuple):
    """The trends of features, which are genes or gene sets."""

    names: list[str]  # [features]
    gene_indices: np.ndarray | None  # [features]; None for gene sets
    trends: list[Trend]
    values: dict[str | None, sp.csr_matrix]  # [cells, features] by lineage


def select_test_config(adata: AnnData, result: PseudotimeResult) -> ExpressionConfig:
    """Return the configuration that reads unsmoothed values, or raise `InputError` if `adata` has none."""
    return select_unsmoothed_config(adata, ExpressionConfig.from_result(adata, result), result.valid_cell_indices)


def read_trend_inputs(
    adata: AnnData,
    result: PseudotimeResult,
    config: ExpressionConfig,
    lineages: Sequence[str | list[str] | None],
    mask_obs: CellSpec | None,
    max_cells: int = MAX_SUBSAMPLE_CELLS,
) -> tuple[TrendInputs, np.ndarray]:
    """Read at most `max_cells` cells of `lineages`, and a mask [genes] of the missing genes.

    Each lineage is a fate, a list of fates to pool, or None for all cells.
    """
    weights = np.zeros((len(lineages), adata.n_obs))
    for lineage_weights, lineage in zip(weights, lineages, strict=True):
        for fate in lineage if isinstance(lineage, list) else [lineage]:
            cell_indices, cell_weights = select_cells(adata, result, fate, mask_obs)
            lineage_weights[cell_indices] += cell_weights
        check_cell_count(int(np.count_nonzero(lineage_weights)))
    cells, weights = subsample_lineages(weights, max_cells)
    spliced, unspliced, is_missing = read_normalized_expression(adata, config, cells)
    inputs = TrendInputs(
        cells=cells,
        weights=weights * compute_precision_weights(spliced),
        pseudotime=result.mean[cells],
        samples=result.get_retained_samples(cells, MAX_POSTERIOR_SAMPLES),
        is_dominant_mode=result.retained_is_dominant_mode[:MAX_POSTERIOR_SAMPLES],
        spliced=spliced,
        unspliced=unspliced,
    )
    return inputs, is_missing


def compute_trends(
    adata: AnnData,
    result: PseudotimeResult,
    features: FeatureSpec,
    posterior: PseudotimeSamples,
    cell_sets: list[TrendCellSet],
    options: TrendOptions,
    gene_symbols: str | None,
) -> FeatureTrends:
    """Fit the trends of genes, or of the activity of gene sets, corrected for composition bias along each lineage."""
    set_table = parse_gene_sets(features) if is_gene_set_spec(features) else None
    genes = get_gene_indices(adata, to_list(features), gene_symbols) if set_table is None else None
    # The groups or replicates to be compared are often the batches themselves, so a comparison is left uncorrected.
    is_comparison = cell_sets[0].group is not None or cell_sets[0].sample is not None
    group_codes = None if cell_sets[0].group is None else _encode_groups(cell_sets, len(posterior.cells))
    config = ExpressionConfig.from_result(adata, result)
    spliced, _, is_missing = read_normalized_expression(
        adata, config, posterior.cells, correct_batches=not is_comparison, condition_codes=group_codes
    )
    precision = compute_precision_weights(spliced)
    cell_sets = [replace(cell_set, weights=cell_set.weights * precision[cell_set.rows]) for cell_set in cell_sets]

    if genes is not None:
        check_missing_genes(adata, genes[is_missing[genes]])
        expression = _correct_lineage_expression(spliced, genes, posterior, cell_sets)
        trends = fit_trends(posterior, cell_sets, expression, options)
        trends = [trend._replace(values=trend.values.clip(0)) for trend in trends]
        return FeatureTrends(to_list(features), genes, trends, expression)

    sets = match_gene_sets(adata, set_table, spliced.getnnz(axis=0) > 0, gene_symbols)
    coefficients = compute_score_coefficients(spliced, precision, sets.weights)
    mean_scores = precision @ spliced @ coefficients / precision.sum()
    scores = {
        lineage: sp.csr_matrix((values @ coefficients).toarray() - mean_scores, dtype=np.float32)
        for lineage, values in _correct_lineage_expression(spliced, None, posterior, cell_sets).items()
    }
    return FeatureTrends(list(sets.names), None, fit_trends(posterior, cell_sets, scores, options), scores)


def _correct_lineage_expression(
    spliced: sp.csr_matrix, genes: np.ndarray | None, posterior: PseudotimeSamples, cell_sets: list[TrendCellSet]
) -> dict[str | None, sp.csr_matrix]:
    """Return the columns `genes`, or all, of `spliced` for each lineage. The rows of cells outside it are zero."""
    n_cells = len(posterior.cells)
    weights_by_lineage = {cell_set.lineage: np.zeros(n_cells) for cell_set in cell_sets}
    for cell_set in cell_sets:
        weights_by_lineage[cell_set.lineage][cell_set.rows] = cell_set.weights
    expression_by_lineage = {}
    for lineage, weights in weights_by_lineage.items():
        rows = np.flatnonzero(weights)
        corrected = remove_common_trend(spliced[rows], posterior.mean[rows], weights[rows], genes)
        scatter_matrix = sp.identity(n_cells, np.float32, format="csr")[:, rows]
        expression_by_lineage[lineage] = scatter_matrix @ corrected
    return expression_by_lineage


def _encode_groups(cell_sets: list[TrendCellSet], n_cells: int) -> np.ndarray:
    """Return the index [cells] of each cell's group, or -1 for a cell in none of `cell_sets`."""
    groups = list(dict.fromkeys(cell_set.group for cell_set in cell_sets))
    codes = np.full(n_cells, -1)
    for cell_set in cell_sets:
        codes[cell_set.rows] = groups.index(cell_set.group)
    return codes
