"""Selection of the compute device, and torch's CPU thread count."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pseudodiff._errors import InputError, Parameter

TEST_MATRIX_SIZE = 4096

logger = logging.getLogger("pseudodiff")


def resolve_device(device: Any) -> str:
    """Validate an inference device. The default is the CPU, which finishes before a GPU has initialized."""
    name = "cpu" if device is None else str(device)
    if name == "cpu":
        return name
    available_devices = _list_devices()
    if name not in available_devices:
        raise InputError(
            f"No device {name!r} on this machine. `device` must be one of: {', '.join(map(repr, available_devices))}.",
            parameters=["device"],
        )
    if failure := _find_device_failure(name):
        fallback = Parameter("device", "cpu")
        raise InputError(f"Device {name!r} cannot be used ({failure}). Pass {fallback}.", parameters=[fallback])
    return name


def resolve_training_device(device: Any) -> str:
    """Validate a training device. The default is CUDA if it is usable, and otherwise the CPU."""
    if device is None and torch.cuda.is_available():
        failure = _find_device_failure("cuda")
        if not failure:
            return "cuda"
        logger.warning("Training on the CPU, because the GPU cannot be used (%s).", failure)
    return resolve_device(device)


@contextmanager
def preserve_thread_count() -> Iterator[None]:
    """Restore torch's thread count on exit; also a decorator. numba, which scanpy and loompy start, changes it."""
    thread_count = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _list_devices() -> list[str]:
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    return devices + [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def _find_device_failure(device: str) -> str | None:
    """Run a test kernel and return its error, if any. torch also lists GPUs that are out of memory or unsupported."""
    try:
        matrix = torch.ones(TEST_MATRIX_SIZE, TEST_MATRIX_SIZE, device=device)
        (matrix @ matrix).sum().item()
    except Exception as error:  # CUDA initialization raises several exception types
        first_line = str(error).strip().partition("\n")[0]
        return first_line or type(error).__name__
    return None
