"""The phase of the cell cycle, and the evidence for it, from marker genes with known peak phases."""

import numpy as np

from pseudodiff._stats.cycles.curve import ClosedCurve, build_fourier_basis, compute_angle, initialize_curve, run_em
from pseudodiff._stats.cycles.loop import MIN_CYCLE_SUPPORT, compute_loop_support

N_HARMONICS = 2
MIN_CYCLING_CELLS = 30
N_PERMUTATIONS = 2000
SIGNIFICANCE_LEVEL = 0.01  # the p-value at which the support is 0.5


def fit_cell_cycle(
    components: np.ndarray, expression: np.ndarray, peak_phase: np.ndarray
) -> tuple[ClosedCurve, int, float]:
    """Return the curve through `components` [cells, dims], and the sign and offset that align it with the markers.

    `expression` [cells, genes] is standardized, and `peak_phase` has shape [genes].
    """
    # If the cells with high marker expression form a loop by themselves, the others are quiescent, and would distort
    # the curve. Otherwise the others are the G1 part of the loop.
    is_high = _split_by_otsu_threshold(expression.mean(1))
    if is_high.sum() >= MIN_CYCLING_CELLS:
        curve, sign, offset = _fit_aligned_curve(components[is_high], expression[is_high], peak_phase)
        if compute_loop_support(components[is_high], curve) >= MIN_CYCLE_SUPPORT:
            return curve, sign, offset
    return _fit_aligned_curve(components, expression, peak_phase)


def _fit_aligned_curve(
    components: np.ndarray, expression: np.ndarray, peak_phase: np.ndarray
) -> tuple[ClosedCurve, int, float]:
    marker_phase = _estimate_marker_phase(expression - expression.mean(0), peak_phase)
    curve, _ = run_em(components, initialize_curve(components, marker_phase, 1), N_HARMONICS)
    return curve, *_align_phase(curve.project(components), marker_phase)


def _split_by_otsu_threshold(values: np.ndarray) -> np.ndarray:
    """Return the mask of the `values` above the threshold that maximizes the between-class variance."""
    ordered = np.sort(values)
    n_below = np.arange(1, len(values))
    between_variance = np.square((ordered - ordered.mean()).cumsum()[:-1]) / (n_below * (len(values) - n_below))
    return values > ordered[between_variance.argmax()]


def _estimate_marker_phase(expression: np.ndarray, peak_phase: np.ndarray) -> np.ndarray:
    """Return the phase [cells] of the cosine of `peak_phase` [genes] that best fits `expression` [cells, genes]."""
    design = build_fourier_basis(peak_phase, 1)[:, 1:]
    return compute_angle(*np.linalg.lstsq(design, expression.T)[0])


def compute_marker_support(expression: np.ndarray, peak_phase: np.ndarray, rng: np.random.Generator) -> float:
    """Test whether genes of similar `peak_phase` [genes] covary in the standardized `expression` [cells, genes].

    The null distribution permutes the peak phases. Neither cell types nor a gradient of proliferation, which changes
    all markers together, count as evidence.
    """
    correlation = expression.T @ expression / len(expression)
    np.fill_diagonal(correlation, 0)
    contrast = np.exp(2j * np.pi * peak_phase)
    contrast -= contrast.mean()
    contrasts = np.vstack([contrast, rng.permuted(np.tile(contrast, (N_PERMUTATIONS, 1)), axis=1)])
    statistics = (contrasts @ correlation * contrasts.conj()).real.sum(1)
    p_value = (statistics >= statistics[0]).mean()
    return float(SIGNIFICANCE_LEVEL / (SIGNIFICANCE_LEVEL + p_value))


def _align_phase(phase: np.ndarray, reference: np.ndarray) -> tuple[int, float]:
    """Return the sign and the offset for which `sign * phase + offset` best matches `reference`, both [cells]."""
    resultants = {sign: np.exp(2j * np.pi * (reference - sign * phase)).mean() for sign in (1, -1)}
    sign = max(resultants, key=lambda sign: abs(resultants[sign]))
    return sign, float(np.angle(resultants[sign]) / (2 * np.pi))
