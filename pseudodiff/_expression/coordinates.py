"""The coordinates in which neighbors are searched: those in which the joint model compares cells."""

import numpy as np
from anndata import AnnData

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._input.storage import to_dense


def read_embedding(adata: AnnData, name: str | None, cells: np.ndarray) -> np.ndarray | None:
    """Return `obsm[name][cells]`, or None if it is absent or has a non-finite value."""
    if not name or name not in adata.obsm:
        return None
    embedding = to_dense(adata.obsm[name])[cells]
    return embedding if np.isfinite(embedding).all() else None


def compute_cell_coordinates(
    adata: AnnData, config: ExpressionConfig, cells: np.ndarray, group: np.ndarray | None = None
) -> np.ndarray:
    """Return float32 coordinates [len(cells), dims]: the run's `use_rep`, else its principal components.

    The components scale each gene by its noise and are batch-corrected. Whatever must be fitted on large data is
    fitted to equally many cells of each `group` [len(cells)], if given.
    """
    embedding = read_embedding(adata, config.use_rep, cells)
    if embedding is not None:
        return embedding
    # Deferred: both modules import torch.
    from pseudodiff._expression.components import compute_principal_components
    from pseudodiff._preprocessing.pca import shrink_noise_components

    return shrink_noise_components(compute_principal_components(adata, config, cells, group))
