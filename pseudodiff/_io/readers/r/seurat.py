"""Convert a Seurat object of version 3 to 5 to AnnData."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.layers import LAYER_CONVENTIONS
from pseudodiff._io.readers.r.values import RValue

PREFERRED_ASSAYS = ("RNA", "spliced")  # for X; the active assay may hold corrected values or antibodies
DERIVED_ASSAYS = ("SCT", "integrated", "sketch")  # read only if there is no other assay of genes
NON_GENE_ASSAYS = ("ADT", "HTO", "ATAC", "peaks")
EXPRESSION_LAYERS = ("counts", "data")  # in order of preference
SPLICING_NAMES = sorted({name for convention in LAYER_CONVENTIONS for name in convention.names})

logger = logging.getLogger("pseudodiff")


class _NamedMatrix(NamedTuple):
    values: sp.csr_matrix  # [cells, genes]
    cells: pd.Index
    genes: pd.Index


def convert_seurat(seurat: RValue, path: Path) -> AnnData:
    """Convert `seurat`. X holds the counts of the RNA assay, and the other assays of the same genes become layers."""
    gene_assays = {name: assay for name, assay in seurat["assays"].get_items().items() if name not in NON_GENE_ASSAYS}
    if not gene_assays:
        raise InputError(f"{path} has no assay of gene expression, such as 'RNA'.")
    assays = {name: assay for name, assay in gene_assays.items() if name not in DERIVED_ASSAYS} or gene_assays
    main_name = next((name for name in PREFERRED_ASSAYS if name in assays), next(iter(assays)))
    main_assay = assays[main_name]
    main_parts = _read_expression(main_assay, path)
    if not main_parts:
        raise InputError(f"The assay {main_name!r} in {path} has neither counts nor normalized data.")

    cells = pd.Index(seurat["meta.data"]["row.names"].data).astype(str)
    obs = seurat["meta.data"].to_table(cells)
    identities = seurat["active.ident"]
    if "ident" not in obs and "names" in identities:
        obs["ident"] = pd.Series(identities.to_column(), identities["names"].data)
    var = _read_gene_table(main_assay, main_parts)
    counts = _join_parts(main_parts, cells, var.index)
    adata = AnnData(counts, obs=obs, var=var)

    for name in SPLICING_NAMES:  # Seurat 5 can store them in the RNA assay
        if parts := _read_layer(main_assay, name, path):
            adata.layers[name] = _join_parts(parts, cells, var.index)
    if main_name == "spliced":
        adata.layers[main_name] = counts.copy()
    for name, assay in assays.items():
        if name == main_name:
            continue
        parts = _read_expression(assay, path)
        if parts and _is_mostly_shared(parts[0].genes, var.index):
            adata.layers[name] = _join_parts(parts, cells, var.index)
        elif name.lower() in SPLICING_NAMES:
            logger.warning("Ignoring the assay %r in %s: its genes are not those of %r.", name, path, main_name)

    for name, reduction in seurat["reductions"].get_items().items():
        embedding = reduction["cell.embeddings"]
        table = pd.DataFrame(embedding.to_array(), embedding.get_dimnames(0))
        if cells.isin(table.index).all():
            adata.obsm[f"X_{name.lower()}"] = table.loc[cells].to_numpy(copy=True)
    return adata


def _is_mostly_shared(first_genes: pd.Index, second_genes: pd.Index) -> bool:
    """Return whether most genes of the shorter index are in the other. Often only one assay has been filtered."""
    return 2 * len(first_genes.intersection(second_genes)) > min(len(first_genes), len(second_genes))


def _read_expression(assay: RValue, path: Path) -> list[_NamedMatrix]:
    return next(filter(None, (_read_layer(assay, name, path) for name in EXPRESSION_LAYERS)), [])


def _read_layer(assay: RValue, name: str, path: Path) -> list[_NamedMatrix]:
    """Read the slot `name` of an Assay, or the layers `name` and `name.SAMPLE` of an Assay5. Omit empty matrices."""
    if "layers" not in assay:
        matrix = assay[name]
        genes = matrix.get_dimnames(0)
        return [_build_named_matrix(matrix, matrix.get_dimnames(1), genes, path)] if len(genes) else []
    layers = assay["layers"].get_items()
    # An object created from the list that Read10X returns has one layer per feature type.
    prefix = f"{name}.Gene Expression" if any(key.startswith(f"{name}.Gene Expression") for key in layers) else name
    keys = sorted(key for key in layers if key == prefix or key.startswith(f"{prefix}."))
    return [
        _build_named_matrix(layers[key], _get_members(assay["cells"], key), _get_members(assay["features"], key), path)
        for key in keys
    ]


def _get_members(membership: RValue, layer_key: str) -> np.ndarray:
    """Return the names of a layer's cells or features, from an Assay5's logical matrix [names, layers]."""
    names = np.array(membership.get_dimnames(0), object)
    is_member = np.reshape(membership.data, (-1, len(names)))[membership.get_dimnames(1).index(layer_key)]
    return names[is_member]


def _build_named_matrix(
    matrix: RValue, cells: list[str] | np.ndarray, genes: list[str] | np.ndarray, path: Path
) -> _NamedMatrix:
    values = matrix.to_counts()
    if values is None:
        raise InputError(
            f"{path} does not hold its counts, which are of class {matrix.class_name!r}. In R, convert each layer "
            "with as(layer, 'dgCMatrix')."
        )
    return _NamedMatrix(values, pd.Index(cells), pd.Index(genes))


def _read_gene_table(assay: RValue, parts: list[_NamedMatrix]) -> pd.DataFrame:
    """Return the feature metadata of `assay`, for the genes that occur in `parts`."""
    if "layers" in assay:
        table = assay["meta.data"].to_table(assay["features"].get_dimnames(0))
    else:
        table = assay["meta.features"].to_table(parts[0].genes)
    return table[table.index.isin(np.concatenate([part.genes for part in parts]))]


def _join_parts(parts: list[_NamedMatrix], cells: pd.Index, genes: pd.Index) -> sp.csr_matrix:
    """Assemble one matrix [cells, genes]. Each cell comes from the first part that has it, and absent values are 0."""
    if parts[0].cells.equals(cells):
        return _align_genes(parts[0], genes)
    empty_row = sp.csr_matrix((1, len(genes)), dtype=np.float32)
    stacked = sp.vstack([*(_align_genes(part, genes) for part in parts), empty_row], format="csr")
    row_by_cell = pd.Series(range(stacked.shape[0] - 1), np.concatenate([part.cells for part in parts]))
    rows = row_by_cell[~row_by_cell.index.duplicated()].reindex(cells, fill_value=stacked.shape[0] - 1).to_numpy()
    return stacked[rows]


def _align_genes(part: _NamedMatrix, genes: pd.Index) -> sp.csr_matrix:
    """Return the values of `part` as [its cells, genes]."""
    if part.genes.equals(genes):
        return part.values
    gene_indices = genes.get_indexer(part.genes)
    kept = np.flatnonzero(gene_indices >= 0)
    ones = np.ones(len(kept), np.float32)
    selection = sp.csr_matrix((ones, (kept, gene_indices[kept])), (len(part.genes), len(genes)))
    return (part.values @ selection).sorted_indices()
