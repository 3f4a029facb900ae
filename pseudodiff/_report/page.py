"""Render the HTML report from the template page.html."""

import platform
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from pseudodiff import __version__
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._files import check_output_path, write_outputs
from pseudodiff._input.gene_sets import GeneSetSpec, parse_gene_sets
from pseudodiff._input.lookup import SYMBOL_TABLE_COLUMN, format_gene_label
from pseudodiff._report.figures import draw_figures
from pseudodiff._report.tables import ReportDesign, ReportTables, suppress_duplicate_logs
from pseudodiff._results.mapping import NOVEL_FRACTION_THRESHOLD
from pseudodiff._results.pseudotime import (
    DIRECTION_CONFIDENCE_THRESHOLD,
    SPLICING_CONFLICT_LOG_ODDS,
    TRAJECTORY_SUPPORT_THRESHOLD,
)
from pseudodiff.pl._scatter import get_embedding_coordinates

REPORTED_LIBRARIES = ("anndata", "numpy", "scipy", "pandas", "torch")


def report(
    adata: AnnData,
    path: str | PathLike[str],
    *,
    groupby: str | None = None,
    condition: str | None = None,
    control: Any = None,
    sample_key: str | None = None,
    gene_sets: GeneSetSpec | None = None,
    basis: str | None = None,
    title: str = "Pseudotime report",
    overwrite: bool = False,
    key: str = "pseudotime",
) -> None:
    """Write a complete analysis as one self-contained HTML file.

    The sections are: diagnostics, evidence for the direction, embedding, lineage tree, groups, top genes, gene
    programs, comparison of conditions, and methods. A table or figure that cannot be computed is replaced by the
    reason.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime` or :func:`~pseudodiff.tl.ingest`. The tree
        and the fates also need :func:`~pseudodiff.tl.lineages`. It is not modified.
    path
        The `.html` file to write.
    groupby
        Column of `obs` with clusters or cell types. By default, the nodes of the tree.
    condition
        Column of `obs` with the conditions to compare.
    control
        The condition with which the others are compared. By default the first category.
    sample_key
        Column of `obs` with the replicates, for conditions and driver genes. Without it, conditions are summarized
        but not tested.
    gene_sets
        Pathways or regulons, in any format of :func:`~pseudodiff.tl.gene_set_trends`.
    basis
        Key of the embedding in `obsm`. By default a UMAP, t-SNE, force-directed layout or PCA.
    title
        The heading of the report.
    overwrite
        Whether to replace an existing file.
    key
        The `key_added` of the run.

    Raises
    ------
    InputError
        If `path` exists and `overwrite` is false, or if a parameter is invalid. No file is written in that case.
    """
    path = Path(path).expanduser()
    check_output_path(path, (".html",), force=overwrite)
    if basis is not None:
        get_embedding_coordinates(adata, basis)  # raises for an unknown basis, which a figure would only report
    set_table = None if gene_sets is None else parse_gene_sets(gene_sets)
    with suppress_duplicate_logs():
        tables = ReportTables(adata, key, ReportDesign(groupby, condition, control, sample_key, set_table))
        html = render_report(tables, title, basis)
    write_outputs({path: partial(Path.write_bytes, data=html)}, force=overwrite)


def render_report(tables: ReportTables, title: str, basis: str | None = None, command: str | None = None) -> bytes:
    """Return the report as UTF-8 HTML. `command` is the command line to list in the methods section."""
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "to_records": _convert_to_records,
        "format_gene": _format_gene,
        "format_number": _format_number,
        "format_probability": _format_probability,
    }
    result = tables.result
    library_versions = {name: version(name) for name in REPORTED_LIBRARIES}
    html = environment.get_template("page.html").render(
        title=title,
        command=command,
        tables=tables,
        result=result,
        design=tables.design,
        has_unspliced=ExpressionConfig.from_result(tables.adata, result).has_unspliced,
        summary=tables.adata.uns[tables.key],
        parameters={name: _format_parameter(value) for name, value in result.params.items()},
        figures=draw_figures(tables, basis),
        version=__version__,
        library_versions={"Python": platform.python_version()} | library_versions,
        thresholds={
            "direction_confidence": DIRECTION_CONFIDENCE_THRESHOLD,
            "trajectory_support": TRAJECTORY_SUPPORT_THRESHOLD,
            "splicing_log_odds": SPLICING_CONFLICT_LOG_ODDS,
            "novel_fraction": NOVEL_FRACTION_THRESHOLD,
        },
    )
    return html.lstrip().encode(errors="replace")  # a file name in `title` or `command` may be invalid Unicode


def _format_gene(record: Mapping[str, Any]) -> str:
    return format_gene_label(record["gene"], record.get(SYMBOL_TABLE_COLUMN))


def _convert_to_records(table: pd.DataFrame) -> list[Mapping[str, Any]]:
    """Return one mapping per row, including the index, with `None` for missing values."""
    table = table.reset_index().astype(object)
    return table.where(table.notna(), None).to_dict("records")


def _format_number(value: float | None, format_spec: str = ".2f") -> str:
    return "\N{EN DASH}" if value is None else format(value, format_spec)


def _format_probability(probability: float) -> str:
    """Format as a percentage other than 0% or 100%, rounded down so that it never appears to reach a threshold."""
    if probability > 0.99:
        return "over 99%"
    percent = int(round(100 * probability, 3))
    return "under 1%" if percent < 1 else f"{percent}%"


def _format_parameter(value: Any) -> str:
    return ", ".join(map(str, np.ravel(value))) or "none"
