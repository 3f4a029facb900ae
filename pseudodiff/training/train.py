"""`pseudodiff.train`: validate the options, read the data, and run the training loop."""

import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch

from pseudodiff._devices import resolve_training_device
from pseudodiff._errors import InputError, Parameter
from pseudodiff._models.checkpoint import compute_sha256
from pseudodiff._models.gene.network import GeneNetwork
from pseudodiff._models.joint.cells import Cells
from pseudodiff._models.model import NETWORK_CLASSES, Model, load_model, validate_checkpoint_path
from pseudodiff._options import RandomSource, resolve_seed, validate_integer
from pseudodiff._precision import use_float32
from pseudodiff.simulation import Prior
from pseudodiff.simulation.single_gene import build_rate_prior
from pseudodiff.training.gene_task import create_gene_task
from pseudodiff.training.initialization import PRETRAINING_CONFIGS, build_initial_network
from pseudodiff.training.lineage_task import create_lineage_task
from pseudodiff.training.loop import Schedule, Task, run_training
from pseudodiff.training.matching import fit_prior
from pseudodiff.training.state import TrainingState
from pseudodiff.training.tasks import create_fine_tuning_task, create_pretraining_task, create_timepoint_task
from pseudodiff.training.timepoints import create_pseudo_labels

if TYPE_CHECKING:
    from anndata import AnnData

DEFAULT_MAX_SECONDS = 300.0
MAX_STEPS = 10**9
MAX_WORKERS = 64
PRETRAINING_LEARNING_RATES = {"joint": 4e-3, "gene": 4e-3, "lineage": 8e-3}
FINE_TUNING_LEARNING_RATE = 1.5e-3
MATCHED_PRIOR_LEARNING_RATE = 3e-4
# A shorter run uses proportionally fewer validation batches.
FULL_VALIDATION_STEPS = 1000
FULL_VALIDATION_SECONDS = 300

_FROM_SCRATCH = Parameter("init", None)

logger = logging.getLogger("pseudodiff")


@use_float32()
@torch.inference_mode(False)
@torch.enable_grad()
def train(
    adata: AnnData | Sequence[AnnData] | None = None,
    *,
    kind: str = "joint",
    prior: Prior | None = None,
    time_key: str | None = None,
    init: Model | str | os.PathLike[str] | None = "pretrained",
    architecture: Mapping[str, int] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    max_time: float | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    layer: str | None = None,
    spliced: str | Sequence[str] | None = None,
    unspliced: str | Sequence[str] | None = None,
    device: str | None = None,
    workers: int = 0,
    rng: RandomSource = 0,
) -> Model:
    """Fine-tune a model, or pretrain one from scratch.

    Parameters
    ----------
    adata
        One data set or several, which are not modified. Without `time_key`, the simulator's prior is fitted to them,
        and the model is trained on simulations from that prior.
    kind
        `"joint"` for :func:`~pseudodiff.tl.pseudotime`, `"gene"` for :func:`~pseudodiff.tl.gene_pseudotime`, or
        `"lineage"` for :func:`~pseudodiff.tl.lineages`.
    prior
        The prior of the training simulations. The per-gene model has a separate prior, in which only `degradation` and
        `splicing_ratio` can be changed; a value that equals its default in `Prior` counts as unchanged. The returned
        model assumes these rates, regardless of `init` and of which weights are selected. The prior of the lineage
        model is fixed.
    time_key
        A column of `obs` with time points or ordered stages. These cells are mixed with simulations for training.
    init
        The initial weights: `"pretrained"`, a :class:`~pseudodiff.Model`, a path, or `None` for random weights.
    architecture
        Entries of `Model.network.config` to change. A network from `init` keeps its widths, but can gain layers, which
        are initialized as the identity.
    out
        The checkpoint to write. The training state is saved next to it, so that repeating an interrupted call resumes.
    overwrite
        Replace `out`, and the state of an interrupted run with other settings. Pretrained weights are never replaced.
    max_time
        The time limit in seconds. The default is 300, or no limit if `steps` is given.
    steps
        The number of optimizer steps. Unlike `max_time`, it gives the same weights on a faster machine.
    learning_rate
        The peak learning rate. The default depends on the training task.
    layer, spliced, unspliced, rng
        As in :func:`~pseudodiff.tl.pseudotime`. Data without unspliced counts needs no root or time points here.
    device
        The default is CUDA if it is usable, and otherwise the CPU.
    workers
        The number of CPU processes that simulate data while the joint model is trained without `adata`, to saturate a
        GPU. A step then uses 12 data sets per worker, and the weights depend on the speed of the machine. A script must
        make the call under `if __name__ == "__main__":`.

    Returns
    -------
    The model with the lowest validation loss. It has the initial weights if training did not improve on them.
    """
    _validate_task_options(adata is not None, kind, prior, time_key, init)
    seed = resolve_seed(rng)
    device = resolve_training_device(device)
    workers = _validate_workers(workers, kind, adata is not None)
    steps = None if steps is None else validate_integer("steps", steps, 1, MAX_STEPS)
    max_time = _validate_positive("max_time", max_time)
    if steps is None and max_time is None:
        max_time = DEFAULT_MAX_SECONDS
    learning_rate = _validate_positive("learning_rate", learning_rate)
    output_path = None if out is None else validate_checkpoint_path(out, overwrite)
    parent = None if init is None else load_model(None if init == "pretrained" else init, kind)
    network = build_initial_network(kind, parent, architecture, seed)
    datasets = [] if adata is None else _read_datasets(adata, time_key, (spliced, unspliced, layer), seed)

    should_match_prior = bool(datasets) and time_key is None
    if should_match_prior:
        prior = fit_prior(prior or Prior(), datasets, torch.Generator().manual_seed(seed))
    if learning_rate is None:
        learning_rate = _get_default_learning_rate(kind, parent, should_match_prior)
    schedule = Schedule(steps, max_time, learning_rate, seed, workers)
    settings = _build_settings(schedule, prior, time_key, datasets)
    if architecture or (parent is None and kind in PRETRAINING_CONFIGS):
        settings["architecture"] = network.config  # an interrupted run of another size must not be resumed

    if isinstance(network, GeneNetwork):
        network = network.copy_with_rate_prior(build_rate_prior(prior))
    parent_hash = None if parent is None else parent.sha256
    resume_path = None if output_path is None else output_path.with_name(f"{output_path.name}.resume")
    identity = {"kind": kind, "parent": parent_hash, **settings}
    state = TrainingState(network, identity, resume_path, device, overwrite=overwrite)
    task = _create_task(kind, prior, parent, datasets, time_key is not None, schedule, device)
    run_training(state, task, schedule, device)

    if parent is not None and state.record.best_row["step"] == 0:
        logger.warning("Training did not improve the validation loss, so the initial weights are returned.")
    name = f"{kind}-trained" if output_path is None else output_path.stem
    model = Model(state.best_model.cpu().eval(), kind, name, parent_hash, settings, state.record.history)
    if output_path is not None and resume_path is not None:
        model.save(output_path, overwrite=overwrite)
        resume_path.unlink(missing_ok=True)
    return model


def _get_default_learning_rate(kind: str, parent: Model | None, has_matched_prior: bool) -> float:
    if parent is None:
        return PRETRAINING_LEARNING_RATES[kind]
    return MATCHED_PRIOR_LEARNING_RATE if has_matched_prior else FINE_TUNING_LEARNING_RATE


def _build_settings(
    schedule: Schedule, prior: Prior | None, time_key: str | None, datasets: list[Cells]
) -> dict[str, Any]:
    """The options of the run as JSON values, so that they equal those that are read back from a checkpoint."""
    settings = asdict(schedule)
    settings["prior"] = None if prior is None else asdict(prior)
    settings["time_key"] = time_key
    settings["data"] = [_compute_fingerprint(cells) for cells in datasets]
    return json.loads(json.dumps(settings))


def _compute_fingerprint(cells: Cells) -> dict[str, Any]:
    return {"cells": len(cells.spliced), "genes": cells.spliced.shape[1], "sha256": compute_sha256(cells.to_dict(), {})}


def _create_task(
    kind: str,
    prior: Prior | None,
    parent: Model | None,
    datasets: list[Cells],
    has_timepoints: bool,
    schedule: Schedule,
    device: str,
) -> Task:
    step_fraction = (schedule.steps or math.inf) / FULL_VALIDATION_STEPS
    time_fraction = (schedule.max_time or math.inf) / FULL_VALIDATION_SECONDS
    validation_fraction = min(1.0, step_fraction, time_fraction)
    if kind == "gene":
        return create_gene_task(build_rate_prior(prior), validation_fraction)
    if kind == "lineage":
        return create_lineage_task(validation_fraction)
    if parent is not None and has_timepoints:
        pseudo_labeled = [create_pseudo_labels(parent, cells, schedule.seed, device) for cells in datasets]
        generator = torch.Generator(device).manual_seed(schedule.seed)
        return create_timepoint_task(prior, pseudo_labeled, generator, validation_fraction)
    has_unspliced = [cells.unspliced is not None for cells in datasets] or [True]
    if parent is None or prior is None:
        return create_pretraining_task(prior, has_unspliced, validation_fraction)
    return create_fine_tuning_task(prior, has_unspliced, validation_fraction)


def _validate_task_options(has_data: bool, kind: Any, prior: Any, time_key: Any, init: Any) -> None:
    if kind not in NETWORK_CLASSES:
        valid_kinds = ", ".join(map(repr, NETWORK_CLASSES))
        raise InputError(f"`kind` must be one of {valid_kinds}, got {kind!r}.", parameters=["kind"])
    if not isinstance(prior, Prior | None):
        raise InputError(f"`prior` must be a pseudodiff.Prior, got {type(prior).__name__}.", parameters=["prior"])
    kind_parameter = Parameter("kind", kind)
    if prior is not None and kind == "lineage":
        raise InputError(
            f"{kind_parameter} is trained on a fixed prior. Omit `prior`.", parameters=[kind_parameter, "prior"]
        )
    if has_data and kind != "joint":
        raise InputError(
            f"Only the joint model can be trained on data, got {kind_parameter}. Omit the data sets or `kind`.",
            parameters=[kind_parameter, "kind"],
        )
    time_parameter = Parameter("time_key", time_key)
    if time_key is not None and not has_data:
        raise InputError(
            f"{time_parameter} names a column of a data set, but none was given. Pass that data set too.",
            parameters=[time_parameter],
        )
    if time_key is not None and init is None:
        raise InputError(
            f"{time_parameter} needs a trained model to start from. Omit {_FROM_SCRATCH}.",
            parameters=[time_parameter, _FROM_SCRATCH],
        )


def _validate_workers(workers: Any, kind: str, has_data: bool) -> int:
    n_workers = validate_integer("workers", workers, 0, MAX_WORKERS)
    if n_workers and (has_data or kind != "joint"):
        raise InputError(
            f"`workers` must be 0 unless the joint model is trained on simulations alone, got {n_workers}.",
            parameters=["workers"],
        )
    return n_workers


def _validate_positive(name: str, value: Any) -> float | None:
    """`value` as a finite, positive float. None is passed through."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"`{name}` must be a positive number, got {value!r}.", parameters=[name])
    return float(value)


def _read_datasets(adata: Any, time_key: str | None, layer_options: tuple[Any, Any, Any], seed: int) -> list[Cells]:
    """The context set of each data set. `layer_options` holds the arguments `spliced`, `unspliced` and `layer`."""
    # Deferred, so that pretraining needs no anndata.
    from pseudodiff._inference.context import select_context_set
    from pseudodiff._input.conditioning import parse_conditioning, parse_mask
    from pseudodiff._input.counts import CountReader
    from pseudodiff._input.layers import resolve_layers

    adatas = adata if isinstance(adata, list | tuple) else [adata]
    if not adatas:
        raise InputError("`adata` is an empty list. Pass at least one data set, or None.", parameters=["adata"])
    datasets = []
    for dataset in adatas:
        reader = CountReader(dataset, resolve_layers(dataset, *layer_options))
        conditioning = parse_conditioning(dataset, parse_mask(dataset, "obs", None), time_key=time_key)
        datasets.append(select_context_set(reader, conditioning, seed=seed).cells)
    return datasets
