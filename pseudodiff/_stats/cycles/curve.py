"""A probabilistic closed principal curve: a Fourier series of the phase, with Student's t noise, fitted by EM."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from pseudodiff._preprocessing.neighbors import find_nearest_index

N_FIT_PHASES = 64
N_READOUT_PHASES = 512
READOUT_CHUNK_SIZE = 1024  # cells
STUDENT_T_DOF = 8  # heavy tails, because the noise level differs between cells
HARMONIC_COUNTS = (2, 3, 5, 8)
N_ITERATIONS = 6  # for each number of harmonics
ROUGHNESS_PENALTY = 0.01  # in cells, on the squared second derivative; it matters only where there are no cells
UNIFORM_PRIOR_WEIGHT = 0.1
PRIOR_BANDWIDTH = 0.03  # in cycles; without smoothing, EM converges to a discrete prior


@dataclass(frozen=True)
class ClosedCurve:
    """A curve with period 1. The phase is proportional to arc length."""

    coefficients: np.ndarray  # [1 + 2 * harmonics, dims]: the center, then the cosine and sine of each harmonic
    noise_sd: np.ndarray  # [dims]
    phase_prior: np.ndarray  # [N_FIT_PHASES]

    def evaluate(self, phase: np.ndarray) -> np.ndarray:
        """Return the points [len(phase), dims] of the curve."""
        return build_fourier_basis(phase, len(self.coefficients) // 2) @ self.coefficients

    def project(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the phase [cells] of the nearest point of the curve."""
        grid = build_phase_grid(N_READOUT_PHASES)
        return grid[find_nearest_index(coordinates / self.noise_sd, self.evaluate(grid) / self.noise_sd)]

    def compute_posterior(self, coordinates: np.ndarray, n_phases: int = N_FIT_PHASES) -> tuple[np.ndarray, float]:
        """Return the phase posterior [cells, n_phases] of `coordinates` [cells, dims], and their log-likelihood."""
        grid = build_phase_grid(n_phases)
        cells = (coordinates / self.noise_sd).astype(np.float32)
        points = (self.evaluate(grid) / self.noise_sd).astype(np.float32)
        distances = np.square(cells).sum(1)[:, None] + np.square(points).sum(1) - 2 * cells @ points.T
        exponent = (STUDENT_T_DOF + cells.shape[1]) / 2
        log_density = -exponent * np.log(STUDENT_T_DOF + distances.clip(min=0))
        maximum = log_density.max(1, keepdims=True)
        prior = np.interp(grid, build_phase_grid(N_FIT_PHASES), self.phase_prior, period=1).astype(np.float32)
        joint = np.exp((log_density - maximum).clip(min=-50)) * prior  # the bound avoids slow subnormal numbers
        marginal = joint.sum(1, keepdims=True)
        log_likelihood = (np.log(marginal) + maximum).sum() - len(cells) * np.log(self.noise_sd).sum()
        return joint / marginal, float(log_likelihood)

    def infer_phase(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior's circular mean [cells], and the mean squared circular distance [cells] from it."""
        grid = build_phase_grid(N_READOUT_PHASES).astype(np.float32)
        means = []
        variances = []
        for chunk in np.split(coordinates, range(READOUT_CHUNK_SIZE, len(coordinates), READOUT_CHUNK_SIZE)):
            posterior, _ = self.compute_posterior(chunk, N_READOUT_PHASES)
            mean = compute_angle(posterior @ np.cos(2 * np.pi * grid), posterior @ np.sin(2 * np.pi * grid))
            means.append(mean)
            variances.append((posterior * np.square(wrap_difference(grid - mean[:, None]))).sum(1))
        return np.concatenate(means), np.concatenate(variances)


def build_phase_grid(n_phases: int) -> np.ndarray:
    return np.arange(n_phases) / n_phases


def build_fourier_basis(phase: np.ndarray, n_harmonics: int) -> np.ndarray:
    """Return the design matrix [len(phase), 1 + 2 * n_harmonics]."""
    angles = 2 * np.pi * phase[:, None] * np.arange(1, n_harmonics + 1)
    harmonics = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(len(phase), -1)
    return np.column_stack([np.ones(len(phase)), harmonics])


def compute_angle(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the polar angle in cycles, from 0 to 1."""
    return np.arctan2(y, x) / (2 * np.pi) % 1


def wrap_difference(difference: np.ndarray) -> np.ndarray:
    """Wrap a phase difference to [-0.5, 0.5]."""
    return difference - np.rint(difference)


def initialize_curve(coordinates: np.ndarray, phase: np.ndarray, n_harmonics: int) -> ClosedCurve:
    """Regress `coordinates` [cells, dims] on an initial `phase` [cells]."""
    grid_index = np.rint(phase * N_FIT_PHASES).astype(int) % N_FIT_PHASES
    return _maximize_likelihood(coordinates, np.eye(N_FIT_PHASES, dtype=np.float32)[grid_index], n_harmonics)


def run_em(coordinates: np.ndarray, curve: ClosedCurve, n_harmonics: int) -> tuple[ClosedCurve, float]:
    """Return the curve after `N_ITERATIONS` of expectation maximization, and its information criterion."""
    posterior, log_likelihood = curve.compute_posterior(coordinates)
    for _ in range(N_ITERATIONS):
        curve = _maximize_likelihood(coordinates, posterior, n_harmonics)
        posterior, log_likelihood = curve.compute_posterior(coordinates)
    penalty = 2 * curve.coefficients.size  # Akaike's
    return curve, penalty - 2 * log_likelihood


def refine_curve(coordinates: np.ndarray, curve: ClosedCurve) -> ClosedCurve:
    """Add harmonics to `curve` while the information criterion decreases."""
    best_criterion = np.inf
    for n_harmonics in HARMONIC_COUNTS:
        candidate, criterion = run_em(coordinates, curve, n_harmonics)
        if criterion >= best_criterion:
            break
        curve = candidate
        best_criterion = criterion
    return curve


def _maximize_likelihood(coordinates: np.ndarray, posterior: np.ndarray, n_harmonics: int) -> ClosedCurve:
    """Fit a curve to `coordinates` [cells, dims], given their phase `posterior` [cells, N_FIT_PHASES]."""
    cell_counts = posterior.sum(0)
    coordinate_sums = posterior.T @ coordinates  # [phases, dims]
    penalty = np.diag(ROUGHNESS_PENALTY * ((np.arange(1 + 2 * n_harmonics) + 1) // 2) ** 4)

    def fit_points(phase: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        basis = build_fourier_basis(phase, n_harmonics)
        coefficients = np.linalg.solve(basis.T * cell_counts @ basis + penalty, basis.T @ coordinate_sums)
        return coefficients, basis @ coefficients

    grid = build_phase_grid(N_FIT_PHASES)
    _, points = fit_points(grid)
    segment_lengths = np.linalg.norm(np.roll(points, -1, 0) - points, axis=1) + 1e-9
    arc_length = (segment_lengths.cumsum() - segment_lengths) / segment_lengths.sum()
    coefficients, points = fit_points(arc_length)

    sum_of_squares = np.square(coordinates).sum(0)
    residual = sum_of_squares - 2 * (points * coordinate_sums).sum(0) + cell_counts @ np.square(points)
    # Without a lower bound, the curve would fit one component exactly and ignore the others.
    noise_variance = residual.clip(min=np.median(residual)).clip(min=1e-4 * sum_of_squares.max()) / len(coordinates)
    density = np.interp(grid, arc_length, cell_counts / (segment_lengths + np.roll(segment_lengths, 1)), period=1)
    density = gaussian_filter1d(density, PRIOR_BANDWIDTH * N_FIT_PHASES, mode="wrap")
    phase_prior = (1 - UNIFORM_PRIOR_WEIGHT) * density / density.sum() + UNIFORM_PRIOR_WEIGHT / N_FIT_PHASES
    return ClosedCurve(coefficients, np.sqrt(noise_variance), phase_prior)
