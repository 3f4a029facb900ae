from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import CellSpec
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.replicates import Covariates, TimeKey, read_replicates, select_lineage_weights
from pseudodiff._results.selection import select_cells
from pseudodiff._stats.contrasts.abundance import compare_window_abundance
from pseudodiff._stats.contrasts.windows import compute_smoothed_counts
from pseudodiff.pl._colors import Palette, get_group_colors
from pseudodiff.pl._figure import (
    LITERAL_TEXT,
    AxesLike,
    LegendEntry,
    SaveTarget,
    add_legend,
    create_panels,
    finalize_plot,
    get_legend_panel,
)

_ENRICHED_COLOR = "#F6DDD3"
_DEPLETED_COLOR = "#DFE3EA"
_MEAN_LINE_WIDTH = 2.2
_MIN_WIDTH_FOR_HORIZONTAL_LABEL = 0.06  # in pseudotime


def compare(
    adata: AnnData,
    groupby: str,
    *,
    sample_key: str | None,
    reference: Any = None,
    lineage: str | None = None,
    covariates: Covariates = None,
    paired: str | bool | None = None,
    time_key: TimeKey = None,
    mask_obs: CellSpec | None = None,
    n_windows: int | None = None,
    fdr: float = 0.05,
    palette: Palette | None = None,
    ncols: int = 2,
    key: str = "pseudotime",
    ax: AxesLike | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot the cell density of each replicate along pseudotime, and shade windows of differential abundance.

    Each condition other than the reference has one panel. Thin lines are replicates, and thick lines are condition
    means. A shaded window is labeled with its log2 fold change from :func:`~pseudodiff.tl.compare_abundance`. As in
    that test, replicates are normalized to agree in the unchanged windows. The mean of the reference integrates to 1.

    Parameters
    ----------
    adata, groupby, sample_key, reference, lineage, covariates, paired, time_key, mask_obs, n_windows, key
        As in :func:`~pseudodiff.tl.compare_abundance`.
    fdr
        False discovery rate. Windows with a smaller q-value are shaded.
    palette
        Colors of the conditions, as a list or a mapping from condition to color.
    ncols
        Number of panels per row.
    ax, show, save
        Axes to draw on, whether to show the figure, and where to save it.

    Returns
    -------
    The axes, or a list of axes for several panels. `None` if the figure is shown.
    """
    if not 0 < fdr < 1:
        raise InputError(f"`fdr` must be between 0 and 1, exclusive; got {fdr!r}.")
    result = read_result(adata, key)
    selection = select_cells(adata, result, None, mask_obs)
    replicates = read_replicates(adata, result, selection, groupby, sample_key, reference, covariates, paired, time_key)
    pseudotime = replicates.stack_pseudotime(result)  # [cells, 1 + posterior samples], the mean first
    lineage_weights = select_lineage_weights(adata, result, lineage, replicates.cell_indices)
    window_tests = compare_window_abundance(
        pseudotime,
        replicates.replicate_index,
        replicates.weights,
        replicates.iter_comparisons(),
        lineage_weights,
        n_windows,
    )
    all_windows = replicates.concat_tables([test.table for test in window_tests])
    cell_weights = replicates.weights if lineage_weights is None else replicates.weights * lineage_weights
    grid, counts = compute_smoothed_counts(pseudotime[:, 0], cell_weights, replicates.replicate_index)
    control = replicates.control
    conditions = [control, *replicates.designs]
    colors = dict(zip(conditions, get_group_colors(adata, groupby, conditions, palette), strict=True))
    y_label = "relative cell density" if lineage is None else f"relative cell density\nin lineage {lineage}"

    axes = create_panels(len(window_tests), ax, ncols, panel_size=(4.8, 3.0))
    for panel, (condition, design), test in zip(axes, replicates.designs.items(), window_tests, strict=True):
        rows = replicates.get_comparison_rows(condition)
        density = counts[rows] / test.baseline_counts[:, None]  # [replicates, grid points]
        density /= density[~design.is_treated].mean() or density.mean() or 1
        _draw_densities(panel, grid, density[~design.is_treated], colors[control])
        _draw_densities(panel, grid, density[design.is_treated], colors[condition])
        _draw_windows(panel, test.table[test.table["q_value"] < fdr])
        title_suffix = ", not tested" if test.table["q_value"].isna().all() else ""
        panel.set_title(f"{condition} vs. {control}{title_suffix}", fontsize="medium", **LITERAL_TEXT)
        panel.set(xlim=(0, 1), ylim=(0, 1.15 * density.max() or 1), xlabel="pseudotime")
        panel.set_ylabel(y_label, **LITERAL_TEXT)
    add_legend(get_legend_panel(axes), _build_legend_entries(colors, all_windows, fdr))
    return finalize_plot(axes, "compare", result.diagnostic_warning, show, save)


def _draw_densities(panel: Axes, grid: np.ndarray, density: np.ndarray, color: Any) -> None:
    """Draw `density` [replicates, grid points] of one condition, and its mean."""
    panel.plot(grid, density.T, color=color, linewidth=0.7, alpha=0.6)
    panel.plot(grid, density.mean(0), color=color, linewidth=_MEAN_LINE_WIDTH)


def _draw_windows(panel: Axes, windows: pd.DataFrame) -> None:
    """Shade each window, and label it with its log2 fold change."""
    for start, end, log_fold_change in windows[["start", "end", "log_fold_change"]].to_numpy():
        color = _ENRICHED_COLOR if log_fold_change > 0 else _DEPLETED_COLOR
        panel.axvspan(start, end, facecolor=color, edgecolor="white", zorder=0)
        panel.text(
            (start + end) / 2,
            0.98,
            f"{log_fold_change:+.1f}",
            fontsize=7,
            rotation=90 if end - start < _MIN_WIDTH_FOR_HORIZONTAL_LABEL else 0,
            ha="center",
            va="top",
            transform=panel.get_xaxis_transform(),
        )


def _build_legend_entries(colors: dict[Any, Any], windows: pd.DataFrame, fdr: float) -> list[LegendEntry]:
    """Build one entry per condition, and one per sign of fold change that occurs in a significant window."""
    entries: list[LegendEntry] = [
        (Line2D([], [], color=color, linewidth=_MEAN_LINE_WIDTH), condition) for condition, color in colors.items()
    ]
    significant_signs = np.sign(windows.loc[windows["q_value"] < fdr, "log_fold_change"])
    for sign, color, label in ((1, _ENRICHED_COLOR, "enriched"), (-1, _DEPLETED_COLOR, "depleted")):
        if (significant_signs == sign).any():
            entries.append((Patch(color=color), f"{label}, FDR < {fdr:g}\n(log2 fold change)"))
    return entries
