"""Batch correction and expression-only runs in the downstream tools."""

import numpy as np
import pytest
import scipy.sparse as sp

from pseudodiff import pl, tl
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.normalization import read_normalized_expression
from pseudodiff._preprocessing.graph import build_knn_graph


def add_batch_effects(adata, batch, sd=0.4):
    """Return a copy with binomially downsampled counts, at a log-normal capture rate per batch and gene."""
    adata = adata.copy()
    rng = np.random.default_rng(1)
    capture_rate = rng.lognormal(0, sd, (batch.max() + 1, adata.n_vars))
    for name in ("spliced", "unspliced"):
        counts = adata.layers[name].toarray().astype(int)
        adata.layers[name] = sp.csr_matrix(rng.binomial(counts, (capture_rate / capture_rate.max(0))[batch]))
    adata.obs["batch"] = batch
    adata.uns["pseudotime"]["params"] = {**adata.uns["pseudotime"]["params"], "batch_key": "batch"}
    return adata


@pytest.fixture
def confounded(fork):
    """Two batches whose proportions change along pseudotime."""
    is_second_batch = np.random.default_rng(2).random(fork.n_obs) < 0.1 + 0.8 * fork.obs["time"].to_numpy()
    return add_batch_effects(fork, is_second_batch.astype(int))


def compute_cross_batch_probability(adata):
    tl.transition_matrix(adata)
    transitions = adata.obsp["pseudotime_transitions"].tocoo()
    batch = adata.obs["batch"].to_numpy()
    return transitions.data[batch[transitions.row] != batch[transitions.col]].sum() / adata.n_obs


def test_constant_genes_are_flat_when_batch_is_confounded_with_pseudotime(confounded):
    direction = tl.rank_genes(confounded)["direction"]
    assert (direction.filter(like="steady") != "flat").mean() < 0.05
    assert list(direction[["rise", "fall", "pulse"]]) == ["up", "down", "pulse"]
    for panel in pl.gene_trends(confounded, [f"steady_{i}" for i in range(4)], show=False):
        trend = panel.lines[0].get_ydata()
        assert np.ptp(trend) < 0.15 * trend.mean()


def test_velocity_ignores_uncorrected_stored_moments(confounded):
    confounded.layers["Ms"] = confounded.layers["spliced"]
    confounded.layers["Mu"] = confounded.layers["unspliced"]
    tl.velocity(confounded)
    velocity = confounded.to_df("pseudotime_velocity").median()
    assert velocity.filter(like="steady").std() < 0.06 * velocity["rise"]


def test_stored_graph_is_used_only_if_it_mixes_batches(confounded):
    assert compute_cross_batch_probability(confounded) > 0.28  # 0.37 under perfect mixing
    unintegrated = np.c_[confounded.obsm["X_umap"], confounded.obs["batch"]]
    confounded.obsm["X_pca"] = unintegrated
    confounded.obsp["connectivities"] = build_knn_graph(unintegrated)
    assert compute_cross_batch_probability(confounded) > 0.28
    confounded.obsp["connectivities"] = integrated = build_knn_graph(confounded.obsm["X_umap"])
    tl.transition_matrix(confounded)
    assert ((confounded.obsp["pseudotime_transitions"] > 0) != (integrated > 0)).nnz == 0


@pytest.mark.parametrize("sd", [0, 0.2])
def test_correction_preserves_fold_changes_when_batches_are_time_points(fork, sd):
    time = fork.obs["time"].to_numpy()
    time_course = add_batch_effects(fork, (time * 5).astype(int), sd)

    def compute_log_fold_changes(adata):
        config = ExpressionConfig.from_params(adata.uns["pseudotime"]["params"])
        values = read_normalized_expression(adata, config, np.arange(len(time))).spliced
        late, early = (np.ravel(values[cells].mean(0)) + 1e-3 for cells in (time > 0.8, time < 0.2))
        return np.log(late / early)

    assert np.polyfit(compute_log_fold_changes(fork), compute_log_fold_changes(time_course), 1)[0] == pytest.approx(
        1, abs=0.07
    )
    # Low overlap between time points makes the factors uncertain. Uncorrected, every constant gene has a trend.
    assert (tl.rank_genes(time_course)["direction"].filter(like="steady") != "flat").mean() < 0.2


def test_uncorrected_values_match_run_without_batch_key(confounded):
    config = ExpressionConfig.from_params(confounded.uns["pseudotime"]["params"])
    cells = np.arange(confounded.n_obs)
    expected = read_normalized_expression(confounded, ExpressionConfig(config.layer_choice), cells).spliced
    assert (read_normalized_expression(confounded, config, cells, correct_batches=False).spliced != expected).nnz == 0


def test_correction_fitted_to_subsample_mixes_batches(confounded, monkeypatch):
    monkeypatch.setattr("pseudodiff._expression.components.MAX_CONTEXT_CELLS", 400)
    monkeypatch.setattr("pseudodiff._expression.counts._CELL_CHUNK_SIZE", 500)
    assert compute_cross_batch_probability(confounded) > 0.25


@pytest.mark.parametrize("n_cells", [12, 31])
def test_few_cells_with_singleton_batch_give_finite_results(confounded, n_cells):
    subset = confounded[:n_cells].copy()
    subset.obs["batch"] = subset.obs["batch"].where(np.arange(n_cells) > 0)
    tl.velocity(subset)
    assert (
        np.isfinite(subset.layers["pseudotime_velocity"]).all() and tl.rank_genes(subset)["effect_size"].notna().all()
    )


def test_missing_batch_column_logs_warning(confounded, caplog):
    del confounded.obs["batch"]
    tl.rank_genes(confounded)
    assert "not corrected" in caplog.text


@pytest.mark.parametrize("unspliced", [["X"], ["zeros"]])
def test_downstream_tools_accept_expression_only_run(fork, unspliced):
    fork.X = fork.layers["spliced"]
    fork.layers["zeros"] = 0 * fork.layers["spliced"]
    fork.uns["pseudotime"]["params"] = {"spliced": ["X"], "unspliced": unspliced}
    table = tl.rank_genes(fork)
    assert table.filter(like="lead").empty
    assert list(table["direction"][["rise", "dip"]]) == ["up", "dip"]
    tl.velocity(fork)
    assert fork.to_df("pseudotime_velocity")["rise"].median() == pytest.approx(40, rel=0.3)
