from collections.abc import Sequence

from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._inference.mapping.genes import match_reference_genes
from pseudodiff._inference.mapping.transfer import map_cells
from pseudodiff._input.counts import CountReader
from pseudodiff._input.layers import resolve_layers
from pseudodiff._options import check_n_samples
from pseudodiff._results.mapping import read_reference, write_mapping
from pseudodiff._results.target import check_target, copy_to_memory


def ingest(
    adata: AnnData,
    adata_ref: AnnData,
    *,
    layer: str | None = None,
    spliced: str | Sequence[str] | None = None,
    unspliced: str | Sequence[str] | None = None,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
    copy: bool = False,
) -> AnnData | None:
    """Map query cells onto the pseudotime scale of a reference run, which is left unchanged.

    Genes are matched by ID or symbol, in any order and letter case. The query may lack genes or unspliced counts,
    differ in unit or sequencing depth, and cover a single stage of the trajectory. Map each batch with a separate call.

    Parameters
    ----------
    adata
        The query: one or more cells, in any form that :func:`~pseudodiff.tl.pseudotime` accepts.
    adata_ref
        The reference: the result of :func:`~pseudodiff.tl.pseudotime`, or a subset of it. Its counts are not needed.
    layer, spliced, unspliced
        The matrices of `adata`, as in :func:`~pseudodiff.tl.pseudotime`.
    gene_symbols
        A column of `var` with gene symbols, in either object or both. By default the common names are recognized.
    key
        The `key_added` of the reference's run, and of the slots written here.
    copy
        Return a copy instead of writing to `adata`.

    Returns
    -------
    `None`, or the copy. Writes the slots of :func:`~pseudodiff.tl.pseudotime`, with the reference's diagnostics, and
    each cell's fate probabilities and branch if the reference has a tree. Posterior sample `i` extends the reference's
    sample `i`, so every later tool treats `anndata.concat([adata_ref, adata], uns_merge="first")` as one run.

    `obs["pseudotime_novelty"]`
        The novelty score, from 0 to 1. Above 0.5 the reference has no similar cell: the query cell gets a high
        variance and no fate probabilities. It is 1 for every cell if the query's mean expression does not resemble
        the reference's, as in another tissue.

    Raises
    ------
    InputError
        If too few genes are shared, or the reference was written by version 0.1. `adata` is then unchanged.
    """
    choice = resolve_layers(adata, spliced, unspliced, layer)
    reference = read_reference(adata_ref, key)
    if adata is adata_ref and not copy:
        raise InputError("Mapping `adata_ref` onto itself would overwrite its pseudotime. Pass `copy=True`.")
    check_target(adata, key, copy=copy)
    check_n_samples(len(reference.summary["leading"]), adata.n_obs)

    query_indices = match_reference_genes(adata, adata_ref, reference.model_genes, gene_symbols)
    reader = CountReader(adata, choice)
    mapping = map_cells(reader, query_indices, reference.summary, reference.landmark_annotations)
    target = copy_to_memory(adata) if copy else adata
    write_mapping(target, reference, mapping)
    return target if copy else None
