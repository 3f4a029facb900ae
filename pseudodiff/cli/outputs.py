"""The output files of `pseudodiff run`."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pseudodiff._errors import InputError
from pseudodiff._files import PathCallback, check_output_path, is_rds
from pseudodiff._io.writers import write_anndata
from pseudodiff._report.tables import ReportTables, TableOrError
from pseudodiff.cli.tables import build_cell_table, write_csv

# Runs the analysis that one file needs, and returns the function that writes the file.
type WriterFactory = Callable[[ReportTables], PathCallback]
type TableGetter = Callable[[ReportTables], TableOrError]

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")

# The files of --tables. The file names are public.
TABLE_FILES: dict[str, TableGetter] = {
    "tree.csv": lambda tables: tables.tree,
    "fates.csv": lambda tables: tables.fates,
    "groups.csv": lambda tables: tables.groups,
    "genes.csv": lambda tables: tables.ranked_genes,
    "drivers.csv": lambda tables: tables.driver_genes,
    "modules.csv": lambda tables: tables.modules,
}
GENE_SET_FILES: dict[str, TableGetter] = {"gene_sets.csv": lambda tables: tables.gene_sets}
CONTRAST_FILES: dict[str, TableGetter] = {
    "replicates.csv": lambda tables: tables.replicates,
    "contrast_time.csv": lambda tables: tables.pseudotime_contrast,
    "contrast_abundance.csv": lambda tables: tables.abundance_contrast,
    "contrast_fates.csv": lambda tables: tables.fate_contrast,
    "contrast_genes.csv": lambda tables: tables.gene_contrast,
}


class _Output(NamedTuple):
    path: Path | None  # None if the option was not passed
    allowed_suffixes: tuple[str, ...]
    create_writer: WriterFactory


def prepare_outputs(arguments: Namespace) -> dict[Path, WriterFactory]:
    """Return the writer factory of each requested file. Raise `InputError` for a path that is unwritable or in use."""
    outputs = [
        _Output(arguments.output, (".h5ad", ".zarr"), _create_anndata_writer),
        _Output(arguments.csv, (".csv",), partial(_create_cell_table_writer, arguments)),
        _Output(arguments.figure, FIGURE_SUFFIXES, _create_figure_writer),
        _Output(arguments.report, (".html",), partial(_create_report_writer, arguments)),
        *_list_table_outputs(arguments),
    ]
    reserved_paths = _describe_protected_inputs(arguments)
    writer_factories = {}
    for path, allowed_suffixes, create_writer in outputs:
        if path is None:
            continue
        resolved_path = path.resolve()
        if resolved_path in reserved_paths:
            raise InputError(f"The output {path} is also {reserved_paths[resolved_path]}. Choose a different path.")
        check_output_path(path, allowed_suffixes, force=arguments.force)
        writer_factories[path] = create_writer
        reserved_paths[resolved_path] = "another of the outputs"
    return writer_factories


@contextmanager
def create_tables_directory(directory: Path | None) -> Iterator[None]:
    """Create `directory` if it does not exist, and remove it on exit if it is still empty, as after a failed run."""
    if directory is None or directory.is_dir():
        yield
        return
    if directory.exists() or directory.is_symlink() or directory.suffix.lower() == ".csv":
        raise InputError(f"--tables must be a directory, but {directory} names a file.")
    check_output_path(directory, [directory.suffix.lower()], force=False)
    directory.mkdir()
    try:
        yield
    finally:
        if not any(directory.iterdir()):
            directory.rmdir()


def _list_table_outputs(arguments: Namespace) -> list[_Output]:
    directory = arguments.tables
    if directory is None:
        return []
    table_getters = dict(TABLE_FILES)
    for option_value, optional_files in ((arguments.condition, CONTRAST_FILES), (arguments.gene_sets, GENE_SET_FILES)):
        for file_name, get_table in optional_files.items():
            # Even without the option, an earlier run's file is replaced, so that it is not taken for this run's.
            if option_value is not None or (directory / file_name).exists():
                table_getters[file_name] = get_table
    return [
        _Output(directory / file_name, (".csv",), partial(_create_table_writer, get_table))
        for file_name, get_table in table_getters.items()
    ]


def _describe_protected_inputs(arguments: Namespace) -> dict[Path, str]:
    """Return the inputs that no output may replace, as a map from resolved path to a description for messages."""
    descriptions = {}
    if arguments.reference is not None:
        descriptions[arguments.reference.resolve()] = "the reference"
    if arguments.gene_sets is not None:
        descriptions[arguments.gene_sets.resolve()] = "the file of gene sets"
    if len(arguments.inputs) > 1:  # concatenation may drop genes and layers
        descriptions |= {path.resolve(): "one of several inputs" for path in arguments.inputs}
    return descriptions


def _create_anndata_writer(tables: ReportTables) -> PathCallback:
    return partial(write_anndata, tables.adata)


def _create_cell_table_writer(arguments: Namespace, tables: ReportTables) -> PathCallback:
    return partial(write_csv, build_cell_table(tables.adata, tables.result), for_r=any(map(is_rds, arguments.inputs)))


def _create_table_writer(get_table: TableGetter, tables: ReportTables) -> PathCallback:
    return partial(write_csv, get_table(tables))


def _create_figure_writer(tables: ReportTables) -> PathCallback:
    from pseudodiff.cli.figure import write_figure  # deferred, because it imports matplotlib

    return partial(write_figure, tables.adata, key=tables.key)


def _create_report_writer(arguments: Namespace, tables: ReportTables) -> PathCallback:
    from pseudodiff._report.page import render_report  # deferred, because it imports matplotlib

    inputs = arguments.inputs
    subject = f"{len(inputs)} samples" if len(inputs) > 1 else inputs[0].name or inputs[0]
    html = render_report(tables, f"Pseudotime of {subject}", command=arguments.command_line)
    return partial(Path.write_bytes, data=html)
