"""Data augmentation of the joint model: preprocessing that users or inference apply to real counts.

All layers have the shape [datasets, cells, genes].
"""

from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pseudodiff._models.joint.cells import Cells
from pseudodiff._preprocessing.batch_correction import fit_batch_factors
from pseudodiff._preprocessing.gene_selection import select_variable_genes
from pseudodiff._preprocessing.neighbors import compute_squared_distances
from pseudodiff._preprocessing.pca import N_COMPONENTS, fit_projection
from pseudodiff._preprocessing.sparse import CSRArrays
from pseudodiff._preprocessing.units import fit_count_scale
from pseudodiff.simulation.sampler import BatchedSampler

ROUNDING_PROBABILITY = 0.25
WRONG_LOG_BASE_PROBABILITY = 0.15
MAX_SMOOTHING_NEIGHBORS = 30
MIN_EMBEDDING_DIMENSIONS = 5


def convert_to_tpm(cells: Cells, sampler: BatchedSampler) -> Cells:
    """Convert counts to transcripts per million (TPM), with random gene lengths.

    Some data sets are rounded. Others are raised to a power, as if a logarithm had been inverted with the wrong base.
    """
    length_log_sd = sampler.sample_uniform(0.2, 0.9, 1, 1)
    gene_lengths = torch.exp(length_log_sd * sampler.sample_normal(1, cells.spliced.shape[-1]))
    is_rounded = sampler.sample_bernoulli(ROUNDING_PROBABILITY, 1, 1)
    has_wrong_log_base = sampler.sample_bernoulli(WRONG_LOG_BASE_PROBABILITY, 1, 1) & ~is_rounded
    exponent = torch.where(has_wrong_log_base, sampler.sample_log_uniform(0.7, 1.5, 1, 1), 1)
    layers = []
    for counts in cells.layers:
        counts_per_length = counts / gene_lengths
        tpm = counts_per_length * (1e6 / (counts_per_length.sum(-1, keepdim=True) + 1e-9))
        tpm.pow_(exponent)
        layers.append(tpm.round().where(is_rounded, tpm))
    return cells.with_layers(layers)


def convert_to_moments(cells: Cells, generator: torch.Generator) -> Cells:
    """Replace counts with normalized counts averaged over nearest neighbors, as in scVelo's `Ms` and `Mu`."""
    _, coordinates, _ = fit_projection([cells.spliced], generator)
    squared_distances = compute_squared_distances(coordinates, coordinates)
    n_neighbors = min(MAX_SMOOTHING_NEIGHBORS, coordinates.shape[1] // 8)
    squared_radius = squared_distances.topk(n_neighbors, largest=False).values[..., -1:]
    is_neighbor = squared_distances <= squared_radius
    averaging_operator = normalize((is_neighbor | is_neighbor.mT).float(), p=1, dim=-1)
    normalized_layers = (1000 * counts / (counts.sum(-1, keepdim=True) + 1e-9) for counts in cells.layers)
    return cells.with_layers([averaging_operator @ layer for layer in normalized_layers])


def restore_count_scale(cells: Cells) -> Cells:
    """Rescale normalized values to estimated molecule counts, as inference does. CPU layers are modified in place."""
    layers = [layer.cpu().contiguous() for layer in cells.layers]
    for layer in layers:
        for values in layer.numpy():
            matrix = CSRArrays.from_dense(values)
            fit_count_scale(matrix, may_be_logged=False).to_counts(matrix)
            values[values != 0] = matrix.data
    return cells.with_layers([layer.to(cells.spliced.device) for layer in layers])


def subset_to_variable_genes(cells: Cells) -> Cells:
    """Keep the highly variable genes of each data set."""
    total_counts = torch.stack(cells.layers).sum(0).cpu().numpy()
    selections = [torch.from_numpy(select_variable_genes(CSRArrays.from_dense(counts))) for counts in total_counts]
    gene_indices = torch.stack(selections).to(cells.spliced.device)
    return cells.with_layers([layer.take_along_dim(gene_indices[:, None], 2) for layer in cells.layers])


def correct_batch_effects(cells: Cells, generator: torch.Generator) -> Cells:
    """Apply batch correction to each data set that has at least two sequencing batches."""
    layers_by_dataset = []
    for index in range(len(cells.spliced)):
        dataset = cells.map(itemgetter(slice(index, index + 1)))
        factors = fit_batch_factors(dataset.layers, dataset.batch, generator)
        layers = dataset.layers if factors is None else factors.correct_dense(dataset.layers, dataset.batch)
        layers_by_dataset.append(layers)
    return cells.with_layers([torch.cat(layer) for layer in zip(*layers_by_dataset, strict=True)])


def simulate_embedding(coordinates: Tensor, sampler: BatchedSampler) -> Tensor:
    """Simulate a user's embedding: the leading `coordinates` [datasets, cells, dims], whitened, with Gaussian noise."""
    n_dimensions = int(sampler.sample_log_uniform(MIN_EMBEDDING_DIMENSIONS, N_COMPONENTS + 1)[0])
    components = coordinates[..., :n_dimensions]
    whitened = components / (components.std(1, keepdim=True) + 1e-6)
    noise_sd = sampler.sample_uniform(0, 0.3, 1, 1)
    return whitened + noise_sd * sampler.sample_normal(*components.shape[1:])
