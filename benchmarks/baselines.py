"""Compare pseudodiff with scVelo, veloVI, DPT and Palantir. Requires the `benchmarks` extra.

python benchmarks/baselines.py DATA --cache CACHE

Every method gets the same permuted cells without labels; DPT and Palantir also get the true root. The baselines take
about an hour on one core, so their results are cached. Those of pseudodiff are never cached.
"""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import baseline_methods
import boundaries
import numpy as np
from anndata import AnnData
from common import (
    ERROR_FLOOR,
    compute_discordant_fraction,
    create_parser,
    describe_environment,
    find_first_stage,
    infer_pseudotime,
    load_datasets,
    preprocess_adata,
    print_table,
    shuffle_counts,
)

import pseudodiff

# The smallest is first, as a warm-up for imports and compilation. Next is `RUNTIME_DATASET`, then the rest by size.
DATASETS = ("dentate", "pancreas", "sergio_DS4", "sergio_DS6", "gorin_aba", "dyngen", "marrow")
BOUNDARY_DATASETS = ("pancreas", "dentate")
RUNTIME_DATASET = "pancreas"

logger = logging.getLogger("baselines")

# The keys are those of the cache files: "time" [cells], "seconds", and optionally "velocity" [cells, genes] and
# "boundaries". A result is empty if the method failed or was not run.
Result = dict[str, np.ndarray]
ResultTable = dict[str, dict[str, Result]]  # by method label, then by data set


class Method(NamedTuple):
    label: str
    run: Callable[[AnnData], np.ndarray]
    requires_root: bool = False
    velocity_layer: str | None = None


PSEUDODIFF = Method("pseudodiff", infer_pseudotime, velocity_layer="pseudotime_velocity")
PSEUDODIFF_RAW = Method("pseudodiff, raw counts", infer_pseudotime)
BASELINES = {  # in order of run time
    "dpt": Method("DPT, given the root", baseline_methods.run_dpt, requires_root=True),
    "palantir": Method("Palantir, given the root", baseline_methods.run_palantir, requires_root=True),
    "scvelo_velocity_pseudotime": Method("scVelo velocity pseudotime", baseline_methods.run_scvelo_velocity_pseudotime),
    "scvelo_latent_time": Method(
        "scVelo latent time", baseline_methods.run_scvelo_latent_time, velocity_layer="velocity"
    ),
    "velovi": Method("veloVI", baseline_methods.run_velovi, velocity_layer="velocity"),
}


class Dataset:
    """The unlabeled input of the methods, and its annotations in the same cell order."""

    def __init__(self, name: str, adata: AnnData) -> None:
        self.name = name
        self.raw_counts, inverse_permutation = shuffle_counts(adata)
        self.annotated = adata[inverse_permutation.argsort()].copy()

    @cached_property
    def preprocessed(self) -> AnnData:
        adata = self.raw_counts.copy()
        preprocess_adata(adata)
        return adata

    def find_root_index(self) -> int:
        """Return the index of the cell nearest to the centroid of the true first stage, in PCA space."""
        cell_indices = np.flatnonzero(find_first_stage(self.annotated))
        coordinates = self.preprocessed.obsm["X_pca"][cell_indices]
        distances = np.linalg.norm(coordinates - coordinates.mean(0), axis=1)
        return int(cell_indices[distances.argmin()])

    def score_pseudotime(self, result: Result) -> float:
        """Return the discordant pair fraction, or NaN for an empty result."""
        return compute_discordant_fraction(self.annotated, result["time"]) if result else np.nan

    def score_velocity(self, velocity: np.ndarray) -> float:
        """Return the mean cross-boundary direction correctness of `velocity` [cells, genes]."""
        adata = self.preprocessed.copy()
        adata.obs["clusters"] = self.annotated.obs["clusters"].to_numpy()
        adata.uns["edges"] = self.annotated.uns["edges"]
        adata.layers["scored"] = velocity
        edge_scores = boundaries.compute_boundary_correctness(adata, "scored")
        return float(np.mean(list(edge_scores.values())))


def run_method(method: Method, dataset: Dataset, *, raw: bool = False) -> Result:
    adata = (dataset.raw_counts if raw else dataset.preprocessed).copy()
    if method.requires_root:
        adata.uns["iroot"] = dataset.find_root_index()
    start_time = time.process_time()
    pseudotime = method.run(adata)
    result = {"time": pseudotime, "seconds": time.process_time() - start_time}
    if method.velocity_layer and dataset.name in BOUNDARY_DATASETS:
        if method is PSEUDODIFF:
            pseudodiff.tl.velocity(adata)
        velocity = np.asarray(adata.layers[method.velocity_layer], np.float32)
        result |= {"velocity": velocity, "boundaries": dataset.score_velocity(velocity)}
    return result


def get_baseline_result(name: str, dataset: Dataset, cache_directory: Path, *, run_if_missing: bool) -> Result:
    """Return the cached result of the baseline `name`, or run the baseline and cache its result."""
    path = cache_directory / f"{name}-{dataset.name}.npz"
    if path.exists():
        result = dict(np.load(path))
        is_score_stale = path.stat().st_mtime < Path(boundaries.__file__).stat().st_mtime
        if "velocity" in result and is_score_stale:  # all methods must be scored by the same code
            result["boundaries"] = dataset.score_velocity(result["velocity"])
        return result
    if not run_if_missing:
        return {}
    try:
        result = run_method(BASELINES[name], dataset)
    except Exception:
        logger.exception("%s failed on %s", name, dataset.name)
        return {}
    temporary_path = path.with_suffix(".partial.npz")
    np.savez_compressed(temporary_path, **result)
    temporary_path.replace(path)
    error = dataset.score_pseudotime(result)
    print(f"{name} on {dataset.name}: discordant pair fraction {error:.3f} in {result['seconds']:.1f} s")
    return result


def print_errors(datasets: dict[str, Dataset], results: ResultTable, errors: dict[str, np.ndarray]) -> None:
    rows = list(zip(datasets, *errors.values(), strict=True))
    if RUNTIME_DATASET in datasets:
        runtime_results = [by_dataset[RUNTIME_DATASET] for by_dataset in results.values()]
        durations = [f"{result['seconds']:.1f}" if result else None for result in runtime_results]
        rows.append((f"CPU seconds on {RUNTIME_DATASET}", *durations))
    print_table(["Discordant pair fraction", *results], rows)


def print_error_ratios(errors: dict[str, np.ndarray]) -> None:
    """`errors` holds the discordant pair fractions [datasets] by method label."""
    labels = (PSEUDODIFF.label, PSEUDODIFF_RAW.label)
    rows = []
    for baseline in BASELINES.values():
        baseline_errors = errors[baseline.label]
        has_result = np.isfinite(baseline_errors)
        row = [baseline.label, has_result.sum()]
        for label in labels:
            ratios = ((errors[label] + ERROR_FLOOR) / (baseline_errors + ERROR_FLOOR))[has_result]
            row += [np.exp(np.log(ratios).mean()), ratios.max()] if has_result.any() else [None, None]
        rows.append(row)
    columns = [f"{label}: {statistic}" for label in labels for statistic in ("geometric mean", "maximum")]
    header = [f"Error ratio, pseudodiff / baseline, each plus {ERROR_FLOOR}", "Data sets", *columns]
    print_table(header, rows, float_format=".2f")


def print_boundary_scores(datasets: dict[str, Dataset], results: ResultTable) -> None:
    labels = [method.label for method in (PSEUDODIFF, *BASELINES.values()) if method.velocity_layer]
    rows = [
        [name, *(float(results[label][name].get("boundaries", np.nan)) for label in labels)]
        for name in BOUNDARY_DATASETS
        if name in datasets
    ]
    print_table(["Cross-boundary direction correctness", *labels], rows)


def print_results(datasets: dict[str, Dataset], results: ResultTable) -> None:
    errors = {
        label: np.array([dataset.score_pseudotime(by_dataset[name]) for name, dataset in datasets.items()])
        for label, by_dataset in results.items()
    }
    print_errors(datasets, results, errors)
    print_error_ratios(errors)
    print_boundary_scores(datasets, results)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="directory for the baselines' results")
    parser.add_argument("--datasets", nargs="+", default=DATASETS, metavar="NAME")
    parser.add_argument(
        "--run", nargs="*", default=list(BASELINES), choices=BASELINES, help="baselines to run if they are not cached"
    )
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    adatas = load_datasets(arguments.data_directory, arguments.datasets)
    datasets = {name: Dataset(name, adata) for name, adata in adatas.items()}
    baseline_results: ResultTable = {}
    pseudodiff_results: ResultTable = {}
    with redirect_stdout(sys.stderr):  # keeps the baselines' logs out of the tables
        for baseline, method in BASELINES.items():
            baseline_results[method.label] = {
                name: get_baseline_result(baseline, dataset, arguments.cache, run_if_missing=baseline in arguments.run)
                for name, dataset in datasets.items()
            }
        for method, raw in ((PSEUDODIFF, False), (PSEUDODIFF_RAW, True)):
            pseudodiff_results[method.label] = {
                name: run_method(method, dataset, raw=raw) for name, dataset in datasets.items()
            }
    print_results(datasets, pseudodiff_results | baseline_results)
    print(describe_environment("scvelo", "scanpy"))


if __name__ == "__main__":
    main()
