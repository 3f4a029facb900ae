"""The test of a lineage against its background with the biological sample as the unit of replication."""

import numpy as np
import scipy.sparse as sp

from pseudodiff._errors import InputError
from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.contrasts.moderated import ReplicateSummary, compute_moderated_effect, fit_variance_grid
from pseudodiff._stats.depth import estimate_count_units
from pseudodiff._stats.lineages.driver_windows import LineageContrast, compute_matching_weights

_MIN_WEIGHT_FRACTION = 0.1  # of an average sample's weight in the group, for a sample to be a replicate of that group


def build_replicate_design(contrast: LineageContrast, sample_index: np.ndarray) -> tuple[Design, np.ndarray]:
    """The design, with one replicate per sample and group, and the cell weights [replicates, cells].

    `sample_index` [cells] is -1 for an unlabeled cell. The design is paired if most samples are in both groups.
    Otherwise it is unpaired, because a paired test ignores the samples that are in only one group.
    """
    in_sample = sample_index == np.unique(sample_index[sample_index >= 0])[:, None]  # [samples, cells]
    group_weights = np.stack([in_sample * weights.mean(0) for weights in compute_matching_weights(contrast)])
    is_replicate = len(in_sample) * group_weights.sum(2) > _MIN_WEIGHT_FRACTION  # [2, samples]
    replicate_group, replicate_sample = np.nonzero(is_replicate)
    n_paired_samples = is_replicate.all(0).sum()
    is_paired = 2 * n_paired_samples > is_replicate.any(0).sum()
    sample_indicators = np.eye(len(in_sample))[replicate_sample]  # [replicates, samples]
    covariates = sample_indicators if is_paired else sample_indicators[:, :0]
    return Design(replicate_group == 0, covariates), group_weights[is_replicate]


def compute_replicate_p_values(
    expression: sp.csr_matrix, contrast: LineageContrast, sample_index: np.ndarray
) -> np.ndarray:
    """P-values [genes] of a moderated test on each sample's mean `expression` [cells, genes] in each group.

    `expression` must not be batch-corrected, which would remove the between-sample variance that the test estimates.
    """
    design, weights = build_replicate_design(contrast, sample_index)
    if not design.is_testable:
        n_lineage_samples, n_background_samples = design.group_sizes
        raise InputError(
            f"`sample_key` must have at least 2 samples in both the lineage and its background; got "
            f"{n_lineage_samples} and {n_background_samples}.",
            parameters=["sample_key"],
        )
    pooled_weights = weights.sum(0) / weights.sum()
    weights /= weights.sum(1, keepdims=True)
    is_expressed = pooled_weights @ expression > 0
    values = expression[:, is_expressed].astype(np.float64)
    mean = pooled_weights @ values
    squares = values.power(2)
    squared_weights = weights**2
    inverse_sizes = squared_weights.sum(1, keepdims=True)
    poisson_variance = squared_weights @ estimate_count_units(expression)[:, None] * mean
    pooled_variance = np.maximum(inverse_sizes * (pooled_weights @ squares - mean**2), poisson_variance)
    unpooled_variance = squared_weights @ squares - 2 * mean * (squared_weights @ values) + inverse_sizes * mean**2
    summary = ReplicateSummary(weights @ values / mean - 1, pooled_variance / mean**2, unpooled_variance / mean**2)
    p_value = np.ones(expression.shape[1])
    p_value[is_expressed] = compute_moderated_effect(fit_variance_grid(design, summary)).p_value
    return p_value
