"""Perturbed copies of a data set with spliced and unspliced counts."""

import numpy as np
from anndata import AnnData
from common import LAYERS
from scipy.sparse import csr_matrix


def add_batch_effect(
    adata: AnnData, cell_mask: np.ndarray, log_sd: float, depth_factor: float, rng: np.random.Generator
) -> AnnData:
    """Scale the counts of the cells in `cell_mask` by `depth_factor` and by a log-normal factor per gene."""
    perturbed = adata.copy()
    gene_factors = depth_factor * np.exp(log_sd * rng.standard_normal(adata.n_vars))
    for name in LAYERS:
        counts = csr_matrix(adata.layers[name]).tocoo()
        factors = np.where(cell_mask[counts.row], gene_factors[counts.col], 1)
        values = counts.data * np.floor(factors) + rng.binomial(counts.data.astype(int), factors % 1)
        perturbed.layers[name] = csr_matrix((values.astype("float32"), (counts.row, counts.col)), adata.shape)
    return perturbed


def downsample_counts(adata: AnnData, fraction: float, seed: int) -> AnnData:
    """Keep each molecule with probability `fraction`."""
    all_cells = np.ones(adata.n_obs, bool)
    return add_batch_effect(adata, all_cells, log_sd=0, depth_factor=fraction, rng=np.random.default_rng(seed))


def remove_splicing_delay(adata: AnnData) -> AnnData:
    """Reassign each molecule to a layer at random, with its gene's overall unspliced fraction."""
    spliced, unspliced = (adata.layers[name].toarray() for name in LAYERS)
    total = (spliced + unspliced).astype(int)
    unspliced_fraction = unspliced.sum(0) / total.sum(0).clip(1)
    resampled_unspliced = np.random.default_rng(0).binomial(total, unspliced_fraction)
    perturbed = adata.copy()
    perturbed.layers["spliced"] = total - resampled_unspliced
    perturbed.layers["unspliced"] = resampled_unspliced
    return perturbed


def subsample_cells(adata: AnnData, n_cells: int, seed: int) -> AnnData:
    return adata[np.random.default_rng(seed).permutation(adata.n_obs)[:n_cells]].copy()


def subsample_genes(adata: AnnData, n_genes: int, seed: int) -> AnnData:
    return adata[:, np.random.default_rng(seed).permutation(adata.n_vars)[:n_genes]].copy()


def select_clusters(adata: AnnData, *clusters: str) -> AnnData:
    return adata[adata.obs["clusters"].isin(clusters)].copy()
