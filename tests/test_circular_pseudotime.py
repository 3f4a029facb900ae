"""`tl.circular_pseudotime` on simulations with a known phase."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
from assertions import assert_adata_equal
from cycle_simulations import compute_phase_residuals, simulate_tissue, simulate_topology

from pseudodiff import InputError, get, pl, tl
from pseudodiff._preprocessing.gene_selection import MAX_GENES
from pseudodiff.tl._circular_pseudotime import MAX_FIT_CELLS

KEY = "circular_pseudotime"


def compute_phase_error(adata, signs=(1, -1)):
    """Return the mean circular error, in cycles, of the cells with a true phase. Chance is 0.25."""
    obs = adata.obs.dropna()
    return np.abs(compute_phase_residuals(obs["phase"], obs[f"{KEY}_mean"], signs)).mean()


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("topology", ["loop", "nonuniform_loop", "arrested_loop", "loop_and_cell_types"])
def test_loop_is_recovered_without_warning(topology, caplog):
    adata = simulate_topology(topology)
    tl.circular_pseudotime(adata)
    assert compute_phase_error(adata) < 0.04
    assert adata.obs[f"{KEY}_mean"].between(0, 1, inclusive="left").all()
    assert adata.uns[KEY]["cycle_support"] > 0.5
    assert not get_warnings(caplog)


@pytest.mark.parametrize("topology", ["open_loop", "path", "tree", "clusters", "plane", "noise"])
def test_other_topology_has_low_support_and_one_warning(topology, caplog):
    adata = simulate_topology(topology)
    tl.circular_pseudotime(adata)
    assert adata.uns[KEY]["cycle_support"] < 0.5
    (warning,) = get_warnings(caplog)
    assert "no evidence of a cycle" in warning


@pytest.mark.parametrize("depth", [0.3, 5])
def test_posterior_variance_matches_squared_error(depth):
    adata = simulate_topology("loop", depth=depth)
    tl.circular_pseudotime(adata)
    residuals = compute_phase_residuals(adata.obs["phase"], adata.obs[f"{KEY}_mean"])
    assert 0.5 < np.square(residuals).mean() / adata.obs[f"{KEY}_var"].mean() < 2


@pytest.mark.parametrize("cycling_fraction", [1, 0.4])
def test_cell_cycle_starts_at_division_and_runs_forward(cycling_fraction, caplog):
    adata = simulate_tissue(cycling_fraction, depth=2)
    tl.circular_pseudotime(adata, "cell_cycle")
    difference = (adata.obs[f"{KEY}_mean"] - adata.obs["phase"] + 0.5) % 1 - 0.5  # no rotation or reflection
    assert difference.abs().mean() < 0.08
    assert adata.obs.loc[adata.obs["phase"].isna(), f"{KEY}_mean"].between(0.35, 0.9).sum() < 10  # quiescent is G1
    assert not get_warnings(caplog)


def test_quiescent_tissue_has_no_cell_cycle():
    adata = simulate_tissue(0)
    tl.circular_pseudotime(adata, "cell_cycle")
    assert adata.uns[KEY]["cycle_support"] < 0.5


def test_gene_list_selects_one_of_two_loops_in_many_genes():
    adata = simulate_topology("loop", n_cells=300)
    other_loop = simulate_topology("loop", seed=1, n_cells=300, depth=10)
    combined = ad.AnnData(np.hstack([adata.X, np.tile(other_loop.X[:, :100], MAX_GENES // 100)]), obs=adata.obs)
    genes = list(combined.var_names[:100])
    tl.circular_pseudotime(combined, genes)
    assert list(combined.uns[KEY]["genes"]) == genes
    assert compute_phase_error(combined) < 0.05


def test_cells_outside_the_fit_sample_get_a_phase_unless_masked():
    adata = simulate_topology("loop", n_cells=MAX_FIT_CELLS + 1000)
    adata.X[1] = 0
    mask = np.arange(adata.n_obs) % 10 > 0
    result = tl.circular_pseudotime(adata, mask_obs=mask, copy=True)
    assert KEY not in adata.uns
    np.testing.assert_array_equal(result.obs[f"{KEY}_mean"].notna(), mask)
    assert result.obs[f"{KEY}_var"].iloc[1] == pytest.approx(1 / 12)
    assert compute_phase_error(result) < 0.03


def test_batch_effect_is_removed():
    adata = simulate_topology("loop")
    adata.obs["batch"] = np.where(np.arange(adata.n_obs) % 2, "a", "b")
    rng = np.random.default_rng(0)
    adata.X[::2] = rng.binomial(adata.X[::2].astype(int), rng.uniform(0.2, 1, adata.n_vars))
    tl.circular_pseudotime(adata, batch_key="batch")
    assert compute_phase_error(adata) < 0.04


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"genes": "cell_cycle"}, "at least 3 expressed markers"),
        ({"genes": ["0", "1"]}, "at least 3 expressed genes"),
        ({"genes": ["absent"]}, "absent"),
        ({"key_added": "size"}, "size_mean"),
        ({"key_added": "notes"}, "notes"),
    ],
)
def test_invalid_input_raises_before_writing(options, expected_message):
    adata = simulate_topology("loop", n_cells=60)
    adata.obs["size_mean"] = 1.0
    adata.uns["notes"] = "text"
    original = adata.copy()
    with pytest.raises(InputError, match=expected_message):
        tl.circular_pseudotime(adata, **options)
    assert_adata_equal(adata, original)


@pytest.mark.parametrize("topology", ["loop", "open_loop", "tree"])
def test_pseudotime_warns_only_on_closed_loop(topology, caplog):
    adata = simulate_topology(topology)
    tl.pseudotime(adata, root=adata.obs["phase"].to_numpy() < 0.03, n_samples=4)
    warnings = get_warnings(caplog)
    assert len(warnings) <= 1
    assert any("closed loop" in warning for warning in warnings) == (topology == "loop")


@pytest.fixture
def tissue():
    adata = simulate_tissue(1, n_cells=300, depth=5)
    adata.obsm["X_umap"] = np.column_stack([adata.obs["phase"], np.zeros(adata.n_obs)])
    tl.circular_pseudotime(adata, "cell_cycle")
    yield adata
    plt.close("all")


def test_embedding_colors_are_periodic(tissue):
    tissue.obs[f"{KEY}_mean"] = np.resize([0.001, 0.999], tissue.n_obs)
    colors = pl.embedding(tissue, key=KEY, show=False).collections[0].get_facecolors()
    assert np.ptp(colors, axis=0).max() < 0.05


def test_gene_trends_are_periodic_and_peak_in_order(tissue):
    peak_phases = []
    for panel in pl.gene_trends(tissue, ["Mcm6", "Top2a"], key=KEY, show=False):
        phase, expression = panel.lines[0].get_data()
        assert expression[0] == pytest.approx(expression[-1], rel=0.01)
        peak_phases.append(phase[expression.argmax()])
    np.testing.assert_allclose(peak_phases, [0.35, 0.7], atol=0.15)
    assert len(get.gene_trends(tissue, "Mcm6", key=KEY)) == len(phase)
