"""Compare simulated with real data on statistics that require no labels.

python benchmarks/realism.py DATA [--batches 12]

Each entry is the 10th, 50th and 90th percentile over data sets. The statistics are derived from the model's input
features. The real data are DATA (splicing), DATA/expression (time courses) and DATA/droplets (droplets).
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from anndata import AnnData
from common import create_parser, load_datasets, print_table
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import minimum_spanning_tree
from torch import Tensor

from pseudodiff import Prior
from pseudodiff._models.joint.cells import Cells
from pseudodiff._models.joint.features.extraction import Features, extract_features
from pseudodiff._models.joint.features.landmarks import sample_landmarks
from pseudodiff._preprocessing.gene_selection import find_expressed_genes, select_variable_genes
from pseudodiff._preprocessing.pca import fit_projection
from pseudodiff._preprocessing.units import fit_count_scale
from pseudodiff.simulation import simulate
from pseudodiff.simulation.sampler import BatchedSampler
from pseudodiff.training.pretraining_priors import LARGE_PRETRAINING_PRIORS
from pseudodiff.training.simulated_examples import simulate_examples

N_DROPLET_DATASETS_PER_BATCH = 2  # full training batches of droplet data require a GPU


def compute_statistics(features: Features) -> dict[str, np.ndarray]:
    """Return statistics [datasets], by inverting the scaling of the features."""
    components = {name: values[..., 0].numpy() for name, values in features.components.items()}
    genes = {name: values[..., 0].numpy() for name, values in features.genes.items()}
    relative_variance = np.exp(2 * components["log_relative_variance"] - 2)
    detected_fraction = (features.quality["detected_fraction"].mean((1, 2)).numpy() + 1) / 2
    landmark_distances = features.pairs["euclidean"].expm1().numpy()
    tree_edge_lengths = [minimum_spanning_tree(distances).data for distances in landmark_distances]
    relative_max_edge = np.array([lengths.max() / np.median(lengths) for lengths in tree_edge_lengths])
    return {
        "spectrum: variance of PC 2 / PC 1": relative_variance[:, 1],
        "spectrum: variance of PC 5 / PC 1": relative_variance[:, 4],
        "spectrum: variance of PC 1 / last PC": 1 / relative_variance[:, -1],
        "sparsity: fraction of genes detected": detected_fraction,
        "noise: Fano factor within clusters": np.exp(3 * np.median(genes["dispersion_s"], 1)),
        "noise: median signal-to-noise ratio of genes": np.expm1(3 * np.median(genes["signal_to_noise_s"], 1)),
        "quality: largest correlation of PC 1-3 with detection": components["detection_correlation"][:, :3].max(1) / 3,
        "outliers: largest kurtosis of PC 1-5": np.exp(components["kurtosis"][:, :5].max(1) + 1),
        "gaps: longest / median spanning tree edge between landmarks": relative_max_edge,
        "splicing delay: smoothness of the unspliced residual": genes["residual_smoothness"].mean(1),
    }


def extract_count_features(layers: list[Tensor], generator: torch.Generator) -> Features:
    """`layers` is (unspliced, spliced) or (spliced,), each [datasets, cells, genes]."""
    cells = Cells(layers[-1]).with_layers(layers)
    _, coordinates, signal_fraction = fit_projection(cells.layers, generator)
    landmarks = sample_landmarks(coordinates, cells.compute_log_depth(), generator)
    return extract_features(cells, coordinates, signal_fraction, landmarks)


def extract_real_features(adata: AnnData, generator: torch.Generator) -> Features:
    matrices = [adata.layers[name] for name in ("unspliced", "spliced") if name in adata.layers] or [adata.X]
    layers = [csr_matrix(matrix, dtype=np.float32) for matrix in matrices]
    for layer in layers:
        layer.eliminate_zeros()
        fit_count_scale(layer).to_counts(layer)
    gene_indices = np.flatnonzero(find_expressed_genes(*layers))
    gene_indices = gene_indices[select_variable_genes(sum(layers)[:, gene_indices])]
    tensors = [torch.from_numpy(layer[:, gene_indices].toarray())[None] for layer in layers]
    return extract_count_features(tensors, generator)


def simulate_training_features(prior: Prior, has_unspliced: bool, generator: torch.Generator) -> Features:
    return simulate_examples(prior, has_unspliced, generator).features


def simulate_droplet_features(generator: torch.Generator) -> Features:
    """Simulate a batch from the large pretraining priors that, like the real droplet data, have no unspliced layer."""
    mixture = [(prior, weight) for prior, has_unspliced, weight in LARGE_PRETRAINING_PRIORS if not has_unspliced]
    priors, weights = zip(*mixture, strict=True)
    prior = priors[int(torch.multinomial(torch.tensor(weights), 1, generator=generator))]
    sampler = BatchedSampler(generator, 1)
    n_cells = round(float(sampler.sample_log_uniform(*prior.n_cells)))
    n_genes = round(float(sampler.sample_log_uniform(*prior.n_genes)))
    simulation = simulate(
        prior,
        n_sets=N_DROPLET_DATASETS_PER_BATCH,
        n_cells=n_cells,
        n_genes=n_genes,
        generator=generator,
        unspliced=False,
    )
    return extract_count_features([simulation.spliced], generator)


def format_percentiles(batches: Iterable[Features]) -> dict[str, str]:
    """Return each statistic's percentiles over the data sets of all `batches`."""
    batch_statistics = [compute_statistics(features) for features in batches]
    formatted = {}
    for name in batch_statistics[0]:
        values = np.concatenate([statistics[name] for statistics in batch_statistics])
        formatted[name] = ", ".join(f"{quantile:.3g}" for quantile in np.quantile(values, [0.1, 0.5, 0.9]))
    return formatted


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--batches", type=int, default=12, help="number of simulated batches per column")
    arguments = parser.parse_args()
    data_directory = arguments.data_directory
    generator = torch.Generator().manual_seed(0)
    columns = {}
    for kind, directory, simulate_features in (
        ("splicing", data_directory, partial(simulate_training_features, Prior(), True)),
        (
            "time courses",
            data_directory / "expression",
            partial(simulate_training_features, Prior.time_courses(), False),
        ),
        ("droplets", data_directory / "droplets", simulate_droplet_features),
    ):
        datasets = load_datasets(directory).values()
        columns[f"Real, {kind}"] = format_percentiles(extract_real_features(adata, generator) for adata in datasets)
        columns[f"Simulated, {kind}"] = format_percentiles(
            simulate_features(generator) for _ in range(arguments.batches)
        )
    rows = [[name, *(column[name] for column in columns.values())] for name in columns["Real, splicing"]]
    print_table(["Statistic", *columns], rows)


if __name__ == "__main__":
    main()
