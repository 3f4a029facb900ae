"""Tests of phase portraits, embedding plots, and the command line's summary figure and cell table."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from matplotlib.colors import to_hex
from matplotlib.text import Text

import pseudodiff
from pseudodiff import InputError
from pseudodiff._results.pseudotime import read_result
from pseudodiff.cli.figure import write_figure
from pseudodiff.cli.tables import build_cell_table, write_csv
from pseudodiff.pl._colors import get_group_colors


@pytest.fixture
def adata(simulated):
    """Simulated cells with a pseudotime result and a random embedding."""
    pseudodiff.tl.pseudotime(simulated, n_samples=20)
    simulated.obsm["X_umap"] = np.random.default_rng(0).random((simulated.n_obs, 2))
    return simulated


def get_texts(artist):
    return [text.get_text() for text in artist.findobj(Text)]


def test_steady_state_line_passes_through_extremes_of_phase_portrait(adata):
    induction = np.linspace(-0.1, 1.1, adata.n_obs).clip(0, 1)[:, None] * np.ones(adata.n_vars)
    adata.layers["Ms"] = 4 * induction
    adata.layers["Mu"] = induction + 0.3 * np.sin(np.pi * induction)
    [line] = pseudodiff.pl.phase_uncertainty(adata, adata.var_names[0], show=False).lines
    np.testing.assert_allclose(line.get_xydata(), [[0, 0], [4, 1]], atol=1e-5)


def test_multi_panel_figure_has_one_variance_legend(adata):
    for axes in (
        pseudodiff.pl.embedding(adata, color=[None, "clusters", "true_time", "lineage"], show=False),
        pseudodiff.pl.phase_uncertainty(adata, adata.var_names[:2], zoom=True, show=False),
    ):
        assert get_texts(axes[0].figure.figure).count("pseudotime variance") == 1


def test_per_gene_portrait_shows_direction_confidence(adata):
    genes = list(adata.var_names[:2])
    pseudodiff.tl.gene_pseudotime(adata, genes, n_samples=4)
    adata.uns["pseudotime_genes"]["direction_confidence"] = np.array([0.97, 0.897])
    confident_panel, uncertain_panel = pseudodiff.pl.phase_uncertainty(adata, genes, per_gene=True, show=False)
    assert "direction confidence 0.97" in get_texts(confident_panel)
    assert "low direction confidence 0.89" in get_texts(uncertain_panel)


@pytest.mark.parametrize("n_groups", [3, 12, 20, 25])
def test_group_colors_match_scanpy(n_groups):
    with warnings.catch_warnings(action="ignore"):
        scanpy = pytest.importorskip("scanpy")
        labels = [f"type {i}" for i in range(n_groups)]
        adata = AnnData(obs=pd.DataFrame({"type": labels * 2}), obsm={"X_umap": np.zeros((2 * n_groups, 2))})
        colors = get_group_colors(adata, "type", labels, None)
        assert not adata.uns
        scanpy.pl.umap(adata, color="type", show=False)
    assert list(map(to_hex, colors)) == list(map(to_hex, adata.uns["type_colors"]))


def test_portrait_without_unspliced_counts_shows_expression_against_pseudotime(adata, tmp_path):
    adata.layers.clear(keep_x=True)
    pseudodiff.tl.pseudotime(adata, root={"clusters": "Stage 1"}, n_samples=4)
    gene = pseudodiff.tl.rank_genes(adata).index[0]
    panel = pseudodiff.pl.phase_uncertainty(adata, gene, zoom=True, show=False)
    pseudotime, expression = np.array(panel.collections[0].get_offsets()).T
    np.testing.assert_allclose(np.sort(pseudotime), np.sort(adata.obs["pseudotime_mean"]))
    sorted_counts = adata.to_df()[gene].iloc[adata.obs["pseudotime_mean"].argsort()]
    rolling_mean = sorted_counts.rolling(30, 1, center=True).mean()
    assert np.corrcoef(expression[pseudotime.argsort()], rolling_mean)[0, 1] > 0.8

    with plt.rc_context({"svg.fonttype": "none"}):
        write_figure(adata, tmp_path / "summary.svg", key="pseudotime")
    for figure_text in (" ".join(get_texts(panel.figure.figure)), (tmp_path / "summary.svg").read_text()):
        assert "expression" in figure_text
        assert "spliced" not in figure_text
        assert "steady" not in figure_text
    with pytest.raises(InputError, match="unspliced counts, and there are none"):
        pseudodiff.tl.gene_pseudotime(adata, gene)


def test_cell_table_contains_credible_interval_and_fates(adata, tmp_path):
    adata.obs["is_selected"] = np.arange(adata.n_obs) > 0
    pseudodiff.tl.pseudotime(adata, root={"clusters": "Stage 1"}, mask_obs="is_selected")
    pseudodiff.tl.lineages(adata, "clusters", terminal_states=["Stage 4", "Stage 5"])
    write_csv(build_cell_table(adata, read_result(adata, "pseudotime")), tmp_path / "cells.csv")
    table = pd.read_csv(tmp_path / "cells.csv", index_col=0)
    assert table.iloc[0].isna().all()
    samples = adata.obsm["pseudotime_samples"]
    lower, upper = table[["pseudotime_low", "pseudotime_high"]].to_numpy().T[..., None]
    is_covered = (lower <= samples) & (samples <= upper)
    assert is_covered[1:].mean() == pytest.approx(0.9, abs=0.02)
    np.testing.assert_allclose(table[["fate_Stage 4", "fate_Stage 5"]], pseudodiff.get.fates(adata), atol=1e-6)
