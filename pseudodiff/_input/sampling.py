"""The subsample of cells that the model is conditioned on when a data set exceeds its context size."""

import numpy as np

from pseudodiff._models.joint.cells import Conditioning
from pseudodiff._preprocessing.subsampling import subsample_with_quotas


def subsample_context_rows(
    is_eligible: np.ndarray, conditioning: Conditioning, max_rows: int, seed: int, *, oversampling: float = 1
) -> np.ndarray:
    """Return the sorted indices of a random sample that includes root cells, terminal cells and cells of every batch.

    With `oversampling` above 1, the sample grows by that factor and contains the smaller sample of the same `seed`.
    """
    required_groups = [mask.numpy() for mask in (conditioning.root, conditioning.terminal) if mask is not None]
    batch = None if conditioning.batch is None else conditioning.batch.numpy()
    if conditioning.condition is not None:  # the quota then applies to each combination of batch and condition
        condition = conditioning.condition.numpy()
        batch = condition if batch is None else batch * (condition.max() + 1) + condition
    return subsample_with_quotas(
        is_eligible, max_rows, seed, required_groups=required_groups, batch=batch, oversampling=oversampling
    )
