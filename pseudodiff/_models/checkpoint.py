"""Checkpoint files: tensors and a JSON header in one safetensors file, written atomically and verified by SHA-256."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pseudodiff._errors import InputError
from pseudodiff._files import write_atomically

FORMAT_VERSION = 3


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    header: dict[str, Any]
    version: int  # format version of the file
    sha256: str  # hash stored in the file


def compute_sha256(tensors: dict[str, Tensor], header: dict[str, Any], version: int = FORMAT_VERSION) -> str:
    """SHA-256 of the header and of each tensor's name, shape, dtype and bytes."""
    hasher = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        # Format 1 holds only float32 tensors, and its hash omits the dtype.
        is_dtype_implicit = version == 1 and tensor.dtype == torch.float32
        dtype_name = "" if is_dtype_implicit else str(tensor.dtype)
        hasher.update(f"{name}{list(tensor.shape)}{dtype_name}".encode())
        hasher.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
    return hasher.hexdigest()


def write_checkpoint(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Write `tensors` and `header` to `path` atomically, in the current format."""
    metadata = {
        "pseudodiff_format": str(FORMAT_VERSION),
        "header": json.dumps(header),
        "sha256": compute_sha256(tensors, header),
    }
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    content = safetensors.torch.save(cpu_tensors, metadata)
    write_atomically({path: lambda temporary_path: temporary_path.write_bytes(content)})


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of any supported format and verify its hash. The content is not migrated."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = _parse_format_version(path, metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - not a dict
        header = json.loads(metadata.get("header", ""))
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is damaged, or is not a pseudodiff checkpoint ({error}).") from error
    if compute_sha256(tensors, header, version) != metadata.get("sha256"):
        raise InputError(f"{path} is damaged: the SHA-256 of its content does not match the hash in its metadata.")
    return Checkpoint(tensors, header, version, metadata["sha256"])


def _parse_format_version(path: Path, metadata: dict[str, str]) -> int:
    version = metadata.get("pseudodiff_format")
    if version is None:
        raise InputError(f"{path} is not a pseudodiff checkpoint: its metadata has no 'pseudodiff_format' key.")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(
            f"{path} has format version {version}, which needs a newer pseudodiff. "
            f"This release reads versions 1 to {FORMAT_VERSION}."
        )
    return int(version)
