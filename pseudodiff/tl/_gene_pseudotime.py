from collections.abc import Sequence
from copy import deepcopy
from os import PathLike

import numpy as np
from anndata import AnnData

from pseudodiff._devices import resolve_device
from pseudodiff._errors import InputError
from pseudodiff._expression.portraits import read_phase_portraits
from pseudodiff._input.conditioning import parse_mask
from pseudodiff._input.layers import resolve_layers
from pseudodiff._input.lookup import MaskSpec, get_gene_indices
from pseudodiff._models.gene.sampling import sample_gene
from pseudodiff._models.model import Model, load_model
from pseudodiff._options import RandomSource, check_n_samples, resolve_seed
from pseudodiff._progress import create_progress_bar
from pseudodiff._results.empty_cells import exclude_empty_cells
from pseudodiff._results.gene_pseudotime import write_gene_result
from pseudodiff._results.target import check_target, copy_to_memory

_MAX_CHUNK_VALUES = 30_000_000  # genes x cells x samples held in memory before they are summarized


def gene_pseudotime(
    adata: AnnData,
    genes: str | Sequence[str],
    *,
    gene_symbols: str | None = None,
    spliced: str | Sequence[str] | None = None,
    unspliced: str | Sequence[str] | None = None,
    mask_obs: MaskSpec | None = None,
    n_samples: int = 100,
    model: Model | str | PathLike[str] | None = None,
    device: str | None = None,
    key_added: str = "pseudotime",
    rng: RandomSource = 0,
    copy: bool = False,
) -> AnnData | None:
    """Sample the pseudotime posterior separately from each gene's phase portrait, as in the paper.

    Use it to find ambiguous regions of a phase portrait, and genes that disagree with the joint pseudotime. A single
    gene is far less informative than all genes together, so order cells with :func:`~pseudodiff.tl.pseudotime`.

    Parameters
    ----------
    adata
        Annotated data matrix with at least 30 cells. The layers `Ms` and `Mu` are used if they exist. Otherwise the
        counts are averaged over the stored neighbor graph, or over a temporary one.
    genes
        One or more gene names, IDs or symbols. The result for a gene does not depend on the other genes.
    gene_symbols
        The column of `var` with the symbols that select genes. By default common names are detected.
    spliced, unspliced, mask_obs, n_samples, device, key_added, rng, copy
        As in :func:`~pseudodiff.tl.pseudotime`. Masked cells still contribute to precomputed `Ms` and `Mu`.
    model
        A :class:`~pseudodiff.Model` of kind `"gene"`, the path of a checkpoint, or the name of a pretrained model.

    Returns
    -------
    `None`, or the modified copy if `copy=True`. Results of previous calls are kept for the genes that are not in
    `genes`. Read the result with :func:`~pseudodiff.get.gene_pseudotime`.

    `obsm["pseudotime_gene_mean"]`, `obsm["pseudotime_gene_var"]`
        Cells x genes: the mean and variance of the posterior samples, each of which ranges from 0 to 1. NaN for
        masked and empty cells.
    `obsm["pseudotime_gene_samples"]`
        The first four posterior samples of each gene, in consecutive columns.
    `uns["pseudotime_genes"]`
        `names` (the genes, in column order), `direction_confidence`, `runs` (the parameters and model of each gene)
        and `version`. The direction confidence is the probability that both a posterior sample and a fit to other
        cells have the same direction as the gene's mean pseudotime. Below 0.9, a different seed may reverse it.

    Raises
    ------
    InputError
        If there are no unspliced counts, a gene is unknown or constant in a layer, or the data or an argument is
        invalid. `adata` is then unchanged.
    """
    layer_choice = resolve_layers(adata, spliced, unspliced)
    if not layer_choice.has_unspliced:
        raise InputError(
            "Gene pseudotime requires unspliced counts, and there are none. Select their layer with `unspliced`, "
            "or plot genes along the joint pseudotime with `pseudodiff.pl.gene_trends`.",
            parameters=["unspliced"],
        )
    check_target(adata, key_added, copy=copy, tool="gene_pseudotime")
    n_samples = check_n_samples(n_samples, adata.n_obs)
    device = resolve_device(device)
    seed = resolve_seed(rng)
    gene_indices = np.array(list(dict.fromkeys(get_gene_indices(adata, genes, gene_symbols))))
    cell_mask = parse_mask(adata, "obs", mask_obs)
    if "Ms" not in adata.layers:  # precomputed moments impute values for empty cells
        cell_mask = exclude_empty_cells(adata, layer_choice, cell_mask)
    gene_model = load_model(model, "gene")
    network = gene_model.network if device == "cpu" else deepcopy(gene_model.network).to(device)
    portraits = read_phase_portraits(adata, gene_indices, layer_choice, cell_mask)

    params = {**layer_choice.to_params(), "n_cells": int(cell_mask.sum()), "n_samples": n_samples, "rng": seed}
    target = copy_to_memory(adata) if copy else adata
    chunk_size = max(_MAX_CHUNK_VALUES // (adata.n_obs * n_samples), 1)
    with create_progress_bar(total=len(gene_indices), desc="Gene pseudotime", unit="gene") as progress_bar:
        for start in range(0, len(gene_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            gene_names = list(adata.var_names[gene_indices[chunk]])
            samples = np.full((len(gene_names), adata.n_obs, n_samples), np.nan, np.float32)
            confidences = []
            for gene_samples, portrait in zip(samples, portraits[chunk], strict=True):
                gene_samples[cell_mask], confidence = sample_gene(network, portrait, n_samples=n_samples, seed=seed)
                confidences.append(confidence)
                progress_bar.update()
            write_gene_result(
                target,
                key_added,
                gene_names,
                samples,
                confidence=confidences,
                params=params,
                model_name=gene_model.name,
                model_hash=gene_model.sha256,
            )
    return target if copy else None
