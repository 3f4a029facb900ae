"""Figure layout that all plots share: panels, legends, color bars, and the parameters `ax`, `show` and `save`."""

import sys
from collections.abc import Sequence
from functools import partial
from math import ceil
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from pseudodiff._errors import InputError
from pseudodiff._files import write_atomically
from pseudodiff.pl._colors import WARNING_COLOR

AxesLike = Axes | Sequence[Axes] | np.ndarray
SaveTarget = bool | str | PathLike | None
LegendEntry = tuple[Artist, Any]  # handle, label

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for any text that contains a user's label
DEFAULT_PANEL_SIZE = (3.4, 3.0)  # inches
LEGEND_WIDTH = 1.3  # inches
MAX_PANELS = 100
_MAX_LEGEND_ROWS = 15


def create_figure(width: float, height: float) -> Figure:
    """Create a figure for panels of this total size in inches, plus a right margin for legends."""
    return plt.figure(figsize=(width + LEGEND_WIDTH, height + 0.2), layout="constrained")


def check_panel_count(n_panels: int) -> None:
    if n_panels > MAX_PANELS:
        raise InputError(
            f"The plot needs {n_panels} panels; the limit is {MAX_PANELS}. Use `pl.heatmap` for many genes."
        )


def create_panels(
    n_panels: int, ax: AxesLike | None, ncols: int = 1, panel_size: tuple[float, float] = DEFAULT_PANEL_SIZE
) -> list[Axes]:
    """Create a grid of `n_panels` axes, each of `panel_size` inches. If `ax` is given, return it as a list instead."""
    check_panel_count(n_panels)
    if ax is not None:
        axes = list(np.ravel(np.asarray(ax, object)))
        if len(axes) != n_panels:
            raise InputError(f"`ax` must have one Axes per panel: expected {n_panels}, got {len(axes)}.")
        return axes
    ncols = max(1, min(ncols, n_panels))
    nrows = ceil(n_panels / ncols)
    panel_width, panel_height = panel_size
    figure = create_figure(panel_width * ncols, panel_height * nrows)
    axes = [figure.add_subplot(nrows, ncols, index + 1) for index in range(n_panels)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return axes


def get_legend_panel(axes: Sequence[Axes]) -> Axes:
    """Return the top right panel, which holds a legend that all panels share."""
    return max(axes, key=lambda ax: (round(ax.get_position().y1, 3), ax.get_position().x1))


def add_colorbar(ax: Axes, mappable: ScalarMappable, label: str, bottom: float = 0) -> None:
    """Add a color bar to the right of `ax`, from `bottom` (in axes coordinates) to the top."""
    colorbar = ax.figure.colorbar(mappable, cax=ax.inset_axes((1.05, bottom, 0.04, 1 - bottom)))
    colorbar.set_label(label, fontsize="small", **LITERAL_TEXT)
    colorbar.ax.tick_params(labelsize="small")


def add_legend(ax: Axes, entries: Sequence[LegendEntry], top: float = 1) -> None:
    """Add a legend to the right of `ax`, with its upper edge at `top` (in axes coordinates)."""
    legend = ax.legend(
        [handle for handle, _ in entries],
        [" "] * len(entries),  # set below, because matplotlib drops labels that begin with an underscore
        loc="upper left",
        bbox_to_anchor=(1.02, top),
        ncols=ceil(len(entries) / _MAX_LEGEND_ROWS),
        frameon=False,
        fontsize="small",
        borderaxespad=0,
        labelspacing=0.3,
        handletextpad=0.4,
    )
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=str(label), **LITERAL_TEXT)


def finalize_plot(
    axes: Sequence[Axes], plot_name: str, warning: str | None, show: bool | None, save: SaveTarget
) -> Axes | list[Axes] | None:
    """Draw `warning` above the first panel, save the figure, and then either show it or return its axes."""
    first_panel = axes[0]
    if warning:
        _draw_warning(first_panel, warning)
    # scanpy's settings apply only if the user has imported scanpy.
    scanpy_settings = getattr(sys.modules.get("scanpy"), "settings", None)
    if save:
        path = _resolve_figure_path(plot_name, save, scanpy_settings)
        path.parent.mkdir(parents=True, exist_ok=True)
        root_figure = first_panel.figure.figure  # the panel may be in a subfigure
        write_atomically({path: partial(root_figure.savefig, dpi=200, bbox_inches="tight")})
    if show is None:
        show = getattr(scanpy_settings, "autoshow", True)
    if show:
        plt.show()
        return None
    return first_panel if len(axes) == 1 else list(axes)


def _draw_warning(panel: Axes, warning: str) -> None:
    panel.annotate(
        warning.replace(" (", "\n("),
        (0.5, 1),
        xycoords="axes fraction",
        xytext=(0, 22 if panel.get_title() else 6),
        textcoords="offset points",
        ha="center",
        va="bottom",
        color=WARNING_COLOR,
        fontsize="small",
    )


def _resolve_figure_path(plot_name: str, save: SaveTarget, scanpy_settings: Any) -> Path:
    """Convert `save` to a file path.

    As in scanpy, `True` and suffixes such as "_v2.png" or ".png" are appended to `plot_name` in the figure directory.
    Any other value is a path.
    """
    suffix = "" if save is True else save
    if isinstance(suffix, str) and suffix[:1] in "_-." and Path(suffix).name == suffix:
        figure_directory = Path(getattr(scanpy_settings, "figdir", "figures"))
        path = figure_directory / f"{plot_name}{suffix}"
    else:
        path = Path(save)  # type: ignore[arg-type]
    default_format = getattr(scanpy_settings, "file_format_figs", "pdf")
    return path if path.suffix else path.with_suffix(f".{default_format}")
