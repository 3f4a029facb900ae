"""The network that training starts from: random weights, a parent's weights, or a parent with additional layers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from pseudodiff._errors import InputError
from pseudodiff._models.model import Model, create_network
from pseudodiff._models.nn.layers import N_HEADS

# Sizes of the networks that are pretrained from scratch, where they differ from the defaults of their classes.
PRETRAINING_CONFIGS: dict[str, dict[str, int]] = {
    "joint": {"trunk_depth": 4, "gaussian_head_depth": 5, "n_components": 20, "uses_endpoints": True},
}
MAX_NETWORK_SIZE = 1024  # of any width or depth


def build_initial_network(kind: str, parent: Model | None, architecture: Any, seed: int) -> nn.Module:
    """The network of `parent`, or a random one, with the changes to its config in `architecture`."""
    base = create_network(kind, seed, **PRETRAINING_CONFIGS.get(kind, {})) if parent is None else parent.network
    if architecture is None:
        return base
    config: dict[str, int] = base.config  # type: ignore[assignment]
    _validate_architecture(architecture, config)
    network = create_network(kind, seed, **config | dict(architecture))
    if parent is None:
        return network

    parameters = network.state_dict()
    for name, tensor in base.state_dict().items():
        if name not in parameters or parameters[name].shape != tensor.shape:
            raise InputError(
                f"`architecture` can only add layers to the network of `init`, but {dict(architecture)} removes or "
                f"resizes {name!r}.",
                parameters=["architecture", "init"],
            )
    network.load_state_dict(base.state_dict(), strict=False)
    return network


def _validate_architecture(architecture: Any, config: Mapping[str, int]) -> None:
    if not isinstance(architecture, Mapping) or not architecture.keys() <= config.keys():
        raise InputError(
            f"`architecture` must be a mapping with keys among {', '.join(config)}, got {architecture!r}.",
            parameters=["architecture"],
        )
    for name, value in architecture.items():
        is_flag = isinstance(config[name], bool)
        if type(value) is not type(config[name]) or not (is_flag or 1 <= value <= MAX_NETWORK_SIZE):
            expected = "a boolean" if is_flag else f"an integer from 1 to {MAX_NETWORK_SIZE}"
            raise InputError(
                f"{name!r} in `architecture` must be {expected}, got {value!r}.", parameters=["architecture"]
            )
        if name.endswith("width") and value % N_HEADS:
            raise InputError(
                f"{name!r} in `architecture` must be a multiple of {N_HEADS}, got {value}.", parameters=["architecture"]
            )
