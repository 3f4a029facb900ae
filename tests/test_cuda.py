"""Agreement of CUDA and CPU results. These tests are skipped without a GPU."""

import numpy as np
import pytest
import torch

import pseudodiff
from pseudodiff import Model, Prior

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"time_key": "clusters"},
        {"batch_key": "batch"},
        {"use_rep": "X_random"},
        {"layer": "spliced", "time_key": "clusters"},
    ],
    ids=str,
)
def test_pseudotime_matches_cpu(simulated, options):
    simulated.obs["batch"] = np.resize(["a", "b"], simulated.n_obs)
    simulated.obsm["X_random"] = np.log1p(simulated.X) @ np.random.default_rng(0).normal(size=(simulated.n_vars, 20))
    cpu_obs = pseudodiff.tl.pseudotime(simulated, device="cpu", copy=True, **options).obs
    cuda_obs = pseudodiff.tl.pseudotime(simulated, device="cuda", copy=True, **options).obs
    assert np.abs(cpu_obs["pseudotime_mean"] - cuda_obs["pseudotime_mean"]).mean() < 0.02
    assert cuda_obs["pseudotime_var"].mean() == pytest.approx(cpu_obs["pseudotime_var"].mean(), rel=0.3)


def test_gene_pseudotime_matches_cpu(simulated):
    genes = list(simulated.var_names[:10])
    pseudotime = {}
    for device in ("cpu", "cuda"):
        pseudodiff.tl.gene_pseudotime(simulated, genes=genes, device=device)
        pseudotime[device] = pseudodiff.get.gene_pseudotime(simulated).to_numpy()
    assert np.nanmedian(np.abs(pseudotime["cpu"] - pseudotime["cuda"])) < 0.02


@pytest.mark.parametrize("kind", ["joint", "gene"])
def test_pretraining_reduces_loss_and_checkpoint_loads_on_cpu(kind, tmp_path):
    checkpoint_path = tmp_path / "new.safetensors"
    model = pseudodiff.train(kind=kind, init=None, steps=30, device="cuda", out=checkpoint_path)
    assert model.history[-1]["validation"] < model.history[0]["validation"]
    assert Model.load(checkpoint_path).sha256 == model.sha256


@pytest.mark.parametrize(
    "options",
    [{}, {"time_key": "clusters", "prior": Prior.clean(n_cells=(45, 60))}],
    ids=["unlabeled", "timepoints"],
)
def test_fine_tuning_has_finite_validation_losses(simulated, options):
    model = pseudodiff.train(simulated, steps=4, device="cuda", **options)
    assert model.history[-1]["step"] == 4
    assert np.isfinite([row["validation"] for row in model.history]).all()
