"""Outlier clipping and zero imputation of one gene's (spliced, unspliced) values, so that curves fit no artifacts."""

import numpy as np
import torch
from torch import Tensor

MAX_OUTLIERS = 4  # per layer
MAX_IMPUTATION_SCALE = 0.2  # in standard deviations


def clip_and_scale(values: np.ndarray) -> np.ndarray:
    """Scale each layer of `values` [cells, 2] to a maximum of 1.

    Up to `MAX_OUTLIERS` extreme values are clipped first, because they would compress all other cells to a point.
    """
    inlier_maximum = np.partition(values, -MAX_OUTLIERS - 1, axis=0)[-MAX_OUTLIERS - 1]
    clipped = np.minimum(values, np.where(inlier_maximum > 0, 2 * inlier_maximum, np.inf))
    return clipped / clipped.max(0)


def impute_censored_values(values: Tensor, n_cells: int, generator: torch.Generator) -> Tensor:
    """The first `n_cells` rows of `values` [cells, 2], standardized, with zeros replaced by negative half-normal noise.

    The noise has about the density of the values just above zero. Values are left-censored at zero, and a curve along
    that line of cells would otherwise have a higher likelihood than the correct one.
    """
    mean = values.mean(0)
    sd = values.std(0) + 1e-12
    values = values[:n_cells]
    is_censored = values == 0
    quantile_index = (3 * is_censored.sum(0, keepdim=True) // 2).clamp(max=len(values) - 1)
    noise_scale = values.sort(0).values.gather(0, quantile_index).minimum(MAX_IMPUTATION_SCALE * sd)
    imputed = -1.5 * noise_scale * torch.randn(values.shape, generator=generator).abs().to(values.device)
    return (torch.where(is_censored, imputed, values) - mean) / sd
