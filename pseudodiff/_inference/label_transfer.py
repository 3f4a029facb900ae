"""Make the prior information on each cell comparable between conditions.

The readout gives a root cell, or a cell of an early time point, a lower pseudotime than other cells in the same state.
Between conditions this would create a shift if only one has root cells, and would shrink a real delay. These labels are
therefore replaced with their mean over the cells in the same state.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pseudodiff._models.joint.cells import Conditioning
from pseudodiff._models.joint.posterior import Posterior
from pseudodiff._precision import use_float32
from pseudodiff._preprocessing.condition_correction import UNCORRECTED

PRIOR_CELLS = 0.5  # shrinks the label of a landmark without labeled cells toward the uninformative value
UNINFORMATIVE_TIMEPOINT_RANK = 0.5


class _LandmarkLabel(NamedTuple):
    values: Tensor  # [landmarks] mean label of the labeled cells
    exempt_conditions: Tensor  # codes of the conditions whose cells keep their own label


@dataclass(frozen=True)
class LabelTransfer:
    """Landmark means of the labels, by field of `Conditioning`. It is empty for a run without conditions."""

    labels: dict[str, _LandmarkLabel]

    def transfer_labels(self, posterior: Posterior, layers: Sequence[Any], conditioning: Conditioning) -> Conditioning:
        """Return `conditioning` with float32 labels, for the cells of the CSR `layers` [cells, genes]."""
        if not self.labels or conditioning.condition is None:
            return conditioning
        weights = _compute_landmark_weights(posterior, layers, conditioning)
        fields = {}
        for field, label in self.labels.items():
            is_exempt = torch.isin(conditioning.condition, label.exempt_conditions)
            fields[field] = getattr(conditioning, field).float().where(is_exempt, weights @ label.values)
        return replace(conditioning, **fields)


def fit_label_transfer(posterior: Posterior, layers: Sequence[Any], conditioning: Conditioning) -> LabelTransfer:
    """Average the labels of the context cells, with the CSR `layers` [cells, genes], by landmark."""
    condition = conditioning.condition
    if condition is None or not conditioning.specifies_direction:
        return LabelTransfer({})
    weights = _compute_landmark_weights(posterior, layers, conditioning)
    uncorrected = torch.tensor([UNCORRECTED])

    def average_label(values: Tensor, is_labeled: Tensor, prior_value: float) -> Tensor:
        sums = values[is_labeled].float() @ weights[is_labeled]
        return (sums + PRIOR_CELLS * prior_value) / (weights[is_labeled].sum(0) + PRIOR_CELLS)

    labels = {}
    for field, is_endpoint in (("root", conditioning.root), ("terminal", conditioning.terminal)):
        if is_endpoint is not None:
            labeled_conditions = condition[is_endpoint & (condition != UNCORRECTED)].unique()
            values = average_label(is_endpoint, torch.isin(condition, labeled_conditions), 0)
            labels[field] = _LandmarkLabel(values, torch.cat([labeled_conditions, uncorrected]))
    if conditioning.stage is not None:
        values = average_label(conditioning.stage, conditioning.stage.isfinite(), UNINFORMATIVE_TIMEPOINT_RANK)
        labels["stage"] = _LandmarkLabel(values, uncorrected)
    return LabelTransfer(labels)


@use_float32()
@torch.inference_mode()
def _compute_landmark_weights(posterior: Posterior, layers: Sequence[Any], conditioning: Conditioning) -> Tensor:
    """Return the soft assignment [cells, landmarks], on the CPU."""
    coordinates, _ = posterior.cell_embedder(layers, conditioning)
    landmark_samples = posterior.landmark_samples
    return landmark_samples.compute_landmark_weights(coordinates.to(landmark_samples.root_probability.device)).cpu()
