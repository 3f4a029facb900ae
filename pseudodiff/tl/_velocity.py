import numpy as np
from anndata import AnnData

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.moments import has_moments
from pseudodiff._expression.neighbors import get_neighbor_graph
from pseudodiff._expression.normalization import read_normalized_expression
from pseudodiff._input.lookup import find_gene_features
from pseudodiff._input.missing import warn_missing_genes
from pseudodiff._memory import require_memory
from pseudodiff._results.derived import write_velocity
from pseudodiff._results.fates import restrict_graph_to_lineages
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.target import check_slots
from pseudodiff._stats.velocity import iter_local_slopes


def velocity(adata: AnnData, *, key: str = "pseudotime") -> None:
    """Estimate velocity: the derivative of each gene's spliced expression with respect to pseudotime.

    It is the slope of a regression of smoothed spliced counts on pseudotime among each cell's neighbors. After
    :func:`~pseudodiff.tl.lineages`, only neighbors on the same path through the lineage tree are used. The slope is
    shrunk toward zero where the posterior samples disagree on the local order.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.pseudotime`.
    key
        The `key_added` of the run.

    Returns
    -------
    Writes `layers[f"{key}_velocity"]`: a dense matrix in units of `Ms` per unit of pseudotime. It is zero for cells
    without a pseudotime and for genes that are NaN in any cell. Removes the velocity graph and embeddings that scVelo
    cached for this layer.

    Pass the layer's name to scVelo as `vkey`. For CellRank, pass the result of
    :func:`~pseudodiff.tl.transition_matrix` to its `PrecomputedKernel` instead.
    """
    result = read_result(adata, key).log_diagnostics()
    check_slots(adata, result.keys, "velocity")
    n_bytes = np.dtype(np.float32).itemsize * adata.n_obs * adata.n_vars
    require_memory(n_bytes, "The dense velocities", "Subset to fewer genes.")
    cells = result.valid_cell_indices
    config = ExpressionConfig.from_result(adata, result)

    is_smoothed = has_moments(adata, config)
    if is_smoothed:
        spliced = adata.layers["Ms"]
        spliced_rows = cells
        is_missing = ~find_gene_features(adata)
    else:
        spliced, _, is_missing = read_normalized_expression(adata, config, cells)
        spliced_rows = np.arange(len(cells))
    graph = get_neighbor_graph(adata, config, cells)
    graph = restrict_graph_to_lineages(adata, key, graph, cells)

    samples = result.get_retained_samples(cells)
    velocities = np.zeros(adata.shape, np.float32)
    for genes, graph_rows, slopes in iter_local_slopes(graph, samples, spliced, spliced_rows, is_smoothed):
        velocities[cells[graph_rows], genes] = slopes
        is_missing[genes] |= np.isnan(slopes).any(0)
    velocities[:, is_missing] = 0
    warn_missing_genes(adata, is_missing)
    write_velocity(adata, result.keys, velocities)
