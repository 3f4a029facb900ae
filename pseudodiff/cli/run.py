"""`pseudodiff run`."""

from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import zarr
from anndata import AnnData
from tqdm import tqdm

from pseudodiff._errors import InputError
from pseudodiff._files import write_outputs
from pseudodiff._input.conditioning import parse_mask
from pseudodiff._input.gene_sets import parse_gene_sets
from pseudodiff._input.layers import LayerChoice
from pseudodiff._input.lookup import resolve_cell_mask
from pseudodiff._io.concatenation import concatenate_samples
from pseudodiff._io.readers.formats import read_input
from pseudodiff._io.readers.samples import read_samples
from pseudodiff._report.tables import ReportDesign, ReportTables, suppress_duplicate_logs
from pseudodiff._results.mapping import read_reference
from pseudodiff._results.pseudotime import TRAJECTORY_SUPPORT_THRESHOLD, read_result
from pseudodiff._results.selection import get_group_labels
from pseudodiff.cli.mapping import map_samples
from pseudodiff.cli.outputs import create_tables_directory, prepare_outputs
from pseudodiff.tl import lineages, pseudotime
from pseudodiff.tl._lineage_constraints import get_group_names, parse_constraints

SCHEDULER_TIMEOUT_SECONDS = 10
# The faster codec pipeline, which anndata's eager reader also uses.
ZARR_CONFIG = {"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"}
LAYER_OPTIONS = ("layer", "spliced", "unspliced")
OUTPUT_OPTIONS = ("output", "csv", "figure", "report", "tables")
TREE_OPTIONS = ("edges", "forbidden_edges", "terminal_states")
MODEL_OPTIONS = ("time_key", "batch_key", "use_rep", "mask_obs", "mask_var", "n_samples", "model", "device")


def main(arguments: Namespace) -> None:
    """Read the inputs, infer their pseudotime, run the analyses that the outputs need, and write the outputs."""
    gene_sets = None if arguments.gene_sets is None else parse_gene_sets(arguments.gene_sets)
    design = ReportDesign(arguments.groupby, arguments.condition, arguments.control, arguments.sample_key, gene_sets)
    _check_options(arguments)
    progress_bar = tqdm(desc="Reading", total=4, bar_format="{desc} ({n}/{total} done)", leave=False, disable=None)
    with (
        progress_bar,
        create_tables_directory(arguments.tables),
        suppress_duplicate_logs(),
        zarr.config.set(ZARR_CONFIG),
    ):
        outputs = prepare_outputs(arguments)
        reference = _load_reference(arguments)
        samples = read_samples(arguments.inputs, distributed=arguments.scheduler is not None)
        adata = concatenate_samples(samples)
        query_samples = [] if reference is None else list(samples.values())
        del samples  # frees their counts, which `adata` has copied
        selected_cells = np.flatnonzero(parse_mask(adata, "obs", arguments.mask_obs))
        design.validate(adata, selected_cells)
        _check_tree_options(adata, selected_cells, arguments)

        _start_step(progress_bar, "Inferring")
        with _create_dask_client(arguments.scheduler):
            if reference is None:
                _infer_pseudotime(adata, arguments)
            else:
                layer_options = _get_specified_options(arguments, LAYER_OPTIONS)
                map_samples(query_samples, adata, reference, arguments.key_added, **layer_options)

        _start_step(progress_bar, "Analyzing")
        if _should_infer_lineages(adata, arguments):
            lineages(
                adata, arguments.groupby, key=arguments.key_added, **_get_specified_options(arguments, TREE_OPTIONS)
            )
        tables = ReportTables(adata, arguments.key_added, design)
        # All analyses finish before writing starts, because writing defers SIGINT.
        writers = {path: create_writer(tables) for path, create_writer in outputs.items()}

        _start_step(progress_bar, "Writing")
        write_outputs(writers, force=arguments.force)
    print(_format_summary(tables), _format_output_paths(arguments))


def _check_options(arguments: Namespace) -> None:
    """Raise `InputError` for an invalid combination of options."""
    if not _get_specified_options(arguments, OUTPUT_OPTIONS):
        raise InputError("No output is specified. Pass -o, --csv, --figure, --tables or --report.")
    if arguments.condition is not None and not (arguments.tables or arguments.report):
        raise InputError("--condition needs an output for its contrasts. Pass --tables or --report.")
    if arguments.gene_sets is not None and not (arguments.tables or arguments.report):
        raise InputError("--gene-sets needs an output for its trends. Pass --tables or --report.")
    if arguments.reference is not None:
        for name in _get_specified_options(arguments, ("root", "terminal", *TREE_OPTIONS, *MODEL_OPTIONS)):
            raise InputError(
                f"`{name}` cannot be combined with --reference, whose stored run determines the pseudotime.",
                parameters=[name],
            )


def _check_tree_options(adata: AnnData, cell_indices: np.ndarray, arguments: Namespace) -> None:
    """Validate `TREE_OPTIONS` before the pseudotime is inferred."""
    groups = None if arguments.groupby is None else get_group_labels(adata, arguments.groupby, cell_indices)
    names = get_group_names(groups, arguments.groupby)
    parse_constraints(names, np.zeros(len(names), bool), **_get_specified_options(arguments, TREE_OPTIONS))


def _get_specified_options(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the values of those options in `names` that are not `None`."""
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def _load_reference(arguments: Namespace) -> AnnData | None:
    if arguments.reference is None:
        return None
    reference = read_input(arguments.reference)
    read_reference(reference, arguments.key_added)  # validates the reference before the inputs are read
    return reference


def _infer_pseudotime(adata: AnnData, arguments: Namespace) -> None:
    options = _get_specified_options(arguments, (*LAYER_OPTIONS, *MODEL_OPTIONS))
    root = _parse_cell_selections(adata, arguments.root)
    terminal = _parse_cell_selections(adata, arguments.terminal)
    options["condition_key"] = arguments.condition
    pseudotime(adata, root=root, terminal=terminal, rng=arguments.seed, key_added=arguments.key_added, **options)


def _parse_cell_selections(adata: AnnData, selections: list[str] | None) -> np.ndarray | None:
    """Return the union of `selections` as a [cells] boolean mask. Each is `COLUMN=LABEL` or a cell name."""
    if selections is None:
        return None
    masks = []
    for selection in selections:
        column, separator, label = selection.partition("=")
        is_label_selection = separator and selection not in adata.obs_names
        masks.append(resolve_cell_mask(adata, {column: label} if is_label_selection else selection))
    return np.any(masks, axis=0)


def _should_infer_lineages(adata: AnnData, arguments: Namespace) -> bool:
    """Return whether an option needs a lineage tree, and the cells are neither mapped nor without a trajectory."""
    needs_tree = arguments.groupby or arguments.tables or arguments.report
    if not needs_tree or arguments.reference is not None:
        return False
    result = read_result(adata, arguments.key_added)
    return result.trajectory_support >= TRAJECTORY_SUPPORT_THRESHOLD


def _format_summary(tables: ReportTables) -> str:
    result = tables.result
    layer_choice = LayerChoice.from_params(result.params)
    used_cell_count = len(result.valid_cell_indices)
    cells = f"{used_cell_count:,} cells"
    if excluded_cell_count := tables.adata.n_obs - used_cell_count:
        cells += f" (another {excluded_cell_count:,} are masked or empty)"
    if not layer_choice.has_unspliced:
        cells += f" by the expression in {' + '.join(layer_choice.spliced)} alone"
    diagnostics = (
        f"direction confidence {result.direction_confidence:.2f}, trajectory support {result.trajectory_support:.2f}"
    )
    if tables.is_novel is None:
        return f"Inferred the pseudotime of {cells}: {diagnostics}."
    return f"Mapped {cells}, of which {tables.is_novel.sum():,} are novel. The reference has {diagnostics}."


def _format_output_paths(arguments: Namespace) -> str:
    paths = _get_specified_options(arguments, OUTPUT_OPTIONS)
    descriptions = [f"the tables in {path}" if name == "tables" else str(path) for name, path in paths.items()]
    return f"Wrote {', '.join(descriptions)}."


def _start_step(progress_bar: tqdm, description: str) -> None:
    progress_bar.update()
    progress_bar.set_description_str(description)


def _create_dask_client(scheduler_address: str | None) -> AbstractContextManager:
    """Connect to a Dask scheduler. Without an address, return a context that does nothing."""
    if scheduler_address is None:
        return nullcontext()
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError("--scheduler needs Dask. Install pseudodiff's `dask` extra.") from error
    try:
        return Client(scheduler_address, timeout=SCHEDULER_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot connect to a Dask scheduler at {scheduler_address}: {error}") from error
