import numpy as np
import pytest

import pseudodiff
from pseudodiff import InputError, Model
from pseudodiff.training.initialization import build_initial_network


def test_added_layers_leave_predictions_unchanged(simulated):
    parent = Model.load("joint")
    config = parent.network.config
    architecture = {name: config[name] + 1 for name in ("trunk_depth", "gaussian_head_depth")}
    network = build_initial_network("joint", parent, architecture, seed=0)
    assert len(network.trunk.blocks) == config["trunk_depth"] + 1

    expected = pseudodiff.tl.pseudotime(simulated, copy=True)
    actual = pseudodiff.tl.pseudotime(simulated, model=Model(network.eval(), "joint", "deeper"), copy=True)
    np.testing.assert_allclose(actual.obs["pseudotime_mean"], expected.obs["pseudotime_mean"], atol=2e-3)


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ({"width": 32}, "removes or resizes"),
        ({"trunk_depth": 1}, "removes or resizes"),
        ({"depth": 4}, "keys among"),
        ([4], "must be a mapping"),
        ({"trunk_depth": 0}, "integer from 1"),
        ({"width": 30}, "multiple of 4"),
        ({"uses_endpoints": 1}, "a boolean"),
    ],
)
def test_invalid_architecture_raises(architecture, message):
    with pytest.raises(InputError, match=message):
        pseudodiff.train(architecture=architecture, steps=1)
