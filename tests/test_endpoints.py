"""Root and terminal cells constrain where pseudotime starts."""

import numpy as np
import pytest

import pseudodiff


def select_cells_near(adata, true_time, count=10):
    return list(adata.obs_names[np.abs(adata.obs["true_time"].to_numpy() - true_time).argsort()[:count]])


@pytest.mark.parametrize("layer", [None, "spliced"])
@pytest.mark.parametrize("root_time", [0.0, 0.5, 1.0])
def test_root_probability_is_confined_to_the_root_cells(simulated, root_time, layer):
    root = select_cells_near(simulated, root_time)
    pseudodiff.tl.pseudotime(simulated, root=root, layer=layer)
    is_distant = np.abs(simulated.obs["true_time"] - root_time) > 0.45
    assert simulated.obs.loc[root, "pseudotime_start"].mean() > 0.3
    assert simulated.obs.loc[is_distant, "pseudotime_start"].mean() < 0.05


@pytest.mark.parametrize("terminal_time", [0.0, 1.0])
def test_pseudotime_ends_at_the_terminal_cells(simulated, terminal_time):
    terminal = select_cells_near(simulated, terminal_time)
    pseudodiff.tl.pseudotime(simulated, terminal=terminal)
    assert simulated.obs.loc[terminal, "pseudotime_start"].mean() < 0.1
    assert simulated.obs.loc[terminal, "pseudotime_mean"].mean() > 0.8


def test_root_that_splicing_contradicts_is_kept_with_a_warning(simulated, caplog):
    root = select_cells_near(simulated, 1.0)
    pseudodiff.tl.pseudotime(simulated, root=root)
    assert simulated.obs.loc[root, "pseudotime_mean"].mean() < 0.15
    assert "Splicing contradicts" in caplog.text
