"""The lineage tree, its fate probabilities, and their export to CellRank."""

import itertools
import subprocess
import sys

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from assertions import assert_adata_equal
from hypothesis import given, settings
from hypothesis import strategies as st

from pseudodiff import InputError, Model, get, pl, tl
from pseudodiff._models.lineage.spanning_trees import compute_edge_marginals
from pseudodiff._models.model import create_network
from pseudodiff._preprocessing.subsampling import subsample_stratified

LEFT = "Mono/Macro"
RIGHT = "$a_b$, late"
FORK_PARENTS = {"_Middle": "Stem", LEFT: "_Middle", RIGHT: "_Middle"}
# Each lineage is a list of segments, as (name, start pseudotime).
NESTED_LINEAGES = [[("a", 0.25)], [("bc", 0.25), ("b", 0.6)], [("bc", 0.25), ("c", 0.6)]]
MARKERS_PER_SEGMENT = 12


def get_parents(adata):
    return get.tree(adata).set_index("child")["parent"].fillna("none").to_dict()


def simulate_lineages(lineages, pseudotime, lineage_index, rng):
    """Each segment induces its marker genes. Another 40 genes are transient, and 40 are constant."""
    n_cells = len(pseudotime)
    names = sorted({name for segments in lineages for name, _ in segments})
    marker_rates = np.full((n_cells, len(names), MARKERS_PER_SEGMENT), 0.3)
    for lineage, segments in enumerate(lineages):
        is_in_lineage = lineage_index == lineage
        for name, start in segments:
            elapsed = pseudotime[is_in_lineage, None] - start - np.linspace(0, 0.15, MARKERS_PER_SEGMENT)
            marker_rates[is_in_lineage, names.index(name)] += 15 * (elapsed / 0.2).clip(0, 1)
    transient_rates = 0.5 + 8 * np.exp(-0.5 * ((pseudotime[:, None] - np.linspace(-0.1, 1.1, 40)) / 0.15) ** 2)
    rates = np.hstack([marker_rates.reshape(n_cells, -1), transient_rates, np.full((n_cells, 40), 6)])
    layers = {
        name: sp.csr_matrix(rng.poisson(scale * rates).astype(np.float32))
        for name, scale in (("spliced", 1), ("unspliced", 0.3))
    }
    return ad.AnnData(layers=layers, shape=rates.shape)


@pytest.mark.parametrize("seed", range(3))
def test_edge_marginals_match_enumeration_of_all_trees(seed):
    weights = np.random.default_rng(seed).random((5, 4)) * (1 - np.eye(5, 4))
    expected = np.zeros_like(weights)
    for parents in itertools.product(range(5), repeat=4):
        ancestors = np.arange(4)
        for _ in range(4):
            ancestors = np.array([*parents, 4])[ancestors]
        is_acyclic = (ancestors == 4).all()
        expected[parents, range(4)] += is_acyclic * weights[parents, range(4)].prod()
    np.testing.assert_allclose(compute_edge_marginals(torch.from_numpy(weights)), expected / expected.sum(0))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(1, 70))
def test_stratified_subsample_truncates_only_largest_strata(strata, max_rows):
    strata = np.array(strata)
    rows = subsample_stratified(strata, np.random.default_rng(0), max_rows)
    sampled_counts = np.bincount(strata[rows], minlength=6)
    is_truncated = sampled_counts < np.bincount(strata, minlength=6)
    assert len(set(rows)) == min(max_rows, len(strata))
    assert (sampled_counts[is_truncated] >= sampled_counts.max() - 1).all()


def test_progenitor_fates_are_invariant_to_terminal_cluster_resolution(fork):
    coarse_labels = fork.obs["clusters"].astype(str)
    is_mature = (coarse_labels == LEFT) & (fork.obs["pseudotime_mean"] > 0.93)
    mean_fates = []
    for labels in (coarse_labels, coarse_labels.mask(is_mature, "mature")):
        fork.obs["group"] = labels
        tl.lineages(fork, "group")
        mean_fates.append(get.fates(fork)[RIGHT][coarse_labels == "Stem"].mean())
    assert "mature" in get.fates(fork)
    assert mean_fates[1] == pytest.approx(mean_fates[0], abs=0.08)


def test_compare_genes_includes_group_without_fate(fork):
    fork.obs["mouse"] = np.arange(fork.n_obs) % 8
    fork.obs["mutant"] = fork.obs["mouse"] >= 4
    constant_gene = fork.n_vars - 1
    counts = fork.layers["spliced"].toarray()
    counts[fork.obs["mutant"] & (fork.obs["clusters"] == RIGHT), constant_gene] *= 6
    fork.layers["spliced"] = counts
    tl.lineages(fork, "clusters", forbidden_edges=[(parent, RIGHT) for parent in ("Stem", "_Middle", LEFT)])
    assert list(get.fates(fork)) == [LEFT]
    table = tl.compare_genes(fork, "mutant", sample_key="mouse")
    assert list(table.index[table["q_value"] < 0.05]) == [fork.var_names[constant_gene]]


def test_bifurcation_is_recovered_with_groups(fork, tmp_path):
    tl.lineages(fork, "clusters")
    edges = get.tree(fork).set_index("child")
    assert get_parents(fork) == FORK_PARENTS
    assert (edges["probability"] > 0.9).all()
    assert edges["time"][[LEFT, RIGHT]].between(0.5, 0.62).all()
    assert (edges["time_low"] < edges["time"]).all()
    assert (edges["time"] < edges["time_high"]).all()
    assert get.tree(fork, alternatives=True).groupby("child")["probability"].sum().between(0.97, 1.001).all()

    fates = get.fates(fork)
    obs = fork.obs
    is_early = obs["time"] < 0.3
    is_late = obs["time"] > 0.7
    assert set(fates) == {LEFT, RIGHT}
    assert list(obs["pseudotime_initial_states"].cat.categories) == ["Stem"]
    np.testing.assert_allclose(fates.sum(axis=1), 1, rtol=1e-5)
    assert ((fates[LEFT] > 0.9) == obs["left"])[is_late].all()
    assert fates[LEFT][is_early].between(0.35, 0.65).all()
    assert obs["pseudotime_fate_entropy"][is_early].min() > 0.9
    assert obs["pseudotime_fate_entropy"][is_late].max() < 0.3

    effect_sizes = {name: tl.rank_genes(fork, lineage=name).loc["left_0", "effect_size"] for name in fates}
    assert effect_sizes[LEFT] > 0.7
    assert effect_sizes[RIGHT] < 0.2
    assert list(get.fates(fork[obs["clusters"] == "Stem"])) == list(fates)
    fork.write_h5ad(tmp_path / "cells.h5ad")
    assert get.tree(ad.read_h5ad(tmp_path / "cells.h5ad")).equals(get.tree(fork))


def test_tree_is_stored_under_released_keys(fork):
    tl.lineages(fork, "clusters")
    stored_keys = set(fork.uns["pseudotime_lineages"]["tree"])
    assert stored_keys == {"names", "root", "parent", "probability", "times", "terminal", "aside", "converging"}


def test_model_parameter_selects_network(fork, tmp_path):
    tl.lineages(fork, "clusters")
    pretrained_edges = get.tree(fork)
    tl.lineages(fork, "clusters", model=Model.load("lineages"))
    assert get.tree(fork).equals(pretrained_edges)
    Model(create_network("lineage", 0), "lineage", "untrained").save(tmp_path / "untrained.safetensors")
    tl.lineages(fork, "clusters", model=tmp_path / "untrained.safetensors")
    assert get.tree(fork)["probability"].max() < pretrained_edges["probability"].min()


def test_nested_branches_are_recovered_without_groups(store):
    rng = np.random.default_rng(0)
    pseudotime = rng.random(900)
    lineage_index = rng.integers(3, size=900)
    adata = store(simulate_lineages(NESTED_LINEAGES, pseudotime, lineage_index, rng), pseudotime)
    tl.lineages(adata)
    top_fate = get.fates(adata).idxmax(axis=1)
    a, b, c = (top_fate[(pseudotime > 0.8) & (lineage_index == lineage)].unique().item() for lineage in range(3))
    internal_node = "+".join(sorted([b, c]))
    assert get_parents(adata) == {a: "trunk", internal_node: "trunk", b: internal_node, c: internal_node}
    edges = get.tree(adata).set_index("child")
    for child, true_branch_time in ((a, 0.25), (b, 0.6)):
        lower, upper = edges.loc[child, ["time_low", "time_high"]]
        assert lower < true_branch_time < upper < lower + 0.5


def test_single_lineage_is_not_split(fork):
    adata = fork[fork.obs["left"]].copy()
    tl.lineages(adata)
    assert list(get.fates(adata)) == ["1"]
    assert get.tree(adata).empty
    assert pl.tree(adata, show=False).get_yticklabels()[0].get_text() == "1"
    with pytest.raises(InputError, match="another lineage"):
        tl.driver_genes(adata, "1")


def test_rare_lineage_is_detected_in_large_dataset(store):
    rng = np.random.default_rng(0)
    lineage_index = (np.arange(8000) < 40).astype(int)
    pseudotime = np.where(lineage_index, rng.uniform(0.45, 0.95, 8000), rng.random(8000))
    adata = simulate_lineages([[("a", 0.4)], [("b", 0.4)]], pseudotime, lineage_index, rng)
    adata = store(adata, pseudotime, n_samples=8)
    tl.lineages(adata)
    fates = get.fates(adata)
    assert list(fates) == ["1", "2"]
    assert ((fates["2"] > 0.5) == lineage_index)[pseudotime > 0.65].all()
    branch_sizes = adata.obs["pseudotime_branch"].value_counts()
    initial_fate = fates["2"][adata.obs["pseudotime_initial_states"].notna()].mean()
    assert initial_fate == pytest.approx(branch_sizes["2"] / branch_sizes[["1", "2"]].sum(), rel=0.6)


def test_tree_spans_gaps_between_discrete_timepoints(store):
    rng = np.random.default_rng(0)
    day = rng.integers(4, size=400)
    lineage_index = rng.integers(3, size=400)
    pseudotime = np.array([0.05, 0.5, 0.75, 0.95])[day] + rng.normal(0, 0.015, 400)
    adata = store(simulate_lineages(NESTED_LINEAGES, pseudotime, lineage_index, rng), pseudotime)
    labels = np.array([["0"] * 3, ["a1", "bc", "bc"], ["a2", "b2", "c2"], ["a3", "b3", "c3"]])
    adata.obs["group"] = labels[day, lineage_index]
    tl.lineages(adata, "group")
    expected = {"a1": "0", "bc": "0", "a2": "a1", "b2": "bc", "c2": "bc", "a3": "a2", "b3": "b2", "c3": "c2"}
    assert get_parents(adata) == expected
    first_edge = get.tree(adata).set_index("child").loc["a1"]
    assert first_edge["time_low"] < 0.15
    assert first_edge["time_high"] > 0.35
    assert get.fates(adata)[day == 0].mean().between(0.2, 0.5).all()


@pytest.mark.parametrize("groupby", ["clusters", None])
def test_disconnected_cells_have_no_fate(fork_counts, store, groupby):
    adata = fork_counts
    rng = np.random.default_rng(0)
    is_disconnected = np.arange(adata.n_obs) < 50
    rates = np.random.default_rng(1).lognormal(1.5, 1.5, adata.n_vars)
    for name, scale in (("spliced", 1), ("unspliced", 0.5)):
        counts = adata.layers[name].toarray()
        counts[is_disconnected] = rng.poisson(scale * rates, (50, adata.n_vars))
        adata.layers[name] = sp.csr_matrix(counts)
    adata.obs["clusters"] = adata.obs["clusters"].astype(str).mask(is_disconnected, "Immune")
    tl.lineages(store(adata, adata.obs["time"].mask(is_disconnected, 0.6)), groupby)
    fates = get.fates(adata)
    assert fates.shape[1] == 2
    assert (fates.isna().all(axis=1) == is_disconnected).all()
    if groupby is not None:
        assert get_parents(adata) == FORK_PARENTS | {"Immune": "none"}
    bottom_label = max(pl.tree(adata, show=False).get_yticklabels(), key=lambda label: label.get_position()[1])
    assert "disconnected" in bottom_label.get_text()


def test_truncated_lineage_is_terminal(fork):
    adata = fork[fork.obs["left"] | (fork.obs["time"] < 0.75)].copy()
    tl.lineages(adata, "clusters")
    assert get_parents(adata) == FORK_PARENTS
    assert set(get.fates(adata)) == {LEFT, RIGHT}


def test_terminal_states_parameter_overrides_inferred_states(fork):
    fork.obs["cluster_code"] = fork.obs["clusters"].cat.codes
    tl.lineages(fork, "cluster_code", terminal_states=fork.obs["clusters"].cat.categories.get_loc(LEFT))
    assert str(fork.obs["clusters"].cat.categories.get_loc(LEFT)) in get.fates(fork)
    tl.lineages(fork, "clusters", terminal_states=["_Middle", LEFT, RIGHT])
    assert set(get.fates(fork)) == {"_Middle", LEFT, RIGHT}
    assert "_Middle" not in get_parents(fork).values()


def test_direction_uncertainty_scales_edge_probabilities(fork, store):
    tl.lineages(store(fork, fork.obs["time"], n_reversed=12), "clusters")
    assert get_parents(fork) == FORK_PARENTS
    assert get.tree(fork)["probability"].between(0.6, 0.71).all()


def test_unlabeled_cells_are_assigned_to_nearest_group(fork):
    fork.obs["partial_labels"] = fork.obs["clusters"].where(np.arange(fork.n_obs) % 3 > 0)
    tl.lineages(fork, "partial_labels")
    assert ((get.fates(fork)[LEFT] > 0.5) == fork.obs["left"])[fork.obs["time"] > 0.7].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": "clusters", "terminal_states": "Mono"}, "Mono/Macro"),
        ({"terminal_states": LEFT}, "groupby"),
        ({"groupby": "clusters", "terminal_states": []}, "one or more"),
        ({"groupby": "cluster"}, "'clusters'"),
        ({"level": 90}, "between 0 and 1"),
        ({"model": "gene"}, "needs a lineage model"),
    ],
)
def test_invalid_options_raise_without_modifying_adata(fork, options, message):
    expected = fork.copy()
    with pytest.raises(InputError, match=message):
        tl.lineages(fork, **options)
    assert_adata_equal(fork, expected)


def test_cellrank_computes_drivers_and_plots_from_exported_fates(fork, tmp_path):
    cellrank = pytest.importorskip("cellrank")
    fork.X = fork.layers["spliced"].log1p()
    fork.uns["clusters_colors"] = ["#ff0000", "#00ff00", "#0000ff", "#000000"]
    tl.lineages(fork, "clusters")
    assert "lineages_fwd" not in fork.obsm
    drivers = tl.to_cellrank(fork).compute_lineage_drivers(lineages=[LEFT])
    assert all(name.startswith("left") for name in drivers.index[:8])
    exported = cellrank.Lineage.from_adata(fork)
    np.testing.assert_allclose(exported[LEFT].X[:, 0], get.fates(fork)[LEFT], atol=1e-6)
    assert list(exported.colors) == ["#ff0000", "#00ff00"]
    cellrank.pl.aggregate_fate_probabilities(fork, mode="bar", cluster_key="clusters")
    fork.write_h5ad(tmp_path / "saved.h5ad", compat="0.14")  # CellRank puts the label's slash in a column name
    np.testing.assert_array_equal(cellrank.Lineage.from_adata(ad.read_h5ad(tmp_path / "saved.h5ad")).X, exported.X)
    with pytest.raises(InputError, match="overwrite"):
        tl.to_cellrank(fork)
    with pytest.raises(InputError, match="dropped"):
        tl.to_cellrank(fork[::2].copy(), overwrite=True)
    fork.X = None
    with pytest.raises(InputError, match=r"adata\.X"):
        tl.to_cellrank(fork, overwrite=True)


def test_importing_cellrank_preserves_warning_filters():
    pytest.importorskip("cellrank")
    script = """
import warnings
from pseudodiff._results.cellrank import _import_cellrank
expected = list(warnings.filters)
_import_cellrank()
assert warnings.filters == expected
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b""
