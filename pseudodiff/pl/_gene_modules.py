from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from pseudodiff._errors import InputError
from pseudodiff._expression.modules import compute_module_table
from pseudodiff._input.gene_sets import format_module_name
from pseudodiff._input.lookup import CellSpec, get_gene_indices, get_gene_labels
from pseudodiff._results.curves import LineageSpec, resolve_module_lineages
from pseudodiff._results.pseudotime import PseudotimeResult, read_result
from pseudodiff.pl._colors import Palette
from pseudodiff.pl._figure import LITERAL_TEXT, AxesLike, SaveTarget, finalize_plot
from pseudodiff.pl._gene_trends import gene_trends

_N_LISTED_GENES = 3


def gene_modules(
    adata: AnnData,
    modules: pd.DataFrame | None = None,
    *,
    lineage: LineageSpec = None,
    n_modules: int | None = None,
    mask_obs: CellSpec | None = None,
    palette: Palette | None = None,
    ncols: int = 4,
    gene_symbols: str | None = None,
    key: str = "pseudotime",
    ax: AxesLike | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot the activity of each gene module along pseudotime, with its size and its top genes.

    The activity is the mean standardized expression of the module's genes. The bands are pointwise 95% intervals.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`.
    modules
        A table of :func:`~pseudodiff.tl.gene_modules`, or some of its rows. By default it is computed.
    lineage, n_modules, mask_obs
        As in :func:`~pseudodiff.tl.gene_modules`. Each lineage has one curve.
    palette, ncols, key, ax, show, save
        As in :func:`~pseudodiff.pl.gene_trends`.
    gene_symbols
        The column of `var` with the symbols that label genes. It is detected if `var_names` are IDs.

    Returns
    -------
    The axes, or a list of axes for several modules. `None` if the figure is shown.
    """
    result = read_result(adata, key)
    table = resolve_module_table(adata, result, modules, lineage, n_modules, mask_obs)
    fate_names = resolve_module_lineages(adata, result, lineage, mask_obs)
    gene_labels = get_gene_labels(adata, gene_symbols)[get_gene_indices(adata, table.index)]
    module_names = table["module"].map(format_module_name).to_numpy()
    plotted = gene_trends(
        adata, table, lineage=fate_names, mask_obs=mask_obs, palette=palette, ncols=ncols, key=key, ax=ax, show=False
    )
    axes: list[Any] = list(np.ravel(np.asarray(plotted, object)))
    for panel in axes:
        members = gene_labels[module_names == panel.get_title()]
        panel.set_title(f"{panel.get_title()} (n = {len(members):,})", **LITERAL_TEXT)
        bottom, top = panel.get_ylim()
        panel.set_ylim(bottom, top + 0.12 * (top - bottom))  # room for the gene names
        top_genes = ", ".join(members[:_N_LISTED_GENES])
        text = panel.text(0.5, 1, top_genes, transform=panel.transAxes, ha="center", va="top", **LITERAL_TEXT)
        text.set(fontsize="small", fontstyle="italic", in_layout=False)
    return finalize_plot(axes, "gene_modules", None, show, save)  # `gene_trends` has drawn the run's warning


def resolve_module_table(
    adata: AnnData,
    result: PseudotimeResult,
    modules: pd.DataFrame | None,
    lineage: LineageSpec,
    n_modules: int | None,
    mask_obs: CellSpec | None,
) -> pd.DataFrame:
    """Return the nonempty table `modules`, which is computed if it is None."""
    if modules is None:
        modules = compute_module_table(adata, result, lineage, n_modules, mask_obs)
    if not isinstance(modules, pd.DataFrame) or "module" not in modules:
        raise InputError(
            f"`modules` must be a table of `tl.gene_modules`, with the column 'module'; got {type(modules).__name__}.",
            parameters=["modules"],
        )
    if modules.empty:
        raise InputError("There are no modules to plot, because no gene changes along pseudotime at q < 0.05.")
    return modules
