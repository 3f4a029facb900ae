"""Accuracy without unspliced counts, and on normalized, embedded or merged input.

python benchmarks/expression.py DATA courses droplets support units scanpy embeddings merges

`courses` and `support` read DATA/expression, and `droplets` reads DATA/droplets. In each directory, peers.json holds
every file's root cell and the baselines' errors given that root.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
from anndata import AnnData
from common import (
    ERROR_FLOOR,
    LAYERS,
    compute_discordant_fraction,
    create_parser,
    find_first_stage,
    load_dataset,
    load_datasets,
    preprocess_adata,
    print_table,
    run_benchmarks,
)
from scipy.sparse import csr_matrix

import pseudodiff

N_PERMUTATIONS = 3
UNIT_DATASETS = ["marrow", "pancreas", "gorin_aba"]


class RootedDataset(NamedTuple):
    name: str
    adata: AnnData
    root: str  # an `obs_names` entry
    baseline_errors: dict[str, float]  # discordant pair fraction by method


def iter_rooted_datasets(directory: Path) -> Iterator[RootedDataset]:
    for name, entry in json.loads((directory / "peers.json").read_text()).items():
        yield RootedDataset(name, load_dataset(directory, name), entry["root"], entry["errors"])


def remove_annotations(adata: AnnData, **matrices) -> AnnData:
    """Return an AnnData with only the cell and gene names of `adata`, and the given `X` or `layers`."""
    return AnnData(obs=adata.obs[[]], var=adata.var[[]], **matrices)


def evaluate_run(annotated: AnnData, adata: AnnData, arguments: argparse.Namespace, **options) -> float:
    """Infer the pseudotime of `adata`, and return its discordant pair fraction against the labels of `annotated`."""
    pseudodiff.tl.pseudotime(adata, model=arguments.model, **options)
    return compute_discordant_fraction(annotated, adata.obs["pseudotime_mean"].reindex(annotated.obs_names))


def evaluate_permutations(dataset: RootedDataset, arguments: argparse.Namespace) -> float:
    """Return the mean discordant pair fraction over random permutations of the unlabeled cells."""
    unlabeled = remove_annotations(dataset.adata, X=dataset.adata.X)
    errors = []
    for seed in range(N_PERMUTATIONS):
        permuted = unlabeled[np.random.default_rng(seed).permutation(unlabeled.n_obs)].copy()
        errors.append(evaluate_run(dataset.adata, permuted, arguments, root=dataset.root))
    return np.mean(errors)


def compare_with_baselines(directory: Path, arguments: argparse.Namespace) -> None:
    """Print each method's error per data set, and the ratio of pseudodiff's error to each baseline's.

    The ratio is a geometric mean over studies, so that a study with several files counts once.
    """
    datasets = list(iter_rooted_datasets(directory))
    baseline_names = list(datasets[0].baseline_errors)
    rows = []
    log_ratios_by_study = defaultdict(list)
    for dataset in datasets:
        error = evaluate_permutations(dataset, arguments)
        baseline_errors = np.array([dataset.baseline_errors[name] for name in baseline_names])
        rows.append([f"`{dataset.name}`", error, *baseline_errors])
        ratios = (error + ERROR_FLOOR) / (baseline_errors + ERROR_FLOOR)
        log_ratios_by_study[dataset.adata.uns["experiment"]].append(np.log(ratios))
    study_log_ratios = [np.mean(log_ratios, axis=0) for log_ratios in log_ratios_by_study.values()]
    rows.append(["Error ratio, pseudodiff / baseline", "", *np.exp(np.mean(study_log_ratios, axis=0))])
    print_table(["Data", "pseudodiff", *baseline_names], rows)


def benchmark_time_courses(arguments: argparse.Namespace) -> None:
    compare_with_baselines(arguments.data_directory / "expression", arguments)


def benchmark_droplets(arguments: argparse.Namespace) -> None:
    compare_with_baselines(arguments.data_directory / "droplets", arguments)


def benchmark_trajectory_support(arguments: argparse.Namespace) -> None:
    """Compare the trajectory support of time courses with that of steady-state tissue with an arbitrary root."""

    def infer_support(adata: AnnData, counts: csr_matrix, root: str) -> float:
        unlabeled = remove_annotations(adata, X=counts)
        pseudodiff.tl.pseudotime(unlabeled, root=root, model=arguments.model)
        return unlabeled.uns["pseudotime"]["trajectory_support"]

    time_courses = iter_rooted_datasets(arguments.data_directory / "expression")
    tissues = load_datasets(arguments.data_directory, ["null_blood", "null_cortex"]).values()
    support_by_kind = {
        "Time courses": [infer_support(dataset.adata, dataset.adata.X, dataset.root) for dataset in time_courses],
        "Steady-state tissue": [
            infer_support(adata, adata.layers["spliced"], root) for adata in tissues for root in adata.obs_names[:3]
        ],
    }
    rows = [
        [kind, len(support), np.less(support, 0.5).sum(), np.median(support)]
        for kind, support in support_by_kind.items()
    ]
    print_table(["Trajectory support", "Runs", "Under 0.5", "Median"], rows)


def normalize_total(counts: np.ndarray, target_sum: float) -> np.ndarray:
    return (counts * (target_sum / np.maximum(counts.sum(1, keepdims=True), 1e-9))).astype(np.float32)


def convert_to_tpm(counts: np.ndarray) -> np.ndarray:
    gene_lengths = np.random.default_rng(0).lognormal(0, 0.6, counts.shape[1])
    return normalize_total(counts / gene_lengths, 1e6)


UNIT_TRANSFORMS = {
    "Counts": lambda counts: counts,
    "TPM": convert_to_tpm,
    "Integer CPM": lambda counts: normalize_total(counts, 1e6).round(),
    "Two decimals": lambda counts: normalize_total(counts, np.median(counts.sum(1))).round(2),
    "float16": lambda counts: normalize_total(counts, 1e4).astype(np.float16),
    "Logs to two decimals": lambda counts: np.log1p(normalize_total(counts, 1e4)).round(2),
    "Logs of TPM to one decimal": lambda counts: np.log2(1 + convert_to_tpm(counts)).round(1),
}


def build_unit_variants(adata: AnnData) -> list[AnnData]:
    """Return one unlabeled copy of `adata` per entry of `UNIT_TRANSFORMS`, followed by one with only the moments."""
    counts = {name: csr_matrix(adata.layers[name]).toarray() for name in LAYERS}
    variants = [
        remove_annotations(adata, layers={name: transform(values) for name, values in counts.items()})
        for transform in UNIT_TRANSFORMS.values()
    ]
    preprocessed = adata.copy()
    preprocess_adata(preprocessed)
    moments = {name: preprocessed.layers[name] for name in ("Ms", "Mu")}
    return [*variants, remove_annotations(preprocessed, layers=moments)]


def benchmark_units(arguments: argparse.Namespace) -> None:
    """Evaluate each unit with both layers and with only the spliced layer. The root is the first stage."""
    columns = {}
    for name, adata in load_datasets(arguments.data_directory, UNIT_DATASETS).items():
        root = find_first_stage(adata)
        variants = build_unit_variants(adata)
        columns[f"`{name}`"] = [evaluate_run(adata, variant, arguments, root=root) for variant in variants]
        columns[f"`{name}`, one layer"] = [
            evaluate_run(adata, variant, arguments, root=root, layer="Ms" if "Ms" in variant.layers else "spliced")
            for variant in variants
        ]
    print_table(["Unit", *columns], zip([*UNIT_TRANSFORMS, "`Ms` and `Mu`"], *columns.values(), strict=True))


def benchmark_scanpy_preprocessing(arguments: argparse.Namespace) -> None:
    import scanpy as sc

    rows = []
    for name, annotated in load_datasets(arguments.data_directory, UNIT_DATASETS).items():
        root = find_first_stage(annotated)
        adata = remove_annotations(annotated, X=csr_matrix(annotated.layers["spliced"], dtype=np.float32))
        counts_error = evaluate_run(annotated, adata, arguments, root=root)
        sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        log_normalized_error = evaluate_run(annotated, adata, arguments, root=root)
        adata.raw = adata.copy()
        sc.pp.scale(adata, max_value=10)
        scaled_error = evaluate_run(annotated, adata, arguments, root=root)
        rows.append([f"`{name}`", counts_error, log_normalized_error, scaled_error])
    print_table(["Data", "Counts", "Log-normalized", "Scaled, with `raw`"], rows)


def benchmark_embeddings(arguments: argparse.Namespace) -> None:
    adata = load_dataset(arguments.data_directory, "pancreas")
    all_components = pseudodiff.pp.recipe(adata, copy=True).obsm["X_pca"]
    rows = []
    for n_components in (10, 30):
        components = all_components[:, :n_components]
        adata.obsm["whitened"] = components / components.std(0)
        error = evaluate_run(adata, adata, arguments, use_rep="whitened")
        rows.append([n_components, error, adata.uns["pseudotime"]["direction_confidence"]])
    print_table(["Whitened components", "Discordant pair fraction", "Direction confidence"], rows)


def benchmark_merged_samples(arguments: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)

    pancreas_wide = load_dataset(arguments.data_directory, "pancreas_wide")
    is_second_batch = rng.random(pancreas_wide.n_obs) < 0.5
    is_shared_gene = rng.random(pancreas_wide.n_vars) > 0.2
    batches = [pancreas_wide[~is_second_batch], pancreas_wide[is_second_batch, is_shared_gene]]
    missing_genes = anndata.concat(batches, join="outer", label="batch")

    pancreas = load_dataset(arguments.data_directory, "pancreas")
    is_second_batch = rng.random(pancreas.n_obs) < 0.25
    missing_layer = pancreas.copy()
    missing_layer.layers["unspliced"] = csr_matrix(pancreas.layers["unspliced"].multiply(~is_second_batch[:, None]))
    missing_layer.obs["batch"] = is_second_batch

    rows = []
    for label, annotated, adata in (
        ("Half of `pancreas_wide` lacks a fifth of the genes", pancreas_wide, missing_genes),
        ("A quarter of `pancreas` lacks unspliced counts", pancreas, missing_layer),
    ):
        errors = [evaluate_run(annotated, adata, arguments, batch_key=batch_key) for batch_key in (None, "batch")]
        rows.append([label, *errors])
    print_table(["Merged samples", "Without `batch_key`", "With `batch_key`"], rows)


BENCHMARKS = {
    "courses": benchmark_time_courses,
    "droplets": benchmark_droplets,
    "support": benchmark_trajectory_support,
    "units": benchmark_units,
    "scanpy": benchmark_scanpy_preprocessing,
    "embeddings": benchmark_embeddings,
    "merges": benchmark_merged_samples,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--model")
    run_benchmarks(BENCHMARKS, parser)


if __name__ == "__main__":
    main()
