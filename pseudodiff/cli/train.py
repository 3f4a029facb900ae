"""`pseudodiff train`."""

import json
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from pseudodiff._errors import InputError
from pseudodiff.simulation import Prior
from pseudodiff.training.train import train


def main(arguments: Namespace) -> None:
    if arguments.from_scratch and arguments.init:
        raise InputError("--from-scratch and --init contradict each other. Pass one.")
    prior = None if arguments.prior is None else read_prior(arguments.prior)
    data = None
    if arguments.inputs:
        from pseudodiff._io.readers.formats import read_input  # pretraining runs without anndata

        data = [read_input(path) for path in arguments.inputs]
    train(
        data,
        kind=arguments.kind,
        prior=prior,
        time_key=arguments.time_key,
        init=None if arguments.from_scratch else arguments.init or "pretrained",
        architecture=arguments.architecture,
        out=arguments.output,
        overwrite=arguments.force,
        learning_rate=arguments.learning_rate,
        layer=arguments.layer,
        spliced=arguments.spliced,
        unspliced=arguments.unspliced,
        max_time=arguments.max_time,
        steps=arguments.steps,
        workers=arguments.workers,
        rng=arguments.seed,
        device=arguments.device,
    )
    print(f"Wrote {arguments.output}.")


def read_prior(path: Path) -> Prior:
    """A `Prior` from a JSON object of the settings that differ from the defaults."""
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}") from error
    names = [field.name for field in fields(Prior)]
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold one JSON object, with any of: {', '.join(names)}.")
    if unknown := settings.keys() - names:
        raise InputError(f"{path}: Prior has no setting {min(unknown)!r}. There are: {', '.join(names)}.")
    return Prior(**settings)
