"""Cross-fitting over genes, for tests against a quantity that was inferred from the tested counts.

A gene's noise contributes to each cell's pseudotime and fates (double dipping). Cross-fitting removes this dependence:
the genes are split into folds, and each fold is tested with those quantities averaged over each cell's nearest
neighbors in the other folds' genes. This needs no noise model, so it is valid for read counts and TPM as well as UMIs.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

N_FOLDS = 4
_MAX_EMBEDDING_GENES = 1200
_N_NEIGHBORS = 8


class GeneFolds(NamedTuple):
    fold_index: np.ndarray  # [genes]
    neighbors: np.ndarray  # [folds, cells, neighbors] found without the fold's genes; a cell is not its own neighbor

    def predict_out_of_fold(self, values: np.ndarray) -> np.ndarray:
        """Return the leave-one-out nearest neighbor regression [folds, cells] of `values` [cells]."""
        return values[self.neighbors].mean(2)


def split_gene_folds(expression: sp.csc_matrix) -> GeneFolds:
    """Split the genes of normalized `expression` [cells, genes] into folds with equally many variable genes."""
    log_expression = expression.log1p()
    negative_variance = np.ravel(log_expression.mean(0)) ** 2 - np.ravel(log_expression.power(2).mean(0))
    genes_by_variance = np.argsort(negative_variance, kind="stable")
    fold_index = genes_by_variance.argsort() % N_FOLDS
    embedding_genes = genes_by_variance[:_MAX_EMBEDDING_GENES]
    training_genes = [embedding_genes[fold_index[embedding_genes] != fold] for fold in range(N_FOLDS)]
    neighbors = [_find_neighbors(expression[:, genes].toarray()) for genes in training_genes]
    return GeneFolds(fold_index, np.stack(neighbors))


def _find_neighbors(expression: np.ndarray) -> np.ndarray:
    """Return the neighbor indices [cells, neighbors] in the principal components of `expression` [cells, genes]."""
    import torch  # deferred, like the next two: torch is slow to import, and most plots do not need it

    from pseudodiff._preprocessing.neighbors import find_nearest_neighbors
    from pseudodiff._preprocessing.pca import fit_projection

    layers = [torch.from_numpy(expression)[None]]
    embedding = fit_projection(layers, torch.Generator().manual_seed(0))[1][0]
    return find_nearest_neighbors(embedding.numpy(), _N_NEIGHBORS, include_self=False).indices
