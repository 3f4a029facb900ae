"""The optimizers: Muon (orthogonalized momentum) for the large weight matrices, and AdamW for the other parameters.

On these networks, Muon needs about half as many steps as Adam.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

MIN_MUON_DIMENSION = 16  # both dimensions of a weight matrix must be at least this large
N_NEWTON_SCHULZ_STEPS = 5
MOMENTUM_BUFFER_KEY = "average"  # stored in `.resume` files


def _compute_orthogonalization(matrices: Tensor) -> Tensor:
    """Approximately orthogonalize `matrices` [k, rows, columns]: Newton-Schulz steps move singular values toward 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    iterate = matrices.mT if is_tall else matrices
    iterate = iterate / (iterate.norm(dim=(1, 2), keepdim=True) + 1e-9)
    for _ in range(N_NEWTON_SCHULZ_STEPS):
        gram = iterate @ iterate.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        iterate = torch.baddbmm(iterate, polynomial, iterate, beta=3.4445)
    return iterate.mT if is_tall else iterate


class Muon(torch.optim.Optimizer):
    """Muon in float32, batched by parameter shape. `torch.optim.Muon` uses bfloat16, which most laptop CPUs emulate."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0, "momentum": 0.95, "weight_decay": 0.02})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        parameters_by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            if not self.state[parameter]:
                self.state[parameter][MOMENTUM_BUFFER_KEY] = torch.zeros_like(parameter)
            parameters_by_shape[parameter.shape].append(parameter)

        for shape, parameters in parameters_by_shape.items():
            gradients = [parameter.grad for parameter in parameters]
            momentum_buffers = [self.state[parameter][MOMENTUM_BUFFER_KEY] for parameter in parameters]
            torch._foreach_lerp_(momentum_buffers, gradients, 1 - group["momentum"])
            nesterov_momentum = torch.stack(gradients).lerp_(torch.stack(momentum_buffers), group["momentum"])
            updates = _compute_orthogonalization(nesterov_momentum)
            step_size = group["lr"] * 0.2 * max(shape) ** 0.5  # matches the root mean square of Adam's update
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(parameters, updates.contiguous().unbind(), alpha=step_size)


def _is_large_matrix(parameter: nn.Parameter) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= MIN_MUON_DIMENSION


def create_optimizers(network: nn.Module) -> list[torch.optim.Optimizer]:
    """Create Muon and AdamW for `network`. `.resume` files store their states by index, so the order is fixed."""
    muon_parameters = [parameter for parameter in network.parameters() if _is_large_matrix(parameter)]
    adam_parameters = [parameter for parameter in network.parameters() if not _is_large_matrix(parameter)]
    return [Muon(muon_parameters), torch.optim.AdamW(adam_parameters, betas=(0.9, 0.99), weight_decay=0, fused=True)]
