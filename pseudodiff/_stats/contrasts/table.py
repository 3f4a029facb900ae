"""The result columns that all contrasts share, and the combination and adjustment of p-values."""

import numpy as np
import pandas as pd


def build_interval_columns(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """The columns `name`, `name_low` and `name_high` from `values` [3, rows]."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def build_effect_table(
    log_fold_change: np.ndarray, p_value: np.ndarray, weights: np.ndarray | None = None
) -> pd.DataFrame:
    """Result table from `log_fold_change` [3, rows] and `p_value` [rows]. A row without a p-value has no interval.

    The q-values are Benjamini-Hochberg adjusted p-values, with the hypothesis `weights` [rows] if given.
    """
    table = pd.DataFrame(build_interval_columns("log_fold_change", log_fold_change))
    table.loc[~np.isfinite(p_value), ["log_fold_change_low", "log_fold_change_high"]] = np.nan
    return table.assign(p_value=p_value, q_value=adjust_p_values(p_value, weights))


def adjust_p_values(p_value: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Benjamini-Hochberg q-values [rows], with the hypothesis `weights` [rows] if given. NaN stays NaN."""
    from scipy.stats import false_discovery_control  # lazy import: scipy.stats loads slowly

    is_tested = np.isfinite(p_value)
    q_value = np.full(len(p_value), np.nan)
    if is_tested.any():
        inverse_weights = 1 if weights is None else weights[is_tested].mean() / weights[is_tested]
        weighted_p_value = np.minimum(p_value[is_tested] * inverse_weights, 1)
        q_value[is_tested] = np.maximum(false_discovery_control(weighted_p_value), p_value[is_tested])
    return q_value


def combine_p_values(p_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Cauchy combination test along axis 0, which is valid in the tail under arbitrary dependence.

    A p-value with weight 0 may be NaN. The result is NaN where all weights are 0.
    """
    clipped = p_values.clip(1e-300, 0.99)  # a p-value of 1 would make the statistic negative infinity
    statistic = np.nansum(weights / np.tan(np.pi * clipped), 0)
    return np.where(weights.any(0), np.arctan2(weights.sum(0), statistic) / np.pi, np.nan)
