"""The summary figure: an overview of the cells, and phase portraits of genes that change along pseudotime."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pseudodiff
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._input.layers import LayerChoice
from pseudodiff._input.lookup import read_var
from pseudodiff._input.storage import to_dense
from pseudodiff._preprocessing.subsampling import subsample_uniform
from pseudodiff._results.pseudotime import read_result
from pseudodiff._stats.trends import MIN_CELLS
from pseudodiff.pl._scatter import DEFAULT_BASES, find_default_basis

MAX_PLOTTED_CELLS = 5000
N_PLOTTED_GENES = 3
_N_CANDIDATE_GENES = 10 * N_PLOTTED_GENES

type OverviewPlotter = Callable[[AnnData, str, Axes], None]  # called with the subsample, the key and the first panel


def write_figure(adata: AnnData, path: Path, *, key: str, overview: OverviewPlotter | None = None) -> None:
    """Save the summary figure to `path`. `overview` replaces the default first panel."""
    subsample = _subsample_for_figure(adata, key)
    figure = Figure(figsize=(15, 3.6), layout="constrained")
    overview_panel, *gene_panels = figure.subplots(1, 1 + N_PLOTTED_GENES)
    draw_overview = overview or _draw_default_overview
    draw_overview(subsample, key, overview_panel)
    if subsample.n_obs >= MIN_CELLS:  # trends cannot be fitted to fewer cells, as in a small mapped query
        genes = _select_informative_genes(subsample, key)
        pseudodiff.pl.phase_uncertainty(subsample, genes, key=key, ax=gene_panels, show=False)
    for panel in gene_panels:
        if not panel.has_data():
            panel.remove()
    figure.savefig(path, dpi=150, bbox_inches="tight")


def _select_informative_genes(adata: AnnData, key: str) -> list[str]:
    """Select genes with a strong trend and enough counts for a phase portrait, preferring distinct trend shapes."""
    ranking = pseudodiff.tl.rank_genes(adata, key=key).loc[adata.var_names]
    sparser_layer: Any = adata.layers.get("unspliced", adata.layers["spliced"])
    ranking["score"] = ranking["effect_size"] * np.sqrt(1 + sparser_layer.getnnz(axis=0))
    candidates = ranking.sort_values("score", ascending=False).head(_N_CANDIDATE_GENES)
    is_repeated_shape = candidates["direction"].duplicated()
    return list(is_repeated_shape.sort_values(kind="stable").index[:N_PLOTTED_GENES])


def _draw_default_overview(adata: AnnData, key: str, ax: Axes) -> None:
    """Draw the cells on an embedding or, without one, the standard deviation of pseudotime against its mean."""
    if basis := find_default_basis(adata):
        pseudodiff.pl.embedding(adata, basis, key=key, ax=ax, show=False)
        ax.get_legend().remove()  # type: ignore[union-attr]  # the phase portraits have the same legend
        return
    result = read_result(adata, key)
    ax.scatter(result.mean, np.sqrt(result.var), c=result.mean, s=6, vmin=0, vmax=1, linewidths=0, rasterized=True)
    ax.set(title="cells", xlabel="mean pseudotime", ylabel="standard deviation of pseudotime", ylim=(0, None))


def _subsample_for_figure(adata: AnnData, key: str) -> AnnData:
    """Load a subsample of the cells that have a pseudotime, so that the figure's cost is independent of `n_obs`."""
    result = read_result(adata, key)
    valid_indices = result.valid_cell_indices
    rows = valid_indices[subsample_uniform(len(valid_indices), MAX_PLOTTED_CELLS)]
    config = ExpressionConfig.from_result(adata, result)
    *counts, is_missing = config.create_reader(adata).read(rows)
    layer_names = ("spliced", "unspliced") if config.has_unspliced else ("spliced",)
    layer_params = LayerChoice(layer_names[:1], layer_names[-1:]).to_params()
    obsm_keys = [name for name in (*DEFAULT_BASES, config.use_rep) if name and name in adata.obsm]
    embeddings = {name: to_dense(adata.obsm[name])[rows] for name in obsm_keys}
    subsample = AnnData(
        obs=pd.DataFrame(adata.obs.iloc[rows]).set_axis(rows.astype(str)),
        var=read_var(adata).set_axis(np.arange(adata.n_vars).astype(str)),
        layers=dict(zip(layer_names, counts, strict=False)),
        obsm={name: embedding for name, embedding in embeddings.items() if np.isfinite(embedding).all()},
        uns={key: {**adata.uns[key], "params": {**result.params, **layer_params}}},
    )
    subsample.obsm[result.keys.samples] = result.samples[rows]
    subsample.var_names = adata.var_names
    subsample.var_names_make_unique()
    return subsample[:, ~is_missing].copy() if is_missing.any() else subsample
