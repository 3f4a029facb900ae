"""Align a query's counts with the reference's genes and layers."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.identifiers import NO_MATCH, GeneIdentifiers, match_identifiers
from pseudodiff._input.lookup import match_genes, read_gene_identifiers, read_var
from pseudodiff._models.joint.sampling import MIN_GENES

MIN_SHARED_FRACTION = 0.1  # of the reference's genes


@dataclass(frozen=True)
class FeatureAlignment:
    """Locates the reference's features in the query. A feature is one gene in one layer."""

    query_indices: np.ndarray  # [reference genes] index into the query's genes, or `NO_MATCH`
    n_layers: int  # of the reference's projection
    has_unspliced: bool  # whether the query has unspliced counts

    def find_shared_features(self, is_usable: np.ndarray) -> np.ndarray:
        """Return a mask [features] of those that the query has, given its mask `is_usable` [query genes]."""
        is_shared_gene = (self.query_indices != NO_MATCH) & is_usable[self.query_indices]
        check_shared_genes(is_shared_gene)
        layer_masks = [is_shared_gene & self.has_unspliced, is_shared_gene]
        return np.concatenate(layer_masks[-self.n_layers :])

    def align_layers(self, spliced: sp.csr_matrix, unspliced: sp.csr_matrix) -> list[sp.csr_matrix]:
        """Return the layers as [cells, reference genes]. The columns of unmatched genes hold arbitrary values."""
        return [layer[:, self.query_indices.clip(0)] for layer in (unspliced, spliced)[-self.n_layers :]]


def match_reference_genes(
    adata: AnnData, adata_ref: AnnData, model_genes: np.ndarray, gene_symbols: str | None
) -> np.ndarray:
    """Return the index in `adata` of each of the reference model's genes, or `NO_MATCH` if it is absent or ambiguous.

    `adata_ref.var` provides other identifiers of `model_genes`. `gene_symbols` is a column of either object or both.
    """
    is_reference_column = isinstance(gene_symbols, str) and gene_symbols in adata_ref.var
    is_query_column = not is_reference_column or gene_symbols in adata.var
    query = read_gene_identifiers(adata, gene_symbols if is_query_column else None)
    reference_rows = match_genes(adata_ref, model_genes)  # `NO_MATCH` selects a row of missing values
    reference_var = read_var(adata_ref).reset_index(drop=True).reindex(reference_rows).set_axis(model_genes)
    reference = GeneIdentifiers.from_var(
        reference_var, np.ones(len(model_genes), bool), gene_symbols if is_reference_column else None
    )
    return match_identifiers(reference, query, len(model_genes))


def check_shared_genes(is_shared_gene: np.ndarray) -> None:
    """Raise InputError if the mask `is_shared_gene` [reference genes] selects too few genes for mapping."""
    min_shared = max(MIN_GENES, round(MIN_SHARED_FRACTION * len(is_shared_gene)))
    if is_shared_gene.sum() < min_shared:
        raise InputError(
            f"The query cells have {is_shared_gene.sum():,} of the {len(is_shared_gene):,} genes of the reference "
            f"model, and mapping needs at least {min_shared:,}. Both objects need the same kind of gene identifier, "
            "such as symbols or Ensembl IDs, in `var_names` or in a column of `var`. Name a column of symbols with "
            "`gene_symbols`.",
            parameters=["gene_symbols"],
        )
