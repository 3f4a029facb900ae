"""A bifurcation with known pseudotime and gene trends, generated without the package's simulator or model."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from anndata import AnnData

from pseudodiff._results.pseudotime import write_result

LAYER_PARAMS = {"spliced": ["spliced"], "unspliced": ["unspliced"]}
N_CELLS = 900
N_LINEAGE_GENES = 8  # per lineage
N_WAVE_GENES = 40
N_STEADY_GENES = 60
BRANCH_TIME = 0.5
SPLICING_DELAY = 0.06


def compute_pulse(pseudotime, peak_time):
    return 2 + 40 * np.exp(-0.5 * ((pseudotime - peak_time) / 0.12) ** 2)


def compute_expected_counts(pseudotime, is_left):
    """Return the mean counts [cells, genes]."""
    time_since_branch = np.maximum(pseudotime - BRANCH_TIME, 0)
    genes = {
        "rise": 2 + 40 * pseudotime,
        "fall": 45 - 40 * pseudotime,
        "pulse": compute_pulse(pseudotime, 0.4),
        "dip": 44 - compute_pulse(pseudotime, 0.5),
        "contrary": compute_pulse(pseudotime, 0.5),
        "intronless": compute_pulse(pseudotime, 0.7),
        "silent": np.zeros_like(pseudotime),
    }
    for lineage, is_in_lineage in (("left", is_left), ("right", ~is_left)):
        for index in range(N_LINEAGE_GENES):
            genes[f"{lineage}_{index}"] = 1 + 80 * time_since_branch * is_in_lineage
    for index, peak_time in enumerate(np.linspace(-0.1, 1.1, N_WAVE_GENES)):
        genes[f"wave_{index}"] = compute_pulse(pseudotime, peak_time) / 2
    for index in range(N_STEADY_GENES):
        genes[f"steady_{index}"] = np.full_like(pseudotime, 20)
    return pd.DataFrame(genes)


def store_pseudotime(
    adata, pseudotime, *, noise=0.01, n_reversed=0, n_samples=40, support=1.0, key="pseudotime", seed=0
):
    """Store `pseudotime` plus Gaussian noise as the posterior samples of a run, and return `adata`.

    The first `n_reversed` samples have the opposite direction.
    """
    pseudotime = np.asarray(pseudotime)
    standard_noise = np.random.default_rng(seed).normal(size=(len(pseudotime), n_samples))
    samples = pseudotime[:, None] + noise * standard_noise
    samples[:, :n_reversed] *= -1
    is_dominant_mode = np.arange(n_samples) >= n_reversed
    summary = {
        "leading": is_dominant_mode,
        "direction_confidence": is_dominant_mode.mean(),
        "trajectory_support": support,
        "params": LAYER_PARAMS,
        "model_name": "test",
        "model_hash": "0",
    }
    write_result(adata, key, samples.astype(np.float32), summary, start=1 - pseudotime)
    return adata


@pytest.fixture(scope="session")
def store():
    """The function `store_pseudotime`."""
    return store_pseudotime


@pytest.fixture(scope="session")
def session_fork_counts():
    """The bifurcation that all tests share. Copy it before modifying it."""
    rng = np.random.default_rng(0)
    pseudotime = rng.random(N_CELLS)
    is_left = rng.random(N_CELLS) < 0.5

    spliced_mean = compute_expected_counts(pseudotime, is_left)
    unspliced_mean = compute_expected_counts(pseudotime + SPLICING_DELAY, is_left) / 2
    unspliced_mean["contrary"] = compute_pulse(pseudotime - SPLICING_DELAY, 0.5)
    unspliced_mean["intronless"] = 0
    size_factors = rng.lognormal(0, 0.2, (N_CELLS, 1))
    layers = {
        name: sp.csr_matrix(rng.poisson(size_factors * mean.to_numpy()).astype(np.float32))
        for name, mean in (("spliced", spliced_mean), ("unspliced", unspliced_mean))
    }

    # The labels contain characters that Matplotlib, Zarr and CellRank treat specially.
    cluster_masks = [pseudotime < 0.25, pseudotime < 0.55, is_left]
    clusters = np.select(cluster_masks, ["Stem", "_Middle", "Mono/Macro"], "$a_b$, late")
    obs = pd.DataFrame({"time": pseudotime, "left": is_left, "clusters": pd.Categorical(clusters)}).rename(index=str)
    adata = AnnData(obs=obs, var=pd.DataFrame(index=spliced_mean.columns), layers=layers)

    branch_offset = np.maximum(pseudotime - BRANCH_TIME, 0) * np.where(is_left, 1, -1)
    adata.obsm["X_umap"] = np.c_[pseudotime, branch_offset] + rng.normal(0, 0.01, (N_CELLS, 2))
    return adata


@pytest.fixture
def fork_counts(session_fork_counts):
    """The bifurcation without a stored run. `obs["time"]` is the true pseudotime, and `obs["left"]` the lineage."""
    return session_fork_counts.copy()


@pytest.fixture
def fork(fork_counts):
    """`fork_counts` with its true pseudotime stored as a run."""
    return store_pseudotime(fork_counts, fork_counts.obs["time"])
