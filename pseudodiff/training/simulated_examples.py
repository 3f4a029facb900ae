"""Batch generators of the joint model that simulate data sets from a prior."""

import math
from dataclasses import replace

import torch

from pseudodiff._models.joint.cells import Cells
from pseudodiff._models.joint.features.extraction import N_ENCODED_GENES
from pseudodiff._models.joint.features.landmarks import MAX_LANDMARKS
from pseudodiff._preprocessing.gene_selection import MAX_GENES
from pseudodiff.simulation import Prior, simulate
from pseudodiff.simulation.sampler import BatchedSampler
from pseudodiff.training.augmentation import (
    convert_to_moments,
    convert_to_tpm,
    correct_batch_effects,
    restore_count_scale,
    subset_to_variable_genes,
)
from pseudodiff.training.examples import Examples, Targets, build_examples

DATASETS_PER_BATCH = 16
# A data set with more than GENE_COUNT_THRESHOLD genes gets fewer cells, to limit cells x genes to MAX_DATASET_VALUES.
GENE_COUNT_THRESHOLD = 400
MAX_DATASET_VALUES = 400_000
MAX_SMOOTHED_CELLS = 1500
LARGE_BATCH_VALUES = 250_000_000  # target number of counts in a batch that a GPU simulates
MAX_LARGE_BATCH_MULTIPLE = 8  # of DATASETS_PER_BATCH

# Probabilities per batch.
DROPLET_PROBABILITY = 0.27
FULL_SIZE_RANGE_PROBABILITY = 0.4
TPM_PROBABILITY = 0.2
SMOOTHING_PROBABILITY = 0.07
BATCH_CORRECTION_PROBABILITY = 0.06
EMBEDDING_PROBABILITY = 0.06


def simulate_examples(prior: Prior, has_unspliced: bool, generator: torch.Generator) -> Examples:
    """Simulate `DATASETS_PER_BATCH` data sets of one random size, with random augmentations."""
    sampler = BatchedSampler(generator, 1)
    prior, n_cells, n_genes = _sample_dataset_size(prior, sampler)
    cells, targets = _simulate_datasets(prior, DATASETS_PER_BATCH, n_cells, n_genes, has_unspliced, generator)
    if sampler.sample_bernoulli(SMOOTHING_PROBABILITY) and n_cells <= MAX_SMOOTHED_CELLS:
        cells = restore_count_scale(convert_to_moments(cells, generator))
    elif sampler.sample_bernoulli(TPM_PROBABILITY + prior.plate / 3):
        cells = restore_count_scale(convert_to_tpm(cells, BatchedSampler(generator, DATASETS_PER_BATCH)))
    if n_genes > MAX_GENES:
        cells = subset_to_variable_genes(cells)
    if sampler.sample_bernoulli(BATCH_CORRECTION_PROBABILITY):
        cells = correct_batch_effects(cells, generator)
    use_embedding = bool(sampler.sample_bernoulli(EMBEDDING_PROBABILITY))
    return build_examples(cells, targets, generator, use_embedding=use_embedding)


def simulate_large_examples(prior: Prior, has_unspliced: bool, generator: torch.Generator) -> Examples:
    """Simulate data sets of the size of real droplet data, without augmentation. Only a GPU is fast enough."""
    sampler = BatchedSampler(generator, 1)
    n_cells = round(float(sampler.sample_log_uniform(*prior.n_cells)))
    n_genes = round(float(sampler.sample_log_uniform(*prior.n_genes)))
    n_curve_points = 128 * prior.max_lineages if has_unspliced else 0
    n_layers = 2 if has_unspliced else 1
    values_per_dataset = (n_cells + n_curve_points) * n_genes * n_layers
    batch_multiple = LARGE_BATCH_VALUES // (values_per_dataset * DATASETS_PER_BATCH)
    n_datasets = DATASETS_PER_BATCH * min(max(batch_multiple, 1), MAX_LARGE_BATCH_MULTIPLE)
    cells, targets = _simulate_datasets(prior, n_datasets, n_cells, n_genes, has_unspliced, generator)
    return build_examples(cells, targets, generator)


def _simulate_datasets(
    prior: Prior, n_datasets: int, n_cells: int, n_genes: int, has_unspliced: bool, generator: torch.Generator
) -> tuple[Cells, Targets]:
    simulation = simulate(
        prior, n_sets=n_datasets, n_cells=n_cells, n_genes=n_genes, generator=generator, unspliced=has_unspliced
    )
    cells = Cells(
        simulation.spliced,
        simulation.unspliced,
        simulation.proliferation,
        root=simulation.root,
        terminal=simulation.terminal,
        stage=simulation.timepoint_rank,
        batch=simulation.batch,
    )
    targets = Targets(
        simulation.pseudotime, simulation.descends_from_root, simulation.has_trajectory, simulation.has_direction
    )
    return cells, targets


def _sample_dataset_size(prior: Prior, sampler: BatchedSampler) -> tuple[Prior, int, int]:
    """Sample the numbers of cells and genes. Return them after the prior, which is narrowed for droplet data.

    Large data sets cost the most to simulate, so most of them are shallow droplet data, which needs many cells.
    """
    quantile_range = (0, 1) if sampler.sample_bernoulli(FULL_SIZE_RANGE_PROBABILITY) else (0.3, 0.7)
    cell_quantile = float(sampler.sample_uniform(*quantile_range))
    is_droplet = sampler.sample_bernoulli(DROPLET_PROBABILITY * (1 - prior.plate))
    if is_droplet:
        cell_quantile = float(sampler.sample_uniform(0.72, 0.95))
        prior = replace(prior, depth=(prior.depth[0], _interpolate_geometrically(prior.depth, 0.6)), plate=0.0)
    n_cells = _interpolate_geometrically(prior.n_cells, cell_quantile)

    # An exponent below 1 favors many genes: droplet data and whole transcriptomes are rarely small gene panels.
    if is_droplet:
        gene_exponent = 0.4
    elif prior.n_genes[1] > MAX_GENES:
        gene_exponent = 0.6
    else:
        gene_exponent = 1
    gene_quantile = float(sampler.sample_uniform(0, 1) ** gene_exponent)
    n_genes = round(_interpolate_geometrically(prior.n_genes, gene_quantile))
    if n_genes > GENE_COUNT_THRESHOLD:
        n_cells = min(n_cells, max(MAX_DATASET_VALUES / n_genes, prior.n_cells[0]))
    return (
        prior,
        _round_to_size_bucket(n_cells, prior.n_cells, 3 * MAX_LANDMARKS),
        _round_to_size_bucket(n_genes, prior.n_genes, N_ENCODED_GENES),
    )


def _interpolate_geometrically(bounds: tuple[float, float], fraction: float) -> float:
    low, high = bounds
    return low * (high / low) ** fraction


def _round_to_size_bucket(size: float, bounds: tuple[float, float], threshold: int) -> int:
    """Round a `size` below `threshold` to `threshold` times a power of sqrt(2), and clip any size to `bounds`.

    Sizes below `threshold` determine the shapes of the features, and only batches of equal shapes can be concatenated.
    """
    if size < threshold:
        size = threshold * 2 ** (round(2 * math.log2(size / threshold)) / 2)
    return round(min(max(size, bounds[0]), bounds[1]))
