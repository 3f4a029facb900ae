"""Default colors, and the colors of categorical labels."""

import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import cycle, islice
from typing import Any

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from matplotlib.colors import to_hex
from natsort import natsorted

from pseudodiff._input.lookup import get_obs_column

Palette = Sequence[Any] | Mapping[Any, Any]

PSEUDOTIME_COLOR_MAP = "viridis"
MISSING_COLOR = "0.85"
WARNING_COLOR = "#B34700"

# Two colorblind-safe palettes. Okabe and Ito's is reordered to start with blue, and gray replaces its black, which
# would dominate the other colors. Paul Tol's is not in matplotlib.
_OKABE_ITO_COLORS = (*(to_hex(matplotlib.color_sequences["okabe_ito"][i]) for i in (5, 1, 3, 7, 2, 6, 4)), "#666666")
_TOL_MUTED_COLORS = ("#332288", "#882255", "#999933", "#44AA99", "#AA4499", "#117733", "#DDCC77", "#CC6677")
DEFAULT_PALETTE = _OKABE_ITO_COLORS + _TOL_MUTED_COLORS

_MAX_QUALITATIVE_COLORS = 20  # a color map with more entries is continuous


def get_group_colors(adata: AnnData, groupby: str | None, labels: Sequence[Any], palette: Palette | None) -> list[Any]:
    """Return one color per label: from `palette`, else scanpy's colors for `obs[groupby]`, else `DEFAULT_PALETTE`."""
    if palette is None and groupby is not None and groupby in adata.obs.columns:
        category_colors = _get_category_colors(adata, groupby)
        if all(str(label) in category_colors for label in labels):
            palette = category_colors
    if isinstance(palette, Mapping):
        # Labels match as strings, because tree nodes are named after groups of any dtype.
        color_by_label = {str(label): color for label, color in palette.items()}
        return [color_by_label.get(str(label), MISSING_COLOR) for label in labels]
    if isinstance(palette, str):
        return _sample_color_map(palette, len(labels))
    return list(islice(cycle(DEFAULT_PALETTE if palette is None else palette), len(labels)))


def _get_category_colors(adata: AnnData, groupby: str) -> dict[str, Any]:
    """Return the color that scanpy would give each category of `obs[groupby]`, without writing to `uns`."""
    column = get_obs_column(adata, groupby)
    categories = column.cat.categories if column.dtype == "category" else natsorted(column.dropna().unique())
    colors = adata.uns.get(f"{groupby}_colors", ())
    if len(colors) < len(categories):
        colors = _get_scanpy_palette(len(categories))
    return dict(zip(map(str, categories), cycle(colors)))


def _sample_color_map(name: str, n_colors: int) -> list[Any]:
    """Return consecutive colors of a qualitative color map, or evenly spaced colors of a continuous one."""
    color_map = plt.get_cmap(name)
    if color_map.N <= _MAX_QUALITATIVE_COLORS:
        return list(color_map(np.arange(n_colors) % color_map.N))
    return list(color_map(np.linspace(0, 1, n_colors)))


def _get_scanpy_palette(n_colors: int) -> Sequence[Any]:
    """Return scanpy's default palette for a column with `n_colors` categories."""
    cycle_colors = plt.rcParams["axes.prop_cycle"].by_key().get("color", ())
    if n_colors <= len(cycle_colors):
        return cycle_colors
    if n_colors > 20 and find_spec("scanpy"):
        with warnings.catch_warnings():
            from scanpy.plotting import palettes
        return palettes.default_28 if n_colors <= 28 else palettes.default_102
    return _build_scanpy_default_20()


def _build_scanpy_default_20() -> list[str]:
    """Derive scanpy's `default_20` from matplotlib's `tab20`, because scanpy is optional and slow to import."""
    tab20 = matplotlib.color_sequences["tab20"]
    dark_then_light = (*range(0, 20, 2), *range(1, 20, 2))
    grays = (14, 15)
    colors = [to_hex(tab20[index]) for index in dark_then_light if index not in grays]
    colors[2] = "#279e68"
    colors[4] = "#aa40fc"
    colors[7] = "#b5bd61"
    return [*colors, "#ad494a", "#8c6d31"]
