"""Removal of each condition's expression shift, by a multiplicative factor per condition and gene.

Unlike a batch effect, the shift may be large and may be correlated with the trajectory. Equalizing the gene means would
remove it, but would also remove an arrest or a lost lineage. The metacells of two conditions are therefore aligned by
point set registration, which allows states that only one condition has, and the factors are fitted to matched states.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from pseudodiff._preprocessing.batch_correction import (
    CHI_SQUARED_MEDIAN,
    N_STATE_AXES,
    BatchFactors,
    aggregate_metacells,
    compute_log_profiles,
)

UNCORRECTED = 0  # the code of cells that belong to no condition, such as a shared control
MIN_CONDITION_CELLS = 10
N_REFITS = 3  # of the state axes and the matches, each on the counts that the previous fit corrected
N_REGISTRATION_STEPS = 20
PRIOR_COUNTS = 0.5
SHIFT_PENALTY = 0.25  # relative to the misfit
OUTLIER_Z_SCORE = 3.0  # a log factor beyond this many standard errors gets a wider prior
# A registration fails if the typical metacell is more than twice as far from the other condition as from its own.
MAX_MISFIT = np.log1p(2**2)


class _Condition(NamedTuple):
    expression: np.ndarray  # [metacells, features] counts per unit of size factor
    exposure: np.ndarray  # [metacells] sum of size factors


@dataclass(frozen=True)
class ConditionFactors(BatchFactors):
    """Factors with one row per condition code."""

    is_matched: Tensor  # [conditions] bool; False if the registration failed, so that the gene means were equalized


def fit_condition_factors(
    layers: list[Tensor], condition: Tensor | None, generator: torch.Generator
) -> ConditionFactors | None:
    """Fit factors to the counts `layers` [1, cells, genes], given the codes `condition` [1, cells].

    Returns None if fewer than two conditions can be corrected.
    """
    if condition is None:
        return None
    cell_counts = condition[0].bincount().cpu().numpy()
    cell_counts[UNCORRECTED] = 0
    cell_counts[cell_counts < MIN_CONDITION_CELLS] = 0
    codes = np.flatnonzero(cell_counts)
    if len(codes) < 2:
        return None
    metacells = aggregate_metacells(layers, condition[0], generator)
    expression, exposure, metacell_code = (field.cpu().double().numpy() for field in metacells)

    def select_condition(code: np.integer) -> _Condition:
        return _Condition(expression[metacell_code == code], exposure[metacell_code == code, 0])

    reference_code = cell_counts.argmax()
    reference = select_condition(reference_code)
    log_factors = np.zeros((len(cell_counts), expression.shape[1]))
    is_matched = np.ones(len(cell_counts), bool)
    for code in codes[codes != reference_code]:
        log_factors[code], is_matched[code] = _fit_log_factors(reference, select_condition(code))

    # Scaling to the harmonic mean over cells preserves the Poisson variance, so that no gene's noise is amplified.
    factors = np.exp(log_factors)
    factors[codes] *= np.average(1 / factors, axis=0, weights=cell_counts)
    # Without matching states, a large shift also depends on the state. Such genes are down-weighted in all cells.
    factors *= np.exp(np.abs(log_factors[~is_matched]).max(0, initial=0))
    return ConditionFactors(torch.from_numpy(factors).to(layers[0]), torch.from_numpy(is_matched))


def _fit_log_factors(reference: _Condition, query: _Condition) -> tuple[np.ndarray, bool]:
    """Return the log ratio [features] of `query` to `reference`, and whether it is from matched states."""
    log_factors = np.zeros(reference.expression.shape[1])
    for _ in range(N_REFITS):
        # Only the condition with the higher expression is scaled, because scaling up would amplify noise.
        reference_expression = reference.expression * np.exp(log_factors.clip(max=0))
        query_expression = query.expression * np.exp(-log_factors.clip(min=0))
        match_weights = _match_metacells(reference_expression, query_expression)
        if match_weights is None:
            return _estimate_log_ratio(reference, query, np.outer(reference.exposure, query.exposure)), False
        match_weights *= np.minimum.outer(reference.exposure, query.exposure)
        log_factors = _estimate_log_ratio(reference, query, match_weights)
    return log_factors, True


def _match_metacells(reference: np.ndarray, query: np.ndarray) -> np.ndarray | None:
    """Return match weights [reference metacells, query metacells] for two expression matrices [metacells, features].

    Returns None if no translation maps the states of one condition onto states of the other.
    """
    all_profiles, _ = compute_log_profiles(torch.from_numpy(np.vstack([reference, query])))
    profiles = np.split(all_profiles.numpy(), [len(reference)])
    residuals = np.vstack([profile - profile.mean(0) for profile in profiles])
    scores = np.linalg.eigh(residuals @ residuals.T).eigenvectors[:, -N_STATE_AXES:]
    state_axes = np.linalg.qr(residuals.T @ scores).Q
    reference_points, query_points = (profile @ state_axes for profile in profiles)

    mean_difference = profiles[1].mean(0) - profiles[0].mean(0)
    mean_shift = mean_difference @ state_axes
    orthogonal_norm = mean_difference @ mean_difference - mean_shift @ mean_shift + 1e-6
    bandwidth = np.median(np.r_[_compute_spacing(reference_points), _compute_spacing(query_points)]) + 1e-6

    def compute_penalty(shift: np.ndarray) -> float:
        # A shift along the state axes is plausible only in proportion to the shift orthogonal to them.
        return SHIFT_PENALTY * np.log1p(shift @ shift / orthogonal_norm)

    candidates: list[tuple[float, np.ndarray | None]] = [(MAX_MISFIT + compute_penalty(mean_shift), None)]
    for shift in (np.zeros_like(mean_shift), mean_shift):
        for _ in range(N_REGISTRATION_STEPS):
            squared_distance = cdist(reference_points, query_points - shift, "sqeuclidean")
            weights = _compute_mutual_weights(squared_distance, bandwidth)
            shift = (weights.sum(0) @ query_points - weights.sum(1) @ reference_points) / weights.sum()
        # One condition may lack states of the other, so the better of the two directed distances counts.
        misfit = min(np.log1p(squared_distance.min(axis) / bandwidth).mean() for axis in (0, 1))
        candidates.append((misfit + compute_penalty(shift), weights))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _compute_spacing(points: np.ndarray) -> np.ndarray:
    """Return each point's squared distance [points] to its nearest neighbor, or 0 if there is only one point."""
    return np.sort(cdist(points, points, "sqeuclidean"))[:, :2].max(1)


def _compute_mutual_weights(squared_distance: np.ndarray, bandwidth: float) -> np.ndarray:
    """Return the dual softmax of `squared_distance` [m, n], which is large only for mutual nearest neighbors."""
    bandwidth = max(bandwidth, squared_distance.min())
    affinity = np.exp(-squared_distance / (2 * bandwidth)) + 1e-30
    # The constant is the affinity of an outlier class, which absorbs the metacells that have no match.
    return affinity**2 / np.outer(affinity.sum(1) + 0.01, affinity.sum(0) + 0.01)


def _estimate_log_ratio(reference: _Condition, query: _Condition, match_weights: np.ndarray) -> np.ndarray:
    """Return the log ratio [features] of the expression in matched states, with empirical Bayes shrinkage toward 0."""
    weights = [match_weights.sum(axis) / match_weights.sum() for axis in (1, 0)]
    reference_mean = weights[0] @ reference.expression
    query_mean = weights[1] @ query.expression
    unit_variances = [weights[0] ** 2 @ (1 / reference.exposure), weights[1] ** 2 @ (1 / query.exposure)]
    pseudocount = PRIOR_COUNTS * max(unit_variances)
    reference_mean += pseudocount
    query_mean += pseudocount
    log_ratio = np.log(query_mean / reference_mean)
    variance = unit_variances[0] / reference_mean + unit_variances[1] / query_mean  # Poisson

    is_precise = variance <= np.quantile(variance, 0.25)
    # The common factor of most genes is a difference in size factors, and not in expression.
    log_ratio -= np.median(log_ratio[is_precise])
    total_variance = np.median(log_ratio[is_precise] ** 2) / CHI_SQUARED_MEDIAN
    effect_variance = max(total_variance - np.median(variance[is_precise]), 0)
    prior_variance = effect_variance + (log_ratio**2 - OUTLIER_Z_SCORE**2 * variance).clip(0)
    return log_ratio * prior_variance / (prior_variance + variance)
