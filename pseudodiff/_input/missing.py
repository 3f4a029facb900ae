"""Report genes with missing values: a warning if a call uses all genes, an error if it requests them by name."""

import logging

import numpy as np
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import MAX_LISTED_NAMES, find_gene_features

_CAUSE = "NaN or not measured in some cells, as after an outer join of samples"
_MAX_LOGGED_NAMES = 100

logger = logging.getLogger("pseudodiff")


def warn_missing_genes(adata: AnnData, is_missing: np.ndarray) -> None:
    """Log the names of the genes that were excluded, given their mask [genes]. Other feature types are omitted."""
    is_missing = is_missing & find_gene_features(adata)
    if is_missing.any():
        names = _format_gene_names(adata, np.flatnonzero(is_missing), _MAX_LOGGED_NAMES)
        logger.warning("Excluded %d genes that are %s: %s.", is_missing.sum(), _CAUSE, names)


def check_missing_genes(adata: AnnData, missing_indices: np.ndarray) -> None:
    """Raise `InputError` unless `missing_indices`, the requested genes that have missing values, is empty."""
    if not len(missing_indices):
        return
    names = _format_gene_names(adata, missing_indices, MAX_LISTED_NAMES)
    raise InputError(f"The counts of {names} are {_CAUSE}. Select other genes, or subset to the measured cells.")


def _format_gene_names(adata: AnnData, gene_indices: np.ndarray, max_names: int) -> str:
    names = ", ".join(map(repr, adata.var_names[gene_indices[:max_names]]))
    return names if len(gene_indices) <= max_names else f"{names} and {len(gene_indices) - max_names} more"
