import logging
from collections.abc import Sequence
from os import PathLike
from typing import Any

from anndata import AnnData

from pseudodiff._devices import resolve_device
from pseudodiff._inference.context import check_direction_identifiable, select_context_set
from pseudodiff._inference.cycle import compute_context_cycle_support
from pseudodiff._inference.readout import sample_all_cells
from pseudodiff._input.conditioning import parse_conditioning, parse_mask
from pseudodiff._input.counts import CountReader
from pseudodiff._input.layers import resolve_layers
from pseudodiff._input.lookup import CellSpec, MaskSpec, get_obs_column
from pseudodiff._input.proliferation import find_cell_cycle_genes
from pseudodiff._models.joint.reference_model import build_reference_model, serialize_reference_model
from pseudodiff._models.joint.sampling import infer_posterior
from pseudodiff._models.model import Model, load_model
from pseudodiff._options import RandomSource, check_n_samples, resolve_seed
from pseudodiff._results.conditions import serialize_condition_factors
from pseudodiff._results.pseudotime import write_result
from pseudodiff._results.target import check_target, copy_to_memory

logger = logging.getLogger("pseudodiff")


def pseudotime(
    adata: AnnData,
    *,
    root: CellSpec | None = None,
    terminal: CellSpec | None = None,
    time_key: str | None = None,
    batch_key: str | None = None,
    condition_key: str | None = None,
    use_rep: str | None = None,
    layer: str | None = None,
    spliced: str | Sequence[str] | None = None,
    unspliced: str | Sequence[str] | None = None,
    mask_obs: MaskSpec | None = None,
    mask_var: MaskSpec | None = None,
    gene_symbols: str | None = None,
    n_samples: int = 100,
    model: Model | str | PathLike[str] | None = None,
    device: str | None = None,
    key_added: str = "pseudotime",
    rng: RandomSource = 0,
    copy: bool = False,
) -> AnnData | None:
    """Infer each cell's pseudotime posterior from spliced and unspliced counts, or from expression alone.

    Unspliced counts determine the direction of pseudotime, so they need no root. Expression alone needs prior
    information: pass `root`, `terminal` or `time_key`. Neither input needs preprocessing.

    In each posterior sample, pseudotime runs from 0 for the earliest cell to 1 for the latest. Separate runs are not
    comparable, so run all conditions together.

    Parameters
    ----------
    adata
        Counts, reads or normalized values, log-transformed or not; in memory, backed or as Dask arrays.
    root
        Cells known to be early: names, a boolean mask, or `{"clusters": "Ductal"}` with one label or several.
    terminal
        Cells known to be at the end of a lineage, specified like `root`.
    time_key
        A column of `obs` with collection time points: numbers, ordered categories or labels such as "day 2". It may
        have missing values. It is a soft constraint, because the cells of one time point differ in pseudotime.
    batch_key
        A column of `obs` with each cell's batch.
    condition_key
        A column of `obs` with each cell's condition, such as a treatment or a genotype. The expression shift of each
        condition is removed from the ordering, and missing or enriched stages are preserved. Root cells of one
        condition apply to all. Cells without a label are a shared control, and are not corrected.
    use_rep
        An embedding in `obsm`, such as Harmony's or scVI's, to use instead of principal components.
    layer
        Use this layer's expression alone; `"X"` and `"raw.X"` name those matrices. Without unspliced counts the
        default is `layers["counts"]`, else `X`, or `raw.X` if `X` is scaled.
    spliced
        The layer of spliced counts, `"X"`, or several layers to sum. By default the common names are recognized.
    unspliced
        The same for unspliced counts.
    mask_obs
        The cells to use: a boolean mask, or the name of one in `obs`.
    mask_var
        The genes to use: a boolean mask, or the name of one in `var`.
    gene_symbols
        The column of `var` with the symbols that identify cell cycle genes. By default common names are detected.
    n_samples
        The number of posterior samples, from 2 to 10,000.
    model
        A :class:`~pseudodiff.Model`, the path of a checkpoint, or the name of a pretrained model.
    device
        `"cpu"`, `"cuda"` or `"cuda:1"`. The default is the CPU.
    key_added
        The name of the run, which replaces `pseudotime` in the slots below.
    rng
        A seed, a NumPy generator, or `None` for a random seed.
    copy
        Return a copy instead of writing to `adata`.

    Returns
    -------
    `None`, or the copy. An earlier run under the same key is replaced, and the results derived from it are deleted.

    `obsm["pseudotime_samples"]`
        Cells x samples; each column is one joint posterior sample for the whole data set.
    `obs["pseudotime_mean"]`
        The mean of the samples in the dominant mode, whose root agrees with the reported ordering. NaN only for cells
        that `mask_obs` excluded.
    `obs["pseudotime_var"]`
        The mean squared deviation from that mean: of the dominant mode if the direction confidence is at least 0.9,
        else of all samples.
    `obs["pseudotime_start"]`
        The probability that the root state is among cells like this one.
    `obs["pseudotime_root_cells"]`
        The mask of `root`, if it is given. :func:`~pseudodiff.tl.lineages` starts its trees at these cells.
    `obs["pseudotime_empty"]`
        Whether the cell has almost no counts, so that its posterior is the prior. Later tools exclude these cells.
    `obs["pseudotime_run"]`
        The run's identifier, which distinguishes its cells from those of other runs after a concatenation.
    `obs["pseudotime_landmark"]`
        The index of the nearest landmark, through which :func:`~pseudodiff.tl.ingest` transfers fate probabilities.
    `uns["pseudotime"]`
        `direction_confidence` (the probability that the reported root is correct), `leading` (the mask of the samples
        in the dominant mode), `trajectory_support` (the probability that there is a trajectory), `loop_support` (the
        probability that the cells form a closed loop), `evidence` (log odds for the direction from `splicing`, `shape`,
        `proliferation` and `hints`, the prior information), `params` (including the layers that were used), `atlas`
        (the reference model for mapping), `run`, `model_name`, `model_hash` and `version`.

    Raises
    ------
    InputError
        If the data or an option is invalid. `adata` is then unchanged.
    """
    requested_layers = resolve_layers(adata, spliced, unspliced, layer)
    check_target(adata, key_added, copy=copy)
    n_samples = check_n_samples(n_samples, adata.n_obs)
    device = resolve_device(device)
    seed = resolve_seed(rng)
    cell_mask = parse_mask(adata, "obs", mask_obs)
    gene_mask = parse_mask(adata, "var", mask_var)
    annotation_keys = {"time_key": time_key, "batch_key": batch_key, "condition_key": condition_key, "use_rep": use_rep}
    conditioning = parse_conditioning(adata, cell_mask, root=root, terminal=terminal, **annotation_keys)
    # Checked before any counts are read, and again below, because the unspliced layer may be all zero.
    check_direction_identifiable(adata, conditioning, requested=requested_layers, available=requested_layers)
    joint_model = load_model(model)

    # The model is conditioned on a context set of a few thousand cells, and then applied to all cells in blocks.
    reader = CountReader(adata, requested_layers)
    context = select_context_set(
        reader,
        conditioning,
        cell_mask=cell_mask,
        gene_mask=gene_mask,
        is_cell_cycle_gene=find_cell_cycle_genes(adata, gene_symbols),
        seed=seed,
    )
    used_layers = context.input_transform.choice
    check_direction_identifiable(adata, conditioning, requested=requested_layers, available=used_layers)
    if not used_layers.has_unspliced:
        logger.info("Inferring pseudotime from expression alone, from %s.", " + ".join(map(repr, used_layers.spliced)))
    posterior = infer_posterior(joint_model.network, context.cells, n_samples=n_samples, seed=seed, device=device)
    samples, root_probability, landmark_index = sample_all_cells(posterior, context, reader, cell_mask)

    # The keys of `params` and `summary` are part of the stored format.
    gene_names = adata.var_names[context.input_transform.gene_indices].to_numpy(object)
    params = {
        **used_layers.to_params(),
        **{parameter: name for parameter, name in annotation_keys.items() if name is not None},
        "n_root_cells": 0 if conditioning.root is None else int(conditioning.root.sum()),
        "n_terminal_cells": 0 if conditioning.terminal is None else int(conditioning.terminal.sum()),
        "n_cells": int(cell_mask.sum()),
        "n_genes": len(gene_names),
        "n_unmeasured_genes": context.n_unmeasured_genes,
        "n_samples": n_samples,
        "rng": seed,
    }
    reference_model = build_reference_model(posterior, context.cells)
    summary: dict[str, Any] = {
        "leading": posterior.diagnostics.is_dominant_mode,
        "direction_confidence": posterior.diagnostics.direction_confidence,
        "trajectory_support": posterior.diagnostics.trajectory_support,
        "loop_support": compute_context_cycle_support(posterior.cell_embedder, context),
        "evidence": posterior.diagnostics.evidence,
        "params": params,
        "model_name": joint_model.name,
        "model_hash": joint_model.sha256,
        "atlas": serialize_reference_model(reference_model) | {"genes": gene_names},
    }
    factors = posterior.cell_embedder.condition_factors
    if condition_key is not None and factors is not None and context.cells.condition is not None:
        labels = get_obs_column(adata, condition_key).iloc[context.rows]
        arrays = (tensor.cpu().numpy() for tensor in (context.cells.condition, factors.factors, factors.is_matched))
        summary["atlas"]["conditions"] = serialize_condition_factors(labels, *arrays)
    target = copy_to_memory(adata) if copy else adata
    is_root = None if conditioning.root is None else conditioning.root.numpy()
    write_result(target, key_added, samples, summary, start=root_probability, landmark=landmark_index, is_root=is_root)
    return target if copy else None
