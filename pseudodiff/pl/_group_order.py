import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.image import AxesImage

from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.selection import get_group_labels
from pseudodiff._stats.precedence import compute_precedence
from pseudodiff.pl._figure import LITERAL_TEXT, SaveTarget, add_colorbar, create_panels, finalize_plot

_MAX_ANNOTATED_GROUPS = 16
_LUMA_WEIGHTS = (0.3, 0.59, 0.11)  # red, green, blue


def group_order(
    adata: AnnData,
    groupby: str,
    *,
    level: float = 0.95,
    color_map: str | Colormap = "RdBu",
    key: str = "pseudotime",
    ax: Axes | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot the table of :func:`~pseudodiff.tl.group_order` as a heatmap.

    Each entry is the probability that a cell of the row's group has a smaller pseudotime than a cell of the column's
    group. For up to 16 groups, entries are annotated with the probability and its interval.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`.
    groupby
        Column of `obs` with the groups.
    level
        Coverage of the intervals.
    color_map
        A diverging color map. Its center is at 0.5.
    key
        The `key_added` of the run.
    ax, show, save
        Axes to draw on, whether to show the figure, and where to save it.

    Returns
    -------
    The axes. `None` if the figure is shown.
    """
    result = read_result(adata, key)
    cell_indices = result.valid_cell_indices
    groups = get_group_labels(adata, groupby, cell_indices)
    tables = compute_precedence(result.get_retained_samples(cell_indices), groups, result.mean[cell_indices], level)
    group_names = list(map(str, tables["mean"].index))
    n_groups = len(group_names)
    probability, lower, upper = (table.to_numpy() for table in tables.values())  # each [groups, groups]

    width = 1.6 + min(0.62 * n_groups, 10)
    (panel,) = create_panels(1, ax, panel_size=(width, width * 0.85))
    is_diagonal = np.eye(n_groups, dtype=bool)
    image = panel.imshow(np.where(is_diagonal, np.nan, probability), color_map, vmin=0, vmax=1, aspect="auto")
    if n_groups <= _MAX_ANNOTATED_GROUPS:
        for row, column in np.argwhere(~is_diagonal):
            text_color = _choose_text_color(image, probability[row, column])
            estimate_text = f"{probability[row, column]:.2f}"
            interval_text = f"{lower[row, column]:.2f}\N{EN DASH}{upper[row, column]:.2f}"
            panel.text(column, row, estimate_text, ha="center", va="bottom", fontsize=9, color=text_color)
            panel.text(column, row + 0.08, interval_text, ha="center", va="top", fontsize=6.5, color=text_color)
    panel.set_xticks(range(n_groups), group_names, rotation=45, ha="right", rotation_mode="anchor", **LITERAL_TEXT)
    panel.set_yticks(range(n_groups), group_names, **LITERAL_TEXT)
    add_colorbar(panel, image, "probability that a cell of the row group\nprecedes a cell of the column group")
    return finalize_plot([panel], "group_order", result.diagnostic_warning, show, save)


def _choose_text_color(image: AxesImage, value: np.ndarray) -> str:
    """Return the text color that contrasts with the color of `value` in `image`."""
    luma = np.dot(image.to_rgba(value)[:3], _LUMA_WEIGHTS)
    return "white" if luma < 0.5 else "black"
