from collections.abc import Sequence

import numpy as np
from anndata import AnnData

from pseudodiff._inference.context import select_context_set
from pseudodiff._inference.count_sample import check_minimum_count
from pseudodiff._inference.cycle import fit_cycle_model, infer_all_phases
from pseudodiff._input.cell_cycle import check_marker_counts, find_marker_peak_phases
from pseudodiff._input.conditioning import parse_conditioning, parse_mask
from pseudodiff._input.counts import CountReader
from pseudodiff._input.layers import LayerChoice, resolve_layers
from pseudodiff._input.lookup import MaskSpec, get_gene_indices
from pseudodiff._options import RandomSource, resolve_seed
from pseudodiff._results.cycle import check_cycle_target, write_cycle_result
from pseudodiff._results.target import copy_to_memory

MAX_FIT_CELLS = 3000
MIN_SELECTED_GENES = 3


def circular_pseudotime(
    adata: AnnData,
    genes: str | Sequence[str] | None = None,
    *,
    batch_key: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    mask_obs: MaskSpec | None = None,
    key_added: str = "circular_pseudotime",
    rng: RandomSource = 0,
    copy: bool = False,
) -> AnnData | None:
    """Infer each cell's phase on a closed loop, such as the cell cycle, with its posterior variance.

    It needs neither preprocessing nor a run of :func:`~pseudodiff.tl.pseudotime`, and logs a warning if the cells form
    no cycle.

    Parameters
    ----------
    adata
        Counts, reads or normalized values, log-transformed or not. Keep all genes: they determine the size factors.
    genes
        `None` for a loop in all genes, or a list of genes; the origin and the direction are then arbitrary.
        `"cell_cycle"` uses human or mouse markers: the phase starts at cell division, and runs through G1, S and G2/M.
    batch_key
        A column of `obs` with each cell's batch.
    layer
        The layer to read, `"X"` or `"raw.X"`. The default is the spliced counts or the expression that
        :func:`~pseudodiff.tl.pseudotime` would read.
    gene_symbols
        The column of `var` with gene symbols, if it is not detected.
    mask_obs
        The cells to use: a boolean mask, or the name of one in `obs`.
    key_added
        The name of the result, which replaces `circular_pseudotime` in the slots below.
    rng
        A seed, a NumPy generator, or `None` for a random seed.
    copy
        Return a copy instead of writing to `adata`.

    Returns
    -------
    `None`, or the copy.

    `obs["circular_pseudotime_mean"]`
        The circular mean of the phase posterior, in [0, 1). NaN for cells that `mask_obs` excluded.
    `obs["circular_pseudotime_var"]`
        The posterior mean squared circular distance from that mean. It is 1/12 for a uniform posterior.
    `uns["circular_pseudotime"]`
        `cycle_support` (from 0 to 1; below 0.5 there is no evidence of a cycle), `genes` (those that were used),
        `params` and `version`.

    Raises
    ------
    InputError
        If the data or an option is invalid. `adata` is then unchanged.
    """
    layer_choice = LayerChoice(resolve_layers(adata, layer=layer).spliced)
    check_cycle_target(adata, key_added, copy=copy)
    seed = resolve_seed(rng)
    cell_mask = parse_mask(adata, "obs", mask_obs)
    conditioning = parse_conditioning(adata, cell_mask, batch_key=batch_key)
    is_requested, peak_phase = _resolve_genes(adata, genes, gene_symbols)

    reader = CountReader(adata, layer_choice)
    context = select_context_set(
        reader, conditioning, cell_mask=cell_mask, is_required_gene=is_requested, seed=seed, max_cells=MAX_FIT_CELLS
    )
    gene_indices = context.input_transform.gene_indices
    is_selected = None
    if is_requested is not None:
        is_selected = is_requested[gene_indices]
        gene_indices = gene_indices[is_selected]
    if peak_phase is not None:
        peak_phase = peak_phase[gene_indices]
        check_marker_counts(peak_phase)
    check_minimum_count(len(gene_indices), MIN_SELECTED_GENES, "expressed genes in `genes`")
    model = fit_cycle_model(context, is_selected, peak_phase, seed)
    mean, variance = infer_all_phases(model, context, reader, cell_mask)

    params = {
        **layer_choice.to_params(),
        "cell_cycle": peak_phase is not None,
        "n_unmeasured_genes": context.n_unmeasured_genes,
        "rng": seed,
    }
    if batch_key is not None:
        params["batch_key"] = batch_key
    gene_names = adata.var_names[gene_indices].to_numpy(object)
    summary = {"cycle_support": model.support, "genes": gene_names, "params": params}
    target = copy_to_memory(adata) if copy else adata
    write_cycle_result(target, key_added, mean, variance, summary)
    return target if copy else None


def _resolve_genes(
    adata: AnnData, genes: str | Sequence[str] | None, gene_symbols: str | None
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the mask [genes] of `genes` unless it is None, and for the cell cycle the peak phases [genes]."""
    if genes is None:
        return None, None
    if isinstance(genes, str) and genes == "cell_cycle":
        peak_phase = find_marker_peak_phases(adata, gene_symbols)
        return np.isfinite(peak_phase), peak_phase
    return np.isin(np.arange(adata.n_vars), get_gene_indices(adata, genes, gene_symbols)), None
