"""The lineage tree along pseudotime and on an embedding."""

import matplotlib
import numpy as np
import pytest

from pseudodiff import InputError, get, pl, tl

LEFT = "Mono/Macro"
RIGHT = "$a_b$, late"


@pytest.fixture
def adata(fork):
    tl.lineages(fork, "clusters")
    return fork


def get_marker_positions(ax, marker):
    return np.concatenate([line.get_xydata() for line in ax.lines if line.get_marker() == marker])


def get_legend_labels(ax):
    return {text.get_text() for text in ax.get_legend().get_texts()}


def test_tree_plot_matches_edge_table(adata, tmp_path):
    ax = pl.tree(adata, show=False, save=tmp_path / "tree.png")
    rows = {label.get_text(): label.get_position()[1] for label in ax.get_yticklabels()}
    assert set(get_marker_positions(ax, "s")[:, 1]) == {rows[LEFT], rows[RIGHT]}
    texts = {text.get_position()[1]: text.get_text() for text in ax.texts}
    intervals = {round(bar.get_center()[1]): bar.get_bbox().intervalx for bar in ax.patches}
    for edge in get.tree(adata).itertuples():
        assert texts[rows[edge.child]] == f"{edge.probability:.2f}"
        np.testing.assert_allclose(intervals[rows[edge.child]], [edge.time_low, edge.time_high])
    pseudotime, row_position = ax.collections[0].get_offsets().T
    assert pseudotime[row_position.round() == rows["Stem"]].max() < 0.3
    assert len(pseudotime) == adata.n_obs
    assert {"root", "terminal state", "edge probability < 0.9", "interval of the branch time"} <= get_legend_labels(ax)


def test_each_fate_panel_shows_its_probabilities_and_path(adata):
    axes = pl.embedding(adata, color="fates", tree=True, show=False)
    fates = get.fates(adata)
    assert [ax.get_title() for ax in axes] == list(fates)
    for ax, fate in zip(axes, fates, strict=True):
        points = ax.collections[0]
        plotted_colors = points.get_facecolors()[np.argsort(points.get_offsets()[:, 0])]
        expected_colors = matplotlib.colormaps["viridis"](fates[fate].to_numpy()[adata.obsm["X_umap"][:, 0].argsort()])
        np.testing.assert_allclose(plotted_colors, expected_colors, atol=0.02)
        opaque_edges = [line.get_xydata() for line in ax.lines if line.get_alpha() == 1 and len(line.get_xdata()) > 1]
        assert len(opaque_edges) == 2
        _, tip_y = max((edge[-1] for edge in opaque_edges), key=lambda point: point[0])
        assert (tip_y > 0) == (fate == LEFT)


@pytest.mark.parametrize("color", ["clusters", LEFT])
def test_labels_on_data_lie_on_cells_of_their_group(adata, color, tmp_path):
    ax = pl.embedding(adata, color=color, tree=True, legend_loc="on data", show=False, save=tmp_path / "umap.png")
    assert len(ax.texts) == 4
    for label in ax.texts:
        is_anchor = (adata.obsm["X_umap"] == label.xy).all(1)
        assert adata.obs["clusters"][is_anchor].item() == label.get_text()
    assert "Stem" not in get_legend_labels(ax)


def test_tree_is_drawn_on_subset_without_cells_of_one_node(adata):
    subset = adata[adata.obs["clusters"] != "_Middle"]
    ax = pl.embedding(subset, tree=True, legend_loc="on data", show=False)
    assert {label.get_text() for label in ax.texts} == {"Stem", LEFT, RIGHT}
    assert len(get_marker_positions(ax, "s")) == 2


def test_numbered_lineages_are_labeled_with_marker_genes(fork):
    tl.lineages(fork)
    left_fate = get.fates(fork)[fork.obs["clusters"] == LEFT].mean().idxmax()
    title = pl.embedding(fork, color=left_fate, tree=True, show=False).get_title()
    assert title.startswith(f"{left_fate} (")
    assert title.count("left_") == 2
    assert title in [label.get_text() for label in pl.tree(fork, show=False).get_yticklabels()]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tree": True}, "tl.lineages"), ({"color": "fates"}, "tl.lineages"), ({"legend_loc": "best"}, "on data")],
)
def test_invalid_embedding_options_raise(fork, options, message):
    with pytest.raises(InputError, match=message):
        pl.embedding(fork, show=False, **options)
