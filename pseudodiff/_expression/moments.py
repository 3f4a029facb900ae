"""First-order moments: spliced and unspliced abundances, averaged over each cell's neighbors."""

import numpy as np
from anndata import AnnData

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.neighbors import get_neighbor_graph
from pseudodiff._expression.normalization import read_normalized_expression
from pseudodiff._input.layers import LAYER_CONVENTIONS
from pseudodiff._input.missing import check_missing_genes
from pseudodiff._preprocessing.graph import build_averaging_operator
from pseudodiff._stats.products import densify_columns


def has_moments(adata: AnnData, config: ExpressionConfig) -> bool:
    """Return whether the layers `Ms` and `Mu` exist and apply to the run.

    They do not describe layers with unconventional names, and are not corrected for batches or unmeasured genes.
    """
    is_applicable = (
        config.layer_choice in LAYER_CONVENTIONS and config.batch_key is None and not config.has_unmeasured_genes
    )
    return is_applicable and "Ms" in adata.layers and "Mu" in adata.layers


def compute_moments(
    adata: AnnData, genes: np.ndarray, config: ExpressionConfig, cells: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the spliced and unspliced moments, each [cells, len(genes)] float32.

    They are the stored `Ms` and `Mu` if those apply, else means over the neighbor graph of `cells`.
    """
    cells = np.arange(adata.n_obs) if cells is None else cells
    if has_moments(adata, config):
        spliced = densify_columns(adata.layers["Ms"], genes)[cells]
        unspliced = densify_columns(adata.layers["Mu"], genes)[cells]
        check_missing_genes(adata, genes[(np.isnan(spliced) | np.isnan(unspliced)).any(0)])
        return spliced, unspliced
    expression = read_normalized_expression(adata, config, cells, genes)
    check_missing_genes(adata, genes[expression.missing])
    averaging_operator = build_averaging_operator(get_neighbor_graph(adata, config, cells))
    return averaging_operator @ expression.spliced.toarray(), averaging_operator @ expression.unspliced.toarray()
