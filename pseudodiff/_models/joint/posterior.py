"""Posterior samples of the landmarks' pseudotime, and the readout that extends them to any cell."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from pseudodiff._models.joint.cell_embedder import CellEmbedder
from pseudodiff._models.joint.cells import Conditioning
from pseudodiff._models.joint.features.extraction import build_cell_covariates
from pseudodiff._models.nn.layers import concatenate_features
from pseudodiff._models.nn.readout import LandmarkContext, Readout
from pseudodiff._precision import use_float32
from pseudodiff._preprocessing.neighbors import compute_squared_distances

BOUNDARY_MARGIN = 0.025  # tuned on simulations, so that credible intervals keep their coverage
READOUT_CHUNK_VALUES = 100_000  # cells x samples per readout call, to fit in the CPU cache
MIN_CHUNK_CELLS = 64
LANDMARK_INVERSE_TEMPERATURE = 6  # of the softmax over squared distances to the landmarks
N_DISTANCE_SETS = 3  # landmark sets that are searched for the nearest landmark


@dataclass(frozen=True)
class Diagnostics:
    """How well the data determine the ordering."""

    is_dominant_mode: np.ndarray  # [samples] bool: the sample's root agrees with the reported ordering
    direction_confidence: float  # the posterior probability that the reported root is correct
    trajectory_support: float  # the posterior probability of a trajectory
    evidence: dict[str, float]  # log odds for the direction, by source


@dataclass(frozen=True)
class LandmarkSamples:
    """Posterior samples of the landmarks' pseudotime, for several independent landmark sets.

    Samples are antithetic pairs: each is a valid posterior sample, and the noise of a pair cancels in the mean.
    """

    readout: Readout
    landmark_context: LandmarkContext  # with one entry per landmark set
    distance_scale: Tensor  # [sets, 1, 1] the unit of the landmark centers
    mean_log_depth: Tensor  # [1, 1, 1]
    pseudotime: Tensor  # [sets, landmarks, 2 * pairs per set]
    root_probability: Tensor  # [landmarks] of the first set: that the root state is among cells like the landmark's
    is_unordered: Tensor  # [pairs] bool: the pair sampled "no trajectory", so its pseudotime is uniform
    n_samples: int
    seed: int

    def compute_landmark_weights(self, coordinates: Tensor) -> Tensor:
        """Return the soft assignment [cells, landmarks] of `coordinates` [1, cells, dims] to the first landmark set."""
        scaled_coordinates = coordinates / self.distance_scale[:1]
        distances = compute_squared_distances(scaled_coordinates, self.landmark_context.centers[:1])[0]
        return torch.softmax(-LANDMARK_INVERSE_TEMPERATURE * distances, -1)

    def compute_squared_distance(self, coordinates: Tensor) -> Tensor:
        """Return the squared distance [cells] from `coordinates` [1, cells, dims] to the nearest landmark."""
        centers = (self.landmark_context.centers * self.distance_scale)[:N_DISTANCE_SETS].flatten(0, 1)
        return compute_squared_distances(coordinates, centers[None])[0].amin(-1)

    def sample_pseudotime(
        self,
        coordinates: Tensor,
        covariates: Tensor,
        is_empty: Tensor,
        block_index: int,
        jitter_width: Tensor | None = None,
    ) -> Tensor:
        """Return [cells, n_samples + 2]: pseudotime samples in [0, 1], root probability and nearest landmark index.

        `coordinates` is [1, cells, dims], `covariates` is [1, cells, covariates] and `is_empty` is [cells, 1].
        `jitter_width` [cells, 1] is the width of uniform noise to add. The random numbers depend only on `seed` and
        `block_index`.
        """
        n_cells = coordinates.shape[1]
        n_sets = len(self.pseudotime)
        rng = np.random.default_rng([self.seed, block_index])
        uniform = torch.from_numpy(rng.random((n_cells, len(self.is_unordered)), dtype=np.float32))
        uniform = uniform.to(coordinates.device).T
        # Inverse transform sampling: these probabilities are overwritten in place with their quantiles.
        samples = torch.stack([uniform, 1 - uniform], 1)  # [pairs, 2, cells]
        samples_by_set = samples.unflatten(0, (-1, n_sets)).transpose(0, 1)  # a view: pair p belongs to set p % n_sets
        is_ordered = ~self.is_unordered.view(-1, n_sets).T[..., None, None]

        chunk_size = max(READOUT_CHUNK_VALUES // self.n_samples, MIN_CHUNK_CELLS)
        for offset in range(0, n_cells, chunk_size):
            chunk = slice(offset, offset + chunk_size)
            chunk_coordinates = coordinates[:, chunk] / self.distance_scale
            chunk_covariates = covariates[:, chunk].expand(n_sets, -1, -1)
            distribution = self.readout(self.landmark_context, chunk_coordinates, chunk_covariates, self.pseudotime)
            probability = samples_by_set[..., chunk]  # [sets, pairs per set, 2, cells]
            quantiles = distribution.compute_quantile(probability.flatten(1, 2).mT).mT
            pseudotime = _compress_boundaries(quantiles).unflatten(1, (-1, 2))
            if jitter_width is not None:
                pseudotime = (pseudotime + jitter_width[chunk, 0] * (probability - 0.5)).clamp(0, 1)
            probability.copy_(pseudotime.where(is_ordered & ~is_empty[chunk, 0], probability))

        landmark_weights = self.compute_landmark_weights(coordinates)
        root_probability = (landmark_weights @ self.root_probability[:, None]).clamp(max=1) * ~is_empty
        nearest_landmark = landmark_weights.argmax(1, keepdim=True)
        return torch.cat([samples.flatten(0, 1)[: self.n_samples].T, root_probability, nearest_landmark], 1)


@dataclass(frozen=True)
class Posterior:
    """The result of joint inference, from which the pseudotime of any cell of the data set can be sampled."""

    diagnostics: Diagnostics
    cell_embedder: CellEmbedder
    landmark_samples: LandmarkSamples

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a CPU copy, because Dask workers may have no GPU."""
        return Posterior, _copy_fields_to_cpu(self)

    @use_float32()
    @torch.inference_mode()
    def sample_pseudotime(self, layers: Sequence[Any], conditioning: Conditioning, block_index: int) -> np.ndarray:
        """Apply `LandmarkSamples.sample_pseudotime` to sparse `layers` [cells, genes], ordered as `Cells.layers`."""
        coordinates, log_depth = self.cell_embedder(layers, conditioning)
        relative_depth = log_depth - self.landmark_samples.mean_log_depth.cpu()
        covariates = concatenate_features(
            build_cell_covariates(conditioning.map(lambda field: field[None]), relative_depth)
        )
        is_empty = log_depth[0] == 0
        device = self.landmark_samples.root_probability.device
        output = self.landmark_samples.sample_pseudotime(
            coordinates.to(device), covariates.to(device), is_empty.to(device), block_index
        )
        return output.cpu().numpy()


def _compress_boundaries(pseudotime: Tensor) -> Tensor:
    """Compress the values within `BOUNDARY_MARGIN` of 0 and 1 toward those bounds, monotonically.

    Many cells lie exactly at the initial or terminal state. A smooth density has almost no mass there, so its credible
    intervals would exclude them.
    """
    rescaled = (pseudotime - BOUNDARY_MARGIN) / (1 - 2 * BOUNDARY_MARGIN)
    sharpness = 4 / BOUNDARY_MARGIN
    return softplus(rescaled, sharpness) - softplus(rescaled - 1, sharpness)


def _copy_to_cpu(value: Any) -> Any:
    if isinstance(value, Tensor | Readout):
        return copy.deepcopy(value).cpu()
    if isinstance(value, LandmarkContext):
        return LandmarkContext(*map(_copy_to_cpu, value))
    if dataclasses.is_dataclass(type(value)):
        return type(value)(*_copy_fields_to_cpu(value))
    return value


def _copy_fields_to_cpu(instance: Any) -> tuple[Any, ...]:
    return tuple(_copy_to_cpu(getattr(instance, field.name)) for field in dataclasses.fields(instance))
