"""The activity of gene sets along pseudotime: the weighted mean of their genes' standardized expression."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from pseudodiff._stats.association import CrossFit, combine_p_values, compute_trend_p_values
from pseudodiff._stats.cross_fitting import N_FOLDS
from pseudodiff._stats.trend_inputs import TrendInputs


def compute_score_coefficients(
    expression: sp.csr_matrix, cell_weights: np.ndarray, set_weights: sp.csc_matrix
) -> sp.csc_matrix:
    """Return the coefficients [genes, sets] that map `expression` [cells, genes] to uncentered activity scores."""
    values = expression.astype(np.float64)
    cell_weights = cell_weights / cell_weights.sum()
    sd = np.sqrt((cell_weights @ values.power(2) - (cell_weights @ values) ** 2).clip(min=0))
    # The floor keeps the few counts of a rare gene from dominating a score.
    sd = sd.clip(min=np.quantile(sd[sd > 0], 0.25) if sd.any() else 1)
    total_weights = np.ravel(abs(set_weights).sum(0))
    return sp.csc_matrix(sp.diags(1 / sd) @ set_weights @ sp.diags(1 / total_weights), dtype=np.float32)


def score_gene_sets(lineage: TrendInputs, coefficients: sp.csc_matrix) -> TrendInputs:
    """Return `lineage` with the scores [cells, sets] of its spliced expression in place of the genes."""
    scores = lineage.spliced @ coefficients
    return replace(lineage, spliced=scores, unspliced=sp.csr_matrix(scores.shape, dtype=np.float32))


def compute_gene_set_p_values(lineage: TrendInputs, coefficients: sp.csc_matrix, cross_fit: CrossFit) -> np.ndarray:
    """Test each fold's part of the scores against that fold's pseudotime, and combine the p-values into [sets].

    The cells are the observations, so the variance of a score includes the correlation between its genes.
    """
    weights = lineage.weights[0]
    gene_means = weights @ lineage.spliced / weights.sum()
    pseudotime = cross_fit.get_pseudotime(lineage)
    p_values = []
    for fold in range(N_FOLDS):
        genes = np.flatnonzero(cross_fit.fold_index == fold)
        scores = lineage.spliced[:, genes] @ coefficients[genes]
        baseline = gene_means[genes] @ abs(coefficients[genes])
        p_values.append(compute_trend_p_values(scores, baseline, pseudotime[fold], weights))
    return combine_p_values(np.stack(p_values))
