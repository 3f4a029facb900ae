"""The test of observed against expected cell counts, which pseudotime windows and fates share."""

import numpy as np
import pandas as pd

from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.contrasts.moderated import compute_effect_interval, compute_moderated_effect
from pseudodiff._stats.contrasts.negative_binomial import fit_dispersion_grid
from pseudodiff._stats.contrasts.table import build_effect_table
from pseudodiff._stats.contrasts.windows import WindowCounts

# Windows and fates are not independent features: proportions sum to 1, and adjacent windows are correlated.
COUNT_FEATURE_WEIGHT = 0.5
_PRIOR_COUNT = 1.0  # per feature, divided among the replicates by exposure; keeps the effect finite at zero counts
_MIN_EXPOSURE = 1e-6


def compare_counts(
    design: Design,
    counts: WindowCounts,
    expected: np.ndarray,
    confidence_level: float,
    hypothesis_weights: np.ndarray | None = None,
) -> pd.DataFrame:
    """Effect table with one row per feature (window or fate). `expected` is [1 + samples, replicates, features].

    The p-value is from a negative binomial likelihood ratio test, which remains valid if a group has no cells.
    """
    has_cells = counts.variance.sum(0) > 0
    log_fold_change = np.full((3, len(has_cells)), np.nan)
    p_value = np.full(len(has_cells), np.nan)
    if not (design.is_estimable and has_cells.any()):
        return build_effect_table(log_fold_change, p_value)

    # Weighted or stratified counts are converted to effective counts, whose sampling variance equals their mean.
    observed = counts.observed[..., has_cells]
    count_scale = observed[0].sum(0) / counts.variance[:, has_cells].sum(0)
    exposure = count_scale * expected[..., has_cells] + _MIN_EXPOSURE
    prior_counts = _PRIOR_COUNT * exposure / exposure.sum(1, keepdims=True)
    observed = count_scale * observed + prior_counts
    exposure += prior_counts
    fit, likelihood_ratio = fit_dispersion_grid(design, observed[0], exposure[0])

    # By Rubin's rules, the interval includes the effect's variance across the posterior samples. The test includes only
    # the excess over the sampling variance, which already accounts for independent pseudotime errors of the cells.
    group_indicator = np.array([design.is_treated, ~design.is_treated], float)  # [2, replicates]
    log_rates = np.log((group_indicator @ observed[1:]) / (group_indicator @ exposure[1:]))  # [samples, 2, features]
    posterior_variance = (log_rates[:, 0] - log_rates[:, 1]).var(0)
    excess_variance = np.maximum(posterior_variance - fit.variance[0], 0)
    interval_fit = fit._replace(variance=fit.variance + posterior_variance)
    effect = compute_moderated_effect(interval_fit, feature_weight=COUNT_FEATURE_WEIGHT)
    log_fold_change[:, has_cells] = compute_effect_interval(effect, confidence_level) / np.log(2)
    if design.is_testable:
        # Without excess variance, the z-score of this fit is the root of the likelihood ratio statistic.
        test_fit = fit._replace(
            estimate=np.sqrt(likelihood_ratio * fit.variance), variance=fit.variance + excess_variance
        )
        p_value[has_cells] = compute_moderated_effect(test_fit, feature_weight=COUNT_FEATURE_WEIGHT).p_value
    return build_effect_table(log_fold_change, p_value, hypothesis_weights)
