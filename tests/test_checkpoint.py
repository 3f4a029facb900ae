"""Writing, validation and migration of checkpoint files."""

import os
from dataclasses import replace

import pytest
import safetensors.torch
import torch

import pseudodiff
from pseudodiff import Model
from pseudodiff._errors import InputError
from pseudodiff._models.checkpoint import FORMAT_VERSION, Checkpoint, read_checkpoint
from pseudodiff._models.migrations import migrate_checkpoint, migrate_resume_checkpoint
from pseudodiff._models.model import PRETRAINED_DIRECTORY, create_network, load_model


@pytest.fixture
def checkpoint_path(tmp_path):
    path = tmp_path / "copy.safetensors"
    load_model(None).save(path)
    return path


def test_save_and_load_round_trip(checkpoint_path):
    pretrained = load_model("joint")
    loaded = Model.load(checkpoint_path)
    assert loaded.name == "copy"
    assert loaded.history == pretrained.history
    assert loaded.sha256 == replace(pretrained).sha256  # the copy recomputes the hash in the current format
    assert all(map(torch.equal, loaded.network.parameters(), pretrained.network.parameters(), strict=False))


@pytest.mark.parametrize("kind", ["joint", "gene"])
def test_model_card_contains_hash_of_pretrained_weights(kind):
    assert load_model(None, kind).sha256 in (PRETRAINED_DIRECTORY / f"{kind}.md").read_text()


@pytest.mark.parametrize("kind", ["joint", "gene"])
def test_pretrained_weights_use_current_format(kind):
    assert read_checkpoint(PRETRAINED_DIRECTORY / f"{kind}.safetensors").version == FORMAT_VERSION


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:], "does not match the hash"),
        (lambda data: data.replace(b'trunk_depth\\": 4', b'trunk_depth\\": 2'), "does not match the hash"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), "does not match the hash"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data.replace(b'"pseudodiff_format":"3"', b'"pseudodiff_format":"9"'), "newer pseudodiff"),
        (lambda data: safetensors.torch.save({"weight": torch.ones(3)}), "has no 'pseudodiff_format' key"),
    ],
    ids=["weight", "config", "dtype", "truncated", "empty", "newer_format", "missing_metadata"],
)
def test_invalid_checkpoint_raises_before_writing_results(checkpoint_path, simulated, corrupt_bytes, message):
    checkpoint_path.write_bytes(corrupt_bytes(checkpoint_path.read_bytes()))
    with pytest.raises(InputError, match=message):
        pseudodiff.tl.pseudotime(simulated, model=checkpoint_path)
    assert "pseudotime" not in simulated.uns


def test_load_does_not_execute_pickle(tmp_path):
    marker_directory = tmp_path / "executed"

    class CreatesDirectoryWhenUnpickled:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    torch.save(CreatesDirectoryWhenUnpickled(), tmp_path / "model.pt")
    with pytest.raises(InputError, match="not a pseudodiff checkpoint"):
        Model.load(tmp_path / "model.pt")
    assert not marker_directory.exists()


def test_unknown_name_or_wrong_kind_raises():
    with pytest.raises(InputError, match=r"no checkpoint at jiont.*joint"):
        load_model("jiont")
    with pytest.raises(InputError, match="needs a gene model"):
        load_model("joint", "gene")


def test_save_requires_overwrite_and_protects_pretrained_weights(checkpoint_path):
    model = Model.load(checkpoint_path)
    with pytest.raises(InputError, match="exists already"):
        model.save(checkpoint_path)
    model.save(checkpoint_path, overwrite=True)
    with pytest.raises(InputError, match="never overwritten"):
        model.save(PRETRAINED_DIRECTORY / "joint.safetensors", overwrite=True)


def test_failed_write_preserves_existing_file(checkpoint_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    model = Model.load(checkpoint_path)
    original_content = checkpoint_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        Model(model.network, "joint", "other").save(checkpoint_path, overwrite=True)
    assert checkpoint_path.read_bytes() == original_content
    assert list(checkpoint_path.parent.iterdir()) == [checkpoint_path]


def test_format_2_migration_handles_deeper_joint_network():
    expected_names = {
        "trunk.blocks.3.feed_norm.bias": "trunk.blocks.3.ffn_norm.bias",
        "trunk.genes.summarise.0.0.weight": "trunk.gene_encoder.summary_mlp.0.0.weight",
        "guesser.regressions.3.blocks.0.mix.bias": "gaussian_head.regressions.3.blocks.0.out_proj.bias",
        "guesser.regressions.3.feed_back.bias": "gaussian_head.regressions.3.token_update.bias",
        "guesser.endpoints.gate.1.weight": "gaussian_head.endpoints.gate.1.weight",
        "readout.sharpness.0.weight": "readout.sharpness.0.weight",
    }
    header = {
        "kind": "joint",
        "config": {"width": 32, "trunk_depth": 4, "guess_depth": 5, "uses_endpoints": True},
        "history": [{"step": 0, "origin": 1.0, "guess": 2.0}],
    }
    migrated = migrate_checkpoint(Checkpoint(dict.fromkeys(expected_names, torch.zeros(1)), header, 2, "hash"))
    network = create_network("joint", 0, **migrated.header["config"])
    assert list(migrated.tensors) == list(expected_names.values())
    assert migrated.tensors.keys() <= network.state_dict().keys()
    assert migrated.header["history"] == [{"step": 0, "root": 1.0, "gaussian": 2.0}]
    assert migrated.sha256 == "hash"


def test_resume_migration_renames_parameters_and_keeps_optimizer_state():
    tensors = dict.fromkeys(["live.pace.blocks.0.feed.0.bias", "best.bins.0.bias", "1/7/exp_avg"], torch.zeros(1))
    header = {"identity": {"kind": "gene"}, "record": {"step": 5, "history": [{"step": 0, "reading": 1.0}]}}
    migrated = migrate_resume_checkpoint(Checkpoint(tensors, header, 2, "hash"))
    assert list(migrated.tensors) == ["live.time_warp.blocks.0.ffn.0.bias", "best.bin_head.0.bias", "1/7/exp_avg"]
    assert migrated.header["record"] == {"step": 5, "history": [{"step": 0, "hypothesis": 1.0}]}
