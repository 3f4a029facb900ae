"""Transfer pseudotime samples and lineage annotations from a reference model to all cells of a query."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from pseudodiff._errors import InputError
from pseudodiff._inference.count_sample import read_count_sample, select_informative_layers
from pseudodiff._inference.mapping.genes import FeatureAlignment, check_shared_genes
from pseudodiff._inference.mapping.query import QueryModel, fit_query_model
from pseudodiff._inference.readout import get_block_index
from pseudodiff._input.blocks import assemble_blocks, map_blocks
from pseudodiff._input.counts import CountReader, ValidatedBlock, convert_to_counts
from pseudodiff._input.identifiers import NO_MATCH
from pseudodiff._input.layers import LayerChoice
from pseudodiff._input.units import LayerScales
from pseudodiff._input.unmeasured import find_unmeasured_genes
from pseudodiff._models.joint.cell_embedder import has_unmeasured_unspliced
from pseudodiff._models.joint.cells import Conditioning
from pseudodiff._models.joint.reference_model import ReferenceModel, deserialize_reference_model
from pseudodiff._models.joint.sampling import MAX_CONTEXT_CELLS

MAX_FIT_CELLS = 2000  # query cells that the batch factors and novel axes are fitted to


class MappingResult(NamedTuple):
    """The output of reference mapping for each query cell."""

    samples: np.ndarray  # [cells, samples] before rescaling to the reference's range
    root_probability: np.ndarray  # [cells]
    landmark_index: np.ndarray  # [cells]
    novelty: np.ndarray  # [cells]
    annotations: np.ndarray  # [cells, k] weighted mean of the landmarks' annotations
    is_unrelated: bool  # the query as a whole does not resemble the reference
    params: dict[str, Any]


class _SharedArguments(NamedTuple):
    query_model: QueryModel
    alignment: FeatureAlignment
    choice: LayerChoice
    layer_scales: LayerScales
    landmark_annotations: torch.Tensor  # [landmarks, k]


def map_cells(
    reader: CountReader,
    query_indices: np.ndarray,
    summary: Mapping[str, Any],
    landmark_annotations: np.ndarray,
) -> MappingResult:
    """Map the cells of `reader` onto the run with this `summary`, and transfer `landmark_annotations` [landmarks, k].

    `query_indices` [reference genes] is the result of `match_reference_genes`.
    """
    reference = _load_reference_model(summary)
    check_shared_genes(query_indices != NO_MATCH)  # before any counts are read
    n_genes = len(query_indices)

    all_cells = np.ones(reader.n_obs, bool)
    sample = read_count_sample(reader, all_cells, Conditioning(), MAX_FIT_CELLS, seed=0, min_cells=1)
    choice = select_informative_layers(sample, reader.choice)
    unspliced_totals = torch.from_numpy(np.ravel(sample.unspliced.sum(1)))
    spliced_totals = torch.from_numpy(np.ravel(sample.spliced.sum(1)))
    has_unspliced = choice.has_unspliced and not has_unmeasured_unspliced(unspliced_totals, spliced_totals)
    alignment = FeatureAlignment(query_indices, reference.projection.n_layers, has_unspliced)

    is_unmeasured = find_unmeasured_genes(sample.spliced)
    layers = alignment.align_layers(sample.spliced, sample.unspliced)
    is_shared = alignment.find_shared_features(~sample.has_missing_values & ~is_unmeasured)
    if not layers[-1][:, is_shared[-n_genes:]].nnz:  # the spliced layer is last
        raise InputError("The query cells have no counts in the genes of the reference model.")
    query_model = fit_query_model(reference, layers, is_shared)

    annotation_tensor = torch.tensor(landmark_annotations, dtype=torch.float32)
    shared_arguments = _SharedArguments(query_model, alignment, reader.choice, sample.layer_scales, annotation_tensor)
    blocks = map_blocks(reader, all_cells, _map_block, shared_arguments, get_block_index, "Mapping")
    column_counts = (reference.landmark_samples.n_samples, 1, 1, 1, landmark_annotations.shape[1])
    samples, root_probability, landmark_index, novelty, annotations = assemble_blocks(
        blocks, reader.n_obs, column_counts
    )
    params = {
        **choice.to_params(),
        "n_genes": int(query_model.is_shared[-n_genes:].sum()),
        "n_unmeasured_genes": int(is_unmeasured.sum()),
    }
    return MappingResult(
        samples,
        root_probability[:, 0],
        landmark_index[:, 0],
        novelty[:, 0],
        annotations,
        query_model.is_unrelated,
        params,
    )


def _load_reference_model(summary: Mapping[str, Any]) -> ReferenceModel:
    """Deserialize the model. In a large run only the context cells have inflated scores, so the factor is averaged."""
    reference = deserialize_reference_model(summary["atlas"])
    context_fraction = min(1, MAX_CONTEXT_CELLS / int(summary["params"].get("n_cells", 1)))
    return reference._replace(score_inflation=1 + context_fraction * (reference.score_inflation - 1))


def _map_block(arguments: _SharedArguments, block_index: int, block: ValidatedBlock) -> np.ndarray:
    spliced, unspliced = convert_to_counts(block.values, arguments.choice, arguments.layer_scales)
    layers = arguments.alignment.align_layers(spliced, unspliced)
    return arguments.query_model.map_block(layers, block_index, arguments.landmark_annotations)
