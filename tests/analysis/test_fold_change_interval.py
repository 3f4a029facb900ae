import numpy as np
import pytest

from pseudodiff._stats.contrasts.design import Design
from pseudodiff._stats.contrasts.moderated import ModeratedEffect, ReplicateSummary, compute_log_fold_change


@pytest.mark.parametrize("sign", [1, -1])
def test_interval_keeps_its_width_when_one_group_has_no_expression(sign):
    design = Design(np.array([True, True, False, False]), np.empty((4, 0)))
    variance = np.full((4, 1), 1e-3)
    summary = ReplicateSummary(sign * np.array([[1.0], [1.0], [-1.0], [-1.0]]), variance, variance)
    # The difference of the group means is at most 2, but an adjustment for covariates can exceed that.
    effect = ModeratedEffect(*np.array([[sign * 2.6], [0.1], [6], [1e-6]]))
    estimate, low, high = compute_log_fold_change(design, summary, effect, 0.9)[:, 0]
    assert low <= estimate <= high and high - low > 1
    assert min(sign * low, sign * high) > 2
