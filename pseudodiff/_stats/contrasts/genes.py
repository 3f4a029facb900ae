"""Differential expression between a treatment and the control, conditional on the cell state.

Each replicate is summarized over several regions of the trajectory. A region is tested directly, and also relative to
its complement within the same replicate, which cancels gene-wise replicate effects that are constant in pseudotime.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.contrasts.moderated import (
    DEFAULT_REPLICATE_SD,
    ModeratedEffect,
    ReplicateSummary,
    compute_log_fold_change,
    compute_moderated_effect,
    estimate_replicate_factors,
    fit_variance_grid,
)
from pseudodiff._stats.contrasts.onset import fit_onset
from pseudodiff._stats.contrasts.pattern import classify_patterns
from pseudodiff._stats.contrasts.regions import MatchedStates, RegionSummary
from pseudodiff._stats.contrasts.states import Pseudobulk, States
from pseudodiff._stats.contrasts.table import build_effect_table, build_interval_columns, combine_p_values

_CRITICAL_Z_SCORE = 4.0  # approximate significance threshold among thousands of tests


class _RegionFit(NamedTuple):
    """A fit on the replicates and genes that have data in one region."""

    design: Design
    summary: ReplicateSummary
    effect: ModeratedEffect
    gene_indices: np.ndarray  # [fitted genes]


def compare_expression(
    design: Design,
    pseudobulk: Pseudobulk,
    states: States,
    region_masks: Mapping[str, np.ndarray],
    state_pseudotime: np.ndarray,
    confidence_level: float,
) -> pd.DataFrame:
    """Effect table with one row per gene. The fold change is from the region with the largest absolute `z_score`.

    `state_pseudotime` is [states, 1 + samples]. The first of `region_masks` must contain every state.
    """
    matched = MatchedStates(pseudobulk, design.is_treated, states)
    n_genes = pseudobulk.sums.shape[2]
    log_fold_change = np.full((3, n_genes), np.nan)
    max_z_score = np.full(n_genes, -1.0)
    region_label = np.full(n_genes, None)
    test_results = [np.full((2, n_genes), np.nan)]  # p-value and power; the placeholder keeps the list nonempty
    for label, state_mask in region_masks.items():
        region = matched.summarize_region(state_mask)
        fit = _fit_region(design, region)
        if fit is None:
            continue
        if state_mask.all():
            # The onset is estimated from `matched.difference`, which must not contain covariate effects.
            matched.difference[:, fit.gene_indices] += _compute_covariate_adjustment(fit)
        elif design.is_testable and not fit.design.is_testable:
            continue

        z_score = np.abs(fit.effect.estimate) / fit.effect.standard_error
        has_larger_z_score = z_score > max_z_score[fit.gene_indices]
        updated_genes = fit.gene_indices[has_larger_z_score]
        region_fold_change = compute_log_fold_change(fit.design, fit.summary, fit.effect, confidence_level)
        log_fold_change[:, updated_genes] = region_fold_change[:, has_larger_z_score]
        max_z_score[updated_genes] = z_score[has_larger_z_score]
        region_label[updated_genes] = label

        relative_fit = _fit_region(design, region.subtract_region(matched.summarize_region(~state_mask)))
        for candidate in (fit, relative_fit):
            if candidate is not None and candidate.design.is_testable:
                test_result = np.full((2, n_genes), np.nan)
                test_result[0, candidate.gene_indices] = candidate.effect.p_value
                test_result[1, candidate.gene_indices] = _estimate_power(candidate)
                test_results.append(test_result)

    p_value, hypothesis_weights = _combine_region_tests(*np.stack(test_results, 1))
    table = build_effect_table(log_fold_change, p_value, hypothesis_weights)
    onset = fit_onset(
        matched.difference,
        matched.difference_variance,
        matched.mean_expression,
        state_pseudotime,
        states.pseudotime_range,
        confidence_level,
    )
    onset_table = pd.DataFrame(build_interval_columns("onset", np.where(max_z_score < 0, np.nan, onset)))
    onset_table.loc[table["p_value"].isna(), ["onset_low", "onset_high"]] = np.nan
    test_columns = ["p_value", "q_value"]
    table = pd.concat([table.drop(columns=test_columns), onset_table, table[test_columns]], axis=1)
    patterns = classify_patterns(matched, states.pseudotime)[max_z_score >= 0]
    return table.assign(measured_in=region_label).join(patterns).assign(z_score=max_z_score)


def _fit_region(design: Design, region: RegionSummary) -> _RegionFit | None:
    """Fit the replicates and genes that have data in `region`. Returns None if the effect is not estimable."""
    region_design = design[region.replicate_mask]
    if not (region.gene_mask.any() and region_design.is_estimable):
        return None
    subset = np.ix_(region.replicate_mask, region.gene_mask)
    summary = ReplicateSummary(*(values[subset] for values in region.summary))
    alignment_variance = np.square(region.alignment_errors[:, region.gene_mask]).sum(0)
    effect = compute_moderated_effect(fit_variance_grid(region_design, summary, alignment_variance))
    return _RegionFit(region_design, summary, effect, np.flatnonzero(region.gene_mask))


def _compute_covariate_adjustment(fit: _RegionFit) -> np.ndarray:
    """[fitted genes]: the treatment effect with covariates minus the effect without them."""
    unadjusted_design = Design(fit.design.is_treated, fit.design.covariates[:, :0])
    variance = estimate_replicate_factors(fit.summary)
    return (fit.design.compute_contrast(variance) - unadjusted_design.compute_contrast(variance)) @ fit.summary.values


def _estimate_power(fit: _RegionFit) -> np.ndarray:
    """Power [fitted genes] for a twofold change. It uses only the pooled variance, and not the estimated effect."""
    variance = fit.summary.pooled_variance + DEFAULT_REPLICATE_SD**2
    standard_error = np.sqrt(fit.design.compute_contrast(variance.mean(1)) ** 2 @ variance)
    return ndtr(np.log(2) / standard_error - _CRITICAL_Z_SCORE)


def _combine_region_tests(p_values: np.ndarray, power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Combined p-value and hypothesis weight, both [genes], from inputs [tests, genes] that are NaN where untested.

    Half of the total weight is uniform, and half is proportional to `power`. With uniform weights, thousands of lowly
    expressed genes would take most of the error budget.
    """
    is_tested = np.isfinite(p_values)
    mean_power = power[is_tested].mean() if is_tested.any() else 0
    weights = np.where(is_tested, power + mean_power + 1e-12, 0)
    return combine_p_values(p_values, weights), weights.sum(0)
