"""The model that a run stores for reference mapping. It is serialized as plain arrays and needs no checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pseudodiff._models.joint.cells import Cells
from pseudodiff._models.joint.features.extraction import N_CELL_COVARIATES
from pseudodiff._models.joint.posterior import LandmarkSamples, Posterior
from pseudodiff._models.nn.readout import LandmarkContext, Readout
from pseudodiff._precision import use_float32
from pseudodiff._preprocessing.pca import N_COMPONENTS, Projection, estimate_score_inflation

MAX_CALIBRATION_CELLS = 500  # reference cells from which the novelty thresholds are estimated
DISTANCE_QUANTILE = 0.99
MAX_FLOAT32_VALUES = 250_000  # more landmark pseudotime values than this are stored in half precision

# Stored key in uns[key]["atlas"] -> attribute name. The keys are part of the stored format: never change them.
REFERENCE_MODEL_FIELDS = {
    "to_coordinates": "components_to_coordinates",
    "usual_distance": "distance_threshold",
    "usual_residual": "residual_variance",
    "score_inflation": "score_inflation",
}
LANDMARK_CONTEXT_FIELDS = {
    "centres": "centers",
    "gradient": "gradient_operator",
    "keys": "keys",
    "traits": "covariates",
}
LANDMARK_SAMPLES_FIELDS = {
    "unit": "distance_scale",
    "usual_depth": "mean_log_depth",
    "times": "pseudotime",
    "start": "root_probability",
    "unordered": "is_unordered",
}


class ReferenceModel(NamedTuple):
    """A run's projection and landmark samples, with the statistics of its cells that novelty is measured against."""

    projection: Projection
    components_to_coordinates: Tensor  # [components, components] to the user's embedding; the identity without one
    distance_threshold: Tensor  # [] `DISTANCE_QUANTILE` of the squared distance to a landmark, at average noise
    residual_variance: Tensor  # [layers * genes] mean squared projection residual, in units of the noise variance
    score_inflation: Tensor  # [components] the scores of the cells that the PCA was fitted to, over those of new cells
    landmark_samples: LandmarkSamples


@use_float32()
@torch.inference_mode()
def build_reference_model(posterior: Posterior, context_cells: Cells) -> ReferenceModel:
    """Build the reference model of a run, given the cells that `posterior` was conditioned on."""
    embedder = posterior.cell_embedder
    landmark_samples = posterior.landmark_samples
    device = landmark_samples.root_probability.device
    stride = 1 + len(context_cells.spliced) // MAX_CALIBRATION_CELLS
    cells = context_cells.map(lambda field: field[None, ::stride].to(device))
    cells = embedder.correct_batches(cells)

    components, residual = embedder.projection.decompose(cells.layers)
    components_to_coordinates = torch.eye(components.shape[-1], device=components.device)
    if embedder.embedding_map is not None and cells.embedding is not None:
        coordinates = embedder.embedding_map(cells.embedding)[0]
        components_to_coordinates = torch.linalg.pinv(components[0], rtol=1e-4) @ coordinates

    squared_residual = residual[0].square()  # [cells, layers * genes]
    residual_variance = squared_residual.mean(0)
    squared_distance = landmark_samples.compute_squared_distance(components @ components_to_coordinates)
    noise_adjusted_distance = squared_distance * squared_residual.mean() / (squared_residual.mean(1) + 1e-9)
    return ReferenceModel(
        projection=embedder.projection,
        components_to_coordinates=components_to_coordinates,
        distance_threshold=noise_adjusted_distance.quantile(DISTANCE_QUANTILE),
        residual_variance=residual_variance,
        score_inflation=estimate_score_inflation(components[0], residual_variance, len(context_cells.spliced)),
        landmark_samples=landmark_samples,
    )


def serialize_reference_model(model: ReferenceModel) -> dict[str, Any]:
    """Convert `model` to nested dictionaries of NumPy arrays, which AnnData can store in `uns`."""
    landmark_samples = model.landmark_samples
    sample_arrays = _serialize_fields(landmark_samples, LANDMARK_SAMPLES_FIELDS)
    if sample_arrays["times"].size > MAX_FLOAT32_VALUES:
        sample_arrays["times"] = sample_arrays["times"].astype(np.float16)
    # The readout's parameter names are stored keys too. Its `keys` layer is omitted: the context holds its output.
    readout_parameters = landmark_samples.readout.state_dict()
    readout_arrays = {
        name: _to_array(value) for name, value in readout_parameters.items() if not name.startswith("keys")
    }
    return {
        **_serialize_fields(model, REFERENCE_MODEL_FIELDS),
        "times": sample_arrays,
        "n_samples": landmark_samples.n_samples,
        "seed": landmark_samples.seed,
        "projection": model.projection.to_arrays(),
        "anchors": _serialize_fields(landmark_samples.landmark_context, LANDMARK_CONTEXT_FIELDS),
        "readout": readout_arrays,
    }


@use_float32()
def deserialize_reference_model(arrays: Mapping[str, Any]) -> ReferenceModel:
    """Invert `serialize_reference_model`, on the CPU."""
    arrays = {"score_inflation": np.ones(N_COMPONENTS), **arrays}  # version 0.2 stored none
    with torch.device("meta"):
        readout = Readout(1, N_CELL_COVARIATES)
    del readout.keys
    readout.load_state_dict({name: _to_tensor(array) for name, array in arrays["readout"].items()}, assign=True)
    landmark_samples = LandmarkSamples(
        readout=readout,
        landmark_context=LandmarkContext(**_deserialize_fields(arrays["anchors"], LANDMARK_CONTEXT_FIELDS)),
        n_samples=int(arrays["n_samples"]),
        seed=int(arrays["seed"]),
        **_deserialize_fields(arrays["times"], LANDMARK_SAMPLES_FIELDS),
    )
    return ReferenceModel(
        projection=Projection.from_arrays(arrays["projection"]),
        landmark_samples=landmark_samples,
        **_deserialize_fields(arrays, REFERENCE_MODEL_FIELDS),
    )


def _serialize_fields(instance: object, fields: Mapping[str, str]) -> dict[str, np.ndarray]:
    return {stored_key: _to_array(getattr(instance, attribute)) for stored_key, attribute in fields.items()}


def _deserialize_fields(arrays: Mapping[str, Any], fields: Mapping[str, str]) -> dict[str, Tensor]:
    return {attribute: _to_tensor(arrays[stored_key]) for stored_key, attribute in fields.items()}


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().copy()


def _to_tensor(array: Any) -> Tensor:
    tensor = torch.tensor(np.asarray(array))
    return tensor.float() if tensor.is_floating_point() else tensor
