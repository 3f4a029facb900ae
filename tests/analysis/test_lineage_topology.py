"""Constraints on the lineage tree, several roots, and gaps between groups."""

import logging
from collections import defaultdict

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from assertions import assert_adata_equal

from pseudodiff import InputError, get, report, tl
from pseudodiff._models.lineage.partition import Partition
from pseudodiff._models.lineage.subsample import LineageSubsample
from pseudodiff._stats.lineages.connectivity import GroupConnectivity, compute_connectivity
from pseudodiff._stats.lineages.constraints import TreeConstraints
from pseudodiff._stats.lineages.topology import GroupPosterior, select_topology

LEFT = "Mono/Macro"
RIGHT = "$a_b$, late"


def get_parents(adata):
    return get.tree(adata).dropna(subset="parent").set_index("child")["parent"].to_dict()


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def compute_pulse_rates(pseudotime, last_peak=1.1):
    return 8 * np.exp(-0.5 * ((pseudotime[:, None] - np.linspace(-0.1, last_peak, 50)) / 0.15) ** 2)


def simulate_counts(rates, labels):
    """Poisson counts with 40 additional constant genes, and no splicing lag."""
    rng = np.random.default_rng(1)
    rates = np.hstack([0.2 + rates, np.full((len(rates), 40), 4)])
    layers = {
        name: sp.csr_matrix(rng.poisson(scale * rates).astype(np.float32))
        for name, scale in (("spliced", 1), ("unspliced", 0.3))
    }
    adata = ad.AnnData(layers=layers, shape=rates.shape)
    adata.obs["group"] = pd.Categorical(labels)
    return adata


def simulate_two_roots(store, *, is_converging):
    """The paths A0 to A3 and B0 to B3. If they converge, M2 and M3 replace the last two groups of both."""
    rng = np.random.default_rng(0)
    pseudotime = rng.random(600)
    path_index = rng.integers(2, size=600)
    is_shared = is_converging & (pseudotime >= 0.5)
    labels = np.where(is_shared, "M", np.array(["A", "B"])[path_index]) + (4 * pseudotime).astype(int).astype(str)
    specific_rates = compute_pulse_rates(pseudotime)
    if is_converging:
        specific_rates *= (1 - pseudotime[:, None] / 0.55).clip(min=0)
    rates = [specific_rates * (path_index == path)[:, None] for path in range(2)]
    adata = store(
        simulate_counts(np.hstack([*rates, is_converging * compute_pulse_rates(pseudotime)]), labels), pseudotime
    )
    adata.obs["pseudotime_root_cells"] = adata.obs["group"].isin(["A0", "B0"])
    return adata


@pytest.fixture
def discrete_states(store):
    """Four states of one process, with no cells between them."""
    rng = np.random.default_rng(0)
    day = rng.integers(4, size=300)
    pseudotime = day / 3 + rng.normal(0, 0.005, 300)
    adata = store(simulate_counts(compute_pulse_rates(pseudotime), day.astype(str)), pseudotime)
    adata.obs["day"] = day
    return adata


def build_partition(coordinates, group_index, expression):
    pseudotime = group_index.astype(float)
    subsample = LineageSubsample.from_cells(coordinates, pseudotime[:, None], sp.csr_matrix(expression))
    return Partition(subsample, group_index, pseudotime)


def test_given_edge_is_certain_and_other_edges_are_inferred(fork):
    tl.lineages(fork, "clusters", edges=[("Stem", LEFT)])
    assert get_parents(fork) == {"_Middle": "Stem", LEFT: "Stem", RIGHT: "_Middle"}
    edges = get.tree(fork, alternatives=True)
    assert edges["probability"][edges["child"] == LEFT].tolist() == [1]
    assert get.fates(fork).notna().all(axis=None)


def test_edge_table_that_reverses_pseudotime_moves_root(fork):
    edges = pd.DataFrame({"child": ["_Middle", "Stem", RIGHT], "parent": [LEFT, "_Middle", "_Middle"]})
    tl.lineages(fork, "clusters", edges=edges)
    assert get_parents(fork) == edges.set_index("child")["parent"].to_dict()
    assert set(fork.obs["pseudotime_initial_states"].dropna()) == {LEFT}
    assert set(get.fates(fork)) == {"Stem", RIGHT}


def test_forbidden_edge_has_zero_probability(fork):
    tl.lineages(fork, "clusters", forbidden_edges=[("_Middle", LEFT)])
    edges = get.tree(fork, alternatives=True)
    assert not ((edges["parent"] == "_Middle") & (edges["child"] == LEFT)).any()
    assert get_parents(fork)[RIGHT] == "_Middle"


def test_omitted_terminal_state_is_added_with_warning(fork, caplog):
    tl.lineages(fork, "clusters", terminal_states=LEFT)
    assert set(get.fates(fork)) == {LEFT, RIGHT}
    assert get.fates(fork).notna().all(axis=None)
    (warning,) = get_warnings(caplog)
    assert RIGHT in warning


def test_path_without_terminal_state_continues_into_connected_terminal_state():
    """The network attaches groups 1 and 2 to the root, but the terminal group 2 is connected mainly to group 1."""
    edge_probability = np.array([[0, 1, 1], [0, 0, 0], [0, 0, 0], [1, 0, 0]], float)
    is_root = np.array([True, False, False])
    posterior = GroupPosterior(edge_probability, np.array([0, 1, 1]), np.zeros(3), is_root)
    no_edges = np.zeros((3, 3), bool)
    constraints = TreeConstraints(np.full(3, -1), no_edges, no_edges, np.array([False, False, True]), is_root)
    strength = np.array([[0, 1, 0.2], [1, 0, 1], [0.2, 1, 0]])
    connectivity = GroupConnectivity(strength, strength > 0, strength > 0)
    topology = select_topology(posterior, constraints, connectivity, np.array([0, 0.6, 0.5]))
    assert topology.parent.tolist() == [-1, 0, 1]
    assert topology.is_terminal.tolist() == [False, False, True]
    assert topology.edge_probability[:, 2].tolist() == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": ("Stem", LEFT)}, "pairs"),
        ({"edges": [("Stem", "Mono")]}, "`edges`.*Mono/Macro"),
        ({"edges": [(LEFT, LEFT)]}, "cycle"),
        ({"edges": [(LEFT, RIGHT), (RIGHT, "_Middle"), ("_Middle", LEFT)]}, "cycle"),
        ({"edges": [("Stem", LEFT)], "forbidden_edges": [("Stem", LEFT)]}, "also in `forbidden_edges`"),
        ({"edges": [(LEFT, RIGHT)], "terminal_states": LEFT}, "gives a child"),
        ({"edges": [(LEFT, "Stem")]}, "gives a parent"),
        ({"terminal_states": "Stem"}, "both"),
        ({"groupby": None, "forbidden_edges": [("Stem", LEFT)]}, "requires `groupby`"),
    ],
)
def test_invalid_constraints_raise_without_modifying_adata(fork, options, message):
    fork.obs["pseudotime_root_cells"] = fork.obs["clusters"] == "Stem"
    expected = fork.copy()
    with pytest.raises(InputError, match=message):
        tl.lineages(fork, **({"groupby": "clusters"} | options))
    assert_adata_equal(fork, expected)


def test_root_mask_is_stored_and_replaced_with_run(simulated):
    tl.pseudotime(simulated, root={"clusters": "Stage 1"}, n_samples=2)
    np.testing.assert_array_equal(simulated.obs["pseudotime_root_cells"], simulated.obs["clusters"] == "Stage 1")
    tl.pseudotime(simulated, n_samples=2)
    assert "pseudotime_root_cells" not in simulated.obs


def test_root_cells_in_connected_groups_give_one_root(fork):
    fork.obs["pseudotime_root_cells"] = fork.obs["time"] < 0.45
    tl.lineages(fork, "clusters")
    assert get_parents(fork)["_Middle"] == "Stem"


@pytest.mark.parametrize("groupby", ["group", None])
def test_disconnected_roots_give_forest(store, groupby, caplog):
    adata = simulate_two_roots(store, is_converging=False)
    tl.lineages(adata, groupby)
    path_fates = get.fates(adata).groupby(adata.obs["group"].str[0]).mean()
    np.testing.assert_allclose(np.sort(path_fates), [[0, 1], [0, 1]], atol=0.01)
    np.testing.assert_allclose(path_fates.sum(), 1, atol=0.01)
    initial_groups = adata.obs["group"][adata.obs["pseudotime_initial_states"].notna()]
    assert sorted(initial_groups) == ["A0"] * 30 + ["B0"] * 30
    assert not adata.obs["pseudotime_unrelated"].any()
    assert not get_warnings(caplog)


@pytest.mark.parametrize("edges", [None, [("A1", "M2"), ("B1", "M2")]])
def test_converging_lineages_share_terminal_state(store, edges, tmp_path):
    adata = simulate_two_roots(store, is_converging=True)
    tl.lineages(adata, "group", edges=edges)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    table = get.tree(ad.read_h5ad(tmp_path / "cells.h5ad")).set_index("child")
    assert table["parent"].drop("M2").to_dict() == {"A1": "A0", "B1": "B0", "M3": "M2"}
    assert set(table.loc["M2", ["parent", "other_parents"]]) == {"A1", "B1"}
    assert list(get.fates(adata)) == ["M3"]
    np.testing.assert_allclose(get.fates(adata), 1)


@pytest.mark.parametrize("groupby", ["group", None])
def test_gaps_give_one_warning_and_no_confident_edge(discrete_states, groupby, caplog):
    tl.lineages(discrete_states, groupby)
    (warning,) = get_warnings(caplog)
    assert "disconnected from its root" in warning
    assert (get.tree(discrete_states).dropna(subset="parent")["probability"] <= 0.5).all()


def test_report_states_that_tree_is_unsupported(discrete_states, tmp_path, monkeypatch):
    monkeypatch.setattr("pseudodiff._report.page.draw_figures", lambda *_: defaultdict(lambda: None))
    tl.lineages(discrete_states, "group")
    report(discrete_states, tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "disconnected from its root" in html
    assert "passes the model" not in html


def test_collection_times_support_edges_across_gaps(discrete_states, caplog):
    summary = discrete_states.uns["pseudotime"]
    summary["params"] = summary["params"] | {"time_key": "day"}
    tl.lineages(discrete_states, "group")
    assert get_parents(discrete_states) == {"1": "0", "2": "1", "3": "2"}
    assert (get.tree(discrete_states)["probability"] > 0.5).all()
    assert not get_warnings(caplog)


def test_unrelated_populations_are_marked_and_have_no_parent(store):
    rng = np.random.default_rng(0)
    population = np.repeat([0, 1, 2], [400, 40, 40])
    pseudotime = np.choose(population, [rng.random(480), 0.7, 0.9])
    rates = np.hstack([compute_pulse_rates(pseudotime), np.zeros((480, 50))])
    rates[400:] = rng.lognormal(0.5, 1.2, (3, 100))[population[400:]]
    labels = np.choose(population, [(4 * pseudotime).astype(int).astype(str), "immune", "vascular"])
    adata = store(simulate_counts(rates, labels), pseudotime)
    tl.lineages(adata, "group")
    assert get_parents(adata) == {"1": "0", "2": "1", "3": "2"}
    np.testing.assert_array_equal(adata.obs["pseudotime_unrelated"], population > 0)


def test_connectivity_links_adjacent_segments_and_ignores_mislabeled_cells():
    rng = np.random.default_rng(0)
    group_index = np.repeat([0, 1, 2], 500)
    position = rng.random(1500) + np.array([0, 1, 5])[group_index]
    coordinates = np.c_[position, rng.normal(0, 0.01, (1500, 3))]
    group_index[-5:] = 0
    connectivity = compute_connectivity(build_partition(coordinates, group_index, np.ones((1500, 1))), None, None)
    assert np.argwhere(connectivity.is_connected).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("lag", [0, 0.3])
def test_splicing_lag_supports_edge_across_gap(lag):
    rng = np.random.default_rng(0)
    group_index = np.repeat([0, 1], 50)
    spliced_rates = rng.lognormal(1, 1, (2, 200))
    unspliced_rates = 0.3 * spliced_rates ** (1 - lag) * spliced_rates[1] ** lag
    unspliced = rng.poisson(unspliced_rates[group_index]).astype(float)
    expression = unspliced + rng.poisson(spliced_rates[group_index])
    partition = build_partition(expression, group_index, expression)
    connectivity = compute_connectivity(partition, sp.csr_matrix(unspliced), None)
    assert not connectivity.is_connected.any()
    assert connectivity.is_supported.tolist() == [[False, lag > 0], [False, False]]
