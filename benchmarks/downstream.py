"""Downstream analyses: velocity, fates, trees of real data, gene ranking, shifts between conditions, and run time.

python benchmarks/downstream.py DATA [--only velocity fates trees genes conditions speed]
"""

import argparse
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from boundaries import compute_boundary_correctness
from common import (
    LAYERS,
    create_parser,
    describe_environment,
    find_first_stage,
    load_dataset,
    load_datasets,
    preprocess_adata,
    print_table,
)
from measurement import measure_seconds
from public_calls import DESIGN, wrap_plot
from scipy.stats import mannwhitneyu

import pseudodiff
from pseudodiff import get, pl, tl

MARKER_GENES = ["Neurog3", "Fev", "Ins2"]
TREE_DATASETS = ["pancreas", "dentate", "marrow"]
N_REPLICATES = 3  # per condition
N_REPLICATE_CELLS = 200
REPLICATE_SD = 0.02  # of a replicate's offset in pseudotime


def load_with_pseudotime(directory: Path, name: str, *, raw: bool = False) -> AnnData:
    adata = load_dataset(directory, name)
    adata.X = adata.layers["spliced"].copy()
    if not raw:
        preprocess_adata(adata)
    tl.pseudotime(adata)
    return adata


def benchmark_velocity(arguments: argparse.Namespace) -> None:
    import scvelo

    scvelo.settings.verbosity = 0
    rows = []
    for name in ("pancreas", "dentate"):
        adata = load_with_pseudotime(arguments.data_directory, name)
        tl.velocity(adata)
        scores = compute_boundary_correctness(adata, "pseudotime_velocity")
        rows.append([name, np.mean(list(scores.values())), f"{len(scores)} of {len(adata.uns['edges'])}"])
    print_table(["Data", "Cross-boundary direction correctness", "Edges scored"], rows)


def benchmark_fates(arguments: argparse.Namespace) -> None:
    scored_clusters = ("Alpha", "Beta")
    rows = []
    for label, raw in (("preprocessed", False), ("raw counts", True)):
        adata = load_with_pseudotime(arguments.data_directory, "pancreas", raw=raw)
        tl.lineages(adata, "clusters")
        obs = adata.obs
        row = [label]
        for column in ("pseudotime_initial_states", "pseudotime_terminal_states"):
            row.append(", ".join(obs[column].cat.categories))

        most_probable_fate = get.fates(adata).dropna().idxmax(axis=1).reindex(adata.obs_names)
        is_correct = most_probable_fate == obs["clusters"].astype(str)
        is_transient = obs["pseudotime_terminal_states"].isna()
        for cluster in scored_clusters:
            is_member = obs["clusters"] == cluster
            row.append(f"{is_correct[is_member].mean():.2f} ({is_correct[is_member & is_transient].mean():.2f})")

        peak_times = tl.rank_genes(adata)["peak_time"]
        rows.append([*row, *(peak_times.get(gene) for gene in MARKER_GENES)])
    accuracy_columns = [f"{cluster} fate accuracy (outside the terminal state)" for cluster in scored_clusters]
    peak_columns = [f"{gene} peak" for gene in MARKER_GENES]
    print_table(["Pancreas", "Initial", "Terminal", *accuracy_columns, *peak_columns], rows, float_format=".2f")


def benchmark_trees(arguments: argparse.Namespace) -> None:
    """Infer trees from the raw counts of the cell types with known ancestry, with the first stage as root."""
    rows = []
    for name, adata in load_datasets(arguments.data_directory, TREE_DATASETS).items():
        true_edges = set(map(tuple, adata.uns["edges"]))
        parents = {parent for parent, _ in true_edges}
        children = {child for _, child in true_edges}
        true_terminals = children - parents

        adata = adata[adata.obs["clusters"].isin(parents | children)].copy()
        tl.pseudotime(adata, root=adata.obs_names[find_first_stage(adata)])
        tl.lineages(adata, "clusters")
        inferred_edges = set(get.tree(adata)[["parent", "child"]].itertuples(index=False, name=None))
        inferred_terminals = set(get.fates(adata))
        rows.append(
            [
                name,
                f"{len(true_edges & inferred_edges)} of {len(true_edges)}",
                f"{len(true_terminals & inferred_terminals)} of {len(true_terminals)}",
                ", ".join(sorted(true_terminals - inferred_terminals)) or None,
                ", ".join(sorted(inferred_terminals - true_terminals)) or None,
            ]
        )
    print_table(["Data", "Edges recovered", "Terminal states recovered", "False negatives", "False positives"], rows)


def benchmark_gene_ranking(arguments: argparse.Namespace) -> None:
    aurocs = []
    for seed in range(10):
        adata = pseudodiff.datasets.simulated(2000, 300, rng=seed)
        tl.pseudotime(adata)
        effect_size = tl.rank_genes(adata)["effect_size"][adata.var_names]
        is_dynamic = adata.var["dynamic"]
        u_statistic = mannwhitneyu(effect_size[is_dynamic], effect_size[~is_dynamic]).statistic
        aurocs.append(u_statistic / is_dynamic.sum() / (~is_dynamic).sum())
    row = ["2,000 cells x 300 genes", np.mean(aurocs), np.median(aurocs), min(aurocs)]
    print_table(["AUROC of dynamic genes, 10 simulations", "Mean", "Median", "Minimum"], [row])


def sample_experiment(population: AnnData, shift: float, rng: np.random.Generator) -> tuple[AnnData, float]:
    """Sample control and knockout replicates from `population`, each with a random offset in pseudotime.

    Also returns `shift` relative to the pseudotime range of the sampled cells.
    """
    replicate_index = np.repeat(np.arange(2 * N_REPLICATES), N_REPLICATE_CELLS)
    is_knockout = replicate_index >= N_REPLICATES
    replicate_offsets = rng.normal(0, REPLICATE_SD, 2 * N_REPLICATES)
    mean_pseudotime = 0.5 + shift * (is_knockout - 0.5) + replicate_offsets[replicate_index]
    target_pseudotime = rng.beta(4 * mean_pseudotime, 4 * (1 - mean_pseudotime))
    distances = np.abs(population.obs["true_time"].to_numpy() - target_pseudotime[:, None])
    sampled_cells = population[distances.argmin(1)]

    obs = {"condition": np.where(is_knockout, "knockout", "control"), "sample": replicate_index}
    experiment = AnnData(obs=obs, layers={name: sampled_cells.layers[name].copy() for name in LAYERS})
    return experiment, shift / np.ptp(sampled_cells.obs["true_time"])


def benchmark_condition_shifts(arguments: argparse.Namespace) -> None:
    metrics_by_shift = {0.0: [], -0.15: []}
    for seed in range(arguments.experiments):
        population = pseudodiff.datasets.simulated(10_000, 300, rng=seed)
        rng = np.random.default_rng(seed)
        for shift, metrics in metrics_by_shift.items():
            adata, true_shift = sample_experiment(population, shift, rng)
            tl.pseudotime(adata)
            estimate, low, high = tl.compare(adata, **DESIGN).loc["knockout", ["shift", "low", "high"]]
            metrics.append([low <= true_shift <= high, high < 0, estimate, high - low])
    header = [
        f"True shift, {arguments.experiments} experiments",
        "Coverage",
        "Delay detected",
        "Mean shift",
        "Mean width",
    ]
    rows = [[shift, *np.mean(metrics, axis=0)] for shift, metrics in metrics_by_shift.items()]
    print_table(header, rows, float_format=".2f")


def benchmark_speed(arguments: argparse.Namespace) -> None:
    calls = {
        "tl.velocity": tl.velocity,
        "tl.transition_matrix": tl.transition_matrix,
        "tl.lineages": partial(tl.lineages, groupby="clusters"),
        "tl.driver_genes": partial(tl.driver_genes, lineage="Alpha"),
        "tl.compare_abundance": partial(tl.compare_abundance, **DESIGN),
        "tl.compare_fates": partial(tl.compare_fates, **DESIGN),
        "tl.compare_genes": partial(tl.compare_genes, **DESIGN),
        "tl.rank_genes": tl.rank_genes,
        "tl.group_order": partial(tl.group_order, groupby="clusters"),
        "tl.compare": partial(tl.compare, **DESIGN),
        "pl.phase_uncertainty": wrap_plot(pl.phase_uncertainty, MARKER_GENES),
        "pl.embedding": wrap_plot(pl.embedding),
        "pl.gene_trends": wrap_plot(pl.gene_trends, MARKER_GENES, lineage=True),
        "pl.heatmap": wrap_plot(pl.heatmap),
        "pl.group_order": wrap_plot(pl.group_order, "clusters"),
    }
    plt.switch_backend("agg")
    preprocessed = load_with_pseudotime(arguments.data_directory, "pancreas")
    raw_counts = load_with_pseudotime(arguments.data_directory, "pancreas", raw=True)
    for adata in (preprocessed, raw_counts):
        adata.obs["sample"] = np.arange(adata.n_obs) % 6
        adata.obs["condition"] = adata.obs["sample"] // 3
    datasets = {"Preprocessed": preprocessed, "Raw counts": raw_counts, "Half, after the run": preprocessed[::2].copy()}
    tl.lineages(preprocessed, "clusters")  # warm-up: imports and compilation

    rows = [[name, *(measure_seconds(call, adata) for adata in datasets.values())] for name, call in calls.items()]
    print_table(["Seconds on pancreas", *datasets], rows, float_format=".2f")


BENCHMARKS = {
    "velocity": benchmark_velocity,
    "fates": benchmark_fates,
    "trees": benchmark_trees,
    "genes": benchmark_gene_ranking,
    "conditions": benchmark_condition_shifts,
    "speed": benchmark_speed,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--experiments", type=int, default=40, help="number of simulated experiments per shift")
    arguments = parser.parse_args()
    print(describe_environment("cellrank", "scvelo"), end="\n\n")
    for name in arguments.only:
        BENCHMARKS[name](arguments)


if __name__ == "__main__":
    main()
