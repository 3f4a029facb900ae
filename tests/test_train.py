"""`pseudodiff.train`: pretraining, fine-tuning and resuming."""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import pseudodiff
from pseudodiff import InputError, Model, Prior
from pseudodiff._models.checkpoint import read_checkpoint
from pseudodiff._models.model import PRETRAINED_DIRECTORY, load_model

SMALL_PRIOR = Prior.clean(n_cells=(45, 60), n_genes=(20, 30))
IMPORT_WITHOUT_ANNDATA = "import sys; sys.modules['anndata'] = sys.modules['scanpy'] = None; import pseudodiff; "


def test_pretraining_reduces_loss_and_preserves_global_rng_state(tmp_path):
    rng_state = torch.get_rng_state()
    output_path = tmp_path / "new.safetensors"
    model = pseudodiff.train(init=None, prior=SMALL_PRIOR, steps=40, out=output_path)
    assert model.history[-1]["validation"] < model.history[0]["validation"] - 1
    assert model.parent is None
    assert Model.load(output_path).sha256 == model.sha256
    assert list(tmp_path.iterdir()) == [output_path]
    assert torch.equal(rng_state, torch.get_rng_state())


def test_killed_run_resumes_and_pretraining_needs_no_anndata(tmp_path):
    output_path = tmp_path / "new.safetensors"
    resume_path = tmp_path / "new.safetensors.resume"
    script = IMPORT_WITHOUT_ANNDATA + (
        "prior = pseudodiff.Prior.clean(n_cells=(45, 60), n_genes=(20, 30)); "
        "pseudodiff.train(init=None, prior=prior, steps=40, out=sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", script, output_path], stderr=subprocess.DEVNULL) as process:
        while not resume_path.exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    completed_steps = read_checkpoint(resume_path).header["record"]["step"]
    assert completed_steps >= 1
    assert not output_path.exists()

    with pytest.raises(InputError, match="other settings"):
        pseudodiff.train(init=None, prior=SMALL_PRIOR, steps=41, out=output_path)
    with pytest.raises(InputError, match="no finished model"):
        Model.load(resume_path)
    optimizer_calls = []
    with register_optimizer_step_post_hook(lambda *_: optimizer_calls.append(1)):
        model = pseudodiff.train(init=None, prior=SMALL_PRIOR, steps=40, out=output_path)
    assert len(optimizer_calls) == 2 * (40 - completed_steps)  # two optimizers
    assert model.history[-1]["step"] == 40
    assert not resume_path.exists()


def test_lineage_pretraining_reduces_loss_and_needs_no_anndata(tmp_path):
    output_path = tmp_path / "new.safetensors"
    script = IMPORT_WITHOUT_ANNDATA + "pseudodiff.train(kind='lineage', init=None, steps=12, out=sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, output_path], check=True)
    model = Model.load(output_path)
    assert model.kind == "lineage"
    assert model.history[-1]["step"] == 12
    assert model.history[-1]["validation"] < 0.8 * model.history[0]["validation"]


def test_lineage_model_card_contains_pretrained_hash():
    assert Model.load("lineages").sha256 in (PRETRAINED_DIRECTORY / "lineages.md").read_text()


def test_fine_tuning_without_improvement_returns_initial_weights(caplog):
    pretrained = load_model(None)
    model = pseudodiff.train(prior=SMALL_PRIOR, steps=3, learning_rate=1.0)
    assert "the initial weights are returned" in caplog.text
    assert model.parent == pretrained.sha256
    assert all(map(torch.equal, model.network.parameters(), pretrained.network.parameters(), strict=False))


def test_fine_tuning_without_labels_fits_prior_to_data():
    true_prior = Prior.clean(depth=(8, 8), unspliced_ratio=(2, 2), dispersion=(0.4, 0.4), abundance_spread=(1, 1))
    adata = pseudodiff.datasets.simulated(200, 80, prior=true_prior)
    fitted_prior = pseudodiff.train(adata, steps=1).settings["prior"]
    for name, expected in {"depth": 8, "unspliced_ratio": 2, "dispersion": 0.4, "abundance_spread": 1}.items():
        low, high = fitted_prior[name]
        assert low <= expected <= high < 4 * low, name
    assert not adata.uns


def test_fine_tuning_on_timepoints_corrects_reversed_direction():
    adata = pseudodiff.datasets.simulated(240, 40, rng=2, prior=Prior.clean(swapped_layers=1.0))
    training_set = adata[:120].copy()
    test_set = adata[120:].copy()
    fine_tuned = pseudodiff.train([training_set], time_key="clusters", prior=SMALL_PRIOR, steps=120, learning_rate=4e-3)

    def compute_correlation(model):
        pseudodiff.tl.pseudotime(test_set, model=model)
        return np.corrcoef(test_set.obs["pseudotime_mean"], test_set.obs["true_time"])[0, 1]

    assert compute_correlation(None) < 0
    assert compute_correlation(fine_tuned) > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "both"}, "`kind` must be one of"),
        ({"prior": {"depth": (1, 2)}}, "pseudodiff.Prior"),
        ({"kind": "lineage", "prior": SMALL_PRIOR}, "fixed prior"),
        ({"time_key": "day"}, "Pass that data set"),
        ({"max_time": -1}, "positive number"),
        ({"init": "missing.safetensors"}, "no checkpoint"),
        ({"out": "missing/model.safetensors"}, "does not exist"),
        ({"adata": []}, "empty"),
    ],
)
def test_invalid_options_raise_before_training(options, message):
    with pytest.raises(InputError, match=message):
        pseudodiff.train(**options)
