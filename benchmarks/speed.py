"""Run time of pseudodiff and the fastest baselines for each job, and startup time. Requires the `benchmarks` extra.

splicing    from preprocessed cells; the larger input is the pancreas with resampled cells and molecules
expression  from counts and a root cell; the larger input is simulated

All methods are measured after a warm-up call, and may use every core.
"""

import math
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from statistics import median

import baseline_methods
from anndata import AnnData, read_h5ad
from common import create_parser, describe_environment, find_first_stage, preprocess_adata, print_table
from joblib import cpu_count
from large_inputs import DENSITY, ensure_cached, resample_cells, simulate_population
from measurement import Worker, format_duration, measure_command, measure_seconds

import pseudodiff

PSEUDODIFF_LABEL = "pseudodiff"
METHODS_BY_JOB = {
    "splicing": {
        PSEUDODIFF_LABEL: pseudodiff.tl.pseudotime,
        "scVelo velocity pseudotime": partial(baseline_methods.run_scvelo_velocity_pseudotime, n_jobs=cpu_count()),
        "scvelo-rs latent time": partial(baseline_methods.run_scvelo_latent_time, n_jobs=cpu_count(), use_rust=True),
    },
    "expression": {
        PSEUDODIFF_LABEL: lambda adata: pseudodiff.tl.pseudotime(adata, root=adata.obs_names[adata.uns["iroot"]]),
        "scanpy preprocessing and DPT": baseline_methods.run_dpt_from_counts,
        "Palantir": baseline_methods.run_palantir_from_counts,
    },
}
N_REPEATS = 3
MAX_REPEATED_SECONDS = 10  # slower calls are measured once
N_WARM_UP_GENES = 100
IMPORT_SCRIPT = "import time; start = time.perf_counter(); import pseudodiff; print(time.perf_counter() - start)"

read_h5ad_once = cache(read_h5ad)


def ensure_preprocessed_file(source_path: Path, cache_directory: Path, n_cells: int | None) -> Path:
    """Return the input of the splicing job: the source, resampled to `n_cells` unless that is None."""

    def build_adata() -> AnnData:
        adata = read_h5ad(source_path)
        if n_cells:
            adata = resample_cells(adata, n_cells)
        preprocess_adata(adata)
        return adata

    return ensure_cached(cache_directory / f"{source_path.stem}_{n_cells or 'all'}_preprocessed.h5ad", build_adata)


def ensure_rooted_file(source_path: Path, cache_directory: Path, n_cells: int | None) -> Path:
    """Return the input of the expression job: `n_cells` simulated cells, or the source if that is None."""

    def build_adata() -> AnnData:
        adata = resample_cells(simulate_population(0), n_cells, density=DENSITY) if n_cells else read_h5ad(source_path)
        root_index = int(find_first_stage(adata).argmax())
        return AnnData(adata.layers["spliced"].astype("float32"), var=adata.var[[]], uns={"iroot": root_index})

    return ensure_cached(cache_directory / f"{source_path.stem}_{n_cells or 'all'}_rooted.h5ad", build_adata)


def prepare_method(job: str, method: str, warm_up_path: Path, path: Path) -> None:
    """Run the method on a few genes to trigger imports and compilation, and load `path`."""
    METHODS_BY_JOB[job][method](read_h5ad_once(warm_up_path)[:, :N_WARM_UP_GENES].copy())
    read_h5ad_once(path)


def measure_method(job: str, method: str, path: Path) -> float:
    return measure_seconds(METHODS_BY_JOB[job][method], read_h5ad_once(path).copy())


def compare_methods(job: str, paths: dict[str, Path], warm_up_path: Path, timeout: float) -> None:
    durations = {}
    for method in METHODS_BY_JOB[job]:
        with Worker() as worker:
            for name, path in paths.items():
                worker.call(prepare_method, job, method, warm_up_path, path)
                repeats = [worker.call(measure_method, job, method, path, timeout=timeout)]
                if repeats[0] < MAX_REPEATED_SECONDS:
                    repeats += [worker.call(measure_method, job, method, path) for _ in range(N_REPEATS - 1)]
                durations[name, method] = median(repeats)
                print(f"{method} on {name}: {format_duration(durations[name, method], timeout)} s", file=sys.stderr)

    rows = []
    for name in paths:
        for method in METHODS_BY_JOB[job]:
            seconds = durations[name, method]
            ratio = min(seconds, timeout) / durations[name, PSEUDODIFF_LABEL]
            prefix = "more than " if math.isinf(seconds) else ""
            rows.append([name, method, format_duration(seconds, timeout), f"{prefix}{ratio:.1f}"])
    print_table(["Data", "Method", "Seconds", "Relative to pseudodiff"], rows)


def benchmark_startup(source_path: Path) -> None:
    measurements = {
        "`import pseudodiff`": lambda: float(subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT])),
        f"`pseudodiff run {source_path.name} -o out.h5ad`": lambda: (
            measure_command(source_path, output_option="-o").seconds
        ),
        "The same with `--groupby clusters --report`": lambda: (
            measure_command(source_path, "--groupby=clusters", output_option="--report").seconds
        ),
    }
    rows = [[label, median(measure() for _ in range(N_REPEATS))] for label, measure in measurements.items()]
    print_table(["In a new process", "Seconds"], rows)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="directory for the generated inputs")
    parser.add_argument("--jobs", nargs="+", choices=METHODS_BY_JOB, default=list(METHODS_BY_JOB))
    parser.add_argument("--dataset", default="pancreas", metavar="NAME")
    parser.add_argument("--cells", type=int, nargs="*", default=[30_000], help="sizes in addition to the data set's")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="per method call")
    parser.add_argument("--prepare", action="store_true", help="only generate the inputs")
    arguments = parser.parse_args()

    source_path = arguments.data_directory / f"{arguments.dataset}.h5ad"
    cell_counts = {arguments.dataset: None} | {f"{n_cells:,} cells": n_cells for n_cells in arguments.cells}
    for job in arguments.jobs:
        ensure_file = ensure_preprocessed_file if job == "splicing" else ensure_rooted_file
        paths = {name: ensure_file(source_path, arguments.cache, n_cells) for name, n_cells in cell_counts.items()}
        if not arguments.prepare:
            compare_methods(job, paths, paths[arguments.dataset], arguments.timeout)
    if not arguments.prepare:
        benchmark_startup(source_path)
        environment = describe_environment("scvelo", "scvelo-rs", "scanpy", "palantir")
        print(f"Run times under {MAX_REPEATED_SECONDS} s are medians of {N_REPEATS}. {environment}")


if __name__ == "__main__":
    main()
