from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from pseudodiff._errors import InputError
from pseudodiff._input.timepoints import read_collection_times
from pseudodiff._preprocessing.subsampling import subsample_uniform
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.real_time import get_default_time_key, get_stored_calibration
from pseudodiff._results.selection import get_group_labels
from pseudodiff._stats.real_time import bin_timepoints
from pseudodiff.pl._colors import Palette, get_group_colors
from pseudodiff.pl._figure import (
    LITERAL_TEXT,
    AxesLike,
    LegendEntry,
    SaveTarget,
    add_legend,
    create_panels,
    finalize_plot,
)

_MAX_POINTS = 5000
_JITTER_FRACTION = 0.3  # of the median interval between time points
_DEFAULT_COLOR = "#3B6EA5"
_INTERVAL_COLOR = "#E4E4E4"


def real_time(
    adata: AnnData,
    time_key: str | None = None,
    *,
    groupby: str | None = None,
    palette: Palette | None = None,
    key: str = "pseudotime",
    ax: AxesLike | None = None,
    show: bool | None = None,
    save: SaveTarget = None,
) -> Axes | list[Axes] | None:
    """Plot pseudotime against collection time.

    Points are cells, with horizontal jitter. Lines connect the mean pseudotime of the time points, so the horizontal
    distance between two lines is a delay. The prediction interval of :func:`~pseudodiff.tl.real_time` is shaded.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`.
    time_key
        Column of `obs` with collection times. Defaults to that of :func:`~pseudodiff.tl.real_time`, or of the run.
    groupby
        Column of `obs` with groups, such as conditions. Each group has its own line.
    palette
        Colors of the groups, as a list or a mapping from group to color.
    key
        The `key_added` of the run.
    ax, show, save
        Axes to draw on, whether to show the figure, and where to save it.

    Returns
    -------
    The axes, or `None` if the figure is shown.
    """
    result = read_result(adata, key)
    calibration = get_stored_calibration(adata, key)
    time_key = time_key or get_default_time_key(adata, result)
    if time_key is None:
        raise InputError(
            "The run has no collection times. Pass a column of `obs` as `time_key`.", parameters=["time_key"]
        )
    times = read_collection_times(adata, time_key)
    cells = np.flatnonzero(np.isfinite(times) & np.isfinite(result.mean))
    if not len(cells):
        raise InputError(f"`time_key`: obs[{time_key!r}] is missing for all cells.", parameters=["time_key"])
    points = pd.DataFrame({"time": times[cells], "pseudotime": result.mean[cells], "group": 0})
    names: list[Any] = ["mean"]
    colors: list[Any] = [_DEFAULT_COLOR]
    if groupby is not None:
        groups = get_group_labels(adata, groupby, cells)
        names = groups.categories.tolist()
        colors = list(get_group_colors(adata, groupby, names, palette))
        points = points.assign(group=groups.codes)[groups.codes >= 0]

    (panel,) = create_panels(1, ax, panel_size=(4.4, 3.2))
    entries: list[LegendEntry] = []
    _draw_cells(panel, points, colors)
    for code, group_points in points.groupby("group"):
        means = group_points.groupby(bin_timepoints(group_points["time"].to_numpy())).mean()
        style = {"color": colors[code], "marker": "o", "markersize": 5, "markeredgecolor": "white"}
        panel.plot(means["time"], means["pseudotime"], **style)
        entries.append((Line2D([], [], **style), names[code]))
    if calibration is not None and calibration["time_key"] == time_key:
        _, low, high = calibration["curves"][0]
        panel.fill_betweenx(calibration["pseudotime"], low, high, color=_INTERVAL_COLOR, linewidth=0, zorder=0)
        entries.append((Patch(color=_INTERVAL_COLOR), f"{calibration['confidence_level']:.0%} prediction\ninterval"))
    panel.set_xlabel(f"collection time ({time_key})", **LITERAL_TEXT)
    panel.set(ylabel="pseudotime", ylim=(-0.02, 1.02))
    add_legend(panel, entries)
    return finalize_plot([panel], "real_time", result.diagnostic_warning, show, save)


def _draw_cells(panel: Axes, points: pd.DataFrame, colors: list[Any]) -> None:
    """Draw a random sample of `points`, which has the columns `time`, `pseudotime` and `group`."""
    intervals = np.diff(np.unique(points["time"]))
    jitter_width = _JITTER_FRACTION * np.median(intervals) if len(intervals) else 0
    points = points.iloc[subsample_uniform(len(points), _MAX_POINTS)]
    jitter = jitter_width * np.random.default_rng(1).uniform(-0.5, 0.5, len(points))
    point_colors = [colors[code] for code in points["group"]]
    panel.scatter(
        points["time"] + jitter, points["pseudotime"], s=4, color=point_colors, alpha=0.3, linewidths=0, rasterized=True
    )
