"""The axes, row labels and annotation bars of `pl.heatmap`. Rows have the y coordinates 0, 1, ... from the top."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import ConnectionPatch
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import offset_copy

from pseudodiff._stats.trends import N_BINS, Smoother
from pseudodiff.pl._figure import LITERAL_TEXT

_LINEAGE_GAP = 0.04  # in pseudotime
_LEADER_LENGTH = 14  # points
_MODULE_BAR_WIDTH = 0.05  # relative to the heatmap
_MODULE_BAR_COLORS = ("0.8", "0.92")


def layout_lineages(panel: Axes, smoothers: list[Smoother], fate_names: Sequence[str | None]) -> list[np.ndarray]:
    """Label the x axis and the lineages, and return the x coordinates [bins + 1] of each lineage's bin edges."""
    bin_edges = [_compute_bin_edges(smoother) for smoother in smoothers]
    titles = ["" if name is None else str(name) for name in fate_names]
    panel.set_xlabel("pseudotime")
    if len(titles) == 1:
        panel.set_title(titles[0], **LITERAL_TEXT)
        return bin_edges
    if len(titles) == 2:
        panel.set_title(titles[0], loc="left", **LITERAL_TEXT)
        panel.set_title(titles[1], loc="right", **LITERAL_TEXT)
        panel.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{abs(x):.3g}"))
        panel.axvline(0, color="white", linewidth=2)
        return [-bin_edges[0], bin_edges[1]]

    tick_labels: dict[float, str] = {}
    shifted_edges = []
    start = 0.0
    for edges, title in zip(bin_edges, titles, strict=True):
        offset = start - edges[0]
        ticks = np.asarray(MaxNLocator(4).tick_values(edges[0], edges[-1]))
        tick_labels |= {tick + offset: f"{tick:.3g}" for tick in ticks[(ticks > edges[0]) & (ticks < edges[-1])]}
        panel.annotate(
            textwrap.fill(title, 16, break_long_words=False),
            (edges.mean() + offset, 1),
            xycoords=panel.get_xaxis_transform(),
            xytext=(0, 4),
            textcoords="offset points",
            ha="center",
            va="bottom",
            **LITERAL_TEXT,
        )
        shifted_edges.append(edges + offset)
        start = edges[-1] + offset + _LINEAGE_GAP
    panel.set_xticks(list(tick_labels), list(tick_labels.values()), fontsize="small")
    panel.spines["bottom"].set_visible(False)
    return shifted_edges


def label_rows(panel: Axes, row_labels: pd.Index, step: int) -> None:
    rows = np.arange(0, len(row_labels), step)
    panel.set_yticks(rows, row_labels[rows], fontsize="small", **LITERAL_TEXT)


def label_selected_rows(panel: Axes, row_labels: pd.Index, rows: np.ndarray, spacing: float) -> None:
    """Label the sorted `rows` at least `spacing` rows apart, with a leader line from each label to its row."""
    from scipy.optimize import isotonic_regression  # deferred: slow to import

    # Least-squares positions under the spacing constraint.
    offsets = spacing * np.arange(len(rows))
    max_start = len(row_labels) - 1 - offsets.max(initial=0)
    positions = np.clip(isotonic_regression(rows - offsets).x, 0, max(max_start, 0)) + offsets
    panel.set_yticks(positions, row_labels[rows], fontsize="small", **LITERAL_TEXT)
    panel.tick_params(axis="y", length=0, pad=_LEADER_LENGTH + 2)
    edge = panel.get_yaxis_transform()
    margin = offset_copy(edge, panel.figure.figure, x=-_LEADER_LENGTH, units="points")
    for row, position in zip(rows, positions, strict=True):
        panel.add_artist(ConnectionPatch((0, row), (0, position), edge, margin, linewidth=0.6, clip_on=False))


def draw_module_bar(panel: Axes, row_modules: pd.Categorical) -> None:
    """Separate the modules of the sorted `row_modules` [rows], and name them in a bar to the right of the heatmap."""
    left, right = panel.get_xlim()
    width = _MODULE_BAR_WIDTH * (right - left)
    center = right + 0.6 * width
    start = -0.5
    for index, (module, size) in enumerate(row_modules.remove_unused_categories().value_counts().items()):
        panel.bar(center, size, width, start, color=_MODULE_BAR_COLORS[index % 2], linewidth=0)
        panel.text(center, start + size / 2, str(module), ha="center", va="center", fontsize="small", **LITERAL_TEXT)
        start += size
        panel.axhline(start, color="white", linewidth=1)
    panel.set(xlim=(left, center + width / 2), ylim=(len(row_modules) - 0.5, -0.5))
    panel.annotate(
        "module",
        (center, 0),
        (0, -4),
        panel.get_xaxis_transform(),
        "offset points",
        rotation=90,
        ha="center",
        va="top",
        fontsize="small",
    )


def draw_group_proportions(
    panel: Axes, bin_edges: np.ndarray, smoother: Smoother, groups: pd.Categorical, colors: list[Any], n_rows: int
) -> None:
    """Draw stacked bars above the first row, with the proportion of each group in each pseudotime bin."""
    is_member = groups.codes[:, None] == np.arange(len(colors))  # [cells, groups]
    counts = (smoother.binning @ is_member).reshape(-1, N_BINS, len(colors)).sum(0)  # [bins, groups]
    cumulative_proportions = counts.cumsum(1) / (counts.sum(1, keepdims=True) + 1e-12)
    bar_height = max(0.4, n_rows / 20)
    # The y axis is inverted, so positions above the first row are below -0.5.
    boundaries = -0.5 - bar_height * (0.15 + np.pad(cumulative_proportions, ((0, 0), (1, 0))))  # [bins, groups + 1]
    segment_heights = np.diff(boundaries)
    for group_index, color in enumerate(colors):
        panel.bar(
            bin_edges[:-1],
            height=segment_heights[:, group_index],
            width=np.diff(bin_edges),
            bottom=boundaries[:, group_index],
            align="edge",
            color=color,
            linewidth=0,
        )
    panel.set_ylim(n_rows - 0.5, -0.5 - 1.15 * bar_height)


def _compute_bin_edges(smoother: Smoother) -> np.ndarray:
    """Return the pseudotime of the bin edges, [bins + 1]."""
    centers = smoother.grid.mean(0)
    half_width = (centers[1] - centers[0]) / 2
    return np.r_[centers, 2 * centers[-1] - centers[-2]] - half_width
