"""Give each gene the same name in all samples, so that they can be joined on `var_names`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from pseudodiff._input.identifiers import NO_MATCH, match_identifiers
from pseudodiff._input.lookup import read_gene_identifiers

logger = logging.getLogger("pseudodiff")


@contextmanager
def unify_gene_names(samples: Mapping[str, AnnData]) -> Iterator[None]:
    """Rename the genes of `samples` and their `raw` to unique, common names, and restore the names on exit.

    The names come from the first sample that has both IDs and symbols, or else from the first sample.
    """
    reference_name = max(samples, key=lambda name: _has_ids_and_symbols(samples[name]))
    reference = samples[reference_name]
    renamings: list[tuple[Any, pd.Index, pd.Index]] = []  # AnnData or Raw, original names, common names
    for name, adata in samples.items():
        common_names = _translate_names(adata, reference)
        renamings.append((adata, adata.var_names, common_names))
        _log_renamed_genes(make_index_unique(adata.var_names), common_names, name, reference_name)
        if adata.raw is not None and reference.raw is not None:
            renamings.append((adata.raw, adata.raw.var_names, _translate_names(adata.raw, reference.raw)))
    for target, _, common_names in renamings:
        _set_var_names(target, common_names)
    try:
        yield
    finally:  # `ingest` matches each sample with its reference by the sample's own identifiers
        for target, original_names, _ in renamings:
            _set_var_names(target, original_names)


def _has_ids_and_symbols(adata: AnnData) -> bool:
    identifiers = read_gene_identifiers(adata)
    # A feature table with one column gives an ID column that equals `var_names`.
    has_distinct_ids = any((ids != identifiers.var_names[ids.index]).any() for ids in identifiers.id_columns)
    return has_distinct_ids or identifiers.find_symbols() is not None


def _translate_names(sample: Any, reference: Any) -> pd.Index:
    """Return unique names [genes of `sample`]: that of the matching gene in `reference`, or else the gene's own.

    The arguments are either AnnData objects or their `raw` attributes.
    """
    own_names = make_index_unique(sample.var_names)
    if sample.var.equals(reference.var):
        return own_names
    reference_names = make_index_unique(reference.var_names)
    # Letter case distinguishes species (Actb, ACTB), and genes in Drosophila (dl, Dl).
    sample_indices = match_identifiers(
        read_gene_identifiers(reference), read_gene_identifiers(sample), reference.n_vars, ignore_case=False
    )
    is_matched = sample_indices != NO_MATCH
    matched_names = pd.Series(reference_names[is_matched], sample_indices[is_matched])
    unmatched_names = pd.Series(own_names).drop(matched_names.index)
    names = pd.concat([matched_names, unmatched_names])  # in this order, a matched gene keeps its name in a collision
    unique_names = make_index_unique(pd.Index(names.to_numpy(), name=reference_names.name))
    return unique_names[np.argsort(names.index)]


def _set_var_names(target: Any, names: pd.Index) -> None:
    if isinstance(target, AnnData):
        target.var_names = names
    else:  # Raw has no setter
        target.var.index = names


def _log_renamed_genes(own_names: pd.Index, common_names: pd.Index, sample_name: str, reference_name: str) -> None:
    renamed_indices = np.flatnonzero(own_names != common_names)
    if len(renamed_indices):
        logger.warning(
            "Renamed %d genes of %s to their names in %s, such as %r to %r.",
            len(renamed_indices),
            sample_name,
            reference_name,
            own_names[renamed_indices[0]],
            common_names[renamed_indices[0]],
        )
