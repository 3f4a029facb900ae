"""Splicing kinetics: du/dt = alpha - beta u, ds/dt = beta u - gamma s."""

from dataclasses import dataclass

import torch
from torch import Tensor

Range = tuple[float, float]

# Width, in pseudotime, of the peak of cell density at either end of a single gene's trajectory.
DENSITY_PEAK_WIDTH = 0.04
N_QUADRATURE_POINTS = 101
MIN_RATE_DIFFERENCE = 1e-6  # avoids 0 / 0 where beta equals gamma


@dataclass(frozen=True)
class RatePrior:
    """Uniform prior on a gene's rates, per trajectory length. The defaults come from benchmarks/gene_rates.py."""

    splicing: Range = (6.0, 22.0)
    degradation: Range = (5.0, 16.0)
    splicing_ratio: Range | None = None  # splicing rate / degradation rate; replaces `splicing`

    def compute_log_moments(self) -> Tensor:
        """Compute the moments of the log rates, [2, 2]: (mean, standard deviation) by (splicing, degradation)."""
        bounds = torch.tensor([self.splicing_ratio or self.splicing, self.degradation], dtype=torch.float32)
        grid = torch.linspace(0, 1, N_QUADRATURE_POINTS)
        log_rates = bounds[:, :1].lerp(bounds[:, 1:], grid).log()  # [2, points]
        moments = torch.stack([log_rates.mean(1), log_rates.var(1)])
        if self.splicing_ratio:
            # The log ratio and the log degradation rate are independent, so their means and variances add.
            moments[:, 0] += moments[:, 1]
        mean, variance = moments
        return torch.stack([mean, variance.sqrt()])


def integrate_kinetics(alpha: Tensor, beta: Tensor, gamma: Tensor, step_size: float) -> tuple[Tensor, Tensor]:
    """Solve for the unspliced and spliced abundances, each [..., steps, genes].

    The transcription rate `alpha`, the splicing rate `beta` and the degradation rate `gamma` broadcast to
    [..., steps, genes]. The initial condition is the steady state of the rates at index 0. The rates at index k apply
    from step k - 1 to step k. The solution is exact for such piecewise constant rates, even if the system is stiff.
    """
    unspliced_decay = torch.exp(-beta * step_size)
    spliced_decay = torch.exp(-gamma * step_size)
    rate_difference = ((beta - gamma).abs() * step_size).clamp(min=MIN_RATE_DIFFERENCE)
    slower_decay = torch.maximum(unspliced_decay, spliced_decay)
    # The off-diagonal element of the matrix exponential: the response of spliced to excess unspliced RNA.
    coupling = beta * step_size * slower_decay * -torch.expm1(-rate_difference) / rate_difference
    coefficients = torch.broadcast_tensors(alpha / beta, alpha / gamma, unspliced_decay, spliced_decay, coupling)
    coefficients_by_step = zip(*(coefficient.unbind(-2) for coefficient in coefficients), strict=True)

    u = coefficients[0][..., 0, :]
    s = coefficients[1][..., 0, :]
    unspliced = []
    spliced = []
    for steady_u, steady_s, decay_u, decay_s, step_coupling in coefficients_by_step:
        s = torch.lerp(steady_s, s, decay_s).addcmul_(u - steady_u, step_coupling)
        u = torch.lerp(steady_u, u, decay_u)
        unspliced.append(u)
        spliced.append(s)
    return torch.stack(unspliced, -2), torch.stack(spliced, -2).clamp_(min=0)
