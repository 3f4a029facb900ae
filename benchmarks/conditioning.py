"""The effect of `root` and `batch_key` on accuracy, and the invariance of pseudotime to the order of cells and genes.

python benchmarks/conditioning.py DATA roots batches shuffles
"""

import argparse

import numpy as np
import pandas as pd
from anndata import AnnData
from common import (
    compute_discordant_fraction,
    create_parser,
    find_first_stage,
    infer_pseudotime,
    load_dataset,
    load_datasets,
    print_frame,
    run_benchmarks,
)
from perturbations import add_batch_effect, remove_splicing_delay, select_clusters
from scipy.stats import spearmanr

PANCREAS_STAGES = {"Ductal": 0, "Ngn3 low EP": 1, "Ngn3 high EP": 2, "Pre-endocrine": 3}
ENDOCRINE_STAGE = 4  # all other clusters


def evaluate_run(adata: AnnData, **options) -> float:
    """Infer the pseudotime of `adata` in place, and return its discordant pair fraction."""
    return compute_discordant_fraction(adata, infer_pseudotime(adata, **options))


def benchmark_roots(arguments: argparse.Namespace) -> None:
    datasets = load_datasets(arguments.data_directory)
    rows = {}
    for name, adata in datasets.items():
        if name.startswith("null_"):
            continue
        is_first_stage = find_first_stage(adata)
        roots = {
            "no root": None,
            "first stage": is_first_stage,
            "one of its cells": adata.obs_names[is_first_stage][:1],
        }
        rows[name] = {label: evaluate_run(adata, root=root, model=arguments.model) for label, root in roots.items()}
    print_frame(pd.DataFrame(rows).T.round(3))

    pancreas = datasets["pancreas"]
    for clusters in (["Ductal", "Ngn3 low EP", "Ngn3 high EP"], ["Pre-endocrine", "Beta"]):
        adata = remove_splicing_delay(select_clusters(pancreas, *clusters))
        for root in (clusters[0], clusters[-1]):
            error = evaluate_run(adata, root={"clusters": root}, model=arguments.model)
            confidence = adata.uns["pseudotime"]["direction_confidence"]
            print(
                f"No splicing delay, root {root}: discordant pair fraction {error:.3f}, "
                f"direction confidence {confidence:.2f}"
            )
    infer_pseudotime(pancreas, root={"clusters": "Beta"}, model=arguments.model)
    print("Root Beta: evidence", pancreas.uns["pseudotime"]["evidence"])


def benchmark_batches(arguments: argparse.Namespace) -> None:
    def evaluate_batch_key(adata: AnnData) -> dict[str, float]:
        return {
            "without batch_key": evaluate_run(adata, model=arguments.model),
            "with batch_key": evaluate_run(adata, batch_key="batch", model=arguments.model),
        }

    pancreas = load_dataset(arguments.data_directory, "pancreas")
    stage = pancreas.obs["clusters"].astype(str).map(PANCREAS_STAGES).fillna(ENDOCRINE_STAGE).to_numpy()
    second_batch_probabilities = {
        "random assignment": 0.5,
        "fraction increasing with stage": 0.1 + 0.2 * stage,
        "no endocrine cells in the second batch": 0.5 * (stage < ENDOCRINE_STAGE),
        "early and late day, no overlap": 1.0 * (stage > 2),
    }
    rng = np.random.default_rng(0)
    rows = {}
    for design, probability in second_batch_probabilities.items():
        is_second_batch = rng.random(pancreas.n_obs) < probability
        adata = add_batch_effect(pancreas, is_second_batch, log_sd=0.5, depth_factor=0.5, rng=rng)
        adata.obs["batch"] = is_second_batch
        rows[design] = evaluate_batch_key(adata)
        means = adata.obs.groupby(["clusters", "batch"], observed=True)["pseudotime_mean"].mean().unstack()
        rows[design]["largest batch difference in a cluster"] = (means[True] - means[False]).abs().max()
    pancreas.obs["batch"] = stage
    rows["five days, no batch effect"] = evaluate_batch_key(pancreas)
    print_frame(pd.DataFrame(rows).T.round(3))


def benchmark_permutations(arguments: argparse.Namespace) -> None:
    pancreas = load_dataset(arguments.data_directory, "pancreas")
    pseudotime = infer_pseudotime(pancreas, model=arguments.model)
    rng = np.random.default_rng(0)
    cell_order = rng.permutation(pancreas.n_obs)
    gene_order = rng.permutation(pancreas.n_vars)
    with_permuted_cells = infer_pseudotime(pancreas[cell_order].copy(), model=arguments.model)
    with_permuted_genes = infer_pseudotime(pancreas[:, gene_order].copy(), model=arguments.model)
    print(f"Cells permuted: Spearman {spearmanr(pseudotime[cell_order], with_permuted_cells)[0]:.4f}")
    print(f"Genes permuted: Spearman {spearmanr(pseudotime, with_permuted_genes)[0]:.4f}")


BENCHMARKS = {"roots": benchmark_roots, "batches": benchmark_batches, "shuffles": benchmark_permutations}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--model")
    run_benchmarks(BENCHMARKS, parser)


if __name__ == "__main__":
    main()
