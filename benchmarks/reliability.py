"""Errors of runs on real data, and whether the inaccurate runs log a diagnostic warning.

python benchmarks/reliability.py DATA diagnostics subsamples forebrain subsets

Cells are permuted and unlabeled. Counts are raw unless a row is labeled otherwise.
"""

import argparse

import numpy as np
import pandas as pd
from anndata import AnnData
from common import (
    compute_discordant_fraction,
    create_parser,
    infer_pseudotime,
    load_dataset,
    load_datasets,
    preprocess_adata,
    print_frame,
    run_benchmarks,
    shuffle_counts,
)
from perturbations import downsample_counts, remove_splicing_delay, select_clusters, subsample_cells, subsample_genes

from pseudodiff._results.pseudotime import read_result

REAL_DATASETS = ("pancreas", "dentate", "marrow", "forebrain")
ERROR_COLUMN = "discordant pair fraction"


def evaluate_run(adata: AnnData, seed: int = 0, *, raw: bool = True, keep_gene_names: bool = True) -> dict:
    """Return the error and the diagnostics of a run on a permuted, unlabeled copy of `adata`."""
    unlabeled, inverse_permutation = shuffle_counts(adata, seed)
    if not keep_gene_names:
        unlabeled.var_names = np.arange(unlabeled.n_vars).astype(str)
    if not raw:
        preprocess_adata(unlabeled)
    pseudotime = infer_pseudotime(unlabeled)[inverse_permutation]
    result = read_result(unlabeled, "pseudotime")
    has_known_order = len(adata.uns.get("edges", ())) > 0 or "true_time" in adata.obs
    return {
        ERROR_COLUMN: compute_discordant_fraction(adata, pseudotime) if has_known_order else np.nan,
        "direction confidence": result.direction_confidence,
        "trajectory support": result.trajectory_support,
        **result.evidence,
        "warned": result.diagnostic_warning is not None,
    }


def summarize_runs(runs: list[dict]) -> dict:
    table = pd.DataFrame(runs)
    errors = table[ERROR_COLUMN]
    return {
        "median error": errors.median(),
        "maximum error": errors.max(),
        "fraction warned": table["warned"].mean(),
        "maximum error without a warning": errors[~table["warned"]].max(),
    }


def benchmark_diagnostics(arguments: argparse.Namespace) -> None:
    datasets = load_datasets(arguments.data_directory)
    rows = {name: evaluate_run(adata) for name, adata in datasets.items()}
    rows["pancreas, no splicing delay"] = evaluate_run(remove_splicing_delay(datasets["pancreas"]))
    for name in REAL_DATASETS:
        rows[f"{name}, no gene names"] = evaluate_run(datasets[name], keep_gene_names=False)
    print_frame(pd.DataFrame(rows).T)


def benchmark_subsamples(arguments: argparse.Namespace) -> None:
    """Evaluate six random halves of the cells, and four copies at half the sequencing depth."""
    rows = {}
    for name, adata in load_datasets(arguments.data_directory, REAL_DATASETS).items():
        subsamples = [subsample_cells(adata, adata.n_obs // 2, seed) for seed in range(6)]
        subsamples += [downsample_counts(adata, 0.5, seed) for seed in range(4)]
        rows[name] = summarize_runs([evaluate_run(subsample, seed) for seed, subsample in enumerate(subsamples)])
    print_frame(pd.DataFrame(rows).T)


def benchmark_forebrain(arguments: argparse.Namespace) -> None:
    adata = load_dataset(arguments.data_directory, "forebrain")
    rows = {
        label: summarize_runs([evaluate_run(adata, seed, raw=raw) for seed in range(10)])
        for label, raw in (("raw", True), ("preprocessed", False))
    }
    print_frame(pd.DataFrame(rows).T)


def benchmark_pancreas_subsets(arguments: argparse.Namespace) -> None:
    pancreas = load_dataset(arguments.data_directory, "pancreas")
    seeds = range(3)
    cases = {
        "A fifth of the cells, with 7,192 genes": [load_dataset(arguments.data_directory, "pancreas_wide")],
        "10% of the molecules": [downsample_counts(pancreas, 0.1, seed) for seed in seeds],
        "150 random cells": [subsample_cells(pancreas, 150, seed) for seed in seeds],
        "300 random genes": [subsample_genes(pancreas, 300, seed) for seed in seeds],
        "Without Ngn3 high, Delta and Epsilon": [
            select_clusters(pancreas, "Ductal", "Ngn3 low EP", "Pre-endocrine", "Alpha", "Beta")
        ],
        "Ductal cells and progenitors only": [select_clusters(pancreas, "Ductal", "Ngn3 low EP", "Ngn3 high EP")],
        "Pre-endocrine and Beta cells only": [select_clusters(pancreas, "Pre-endocrine", "Beta")],
    }
    errors = {
        label: np.mean([evaluate_run(adata)[ERROR_COLUMN] for adata in subsets]) for label, subsets in cases.items()
    }
    print_frame(pd.Series(errors, name=ERROR_COLUMN).to_frame())


BENCHMARKS = {
    "diagnostics": benchmark_diagnostics,
    "subsamples": benchmark_subsamples,
    "forebrain": benchmark_forebrain,
    "subsets": benchmark_pancreas_subsets,
}


if __name__ == "__main__":
    run_benchmarks(BENCHMARKS, create_parser(__doc__))
