"""Trained models and their checkpoint files."""

import os
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pseudodiff._errors import InputError, Parameter
from pseudodiff._models.checkpoint import compute_sha256, read_checkpoint, write_checkpoint
from pseudodiff._models.gene.network import GeneNetwork
from pseudodiff._models.joint.network import JointNetwork
from pseudodiff._models.lineage.network import LineageNetwork
from pseudodiff._models.migrations import load_parameters, migrate_checkpoint
from pseudodiff._precision import use_float32

NETWORK_CLASSES: dict[str, type[nn.Module]] = {"joint": JointNetwork, "gene": GeneNetwork, "lineage": LineageNetwork}
PRETRAINED_NAMES = {"joint": "joint", "gene": "gene", "lineage": "lineages"}  # kind -> file stem
CHECKPOINT_SUFFIX = ".safetensors"

# The weights are inside the package in a wheel, and next to it in a checkout.
_WHEEL_DIRECTORY = Path(__file__).resolve().parents[1] / "pretrained"
_CHECKOUT_DIRECTORY = Path(__file__).resolve().parents[2] / "pretrained"
PRETRAINED_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _CHECKOUT_DIRECTORY


@dataclass(frozen=True, eq=False)
class Model:
    """A trained network with its training metadata. :func:`pseudodiff.train` returns one."""

    network: Any = field(repr=False)
    """The torch module."""
    kind: str
    """``"joint"``, ``"gene"`` or ``"lineage"``."""
    name: str
    """The stem of the checkpoint's file name."""
    parent: str | None = None
    """SHA-256 of the model that initialized the training."""
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    """The training options."""
    history: list[dict[str, float]] = field(default_factory=list, repr=False)
    """For each validation: ``step``, ``seconds``, the ``training`` and ``validation`` loss, and the latter's terms."""

    def _build_header(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "config": self.network.config,
            "parent": self.parent,
            "settings": self.settings,
            "history": self.history,
        }

    @cached_property
    def sha256(self) -> str:
        """SHA-256 of the weights and the metadata, as stored in the checkpoint's header."""
        return compute_sha256(self.network.state_dict(), self._build_header())

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to a safetensors file, atomically."""
        write_checkpoint(validate_checkpoint_path(path, overwrite), self.network.state_dict(), self._build_header())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Model:
        """Read a checkpoint, or a pretrained model by its name, and verify its hash. Nothing is unpickled."""
        file = _resolve_checkpoint_file(path)
        checkpoint = migrate_checkpoint(read_checkpoint(file))
        header = checkpoint.header
        if header.get("kind") not in NETWORK_CLASSES:
            raise InputError(f"{file} contains no finished model. To resume an interrupted run, repeat its command.")
        try:
            network = create_network(header["kind"], 0, **header["config"])
            load_parameters(network, checkpoint)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"{file} contains a {header['kind']} network that this version of pseudodiff does not have."
            ) from error
        model = Model(
            network=network.eval(),
            kind=header["kind"],
            name=file.stem,
            parent=header["parent"],
            settings=header["settings"],
            history=header["history"],
        )
        vars(model)["sha256"] = checkpoint.sha256  # a migration does not change the identity of the model
        return model


def _resolve_checkpoint_file(path: str | os.PathLike[str]) -> Path:
    """The existing file that `path` refers to. The name of a pretrained model takes precedence over a file name."""
    pretrained_files = {file.stem: file for file in PRETRAINED_DIRECTORY.glob(f"*{CHECKPOINT_SUFFIX}")}
    if isinstance(path, str) and path in pretrained_files:
        return pretrained_files[path]
    file = Path(path).expanduser()
    if not file.is_file():
        pretrained_names = ", ".join(sorted(pretrained_files))
        raise InputError(f"There is no checkpoint at {file}. The pretrained models are: {pretrained_names}.")
    return file


@use_float32()
def create_network(kind: str, seed: int, **config: int) -> nn.Module:
    """A randomly initialized network. The global random state is unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORK_CLASSES[kind](**config)


def validate_checkpoint_path(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """The absolute path for a new checkpoint. It must be outside `PRETRAINED_DIRECTORY`, and new unless `overwrite`."""
    file = Path(path).expanduser().resolve()
    if file.parent == PRETRAINED_DIRECTORY:
        raise InputError(
            f"{file} is in the directory of the pretrained weights, which are never overwritten. "
            "Choose another directory."
        )
    if not file.parent.is_dir():
        raise InputError(f"The directory {file.parent} does not exist.")
    if file.is_dir():
        raise InputError(f"{file} is a directory. Specify a file in it, such as model{CHECKPOINT_SUFFIX}.")
    if file.exists() and not overwrite:
        parameter = Parameter("overwrite", True)
        raise InputError(
            f"{file} exists already. Choose another name, or pass {parameter} to replace it.", parameters=[parameter]
        )
    return file


@cache
def _load_pretrained(kind: str) -> Model:
    with torch.inference_mode(False):  # the cached model may be fine-tuned later
        return Model.load(PRETRAINED_NAMES[kind])


def load_model(model: Model | str | os.PathLike[str] | None, kind: str = "joint") -> Model:
    """Resolve a `Model`, a path or a pretrained model's name, and check its `kind`. None gives the pretrained model."""
    if model is None:
        return _load_pretrained(kind)
    if isinstance(model, str | os.PathLike):
        model = Model.load(model)
    if not isinstance(model, Model):
        raise InputError(
            f"A model must be a pseudodiff.Model, a path or the name of a pretrained model, got {type(model).__name__}."
        )
    if model.kind != kind:
        raise InputError(f"{model.name!r} is a {model.kind} model, but this call needs a {kind} model.")
    return model
