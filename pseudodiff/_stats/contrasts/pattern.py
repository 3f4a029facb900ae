"""Classification of a gene's difference between conditions: shifted in pseudotime, scaled, or changed in shape."""

import numpy as np
import pandas as pd

from pseudodiff._stats.contrasts.moderated import DEFAULT_REPLICATE_SD
from pseudodiff._stats.contrasts.regions import MatchedStates

PATTERNS = ("shifted", "scaled", "shape")
_GRID_SIZE = 40
_BANDWIDTH = 0.03  # of the smoothing kernel, as a fraction of the range of shared pseudotime
_MAX_SHIFT_STEPS = 14  # of the grid
_SHIFT_PENALTY = 2.0  # in chi-squared units, for the additional parameter
_MAX_UNEXPLAINED_FRACTION = 0.1  # of the squared difference, in excess of noise; above it the shape differs


def classify_patterns(matched: MatchedStates, state_pseudotime: np.ndarray) -> pd.DataFrame:
    """Return each gene's `pattern`, and the `pseudotime_shift` of a shifted gene, which is positive if it is later.

    The treatment's curve is fitted by weighted least squares as a multiple of the control's curve, and as a translation
    of it. `state_pseudotime` is [states].
    """
    is_shared = matched.state_weights > 0
    n_genes = matched.difference.shape[1]
    if is_shared.sum() < 2:
        return _build_table(np.full(n_genes, -1), np.full(n_genes, np.nan))
    pseudotime = state_pseudotime[is_shared]
    grid, grid_spacing = np.linspace(pseudotime.min(), pseudotime.max(), _GRID_SIZE, retstep=True)
    bandwidth = max(_BANDWIDTH * np.ptp(grid), np.median(np.diff(np.sort(pseudotime))) / 2, 1e-6)
    kernel = matched.state_weights[is_shared] * (np.exp(-0.5 * ((grid[:, None] - pseudotime) / bandwidth) ** 2) + 1e-30)
    kernel /= kernel.sum(1, keepdims=True)  # [grid, states]

    mean = matched.mean_expression[is_shared]
    mean = mean / (mean.mean(0) + 1e-12)
    difference = mean * matched.difference[is_shared]
    control = mean - matched.treated_fraction[is_shared, None] * difference
    state_variance = np.nan_to_num(matched.difference_variance[is_shared], posinf=0) * mean**2
    # The last term is the error of either model, such as the variation between replicates along pseudotime.
    variance = kernel**2 @ state_variance + (DEFAULT_REPLICATE_SD / 2) ** 2 * ((kernel @ mean) ** 2 + 0.1)
    # Adjacent grid points are correlated, so each counts as a fraction of an observation.
    observation_weight = min(grid_spacing / (2 * np.sqrt(np.pi) * bandwidth), 1)
    precision = observation_weight / variance
    control_curve = kernel @ control
    treatment_curve = kernel @ (control + difference)

    def compute_loss(curve: np.ndarray, scale_precision: float) -> np.ndarray:
        """Chi-squared [genes] of the best multiple of `curve`, under a normal prior with mean 1."""
        numerator = (precision * curve * treatment_curve).sum(0) + scale_precision
        scale = numerator / ((precision * curve**2).sum(0) + scale_precision)
        return (precision * (treatment_curve - scale * curve) ** 2).sum(0) + scale_precision * (scale - 1) ** 2

    steps = np.r_[-_MAX_SHIFT_STEPS:0, 1 : _MAX_SHIFT_STEPS + 1]
    shifted_rows = (np.arange(_GRID_SIZE) - steps[:, None]).clip(0, _GRID_SIZE - 1)
    shift_losses = np.array([compute_loss(control_curve[rows], DEFAULT_REPLICATE_SD**-2) for rows in shifted_rows])
    losses = np.array([shift_losses.min(0) + _SHIFT_PENALTY, compute_loss(control_curve, 1e-6)])
    null_loss = (precision * (treatment_curve - control_curve) ** 2).sum(0)
    noise_loss = observation_weight * _GRID_SIZE
    has_other_shape = losses.min(0) - noise_loss > _MAX_UNEXPLAINED_FRACTION * np.maximum(null_loss, noise_loss)
    codes = np.where(has_other_shape, PATTERNS.index("shape"), losses.argmin(0))
    shift = grid_spacing * steps[shift_losses.argmin(0)]
    return _build_table(codes, np.where(codes == PATTERNS.index("shifted"), shift, np.nan))


def _build_table(codes: np.ndarray, shift: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"pattern": pd.Categorical.from_codes(codes, pd.Index(PATTERNS)), "pseudotime_shift": shift})
