"""Training examples of the lineage model: partitions of simulated trees, with their targets.

The joint model is not used. Pseudotime estimates are simulated, so that the network works with any joint checkpoint.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_matrix

from pseudodiff._models.lineage.features import extract_tree_features
from pseudodiff._models.lineage.partition import Partition
from pseudodiff._models.lineage.subsample import LineageSubsample, cluster_cells
from pseudodiff._preprocessing.gene_selection import MAX_GENES, find_expressed_genes, select_variable_genes
from pseudodiff._preprocessing.normalization import normalize_total
from pseudodiff._preprocessing.pca import fit_projection, shrink_noise_components
from pseudodiff._preprocessing.units import fit_count_scale
from pseudodiff.simulation.trees.annotation import sample_annotation
from pseudodiff.simulation.trees.augmentation import (
    augment_counts,
    perturb_labels,
    sample_captured_cells,
    whiten_partially,
)
from pseudodiff.simulation.trees.ground_truth import GroundTruth, Layers, simulate_random_tree
from pseudodiff.simulation.trees.pseudotime_error import simulate_pseudotime_estimate

MIN_CELLS = 100
MIN_EXPRESSED_GENES = 10
VARIANTS_PER_SIMULATION = 2
ANNOTATIONS_PER_VARIANT = 3
TERMINAL_INTERVAL = 0.1  # clusters within this pseudotime of the end of their lineage are terminal

Example = dict[str, np.ndarray]  # the features "nodes" and "pairs", and the targets


class SimulationExamples(NamedTuple):
    cluster_examples: list[Example]  # nodes are k-means clusters
    group_examples: list[Example]  # nodes are annotated groups


def simulate_examples(seed: int) -> SimulationExamples:
    """The examples from one simulated tree; none if it is too small."""
    examples = SimulationExamples([], [])
    dataset = simulate_random_tree(seed)
    if len(dataset.is_root) < MIN_CELLS or not dataset.truth.committed_cell_counts.any():
        return examples
    rng = np.random.default_rng([seed, 1])
    layers, truth = augment_counts(dataset.layers, dataset.truth, rng)
    coordinates, expression = preprocess_layers(layers)
    for _ in range(VARIANTS_PER_SIMULATION):
        is_captured = sample_captured_cells(truth, rng)
        variant_truth = truth.select_cells(is_captured)
        subsample = LineageSubsample.from_cells(
            whiten_partially(coordinates, rng)[is_captured], variant_truth.pseudotime[:, None], expression[is_captured]
        )
        examples.cluster_examples.append(build_cluster_example(subsample, variant_truth, rng))
        for _ in range(ANNOTATIONS_PER_VARIANT):
            example = build_group_example(subsample, variant_truth, rng)
            if example is not None:
                examples.group_examples.append(example)
    return examples


def preprocess_layers(layers: Layers) -> tuple[np.ndarray, csr_matrix]:
    """The coordinates [cells, dims] and the normalized expression [cells, genes], as `tl.lineages` computes them."""
    counts = [csr_matrix(layers[name], dtype=np.float32) for name in ("unspliced", "spliced") if name in layers]
    for layer in counts:
        fit_count_scale(layer).to_counts(layer)

    is_expressed = find_expressed_genes(*counts)
    genes = np.flatnonzero(is_expressed | (is_expressed.sum() < MIN_EXPRESSED_GENES))
    if len(genes) > MAX_GENES:
        genes = genes[select_variable_genes(sum(counts[1:], counts[0])[:, genes])]
    tensors = [torch.from_numpy(layer[:, genes].toarray())[None] for layer in counts]
    components = fit_projection(tensors, torch.Generator().manual_seed(0))[1][0].numpy()
    coordinates = shrink_noise_components(components)

    normalized = [normalize_total(layer, layer @ np.ones(layer.shape[1])) for layer in counts]
    return coordinates, sum(normalized[1:], normalized[0])


def build_cluster_example(subsample: LineageSubsample, truth: GroundTruth, rng: np.random.Generator) -> Example:
    """A k-means partition with soft targets for its clusters [clusters] and their pairs [clusters, clusters]."""
    pseudotime = simulate_pseudotime_estimate(truth, subsample.coordinates, subsample.neighbor_indices, rng)
    partition = Partition(subsample, cluster_cells(subsample.coordinates, pseudotime, rng), pseudotime)
    features = extract_tree_features(partition, is_clustering=True)

    # A cluster lies on each lineage that many of its cells can follow, so on several where lineages overlap.
    reachable_fraction = partition.average_by_node(truth.is_reachable) * (truth.committed_cell_counts > 0)
    membership = (3 * reachable_fraction / (reachable_fraction.max(1, keepdims=True) + 1e-9) - 0.75).clip(0, 1)
    same_path = np.minimum(membership[:, None], membership).max(2)
    main_lineage = reachable_fraction.argmax(1)

    connected_fraction = partition.average_by_node(truth.is_connected)
    is_connected = connected_fraction > 0.5
    pair_weight = np.outer(connected_fraction, connected_fraction)

    other_membership = membership.sum(1, keepdims=True) - membership
    commitment = membership * (1 - other_membership).clip(min=0) * is_connected[:, None]  # [clusters, lineages]
    true_pseudotime = partition.average_by_node(truth.pseudotime)
    lineage_end = np.where(membership > 0.5, (true_pseudotime * is_connected)[:, None], 0).max(0)
    end_proximity = (1.5 - (lineage_end - true_pseudotime[:, None]) / TERMINAL_INTERVAL).clip(0, 1)
    return {
        "nodes": features.nodes,
        "pairs": features.pairs,
        "disconnected": (1 - connected_fraction).clip(0, 1),
        "terminal": (commitment * end_proximity).max(1),
        "same_path": pair_weight * same_path,
        "diverged": pair_weight * (1 - same_path) * (main_lineage[:, None] != main_lineage),
        "branch_time": truth.branch_time[main_lineage][:, main_lineage].clip(0, 1),
    }


def build_group_example(subsample: LineageSubsample, truth: GroundTruth, rng: np.random.Generator) -> Example | None:
    """An annotation with its true edges.

    None if it has one group or an empty one, or if the earliest group is not the root, as the network assumes.
    """
    annotation = sample_annotation(truth, subsample.coordinates, rng)
    group_index = perturb_labels(annotation.group_index, subsample.neighbor_indices, rng)
    n_groups = annotation.is_true_edge.shape[1]
    if n_groups < 2 or len(np.unique(group_index)) != n_groups:
        return None
    pseudotime = simulate_pseudotime_estimate(truth, subsample.coordinates, subsample.neighbor_indices, rng)
    features = extract_tree_features(Partition(subsample, group_index, pseudotime), is_clustering=False)
    if features.root != 0:
        return None
    return {"nodes": features.nodes, "pairs": features.pairs, "is_true_edge": annotation.is_true_edge}
