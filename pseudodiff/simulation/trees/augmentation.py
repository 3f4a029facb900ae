"""Augmentations that give simulated trees properties of real tissue. None modifies its arguments."""

from dataclasses import replace

import numpy as np

from pseudodiff.simulation.trees.ground_truth import NO_LINEAGE, GroundTruth, Layers, sample_log_uniform
from pseudodiff.simulation.trees.regulators import simulate_transient_expression

TRANSIENT_EXPRESSION_PROBABILITY = 0.3
MARKER_PROBABILITY = 0.5
DOWNSAMPLING_PROBABILITY = 0.2
DISCONNECTED_TYPE_PROBABILITY = 0.15
MISSING_STATE_PROBABILITY = 0.55


def augment_counts(layers: Layers, truth: GroundTruth, rng: np.random.Generator) -> tuple[Layers, GroundTruth]:
    """Apply a random subset of the augmentations of counts. `truth` must have committed cells."""
    if rng.random() < TRANSIENT_EXPRESSION_PROBABILITY:
        layers = {"spliced": simulate_transient_expression(truth, rng)}
    if rng.random() < MARKER_PROBABILITY:
        layers = add_lineage_markers(layers, truth, rng)
    if rng.random() < DOWNSAMPLING_PROBABILITY:
        layers = downsample_terminal_cells(layers, truth, rng)
    if rng.random() < DISCONNECTED_TYPE_PROBABILITY:
        for _ in range(rng.integers(1, 4)):
            layers, truth = add_disconnected_type(layers, truth, rng)
    return layers, truth


def add_lineage_markers(layers: Layers, truth: GroundTruth, rng: np.random.Generator) -> Layers:
    """Append genes that only one lineage induces, gradually or abruptly, as mature cell types do."""
    n_cells, n_genes = layers["spliced"].shape
    abundant_genes = np.argsort(layers["spliced"].sum(0))[n_genes // 2 :]
    donor_genes = []
    expression_masks = []
    for lineage in np.flatnonzero(truth.committed_cell_counts):
        is_committed = truth.is_committed[:, lineage]
        onset_quantile = 0 if truth.n_lineages > 1 else rng.uniform(0.3, 0.9)
        onset = np.quantile(truth.pseudotime[is_committed], onset_quantile)
        n_markers = int(n_genes * sample_log_uniform(0.01, 0.15, rng))
        duration = np.ptp(truth.pseudotime[is_committed]) * np.exp(rng.uniform(-3, 0)) + 1e-3
        progress = (truth.pseudotime[:, None] - onset) / duration - rng.uniform(0, 0.5, n_markers)
        induction = progress.clip(0, 1) * is_committed[:, None]  # [cells, markers]
        donor_genes.append(rng.choice(abundant_genes, n_markers))
        expression_masks.append(rng.random(induction.shape) < 0.01 + induction)

    # The values are resampled from other cells and genes, so that they have the correct scale and noise.
    is_expressed = np.hstack(expression_masks)
    donor_cells = rng.integers(n_cells, size=is_expressed.shape)
    columns = np.concatenate(donor_genes)
    return {name: np.c_[counts, counts[donor_cells, columns] * is_expressed] for name, counts in layers.items()}


def downsample_terminal_cells(layers: Layers, truth: GroundTruth, rng: np.random.Generator) -> Layers:
    """Binomially downsample the last cells of one lineage, like the transcriptional shutdown of erythrocytes."""
    is_in_lineage = truth.lineage == rng.choice(np.flatnonzero(truth.committed_cell_counts))
    if not is_in_lineage.any():
        return layers
    onset = np.quantile(truth.pseudotime[is_in_lineage], rng.uniform(0.5, 0.9))
    progress = is_in_lineage * ((truth.pseudotime - onset) / rng.uniform(0.01, 0.15)).clip(0, 1)
    retained_fraction = np.exp(-rng.uniform(1, 3.5) * progress)[:, None]
    return {
        name: rng.binomial(counts.round().astype(int), retained_fraction).astype(np.float32)
        for name, counts in layers.items()
    }


def add_disconnected_type(layers: Layers, truth: GroundTruth, rng: np.random.Generator) -> tuple[Layers, GroundTruth]:
    """Replace some cells by a type from another tissue: one state of the tree, with many of its genes permuted."""
    n_cells, n_genes = layers["spliced"].shape
    n_replaced = max(5, int(n_cells * sample_log_uniform(0.01, 0.12, rng)))
    replaced_cells = rng.choice(n_cells, n_replaced, replace=False)
    template = rng.integers(n_cells)
    distance = np.abs(truth.pseudotime - truth.pseudotime[template]) + (truth.lineage != truth.lineage[template])
    donor_cells = np.argsort(distance)[:n_replaced]
    gene_order = np.arange(n_genes)
    is_permuted = rng.random(n_genes) < rng.uniform(0.2, 1)
    gene_order[is_permuted] = rng.permutation(gene_order[is_permuted])

    layers = {name: counts.copy() for name, counts in layers.items()}
    for counts in layers.values():
        counts[replaced_cells] = counts[donor_cells][:, gene_order]
    lineage = truth.lineage.copy()
    lineage[replaced_cells] = NO_LINEAGE
    pseudotime = truth.pseudotime.copy()
    pseudotime[replaced_cells] = rng.uniform(0.1, 1)
    return layers, replace(truth, lineage=lineage, pseudotime=pseudotime)


def sample_captured_cells(truth: GroundTruth, rng: np.random.Generator) -> np.ndarray:
    """A mask [cells] that may exclude the precursors or the mature cells of one lineage, as real samples do."""
    n_cells = len(truth.lineage)
    lineages = np.flatnonzero(truth.committed_cell_counts)
    if len(lineages) < 2 or rng.random() >= MISSING_STATE_PROBABILITY:
        return np.ones(n_cells, bool)
    is_committed = truth.is_committed[:, rng.choice(lineages)]
    threshold = np.quantile(truth.pseudotime[is_committed], rng.uniform(0.3, 0.8))
    is_precursor = is_committed & (truth.pseudotime < threshold)
    if rng.random() < 0.5 or is_precursor.sum() < 20:
        return ~is_precursor | (rng.random(n_cells) < rng.uniform(-0.05, 0.1))
    return is_precursor | ~is_committed


def whiten_partially(coordinates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomly upweight the low-variance axes of `coordinates` [cells, dims], as other embeddings do."""
    exponent = min(rng.uniform(-0.5, 0.7), 0)
    return coordinates * (coordinates.std(0) + 1e-3) ** exponent


def perturb_labels(group_index: np.ndarray, neighbor_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give unlabeled cells and a random fraction of the others the label of their farthest neighbor."""
    is_relabeled = (rng.random(len(group_index)) < rng.uniform(0, 0.12)) | (group_index < 0)
    return np.where(is_relabeled, group_index[neighbor_indices[:, -1]], group_index).clip(min=0)
