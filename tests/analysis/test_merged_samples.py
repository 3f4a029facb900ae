"""Downstream tools on two concatenated samples, one of which lacks genes or an embedding."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import pseudodiff
from pseudodiff import InputError
from pseudodiff.cli.figure import write_figure

UNMEASURED_GENES = ["pulse", *(f"steady_{i}" for i in range(30))]


@pytest.fixture(params=["counts", "moments"])
def merged(request, fork):
    """The late cells form the second sample, so that treating NaN as 0 would create a strong spurious trend."""
    fork.obs["first"] = fork.obs["time"] < 0.6
    for name, moment_layer in (("spliced", "Ms"), ("unspliced", "Mu")):
        values = fork.layers[name].toarray()
        values[np.ix_(~fork.obs["first"], fork.var_names.isin(UNMEASURED_GENES))] = np.nan
        fork.layers[name] = values
        if request.param == "moments":
            fork.layers[moment_layer] = values
    return fork


def test_unmeasured_genes_do_not_change_rank_genes_or_velocity(merged, caplog):
    complete = merged[:, ~merged.var_names.isin(UNMEASURED_GENES)].copy()
    actual = pseudodiff.tl.rank_genes(merged)
    expected = pseudodiff.tl.rank_genes(complete)
    assert f"Excluded {len(UNMEASURED_GENES)} genes" in caplog.text
    pd.testing.assert_series_equal(actual["effect_size"], expected["effect_size"], check_like=True, atol=1e-4)
    for adata in (merged, complete):
        adata.obsm["X_pca"] = adata.obsm["X_umap"]
        pseudodiff.tl.velocity(adata)
    velocity = merged.to_df("pseudotime_velocity")
    assert (velocity[UNMEASURED_GENES] == 0).all(axis=None)
    np.testing.assert_allclose(velocity[complete.var_names], complete.layers["pseudotime_velocity"], atol=1e-2)


@pytest.mark.parametrize("plot", ["phase_uncertainty", "gene_trends", "heatmap"])
def test_plotting_unmeasured_gene_raises(merged, plot):
    with pytest.raises(InputError, match="of 'pulse' are NaN"):
        getattr(pseudodiff.pl, plot)(merged, ["rise", "pulse"], show=False)


def test_unmeasured_gene_is_available_when_masked_to_measured_sample(merged):
    assert pseudodiff.tl.rank_genes(merged, mask_obs="first").loc["pulse", "peak_time"] == pytest.approx(0.4, abs=0.05)
    (curve,) = pseudodiff.pl.gene_trends(merged, "pulse", mask_obs="first", show=False).lines
    assert curve.get_xdata()[curve.get_ydata().argmax()] == pytest.approx(0.4, abs=0.05)


def test_summary_figure_omits_unmeasured_genes(merged, tmp_path):
    write_figure(merged, tmp_path / "summary.svg", key="pseudotime")
    svg_text = (tmp_path / "summary.svg").read_text()
    assert "unspliced" in svg_text
    assert not any(f"<!-- {name} -->" in svg_text for name in UNMEASURED_GENES)


def test_normalizing_small_gene_subset_raises(fork):
    with pytest.raises(InputError, match="all of its genes"):
        pseudodiff.pl.gene_trends(fork[:, ["rise", "pulse"]], "rise", show=False)


@pytest.mark.parametrize("transform", [sp.csr_matrix, lambda points: np.where(points[:, :1] > 0.6, np.nan, points)])
def test_graph_connects_similar_cells_with_sparse_or_nan_pca(fork, transform):
    fork.obsm["X_pca"] = transform(fork.obsm["X_umap"])
    pseudodiff.tl.transition_matrix(fork)
    sources, targets = fork.obsp["pseudotime_transitions"].nonzero()
    pseudotime = fork.obs["time"].to_numpy()
    assert np.abs(pseudotime[sources] - pseudotime[targets]).mean() < 0.05
