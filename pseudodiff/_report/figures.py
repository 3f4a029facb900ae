"""The figures of the report, encoded as inline images."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import replace
from io import BytesIO
from itertools import chain
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from matplotlib.figure import Figure

from pseudodiff import pl
from pseudodiff._errors import InputError
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.coordinates import compute_cell_coordinates
from pseudodiff._report.tables import N_LEADING_GENES, NO_TRAJECTORY_MESSAGE, ReportTables
from pseudodiff._results.fates import has_tree
from pseudodiff.pl._figure import MAX_PANELS
from pseudodiff.pl._scatter import find_default_basis

DPI = 150
_N_PLOTTED_GENE_SETS = 6
CSS_PIXELS_PER_INCH = 96
_PNG_WIDTH_BYTES = slice(16, 20)  # the width field of the IHDR chunk


class EncodedFigure(NamedTuple):
    png_base64: str
    width: int  # CSS pixels


def draw_figures(tables: ReportTables, basis: str | None) -> dict[str, EncodedFigure | str | None]:
    """Draw the figures, by name.

    The value for an unavailable figure is the reason, or `None` if the corresponding table already gives the reason.
    """
    design = tables.design
    basis = basis or find_default_basis(tables.adata)
    figures: dict[str, EncodedFigure | str | None] = {
        "direction": NO_TRAJECTORY_MESSAGE,
        "embedding": "The data have no embedding, such as a UMAP, on which to show the cells.",
        "tree": None,
        "compare": None,
        "real_time": None,
    }
    embedding_options: dict[str, Any] = {"basis": basis}
    if basis is None and tables.has_trajectory:
        embedding_options = {"basis": "pca", "adata": _build_pca_adata(tables)}
    has_embedding = embedding_options["basis"] is not None
    if has_embedding:
        novelty_column = None if tables.is_novel is None else tables.result.keys.novelty
        columns = [column for column in (tables.groupby, novelty_column) if column is not None]
        figures["embedding"] = _render_plot(pl.embedding, tables, color=[None, *columns], ncols=2, **embedding_options)
    if tables.has_trajectory:
        figures["direction"] = _render_plot(pl.direction, tables, basis=basis)
    if tables.time_key is not None:
        figures["real_time"] = _render_plot(pl.real_time, tables, time_key=tables.time_key, groupby=design.condition)
    if has_tree(tables.adata, tables.key) and not isinstance(tables.tree, str):
        figures["tree"] = _render_plot(pl.tree, tables)
        if has_embedding:
            fate_options = {"color": "fates", "tree": True, "legend_loc": "on data", "ncols": 2}
            figures["fates"] = _render_plot(pl.embedding, tables, **fate_options, **embedding_options)
    if design.condition is not None and not isinstance(tables.abundance_contrast, str):
        figures["compare"] = _render_plot(
            pl.compare, tables, groupby=design.condition, sample_key=design.sample_key, reference=design.control
        )
    return figures | _draw_program_figures(tables)


def _build_pca_adata(tables: ReportTables) -> AnnData:
    """Return the annotations of the cells that have a pseudotime, with their principal components as `X_pca`."""
    adata = tables.adata
    cells = tables.result.valid_cell_indices
    config = replace(ExpressionConfig.from_result(adata, tables.result), use_rep=None)
    annotations = AnnData(obs=adata.obs.iloc[cells].copy(), uns=dict(adata.uns))
    for name in (tables.result.keys.samples, tables.result.keys.fates):
        if name in adata.obsm:
            annotations.obsm[name] = np.asarray(adata.obsm[name])[cells]
    annotations.obsm["X_pca"] = compute_cell_coordinates(adata, config, cells)
    return annotations


def _draw_program_figures(tables: ReportTables) -> dict[str, EncodedFigure | str]:
    """Draw those figures of gene trends, modules and gene sets whose tables are available."""
    figures = {}
    lineages = tables.lineage_names
    leading_genes = list(dict.fromkeys(chain.from_iterable(tables.leading_genes.values())))[:MAX_PANELS]
    if leading_genes:
        options = {"genes": leading_genes, "lineage": lineages, "ncols": N_LEADING_GENES}
        figures["leading_trends"] = _render_plot(pl.gene_trends, tables, **options)
    if not isinstance(tables.modules, str):
        figures["modules"] = _render_plot(pl.gene_modules, tables, modules=tables.modules, ncols=3)
        figures["heatmap"] = _render_plot(pl.heatmap, tables, modules=tables.modules, groupby=tables.groupby)
    if tables.design.gene_sets is not None and not isinstance(tables.gene_sets, str):
        top_names = tables.gene_sets.index.unique()[:_N_PLOTTED_GENE_SETS]
        top_sets = tables.design.gene_sets[tables.design.gene_sets["source"].isin(top_names)]
        figures["gene_sets"] = _render_plot(pl.gene_trends, tables, genes=top_sets, lineage=lineages, ncols=3)
    return figures


def _render_plot(plot: Callable[..., Any], tables: ReportTables, **options: Any) -> EncodedFigure | str:
    """Call a function of `pl` and encode its figure. If it raises `InputError`, return the message."""
    try:
        with plt.ioff():
            axes = plot(**{"adata": tables.adata} | options, key=tables.key, show=False)
    except InputError as error:
        return str(error)
    figure = np.ravel(axes)[0].figure
    plt.close(figure)
    return _encode_figure(figure)


def _encode_figure(figure: Figure) -> EncodedFigure:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI, bbox_inches="tight", facecolor="white")
    png = buffer.getvalue()
    pixel_width = int.from_bytes(png[_PNG_WIDTH_BYTES])
    return EncodedFigure(b64encode(png).decode(), pixel_width * CSS_PIXELS_PER_INCH // DPI)
