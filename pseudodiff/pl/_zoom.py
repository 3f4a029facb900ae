"""Zoom boxes: enlarged regions of a phase portrait, with one tile per posterior sample."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.patches import Rectangle

from pseudodiff._errors import InputError
from pseudodiff.pl._figure import DEFAULT_PANEL_SIZE, LEGEND_WIDTH, check_panel_count, create_figure
from pseudodiff.pl._scatter import draw_points, map_values_to_colors

Box = Sequence[float]  # x_min, x_max, y_min, y_max

_HALF_WIDTH_FRACTION = 0.07  # of the range of each axis
_MAX_CANDIDATE_BOXES = 400
_MAX_SEARCH_CELLS = 5000
_TILE_SIZE = 1.3  # inches


def validate_boxes(boxes: Sequence[Box]) -> dict[str, Box]:
    """Check the boxes of `zoom`, and return them by caption."""
    bounds = np.atleast_2d(np.asarray(boxes, float))
    is_valid = bounds.shape[1:] == (4,) and np.isfinite(bounds).all() and (bounds[:, 1::2] > bounds[:, ::2]).all()
    if not is_valid:
        raise InputError(
            f"Each box of `zoom` must be (x_min, x_max, y_min, y_max), finite and from low to high; got {boxes!r}."
        )
    return {str(number): list(box) for number, box in enumerate(bounds, start=1)}


def find_extreme_variance_boxes(xy: np.ndarray, variance: np.ndarray) -> dict[str, Box]:
    """Return, by caption, the boxes with the lowest and the highest mean `variance` among those with enough cells."""
    valid_indices = np.flatnonzero(np.isfinite(variance))
    cell_indices = np.random.default_rng(0).permutation(valid_indices)[:_MAX_SEARCH_CELLS]
    xy = xy[cell_indices]
    variance = variance[cell_indices]
    axis_range = np.ptp(xy, axis=0)
    half_size = _HALF_WIDTH_FRACTION * np.where(axis_range > 0, axis_range, 1)
    # Clipping the centers keeps every box inside the axes.
    centers = np.clip(xy[:_MAX_CANDIDATE_BOXES], xy.min(0) + 0.9 * half_size, xy.max(0) - 0.9 * half_size)
    is_inside = (np.abs(centers[:, None] - xy) <= half_size).all(2)  # [candidates, cells]
    cell_counts = is_inside.sum(1)
    min_cell_count = np.clip(np.median(cell_counts), 1, 15)
    mean_variance = np.where(cell_counts >= min_cell_count, is_inside @ variance / cell_counts.clip(1), np.nan)
    selected_centers = {
        "1: lowest variance": centers[np.nanargmin(mean_variance)],
        "2: highest variance": centers[np.nanargmax(mean_variance)],
    }
    half_width, half_height = half_size
    return {
        caption: [x - half_width, x + half_width, y - half_height, y + half_height]
        for caption, (x, y) in selected_centers.items()
    }


def create_zoom_panels(n_genes: int, n_boxes: int, n_samples: int) -> tuple[list[Axes], list[np.ndarray]]:
    """Create one row per gene. Return the phase portrait axes, and a [boxes, samples] array of tile axes per gene."""
    check_panel_count(n_genes * n_boxes)
    portrait_width, portrait_height = DEFAULT_PANEL_SIZE
    tiles_width = _TILE_SIZE * n_samples
    row_height = max(portrait_height, _TILE_SIZE * n_boxes)
    figure = create_figure(portrait_width + tiles_width, n_genes * row_height)
    rows = figure.subfigures(n_genes, 2, squeeze=False, width_ratios=(portrait_width + LEGEND_WIDTH, tiles_width))
    portrait_axes = [left.add_subplot() for left, _ in rows]
    for panel in portrait_axes:
        panel.spines[["top", "right"]].set_visible(False)
    tile_grids = [right.subplots(n_boxes, n_samples, squeeze=False) for _, right in rows]
    return portrait_axes, tile_grids


def draw_zoom_boxes(
    panel: Axes,
    tile_grid: np.ndarray,
    boxes: dict[str, Box],
    xy: np.ndarray,
    samples: np.ndarray,
    color_map: str | Colormap,
) -> None:
    """Outline each box in `panel`, and draw its cells in one row of `tile_grid`, colored by each posterior sample.

    `xy` is [cells, 2]. `samples` is [cells, samples], with at most one sample per column of `tile_grid`.
    """
    n_samples = samples.shape[1]
    label_background = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for tiles, (caption, (left, right, bottom, top)) in zip(tile_grid, boxes.items(), strict=True):
        panel.add_patch(Rectangle((left, bottom), right - left, top - bottom, fill=False, edgecolor="black"))
        box_number = caption.partition(":")[0]
        panel.annotate(
            box_number, (right, top), (2, 2), textcoords="offset points", weight="bold", bbox=label_background
        )
        is_inside = ((xy >= (left, bottom)) & (xy <= (right, top))).all(1)
        cell_count = int(is_inside.sum())
        areas = np.full(cell_count, np.clip(1500 / max(cell_count, 1), 3, 30))
        for tile, sample in zip(tiles, samples[is_inside].T, strict=False):
            draw_points(tile, xy[is_inside], map_values_to_colors(sample, "", color_map).rgba, areas)
            tile.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[])
        for unused_tile in tiles[n_samples:]:
            unused_tile.set_axis_off()
        tiles[0].set_ylabel(caption, fontsize="small")
    for number, tile in enumerate(tile_grid[0, :n_samples], start=1):
        tile.set_title(f"posterior\nsample {number}", fontsize="small")
