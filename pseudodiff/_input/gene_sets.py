"""Parse the user's gene sets, and match them to the genes of an AnnData object."""

import logging
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import match_genes, to_list

# Gene lists or gene-to-weight mappings by name, a table of source, target and optional weight, a file of either, or
# the table of `tl.gene_modules`.
type GeneSetSpec = Mapping[str, Iterable[str] | Mapping[str, float]] | pd.DataFrame | str | PathLike[str]

_TABLE_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FILE_SUFFIXES = (".gmt", *_TABLE_SEPARATORS)

logger = logging.getLogger("pseudodiff")


class GeneSets(NamedTuple):
    names: pd.Index  # [sets]
    weights: sp.csc_matrix  # [genes, sets]


def format_module_name(module: object) -> str:
    return f"Module {module}"


def is_gene_set_spec(genes: object) -> bool:
    """Whether `genes` specifies gene sets, and not gene names."""
    is_file_name = isinstance(genes, str) and Path(genes).suffix.lower() in _FILE_SUFFIXES
    return is_file_name or isinstance(genes, Mapping | pd.DataFrame | PathLike)


def parse_gene_sets(gene_sets: GeneSetSpec) -> pd.DataFrame:
    """Return a validated table with the columns "source" (the set), "target" (the gene) and "weight"."""
    if isinstance(gene_sets, str | PathLike):
        gene_sets = _read_gene_sets(Path(gene_sets).expanduser())
    if isinstance(gene_sets, Mapping):
        rows = [(name, *member) for name, genes in gene_sets.items() for member in _list_weighted_genes(genes)]
        gene_sets = pd.DataFrame(rows, columns=["source", "target", "weight"])
    if isinstance(gene_sets, pd.DataFrame) and "module" in gene_sets and "source" not in gene_sets:
        gene_sets = pd.DataFrame({"source": gene_sets["module"].map(format_module_name), "target": gene_sets.index})
    if not isinstance(gene_sets, pd.DataFrame):
        raise _build_error(f"must be a dict of gene lists, a table or a file path; got {type(gene_sets).__name__}.")
    if not {"source", "target"} <= set(gene_sets.columns):
        raise _build_error(f"must have the columns 'source' and 'target'; got {list(gene_sets.columns)[:6]}.")
    table = gene_sets.dropna(subset=["source", "target"])
    if table.empty:
        raise _build_error("contains no genes.")
    weights = pd.to_numeric(table["weight"], errors="coerce").astype(float) if "weight" in table else 1.0
    if not np.isfinite(weights).all():
        raise _build_error(f"must have finite weights; got {table['weight'][~np.isfinite(weights)].iloc[0]!r}.")
    return table[["source", "target"]].astype(str).assign(weight=weights)


def match_gene_sets(
    adata: AnnData, table: pd.DataFrame, is_usable: np.ndarray, gene_symbols: str | None = None, min_genes: int = 1
) -> GeneSets:
    """Match the `table` of `parse_gene_sets` to the genes in the mask `is_usable` [genes].

    Sets with fewer than `min_genes` such genes are dropped.
    """
    set_index, set_names = pd.factorize(table["source"])
    target_index, targets = pd.factorize(table["target"])
    gene_index = match_genes(adata, list(targets), gene_symbols)[target_index]
    entries = table.assign(set_index=set_index, gene_index=gene_index)
    is_matched = np.append(is_usable, False)[entries["gene_index"]]  # an absent gene has the index -1
    entries = entries[is_matched & (entries["weight"] != 0)].drop_duplicates(["set_index", "gene_index"])
    coordinates = (entries["gene_index"], entries["set_index"])
    weights = sp.csc_matrix((entries["weight"], coordinates), (adata.n_vars, len(set_names)))
    is_retained = weights.getnnz(axis=0) >= min_genes
    if not is_retained.any():
        raise _build_error(
            f"has no set with at least {min_genes} expressed genes in `adata`. It has names such as "
            f"{list(targets[:3])}, and `adata` has {list(adata.var_names[:3])}."
        )
    if not is_retained.all():
        logger.info("Omitted %d gene sets with fewer than %d expressed genes.", (~is_retained).sum(), min_genes)
    return GeneSets(set_names[is_retained], weights[:, is_retained])


def _list_weighted_genes(genes: Iterable[str] | Mapping[str, float]) -> list[tuple[str, float]]:
    return list(genes.items()) if isinstance(genes, Mapping) else [(gene, 1.0) for gene in to_list(genes)]


def _read_gene_sets(path: Path) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if suffix not in _FILE_SUFFIXES:
        raise _build_error(f"must be a .gmt, .csv or .tsv file; got {path}.")
    try:
        if suffix != ".gmt":
            return pd.read_csv(path, sep=_TABLE_SEPARATORS[suffix], dtype=str, keep_default_na=False)
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise _build_error(f"cannot be read from {path}: {error}") from error
    # The fields of a GMT line are the name, a description and the genes.
    records = [line.split("\t") for line in lines]
    rows = [(fields[0], gene.strip()) for fields in records for gene in fields[2:] if gene.strip()]
    return pd.DataFrame(rows, columns=["source", "target"])


def _build_error(predicate: str) -> InputError:
    return InputError(f"`gene_sets` {predicate}", parameters=["gene_sets"])
