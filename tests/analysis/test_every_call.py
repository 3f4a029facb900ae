"""Contracts of every public function of `tl`, `pl` and `get`. A new function needs an entry in `CASES`."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass, field

import anndata as ad
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from assertions import ANNDATA_ATTRIBUTES, assert_adata_equal

from pseudodiff import InputError, get, pl, tl

PUBLIC_FUNCTIONS = {
    f"{module.__name__.removeprefix('pseudodiff.')}.{name}": function
    for module in (tl, pl, get)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if not name.startswith("_")
}
KEY = "custom"
# Both labels are invalid mathtext, so rendering raises unless they are drawn as plain text.
GENE = r"$\no_such$"
ROOT_CLUSTER = r"$\nor_this$"
TERMINAL_CLUSTERS = ["Mono/Macro", "$a_b$, late"]
DESIGN = {"groupby": "condition", "sample_key": "sample"}


@dataclass(frozen=True)
class Case:
    """A valid call of a public function on the `dataset` fixture."""

    options: dict = field(default_factory=dict)
    prerequisite: str | None = None  # the case that must run first; `dataset` already has a stored pseudotime
    writes_slots: bool = False
    supports_cell_subset: bool = True  # whether cells may be dropped after `prerequisite`
    n_panels: int = 1
    key: str = KEY
    wrapper: Callable | None = None  # called in place of the public function


def map_onto_self(adata, **options):
    return tl.ingest(adata, adata, copy=True, **options)


CASES = {
    "get.fates": Case(prerequisite="tl.lineages"),
    "get.gene_pseudotime": Case(prerequisite="tl.gene_pseudotime"),
    "get.gene_trends": Case({"genes": GENE}),
    "get.tree": Case(prerequisite="tl.lineages"),
    "pl.compare": Case(DESIGN),
    "pl.direction": Case({"n_genes": 1}, n_panels=4),
    "pl.embedding": Case(),
    "pl.gene_modules": Case({"n_modules": 1}),
    "pl.gene_trends": Case({"genes": GENE}),
    "pl.group_order": Case({"groupby": "clusters"}),
    "pl.heatmap": Case({"genes": [GENE, "fall", "pulse", "dip", "contrary"]}),
    "pl.phase_uncertainty": Case({"genes": GENE}),
    "pl.real_time": Case({"time_key": "day", "groupby": "clusters"}),
    "pl.tree": Case(prerequisite="tl.lineages"),
    "tl.circular_pseudotime": Case(writes_slots=True, key=f"{KEY}_phase"),
    "tl.compare": Case({"groupby": "left", "sample_key": "clusters"}),
    "tl.compare_abundance": Case(DESIGN),
    "tl.compare_fates": Case(DESIGN, prerequisite="tl.lineages"),
    "tl.compare_genes": Case(DESIGN),
    "tl.compare_timing": Case({"time_key": "day", **DESIGN}),
    "tl.driver_genes": Case({"lineage": "Mono/Macro"}, prerequisite="tl.lineages"),
    "tl.gene_modules": Case(),
    "tl.gene_order": Case({"genes": [GENE, "pulse"]}),
    "tl.gene_pseudotime": Case({"genes": "pulse", "n_samples": 4}, writes_slots=True),
    "tl.gene_set_trends": Case({"gene_sets": {"set": [GENE, "pulse", "contrary"]}}),
    "tl.group_order": Case({"groupby": "clusters"}),
    "tl.ingest": Case(prerequisite="tl.pseudotime", wrapper=map_onto_self),
    "tl.lineages": Case({"groupby": "clusters", "terminal_states": TERMINAL_CLUSTERS}, writes_slots=True),
    "tl.pseudotime": Case({"n_samples": 4}, writes_slots=True),
    "tl.rank_genes": Case(),
    "tl.real_time": Case({"time_key": "day"}, writes_slots=True),
    "tl.to_cellrank": Case(prerequisite="tl.lineages", writes_slots=True, supports_cell_subset=False),
    "tl.transition_matrix": Case(writes_slots=True),
    "tl.velocity": Case(writes_slots=True),
}


def get_key_parameter(name):
    """Return "key_added" for a function that creates a run, and "key" for one that reads a run."""
    signature = inspect.signature(PUBLIC_FUNCTIONS[name], annotation_format=Format.STRING)
    return "key_added" if "key_added" in signature.parameters else "key"


PLOT_NAMES = [name for name in CASES if name.startswith("pl.")]
TOOL_NAMES = [name for name in CASES if name not in PLOT_NAMES]
RUN_READER_NAMES = [name for name in CASES if get_key_parameter(name) == "key"]
DEPENDENT_NAMES = [name for name, case in CASES.items() if case.prerequisite]


def call_function(name, adata, **options):
    case = CASES[name]
    function = case.wrapper or PUBLIC_FUNCTIONS[name]
    return function(adata, **case.options, **{get_key_parameter(name): case.key}, **options)


def run_prerequisite(name, adata):
    if CASES[name].prerequisite:
        call_function(CASES[name].prerequisite, adata)


def format_call_pattern(name):
    """Return a regular expression for the call of `name` on `KEY` that an error message suggests."""
    return rf"{re.escape(name)}\(adata(, \w+)?, {get_key_parameter(name)}='{KEY}'\)"


def get_text_artists(figure):
    return [artist for artist in figure.findobj(matplotlib.text.Text) if artist.get_text()]


def remove_run_slots(adata):
    """Return a copy of `adata` without the slots whose names start with `KEY`, or that CellRank reads."""
    adata = adata.copy()
    for attribute in set(ANNDATA_ATTRIBUTES) - {"X"}:
        container = getattr(adata, attribute)
        for slot in list(container):
            if re.match(rf"{KEY}|lineages_fwd|term_states_fwd", str(slot)):
                del container[slot]
    return adata


@pytest.fixture
def counts(fork_counts):
    """The bifurcation with `X`, two conditions of three samples each, and labels that are invalid mathtext."""
    adata = fork_counts
    adata.X = adata.layers["spliced"].copy()
    adata.var_names = [GENE, *adata.var_names[1:]]
    adata.obs["clusters"] = adata.obs["clusters"].cat.rename_categories({"Stem": ROOT_CLUSTER})
    sample_index = np.arange(adata.n_obs) * 6 // adata.n_obs
    adata.obs["sample"] = pd.Categorical(sample_index.astype(str))
    adata.obs["condition"] = pd.Categorical(np.where(sample_index < 3, "control", "treated"))
    adata.obs["day"] = (3 * adata.obs["time"]).round()
    adata.obs["is_masked"] = np.arange(adata.n_obs) % 5 == 0
    return adata


@pytest.fixture
def dataset(counts, store):
    """`counts` with a run under `KEY` that masks a fifth of the cells."""
    return store(counts, counts.obs["time"].mask(counts.obs["is_masked"]), key=KEY)


def test_every_public_function_has_a_case():
    assert set(CASES) == set(PUBLIC_FUNCTIONS)


@pytest.mark.parametrize("name", RUN_READER_NAMES)
def test_missing_run_raises_with_the_required_call(counts, name):
    required_names = {"tl.pseudotime", CASES[name].prerequisite} - {None}
    with pytest.raises(InputError, match="|".join(map(format_call_pattern, required_names))):
        call_function(name, counts)
    assert not plt.get_fignums()


@pytest.mark.parametrize("name", DEPENDENT_NAMES)
def test_missing_prerequisite_raises_with_the_required_call(dataset, name):
    original = dataset.copy()
    with pytest.raises(InputError, match=format_call_pattern(CASES[name].prerequisite)):
        call_function(name, dataset)
    assert_adata_equal(dataset, original)
    assert not plt.get_fignums()


@pytest.mark.parametrize("name", CASES)
def test_function_modifies_only_its_own_slots(dataset, name):
    run_prerequisite(name, dataset)
    original = dataset.copy()
    call_function(name, dataset, **({"show": False} if name in PLOT_NAMES else {}))
    if CASES[name].writes_slots:
        assert_adata_equal(remove_run_slots(dataset), remove_run_slots(original))
    else:
        assert_adata_equal(dataset, original)


@pytest.mark.parametrize("name", TOOL_NAMES)
@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_tool_accepts_view_with_masked_cells(dataset, name):
    run_prerequisite(name, dataset)
    original = dataset.copy()
    view = dataset[::2, :80] if CASES[name].supports_cell_subset else dataset[:, :80]
    is_masked = view.obs["is_masked"].to_numpy()

    output = call_function(name, view)

    assert_adata_equal(dataset, original)
    assert view.is_view != CASES[name].writes_slots
    if name == "get.fates":
        np.testing.assert_array_equal(output.isna().all(axis=1), is_masked)
    elif name == "tl.compare_genes":
        is_finite = np.isfinite(output.select_dtypes("number").iloc[:, 0])
        assert list(output.index[~is_finite]) == ["silent"]  # the only gene without spliced counts
    elif isinstance(output, pd.DataFrame):
        assert np.isfinite(output.select_dtypes("number").iloc[:, 0]).all()
    elif name == "tl.velocity":
        velocity = view.layers[f"{KEY}_velocity"]
        np.testing.assert_array_equal(velocity.any(1), ~is_masked)
        assert np.isfinite(velocity).all()
    elif name in ("tl.transition_matrix", "tl.lineages"):
        transitions = view.obsp[f"{KEY}_transitions"]
        np.testing.assert_allclose(transitions.sum(1), 1)
        np.testing.assert_array_equal(transitions.diagonal(), is_masked)


@pytest.mark.parametrize("name", TOOL_NAMES)
def test_tool_gives_equal_results_on_backed_file(dataset, tmp_path, name):
    run_prerequisite(name, dataset)
    path = tmp_path / "cells.h5ad"
    dataset.write_h5ad(path)
    backed = ad.read_h5ad(path, backed="r")
    in_memory = ad.read_h5ad(path)

    actual = call_function(name, backed)
    expected = call_function(name, in_memory)

    assert_adata_equal(backed.to_memory(), in_memory)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    elif isinstance(expected, ad.AnnData):
        assert_adata_equal(actual, expected)


@pytest.mark.parametrize("name", PLOT_NAMES)
def test_plot_draws_literal_labels_and_diagnostic_warning(counts, store, tmp_path, name):
    adata = store(counts, counts.obs["time"].mask(counts.obs["is_masked"]), n_reversed=10, key=KEY)
    run_prerequisite(name, adata)
    view = adata[::2]
    original_rc_params = dict(matplotlib.rcParams)
    figure, axes = plt.subplots(1, CASES[name].n_panels)
    path = tmp_path / "plot.png"

    returned_axes = call_function(name, view, ax=axes, show=False, save=path)

    assert returned_axes == (axes if CASES[name].n_panels == 1 else list(axes))
    assert path.stat().st_size > 0
    assert len(plt.get_fignums()) == 1
    text_artists = get_text_artists(figure)
    assert any("is uncertain" in artist.get_text() for artist in text_artists)
    assert not any(artist.get_parse_math() for artist in text_artists if "$" in artist.get_text())
    assert view.is_view
    assert {**matplotlib.rcParams, "backend": ""} == {**original_rc_params, "backend": ""}


@pytest.mark.parametrize(
    ("save", "expected_path"),
    [(True, "figures/embedding.pdf"), ("_a.png", "figures/embedding_a.png"), ("b.svg", "b.svg")],
)
def test_plot_is_saved_and_shown(fork, tmp_path, monkeypatch, save, expected_path):
    show_calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: show_calls.append(True))
    assert pl.embedding(fork, save=save) is None
    assert show_calls
    assert (tmp_path / expected_path).exists()


def test_marker_color_encodes_mean_and_area_encodes_variance(fork):
    fork.obs["pseudotime_var"] = fork.obs["time"] ** 2
    ax = pl.embedding(fork, color_map="gray", show=False)
    markers = ax.collections[0]
    marker_order = markers.get_offsets()[:, 0].argsort()
    obs = fork.obs.iloc[fork.obsm["X_umap"][:, 0].argsort()]
    np.testing.assert_allclose(markers.get_facecolors()[marker_order, 0], obs["pseudotime_mean"], atol=0.01)
    assert np.corrcoef(markers.get_sizes()[marker_order], obs["pseudotime_var"])[0, 1] > 0.999
    labels = {artist.get_text() for artist in get_text_artists(ax.figure)}
    assert {"pseudotime variance", "mean pseudotime"} <= labels


def test_legend_uses_category_names_and_scanpy_colors(fork):
    fork.uns["clusters_colors"] = ["#ff0000", "#00ff00", "#0000ff", "#000000"]
    legend = pl.phase_uncertainty(fork, "rise", color="clusters", show=False).get_legend()
    assert [text.get_text() for text in legend.get_texts()[:4]] == list(fork.obs["clusters"].cat.categories)
    assert [handle.get_color() for handle in legend.legend_handles[:4]] == fork.uns["clusters_colors"]


def test_zoom_selects_regions_of_lowest_and_highest_variance(fork):
    fork.obs["pseudotime_var"] = fork.obs["time"]
    low_variance_box, high_variance_box = pl.phase_uncertainty(fork, "rise", zoom=True, show=False).patches
    assert low_variance_box.get_x() < 10
    assert high_variance_box.get_x() > 30


def test_zoom_draws_distinct_posterior_samples_in_given_box(fork):
    ax = pl.phase_uncertainty(fork, "rise", zoom=[(10, 20, 5, 15)], show=False)
    tiles = [tile for tile in ax.figure.figure.axes if tile.get_title().startswith("posterior")]
    assert len(tiles) == 4
    assert all(tile.get_xlim() == (10, 20) for tile in tiles)
    assert not np.array_equal(tiles[0].collections[0].get_facecolors(), tiles[1].collections[0].get_facecolors())


def test_gene_trend_matches_true_curve(fork):
    pseudotime, expression = pl.gene_trends(fork, "rise", show=False).lines[0].get_data()
    np.testing.assert_allclose(expression, 2 + 40 * pseudotime, atol=2.5)


def test_heatmap_sorts_genes_by_peak_and_limits_their_number(fork):
    ax = pl.heatmap(fork, ["rise", "pulse", "fall"], show=False)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["fall", "pulse", "rise"]
    assert len(pl.heatmap(fork, n_genes=7, show=False).get_yticks()) == 7


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda adata: pl.phase_uncertainty(adata, "puls"), "'pulse'"),
        (lambda adata: pl.phase_uncertainty(adata, "rise", zoom=[(2, 1, 0, 1)]), "low to high"),
        (lambda adata: pl.phase_uncertainty(adata, ["rise", "fall"], ax=plt.subplot()), "expected 2, got 1"),
        (lambda adata: pl.embedding(adata, "tsne"), "X_umap"),
        (lambda adata: pl.embedding(adata, color="cluster"), "'clusters'"),
        (lambda adata: pl.gene_trends(adata, "rise", lineage="a"), r"tl\.lineages"),
        (lambda adata: pl.heatmap(adata, n_genes=0), "n_genes"),
        (lambda adata: tl.group_order(adata, "time"), "group labels"),
        (lambda adata: tl.rank_genes(adata, level=95), "between 0 and 1"),
        (lambda adata: tl.compare(adata, "left", sample_key=None, mask_obs="left"), "two conditions"),
        (lambda adata: tl.compare(adata, "clusters", sample_key=None, reference="stem"), "Stem"),
    ],
)
def test_invalid_argument_raises_with_the_cause(fork, invalid_call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        invalid_call(fork)
