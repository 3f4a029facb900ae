"""Gene trends as tables, curves and heatmaps."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.stats import t

from pseudodiff import InputError, get, pl, tl

LEFT_LINEAGE = "Mono/Macro"
RIGHT_LINEAGE = "$a_b$, late"


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_trend_table_matches_plotted_curves_and_true_expression(fork):
    tl.lineages(fork, "clusters")
    table = get.gene_trends(fork, ["left_0", "rise"], lineage=True)
    ax = pl.gene_trends(fork, "left_0", lineage=True, show=False)
    assert get_legend_labels(ax) == list(get.fates(fork))
    assert len(ax.collections) == 2
    for line, name in zip(ax.lines, get_legend_labels(ax), strict=True):
        curve = table[(table["gene"] == "left_0") & (table["lineage"] == name)]
        np.testing.assert_allclose(line.get_xydata(), curve[["time", "expression"]], rtol=1e-5)
        expected = 1 + 80 * (curve["time"] - 0.5).clip(lower=0) * (name == LEFT_LINEAGE)
        np.testing.assert_allclose(curve["expression"], expected, atol=4)


def test_plot_shows_cells_without_bands(fork):
    (points,) = pl.gene_trends(fork, "rise", cells=True, bands=False, show=False).collections
    assert len(points.get_offsets()) == fork.n_obs
    assert np.corrcoef(points.get_offsets().T)[0, 1] > 0.85


def test_default_bands_exclude_pseudotime_scale_uncertainty(fork):
    samples = fork.obsm["pseudotime_samples"]
    samples **= np.geomspace(0.5, 2, samples.shape[1])
    widths = {}
    for bands in ("shape", "time"):
        table = get.gene_trends(fork, "rise", bands=bands)
        widths[bands] = (table["expression_high"] - table["expression_low"]).median()
    assert widths["shape"] < 3
    assert widths["time"] > 12
    assert get.gene_trends(fork, "rise").equals(get.gene_trends(fork, "rise", bands="shape"))


def test_replicates_are_plotted_and_give_t_interval(fork):
    mouse = np.arange(fork.n_obs) % 6
    fork.obs["mouse"] = mouse
    fork.obs["genotype"] = np.where(mouse < 3, "wild", "mutant")
    counts = fork.layers["spliced"].toarray()
    counts[:, 0] = (counts[:, 0] * np.array([0.8, 1, 1.2, 0.4, 0.5, 0.6])[mouse]).round()
    fork.layers["spliced"] = sp.csr_matrix(counts)
    options = {"groupby": "genotype", "sample_key": "mouse"}
    ax = pl.gene_trends(fork, "rise", show=False, **options)
    table = get.gene_trends(fork, "rise", **options)
    assert len(ax.lines) == 8
    assert get_legend_labels(ax) == ["mutant", "wild", "each mouse"]

    wild_type = table[table["group"] == "wild"]
    mean_row = wild_type[wild_type["sample"].isna()].iloc[50]
    replicate_values = [
        np.interp(mean_row["time"], curve["time"], curve["expression"]) for _, curve in wild_type.groupby("sample")
    ]
    expected_bounds = t.interval(0.95, 2, np.mean(replicate_values), np.std(replicate_values, ddof=1) / np.sqrt(3))
    np.testing.assert_allclose(
        mean_row[["expression_low", "expression_high"]].astype(float), expected_bounds, rtol=1e-4
    )
    assert mean_row["expression"] == pytest.approx(2 + 40 * mean_row["time"], rel=0.1)


def test_two_lineage_heatmap_is_mirrored_and_annotated_with_groups(fork):
    tl.lineages(fork, "clusters")
    ax = pl.heatmap(fork, n_genes=16, lineage=[LEFT_LINEAGE, RIGHT_LINEAGE], groupby="clusters", show=False)
    assert [label.get_text().split("_")[0] for label in ax.get_yticklabels()] == ["left"] * 8 + ["right"] * 8
    left_image, right_image = ax.images
    assert left_image.get_extent()[1] < -0.9
    assert right_image.get_extent()[1] > 0.9
    assert left_image.get_array()[:8, -1].min() > 0.9
    assert right_image.get_array()[:8].max() < 0.2
    colors = {
        text: handle.get_facecolor()
        for text, handle in zip(get_legend_labels(ax), ax.get_legend().legend_handles, strict=True)
    }
    leftmost_bar = max((bar for bar in ax.patches if bar.get_x() < -0.9), key=lambda bar: abs(bar.get_height()))
    assert leftmost_bar.get_facecolor() == colors[LEFT_LINEAGE]


def test_invalid_bands_or_axis_raises(fork):
    with pytest.raises(InputError, match="'shape' or 'time'"):
        pl.gene_trends(fork, "rise", bands="wide")
    with pytest.raises(InputError, match="numeric column"):
        pl.gene_trends(fork, "rise", x="clusters")
    with pytest.raises(InputError, match="`period` must be a positive"):
        pl.gene_trends(fork, "rise", x="time", period=0)


def test_three_lineage_heatmap_places_lineages_side_by_side(fork):
    tl.lineages(fork, "clusters")
    ax = pl.heatmap(fork, ["left_0", "right_0"], lineage=[LEFT_LINEAGE, RIGHT_LINEAGE, LEFT_LINEAGE], show=False)
    assert (np.diff([image.get_extent()[:2] for image in ax.images], axis=0) > 0.9).all()
    final_values = [image.get_array()[:, -1] for image in ax.images]
    np.testing.assert_allclose(final_values, [[1, 0], [0, 1], [1, 0]], atol=0.1)


def test_obs_column_replaces_pseudotime_axis(fork):
    fork.obs["hours"] = (24 + 48 * fork.obs["time"]).where(np.arange(fork.n_obs) > 50)
    ax = pl.gene_trends(fork, "rise", x="hours", show=False)
    hours, expression = ax.lines[0].get_data()
    assert ax.get_xlabel() == "hours"
    np.testing.assert_allclose(expression, 2 + 40 * (hours - 24) / 48, atol=2.5)


def test_periodic_trend_is_continuous_across_origin(fork):
    fork.obs["phase"] = 360 * (fork.obs["time"] - 0.4)  # the pulse peaks at phase 0
    curve = get.gene_trends(fork, "pulse", x="phase", period=360)
    assert list(curve["time"].iloc[[0, -1]]) == [0, 360]
    assert curve["expression"].iloc[0] == pytest.approx(curve["expression"].iloc[-1])
    assert curve["expression"].iloc[0] == pytest.approx(42, abs=3)


def test_shallow_cells_and_reversed_samples_do_not_widen_default_bands(fork, store):
    def compute_band_width():
        table = get.gene_trends(fork, "rise")
        return (table["expression_high"] - table["expression_low"]).median()

    deep_width = compute_band_width()
    counts = fork.layers["spliced"].toarray()
    counts[::4] = np.random.default_rng(0).binomial(counts[::4].astype(int), 0.005)
    fork.layers["spliced"] = sp.csr_matrix(counts)
    store(fork, fork.obs["time"], n_reversed=10)
    assert compute_band_width() < 2 * deep_width


def test_numeric_lineage_is_selected_by_integer_or_fate_column(fork):
    fork.obs["cluster"] = fork.obs["clusters"].cat.codes
    lineage_code = fork.obs["clusters"].cat.categories.get_loc(RIGHT_LINEAGE)
    tl.lineages(fork, "cluster", terminal_states=lineage_code)
    for lineage in (lineage_code, get.fates(fork)[[str(lineage_code)]].columns):
        assert get_legend_labels(pl.gene_trends(fork, "rise", lineage=lineage, show=False)) == [str(lineage_code)]
