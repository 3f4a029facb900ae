"""The choice of neighbor graph: the stored one if it is valid for the cells, else a new one."""

import logging

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.coordinates import compute_cell_coordinates, read_embedding
from pseudodiff._expression.counts import get_batch_codes
from pseudodiff._input.storage import read_rows, to_csr
from pseudodiff._preprocessing.graph import build_knn_graph, get_edge_rows

_MIN_RELATIVE_BATCH_MIXING = 0.9  # of the stored graph, relative to a graph on batch-corrected coordinates

logger = logging.getLogger("pseudodiff")


def get_neighbor_graph(
    adata: AnnData, config: ExpressionConfig, cells: np.ndarray, coordinates: np.ndarray | None = None
) -> sp.csr_matrix:
    """Return non-negative float32 edge weights [len(cells), len(cells)] with an empty diagonal.

    `coordinates` is the result of `compute_cell_coordinates`, if the caller already has it.
    """
    stored_graph = _read_stored_graph(adata, cells)
    batch = get_batch_codes(adata, config, cells)
    if batch is None and stored_graph is not None:
        return stored_graph
    points = read_embedding(adata, "X_pca", cells) if batch is None and config.use_rep not in adata.obsm else None
    if points is None:
        points = compute_cell_coordinates(adata, config, cells) if coordinates is None else coordinates
    new_graph = build_knn_graph(points)
    if batch is None or stored_graph is None:
        return new_graph
    # The stored graph may come from any integration method, or from none.
    min_mixing = _MIN_RELATIVE_BATCH_MIXING * _compute_batch_mixing(new_graph, batch)
    return stored_graph if _compute_batch_mixing(stored_graph, batch) >= min_mixing else new_graph


def _read_stored_graph(adata: AnnData, cells: np.ndarray) -> sp.csr_matrix | None:
    """Return the subgraph of `obsp["connectivities"]` on `cells`, or None if it is absent or too sparse.

    A graph stays usable after removing a few cells or entire clusters, but not after random subsampling.
    """
    if "connectivities" not in adata.obsp:
        return None
    graph = to_csr(read_rows(adata.obsp["connectivities"], slice(None)))[cells][:, cells]
    graph -= sp.diags(graph.diagonal())
    degree = np.diff(graph.indptr)
    n_neighbors = adata.uns.get("neighbors", {}).get("params", {}).get("n_neighbors", 10)
    if degree.min() > 0 and np.quantile(degree, 0.05) >= 0.5 * np.min(n_neighbors):
        return graph
    logger.info("obsp['connectivities'] has too few edges among these cells; building a new neighbor graph.")
    return None


def _compute_batch_mixing(graph: sp.csr_matrix, batch: np.ndarray) -> float:
    """Return the fraction of the edge weight that connects different batches."""
    is_cross_batch = batch[get_edge_rows(graph)] != batch[graph.indices]
    return graph.data[is_cross_batch].sum() / graph.data.sum()
