"""The per-gene model: comparisons with an oracle on simulations and with scVelo on the pancreas, and run time.

python benchmarks/per_gene.py DATA --cache runs [--only simulations ablation pancreas seeds speed]
"""

import time
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from common import compute_crps, compute_discordant_fraction, create_parser, load_dataset
from gene_truth import compute_oracle_posterior, find_self_intersection, simulate_held_out_genes
from scipy.stats import spearmanr
from scvelo_fit import load_scvelo_fit
from torch import Tensor

import pseudodiff
from pseudodiff import Model
from pseudodiff._models.gene.network import GeneNetwork
from pseudodiff._models.gene.sampling import sample_gene
from pseudodiff._models.model import load_model
from pseudodiff.simulation.single_gene import GeneSimulation

BENCHMARKS = ("simulations", "ablation", "pancreas", "seeds", "speed")
HELD_OUT_SEED = 2024
N_CELLS = 1000
N_TOP_GENES = 50  # by scVelo's fit likelihood
N_SEEDS = 3


def sample_posterior(model: Model, gene: GeneSimulation, seed: int) -> np.ndarray:
    """Return pseudotime samples [cells, samples]."""
    return sample_gene(model.network, gene.values, n_samples=100, seed=seed).samples


def benchmark_accuracy(model: Model, n_genes: int) -> None:
    rows = []
    for seed, gene in enumerate(simulate_held_out_genes(n_genes, N_CELLS, HELD_OUT_SEED)):
        samples = sample_posterior(model, gene, seed)
        oracle_mean, _ = compute_oracle_posterior(gene)
        low, high = np.quantile(samples, [0.05, 0.95], axis=1, method="weibull")
        rows.append(
            (
                spearmanr(samples.mean(1), gene.pseudotime)[0],
                spearmanr(oracle_mean, gene.pseudotime)[0],
                np.mean((low <= gene.pseudotime) & (gene.pseudotime <= high)),
            )
        )
    correlations, oracle_correlations, coverages = np.array(rows).T
    print(f"{n_genes} simulated genes")
    print(f"  median Spearman {np.median(correlations):.3f}, oracle {np.median(oracle_correlations):.3f}")
    print(f"  fraction reversed {np.mean(correlations < 0):.2f}; coverage of 90% intervals {coverages.mean():.3f}")


def benchmark_intersections(model: Model, n_genes: int) -> None:
    """Measure whether the posterior is wide and bimodal where a phase curve intersects itself."""
    candidates = simulate_held_out_genes(30 * n_genes, N_CELLS, HELD_OUT_SEED + 1)
    intersecting = ((gene, intersection) for gene in candidates if (intersection := find_self_intersection(gene)))
    rows = []
    for seed, (gene, (first_pseudotime, second_pseudotime, cell_mask)) in enumerate(islice(intersecting, n_genes)):
        samples = sample_posterior(model, gene, seed)
        _, oracle_variance = compute_oracle_posterior(gene)
        variance_ratios = [
            np.median(variance[cell_mask]) / np.median(variance) for variance in (samples.var(1), oracle_variance)
        ]
        # Each sample has its own time warp, so it is mapped to the true pseudotime of the same rank.
        ranks = samples.argsort(0).argsort(0)
        matched_pseudotime = np.sort(gene.pseudotime)[ranks][cell_mask]
        loop_position = (matched_pseudotime - first_pseudotime) / (second_pseudotime - first_pseudotime)
        rows.append((*variance_ratios, np.mean(loop_position < 1 / 3), np.mean(loop_position > 2 / 3)))
    ratios, oracle_ratios, first_fractions, second_fractions = np.array(rows).T
    middle_fraction = 1 - (first_fractions + second_fractions).mean()
    print(f"{len(rows)} self-intersecting genes: variance at the intersection / median variance of the gene")
    print(f"  median ratio {np.median(ratios):.1f}, oracle {np.median(oracle_ratios):.1f}")
    print(
        f"  fraction with a ratio of at least 3: {np.mean(ratios >= 3):.2f}, oracle {np.mean(oracle_ratios >= 3):.2f}"
    )
    print(
        f"  fraction of samples on the first segment {first_fractions.mean():.2f}, "
        f"on the second {second_fractions.mean():.2f}, in the middle third {middle_fraction:.2f}"
    )


def sample_from_bins(network: GeneNetwork, tokens: Tensor, points: Tensor, bin_logits: Tensor, noise: Tensor) -> Tensor:
    """Replace `GeneNetwork.sample_pseudotime`: sample each cell independently from its distribution over bins."""
    n_bins = bin_logits.shape[-1]
    bin_quantile, within_bin_offset = torch.special.ndtr(noise[:2, ..., None])
    bin_index = (bin_logits.softmax(-1).cumsum(-1) < bin_quantile).sum(-1).clamp(max=n_bins - 1)
    return (bin_index + within_bin_offset[..., 0]) / n_bins


def benchmark_diffusion_ablation(model: Model, n_genes: int) -> None:
    def compute_mean_crps() -> float:
        genes = simulate_held_out_genes(n_genes, N_CELLS, HELD_OUT_SEED)
        return np.mean([compute_crps(sample_posterior(model, gene, seed=0), gene.pseudotime) for gene in genes])

    diffusion_crps = compute_mean_crps()
    with patch.object(GeneNetwork, "sample_pseudotime", sample_from_bins):
        ablated_crps = compute_mean_crps()
    print(f"CRPS over {n_genes} simulated genes: {diffusion_crps:.4f}; without diffusion {ablated_crps:.4f}")


def classify_trends(adata: AnnData, genes: list[str]) -> pd.Series:
    """Label each gene "pulse", "rise" or "fall" by its mean expression per cell type.

    A gene is a pulse if its means in the initial and all terminal cell types are under half of its maximum.
    """
    cluster_means = adata[:, genes].to_df("Ms").groupby(adata.obs["clusters"], observed=True).mean()
    parents, children = (set(column) for column in np.asarray(adata.uns["edges"]).T)
    initial_mean = cluster_means.loc[list(parents - children)].max()
    terminal_mean = cluster_means.loc[list(children - parents)].max()
    is_pulse = np.maximum(initial_mean, terminal_mean) < cluster_means.max() / 2
    return pd.Series(np.select([is_pulse, terminal_mean > initial_mean], ["pulse", "rise"], "fall"), genes)


def compare_with_scvelo(model: Model, adata: AnnData, seed: int) -> None:
    genes = list(adata.var["fit_likelihood"].nlargest(N_TOP_GENES).index)
    pseudodiff.tl.gene_pseudotime(adata, genes, model=model, rng=seed)
    pseudotimes = {"pseudodiff": pseudodiff.get.gene_pseudotime(adata), "scVelo": adata[:, genes].to_df("fit_t")}
    errors = pd.DataFrame(
        {
            method: table.apply(lambda pseudotime: compute_discordant_fraction(adata, pseudotime))
            for method, table in pseudotimes.items()
        }
    )
    is_forward = (errors < 0.5).add_suffix(" forward")
    table = errors.join(is_forward).assign(genes=1, trend=classify_trends(adata, genes))
    aggregations = {column: "mean" if column in pseudotimes else "sum" for column in table.columns.drop("trend")}
    summary = pd.concat([table, table.assign(trend="all")]).groupby("trend").agg(aggregations)
    print(f"Mean discordant pair fraction on the {N_TOP_GENES} pancreas genes that scVelo fits best, seed {seed}")
    print(summary.round(3).to_string())


def benchmark_seed_agreement(model: Model, adata: AnnData, n_genes: int = 20) -> None:
    is_detected = np.ravel((adata.layers["unspliced"] > 0).sum(0)) > 300
    genes = list(np.random.default_rng(1).choice(adata.var_names[is_detected], n_genes, replace=False))
    runs = [pseudodiff.tl.gene_pseudotime(adata, genes, model=model, rng=seed, copy=True) for seed in range(N_SEEDS)]
    pseudotimes = np.array([pseudodiff.get.gene_pseudotime(run).T for run in runs])  # [seeds, genes, cells]
    confidences = np.array([pseudodiff.get.gene_pseudotime(run, "direction_confidence") for run in runs])
    is_confident = confidences.T >= 0.9  # [genes, seeds]
    min_correlations = np.array([np.corrcoef(pseudotimes[:, index]).min(1) for index in range(n_genes)])
    print(f"{n_genes} random pancreas genes x {N_SEEDS} seeds: the minimum correlation with another seed")
    for label, mask in (("confident", is_confident), ("uncertain", ~is_confident)):
        values = min_correlations[mask]
        print(f"  {len(values)} {label}: at least {values.min(initial=1):.2f}; negative in {(values < 0).sum()}")


def tile_moments(adata: AnnData, genes: list[str], n_repeats: int) -> AnnData:
    """Repeat the moments of `genes` along the cell axis, with log-normal noise."""
    noise = np.random.default_rng(0).lognormal(0, 0.1, (2, n_repeats * adata.n_obs, len(genes)))
    layers = {
        name: np.tile(adata[:, genes].layers[name], (n_repeats, 1)) * layer_noise
        for name, layer_noise in zip(("Ms", "Mu"), noise, strict=True)
    }
    return AnnData(layers["Ms"], var=pd.DataFrame(index=genes), layers=layers)


def benchmark_speed(model: Model, preprocessed: AnnData, raw_counts: AnnData) -> None:
    genes = list(preprocessed.var["fit_likelihood"].nlargest(4).index)
    cases = {"1 gene, from raw counts": (raw_counts, 1), "1 gene": (preprocessed, 1), "4 genes": (preprocessed, 4)}
    for n_repeats in (4, 16):
        tiled = tile_moments(preprocessed, genes, n_repeats)
        cases[f"1 gene, {tiled.n_obs:,} cells"] = (tiled, 1)
    print(f"Pancreas with {torch.get_num_threads()} thread(s)")
    for label, (adata, n_genes) in cases.items():
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        pseudodiff.tl.gene_pseudotime(adata, genes[:n_genes], model=model, device="cpu")
        cpu_seconds = time.process_time() - cpu_start
        wall_seconds = time.perf_counter() - wall_start
        print(f"  {label}: {cpu_seconds:.2f} s CPU time, {wall_seconds:.2f} s wall time")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--cache", type=Path, default=Path("runs"), help="directory for scVelo's fit")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--genes", type=int, default=200, help="number of simulated, and of self-intersecting, genes")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    data_directory = arguments.data_directory
    model = load_model(arguments.model, "gene")
    if "simulations" in arguments.only:
        benchmark_accuracy(model, arguments.genes)
        benchmark_intersections(model, arguments.genes)
    if "ablation" in arguments.only:
        benchmark_diffusion_ablation(model, arguments.genes // 5)
    if "pancreas" in arguments.only:
        for seed in range(N_SEEDS):
            compare_with_scvelo(model, load_scvelo_fit(data_directory, "pancreas", arguments.cache), seed)
    if "seeds" in arguments.only:
        benchmark_seed_agreement(model, load_dataset(data_directory, "pancreas"))
    if "speed" in arguments.only:
        preprocessed = load_scvelo_fit(data_directory, "pancreas", arguments.cache)
        benchmark_speed(model, preprocessed, load_dataset(data_directory, "pancreas"))


if __name__ == "__main__":
    main()
