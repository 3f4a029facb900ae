import os
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pseudodiff

os.environ.setdefault("MPLBACKEND", "Agg")  # inherited by subprocesses
plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of the real data sets, which are not part of the repository."""
    directory = os.environ.get("PSEUDODIFF_DATA")
    if not directory:
        pytest.skip("PSEUDODIFF_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def simulated_once():
    """A simulation that all tests share. Copy it before modifying it."""
    return pseudodiff.datasets.simulated(n_obs=300, n_vars=100, rng=2)


@pytest.fixture
def simulated(simulated_once):
    """300 cells x 100 genes of raw counts on one lineage, with obs["true_time"] and obs["clusters"]."""
    return simulated_once.copy()
