"""The joint model's principal components for any cells, after condition and batch correction."""

import logging
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from anndata import AnnData
from torch import Tensor

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.counts import find_zero_filled_genes, get_batch_codes, iter_count_chunks
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._models.joint.sampling import MAX_CONTEXT_CELLS, MIN_CELLS, MIN_GENES
from pseudodiff._preprocessing.batch_correction import (
    BatchFactors,
    assign_cell_states,
    fit_batch_factors,
    fit_state_adjusted_factors,
)
from pseudodiff._preprocessing.gene_selection import MAX_GENES, find_expressed_genes, select_variable_genes
from pseudodiff._preprocessing.normalization import normalize_total
from pseudodiff._preprocessing.pca import Projection, fit_projection
from pseudodiff._preprocessing.subsampling import subsample_stratified, subsample_with_quotas
from pseudodiff._results.conditions import read_condition_factors

logger = logging.getLogger("pseudodiff")


class _StoredProjection(NamedTuple):
    projection: Projection
    genes: np.ndarray  # [projection's genes] indices in `adata.var`


def compute_principal_components(
    adata: AnnData, config: ExpressionConfig, cells: np.ndarray, group: np.ndarray | None
) -> np.ndarray:
    """Return the coordinates [len(cells), components] of the sorted `cells` in the run's stored projection.

    If none is stored, or `adata` lacks some of its genes or layers, a projection is fitted to a subsample that is
    stratified by `group` [len(cells)]. A run does not store its batch factors, so those are always fitted.
    """
    reader = config.create_reader(adata)
    batch = get_batch_codes(adata, config, cells) if len(cells) >= MIN_CELLS else None
    sampled_rows = _subsample_rows(len(cells), batch, group)
    ((spliced, unspliced, is_missing),) = iter_count_chunks(reader, cells[sampled_rows])  # the sample fits one chunk
    is_missing |= find_zero_filled_genes(adata, config, cells)

    stored = _load_projection(adata, config, is_missing)
    if stored is None:
        genes = _select_genes(spliced, unspliced, is_missing)
        n_layers = 2 if config.has_unspliced else 1
    else:
        genes = stored.genes
        n_layers = stored.projection.n_layers

    condition_correction = _load_condition_factors(adata, config, cells, genes)

    def select_layers(
        spliced: sp.csr_matrix, unspliced: sp.csr_matrix, rows: np.ndarray | slice
    ) -> list[sp.csr_matrix]:
        layers = [layer[:, genes] for layer in (unspliced, spliced)[-n_layers:]]
        if condition_correction is None:
            return layers
        factors, condition = condition_correction
        corrected_layers = factors.correct_sparse(layers, condition[rows])
        return [sp.csr_matrix((layer.data, layer.indices, layer.indptr), layer.shape) for layer in corrected_layers]

    sample = select_layers(spliced, unspliced, sampled_rows)
    batch_factors = None if batch is None else _fit_factors(sample, batch[sampled_rows], stored)

    def project_layers(layers: list[sp.csr_matrix], rows: np.ndarray | slice) -> np.ndarray:
        if batch is None or batch_factors is None:
            return projection(layers)[0].numpy()
        return projection(batch_factors.correct_sparse(layers, batch[rows]))[0].numpy()

    is_sample_complete = len(sampled_rows) == len(cells)
    if stored is None:
        dense = _densify_layers(sample)
        if batch is not None and batch_factors is not None:
            dense = batch_factors.correct_dense(dense, torch.from_numpy(batch[sampled_rows])[None])
        projection, sample_coordinates, _ = fit_projection(dense, torch.Generator().manual_seed(0))
        if is_sample_complete:
            return sample_coordinates[0].numpy()
    else:
        projection = stored.projection
        if is_sample_complete:
            return project_layers(sample, sampled_rows)

    coordinates = []
    start = 0
    for spliced, unspliced, _ in iter_count_chunks(reader, cells):
        rows = slice(start, start + spliced.shape[0])
        coordinates.append(project_layers(select_layers(spliced, unspliced, rows), rows))
        start = rows.stop
    return np.concatenate(coordinates)


def _load_projection(adata: AnnData, config: ExpressionConfig, is_missing: np.ndarray) -> _StoredProjection | None:
    """Return the run's projection if each of its genes and layers is present, given the mask `is_missing` [genes]."""
    if config.reference_arrays is None:
        return None
    projection = Projection.from_arrays(config.reference_arrays["projection"])
    candidates = np.flatnonzero(~adata.var_names.duplicated(keep=False) & ~is_missing)
    matches = adata.var_names[candidates].get_indexer(np.asarray(config.reference_arrays["genes"]))
    if (matches < 0).any() or (projection.n_layers == 2 and not config.has_unspliced):
        return None
    return _StoredProjection(projection, candidates[matches])


def _load_condition_factors(
    adata: AnnData, config: ExpressionConfig, cells: np.ndarray, genes: np.ndarray
) -> tuple[BatchFactors, np.ndarray] | None:
    """Return the run's condition factors for `genes` and the codes [len(cells)], or None if it has none."""
    if config.condition_key is None or config.reference_arrays is None or "conditions" not in config.reference_arrays:
        return None
    if config.condition_key not in adata.obs:
        logger.warning("The run's column obs[%r] is missing, so conditions are not corrected.", config.condition_key)
        return None
    labels = get_obs_column(adata, config.condition_key).iloc[cells]
    factors, codes = read_condition_factors(config.reference_arrays, labels, adata.var_names[genes])
    return BatchFactors(torch.from_numpy(factors)), codes


def _select_genes(spliced: sp.csr_matrix, unspliced: sp.csr_matrix, is_missing: np.ndarray) -> np.ndarray:
    """Return the indices of at most `MAX_GENES` expressed, highly variable genes."""
    is_usable = find_expressed_genes(spliced, unspliced) & ~is_missing
    genes = np.flatnonzero(is_usable if is_usable.sum() >= MIN_GENES else ~is_missing)
    if len(genes) > MAX_GENES:
        genes = genes[select_variable_genes((spliced + unspliced)[:, genes], MAX_GENES)]
    return genes


def _subsample_rows(n_cells: int, batch: np.ndarray | None, group: np.ndarray | None) -> np.ndarray:
    """Return the rows to fit on. Without stratification, a rare group would have too few cells to get a component."""
    if group is None:
        return subsample_with_quotas(np.ones(n_cells, bool), MAX_CONTEXT_CELLS, seed=0, batch=batch)
    strata = group if batch is None else group * (batch.max() + 1) + batch
    return subsample_stratified(strata, np.random.default_rng(0), MAX_CONTEXT_CELLS)


def _fit_factors(layers: list[sp.csr_matrix], batch: np.ndarray, stored: _StoredProjection | None) -> BatchFactors:
    """Fit state-adjusted factors to the counts `layers`. The model's conservative correction suffices for states."""
    generator = torch.Generator().manual_seed(0)
    dense = _densify_layers(layers)
    batch_tensor = torch.from_numpy(batch)[None]
    if (initial_factors := fit_batch_factors(dense, batch_tensor, generator)) is not None:
        dense = initial_factors.correct_dense(dense, batch_tensor)
    coordinates = fit_projection(dense, generator)[1] if stored is None else stored.projection.decompose(dense)[0]
    state = assign_cell_states(coordinates[0].numpy())
    layer_factors = []
    for layer in layers:
        normalized = normalize_total(layer.copy(), layer @ np.ones(layer.shape[1]))
        layer_factors.append(fit_state_adjusted_factors(normalized, batch, state))
    return BatchFactors(torch.from_numpy(np.hstack(layer_factors)))


def _densify_layers(layers: list[sp.csr_matrix]) -> list[Tensor]:
    return [torch.from_numpy(layer.toarray())[None] for layer in layers]
