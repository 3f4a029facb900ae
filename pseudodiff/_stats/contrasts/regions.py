"""State-matched expression of two conditions, summarized by replicate over regions (sets of states)."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pseudodiff._stats.contrasts.alignment import fit_misalignment
from pseudodiff._stats.contrasts.moderated import ReplicateSummary
from pseudodiff._stats.contrasts.states import Pseudobulk, States, estimate_gradients

# Fractions of the pseudotime range. Most intervals extend to its end, because expression changes tend to persist.
_PSEUDOTIME_INTERVALS = np.array([(0, 2), (0, 4), (2, 6), (4, 8), (6, 10), (6, 12), (8, 12), (9, 12), (10, 12)]) / 12
_ALIGNMENT_RELATIVE_ERROR = 0.5  # standard error of the misalignment correction, relative to the correction
_MAX_SAMPLING_VARIANCE = 1.0  # of a relative difference that is tested; corresponds to about 4 counts
_MIN_RELATIVE_VARIANCE = 1e-4  # between cells, relative to the squared mean


class RegionSummary(NamedTuple):
    """Replicate summaries over a region. Values are 0 for a replicate without cells or a gene without counts."""

    summary: ReplicateSummary
    alignment_errors: np.ndarray  # [terms, genes]; the sum of squares is the effect's variance due to misalignment
    replicate_mask: np.ndarray  # [replicates] bool: has cells in the region
    gene_mask: np.ndarray  # [genes] bool: has sufficient counts in the region

    def subtract_region(self, other: RegionSummary) -> RegionSummary:
        """The within-replicate difference between this region and the disjoint region `other`."""
        summary = ReplicateSummary(
            values=self.summary.values - other.summary.values,
            pooled_variance=self.summary.pooled_variance + other.summary.pooled_variance,
            unpooled_variance=self.summary.unpooled_variance + other.summary.unpooled_variance,
        )
        return RegionSummary(
            summary=summary,
            alignment_errors=self.alignment_errors - other.alignment_errors,
            replicate_mask=self.replicate_mask & other.replicate_mask,
            gene_mask=self.gene_mask & other.gene_mask,
        )


class MatchedStates:
    """Expression of the treatment and the control in their shared states, corrected for misalignment."""

    def __init__(self, pseudobulk: Pseudobulk, is_treated: np.ndarray, states: States) -> None:
        n_treated = pseudobulk.n_cells[is_treated].sum(0)
        n_control = pseudobulk.n_cells[~is_treated].sum(0)
        state_sizes = np.maximum(n_treated + n_control, 1)
        effective_size = n_treated * n_control / state_sizes  # [states]; 0 if a condition has no cells
        # Mantel-Haenszel weights [replicates, states], which give both conditions the same state distribution.
        matching_weights = np.where(is_treated[:, None], n_control, n_treated) / state_sizes
        self.cell_weights = matching_weights * states.weights
        self.state_weights = effective_size * states.weights
        self.n_cells = pseudobulk.n_cells
        self.treated_fraction = n_treated / state_sizes

        # Moments are weighted by depth. Otherwise the zeros of a shallow replicate would lower its own variance.
        replicate_units = pseudobulk.unit_sums.sum(1) / pseudobulk.n_cells.sum(1) + 1e-12
        depth = (replicate_units.min() / replicate_units).astype(np.float32)  # [replicates] relative to the deepest
        self.mean_expression = _average_over_cells(pseudobulk.sums, pseudobulk.n_cells, depth)  # [states, genes]
        n_cells = pseudobulk.n_cells[..., None].astype(np.float32)
        self.residual_sums = pseudobulk.sums - n_cells * self.mean_expression  # [replicates, states, genes]
        self.sums_of_squares = pseudobulk.sums_of_squares + self.residual_sums**2 / np.maximum(n_cells, 1)
        bessel_correction = state_sizes / np.maximum(state_sizes - 1, 1)
        cell_variance = _average_over_cells(self.sums_of_squares, self.n_cells, depth**2) * bessel_correction[:, None]
        self.cell_variance = np.maximum(cell_variance, _MIN_RELATIVE_VARIANCE * self.mean_expression**2)
        # `cell_variance` applies at `pooled_unit`. A replicate with a larger unit has additional Poisson variance.
        pooled_unit = np.average(replicate_units, weights=depth**2 * self.n_cells.sum(1))
        self.excess_unit_sums = pseudobulk.unit_sums * (1 - pooled_unit / replicate_units).clip(min=0)[:, None]

        # Treatment minus control in each state, relative to the mean: [states, genes].
        is_observed = (self.mean_expression > 0) & (effective_size[:, None] > 0)
        scale = np.where(is_observed, self.mean_expression, 1)
        signed_weights = np.where(is_treated[:, None], matching_weights, -matching_weights)
        contrast = signed_weights / np.where(effective_size > 0, effective_size, 1)  # [replicates, states]
        variance = (contrast**2 * self.n_cells).sum(0)[:, None] * self.cell_variance
        variance += (contrast**2 * self.excess_unit_sums).sum(0)[:, None] * self.mean_expression
        self.difference_variance = np.where(is_observed, variance / scale**2, np.inf)
        raw_difference = is_observed * np.einsum("rs,rsg->sg", contrast.astype(np.float32), self.residual_sums) / scale

        gradients = estimate_gradients(states.centroids, state_sizes, self.mean_expression)
        relative_gradients = gradients / scale[:, None]
        coefficients = fit_misalignment(raw_difference, self.difference_variance, relative_gradients, states.pseudotime)
        self.offset_correction = np.einsum("sd,sdg->sg", coefficients[:, 1:], gradients)  # [states, genes]
        correction = self.offset_correction + coefficients[:, :1] * self.mean_expression
        self.difference = raw_difference - is_observed * correction / scale
        for replicate, replicate_counts in enumerate(signed_weights * self.n_cells):
            self.residual_sums[replicate] -= replicate_counts[:, None] * correction

        self.pseudotime_errors = _compute_pseudotime_errors(pseudobulk, is_treated)
        self.pseudotime_gradient = gradients[:, 0]

    def summarize_region(self, state_mask: np.ndarray) -> RegionSummary:
        """Aggregate the states in `state_mask` [states]."""
        mixture_weights = self.state_weights * state_mask / max(self.state_weights @ state_mask, 1e-12)
        region_mean = mixture_weights @ self.mean_expression
        scale = np.where(region_mean > 0, region_mean, 1)
        replicate_sizes = (self.cell_weights * self.n_cells) @ state_mask
        nonzero_sizes = np.where(replicate_sizes > 0, replicate_sizes, 1)
        weights = (self.cell_weights * state_mask / nonzero_sizes[:, None]).astype(np.float32)  # [replicates, states]
        pooled_variance = (weights**2 * self.n_cells) @ self.cell_variance
        pooled_variance += (weights**2 * self.excess_unit_sums) @ self.mean_expression
        summary = ReplicateSummary(
            values=(weights[:, None] @ self.residual_sums)[:, 0] / scale,
            pooled_variance=pooled_variance / scale**2,
            unpooled_variance=(weights[:, None] ** 2 @ self.sums_of_squares)[:, 0] / scale**2,
        )
        posterior_errors = (self.pseudotime_errors * mixture_weights) @ self.pseudotime_gradient
        correction_error = _ALIGNMENT_RELATIVE_ERROR * mixture_weights @ self.offset_correction
        replicate_fractions = replicate_sizes / max(replicate_sizes.sum(), 1e-12)
        sampling_variance = 4 * replicate_fractions**2 @ summary.pooled_variance  # of the difference of two halves
        return RegionSummary(
            summary=summary,
            alignment_errors=np.vstack([posterior_errors, correction_error]) / scale,
            replicate_mask=replicate_sizes > 0,
            gene_mask=(region_mean > 0) & (sampling_variance < _MAX_SAMPLING_VARIANCE),
        )


def _average_over_cells(sums: np.ndarray, n_cells: np.ndarray, replicate_weights: np.ndarray) -> np.ndarray:
    """Weighted mean [states, genes] from `sums` [replicates, states, genes] and `n_cells` [replicates, states]."""
    total_weight = np.maximum(replicate_weights @ n_cells, 1e-30).astype(np.float32)
    return np.tensordot(replicate_weights, sums, 1) / total_weight[:, None]


def _compute_pseudotime_errors(pseudobulk: Pseudobulk, is_treated: np.ndarray) -> np.ndarray:
    """[samples, states]: the pseudotime offset of treated from control cells in each posterior sample.

    It is centered and scaled, so that its sum of squares over samples is the posterior variance of the offset.
    """

    def average_pseudotime(replicate_mask: np.ndarray) -> np.ndarray:
        n_cells = pseudobulk.n_cells[replicate_mask].sum(0)
        return pseudobulk.pseudotime_sums[replicate_mask].sum(0) / n_cells.clip(1)[:, None]

    offsets = (average_pseudotime(is_treated) - average_pseudotime(~is_treated)).T
    return (offsets - offsets.mean(0)) / np.sqrt(len(offsets))


def build_region_masks(states: States, lineage_masks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """State mask [states] by region label: all states, pseudotime intervals and lineages, without duplicates."""
    masks = {"all cells": np.ones(len(states.pseudotime), bool)}
    min_pseudotime, max_pseudotime = states.pseudotime_range
    for start, end in min_pseudotime + _PSEUDOTIME_INTERVALS * (max_pseudotime - min_pseudotime):
        masks[f"time {start:.2f} to {end:.2f}"] = (states.pseudotime >= start) & (states.pseudotime <= end)
    masks |= {f"lineage {name}": mask for name, mask in lineage_masks.items()}
    label_by_mask: dict[bytes, str] = {}
    for label, mask in masks.items():
        label_by_mask.setdefault(mask.tobytes(), label)
    return {label: masks[label] for label in label_by_mask.values()}
