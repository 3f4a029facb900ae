"""Run time and memory by data size. Inputs are simulated: 2,000 genes, with 10% nonzero counts in each layer.

functions  every public function and the command line, at each of --sizes
cells      tl.pseudotime in memory and the command line from Zarr, up to --largest cells; saves --figure
tables     the command line with fates, driver genes and gene ranking, at --largest cells
genes      --genes unfiltered genes
rare       a lineage with 0.5% of the cells
"""

import argparse
import math
from functools import cache
from pathlib import Path

import numpy as np
from anndata import AnnData, read_zarr
from common import compute_discordant_fraction, describe_environment, print_table
from large_inputs import ensure_annotations_file, ensure_branch_file, ensure_counts_file, ensure_unfiltered_file
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from measurement import format_duration, measure_command, measure_seconds
from public_calls import CALLS, N_WARM_UP_CELLS, PSEUDOTIME_CALL, measure_calls

import pseudodiff

RARE_FRACTION = 0.005
COMMON_FRACTION = 0.3
N_RARE_SEEDS = 10
COMMAND_LABEL = "pseudodiff run, from Zarr to CSV"

measure_command_once = cache(measure_command)  # `functions` and `cells` report the same measurement


def prepare_annotations(cache_directory: Path, cell_counts: list[int]) -> None:
    for n_cells in (N_WARM_UP_CELLS, *cell_counts):
        ensure_annotations_file(cache_directory, n_cells)


def score_stored_run(adata: AnnData) -> float:
    return compute_discordant_fraction(adata, adata.obs["pseudotime_mean"].to_numpy())


def benchmark_functions(arguments: argparse.Namespace) -> None:
    paths = [ensure_counts_file(arguments.cache, n_cells) for n_cells in arguments.sizes]
    prepare_annotations(arguments.cache, arguments.sizes)
    if arguments.prepare:
        return
    durations = measure_calls(arguments.calls, arguments.cache, arguments.sizes, arguments.timeout)
    seconds_by_call = {name: [durations[name, n_cells] for n_cells in arguments.sizes] for name in arguments.calls}
    seconds_by_call[COMMAND_LABEL] = [measure_command_once(path).seconds for path in paths]
    rows = [
        [name, *(None if math.isnan(seconds) else format_duration(seconds, arguments.timeout) for seconds in row)]
        for name, row in seconds_by_call.items()
    ]
    print_table(["Seconds", *(f"{n_cells:,} cells" for n_cells in arguments.sizes)], rows)


def benchmark_cell_counts(arguments: argparse.Namespace) -> None:
    in_memory_counts = sorted({*arguments.sizes, arguments.medium})
    cell_counts = sorted({*in_memory_counts, arguments.largest})
    paths = [ensure_counts_file(arguments.cache, n_cells) for n_cells in cell_counts]
    prepare_annotations(arguments.cache, in_memory_counts)
    if arguments.prepare:
        return
    durations = measure_calls([PSEUDOTIME_CALL], arguments.cache, in_memory_counts, arguments.timeout)
    in_memory_seconds = np.array([durations.get((PSEUDOTIME_CALL, n_cells), np.nan) for n_cells in cell_counts])
    command_seconds, peak_gigabytes = np.array([measure_command_once(path) for path in paths]).T
    labels = [f"{n_cells:,}" for n_cells in cell_counts]
    header = ["Cells", f"{PSEUDOTIME_CALL}, in memory: seconds", f"{COMMAND_LABEL}: seconds", "Peak memory (GB)"]
    print_table(
        header, zip(labels, in_memory_seconds, command_seconds, peak_gigabytes, strict=True), float_format=".2f"
    )
    plot_scaling(cell_counts, in_memory_seconds, command_seconds, peak_gigabytes, arguments.figure)


def benchmark_tables(arguments: argparse.Namespace) -> None:
    path = ensure_counts_file(arguments.cache, arguments.largest)
    if arguments.prepare:
        return
    row = [f"{arguments.largest:,}", *measure_command(path, output_option="--tables")]
    print_table(["Cells", "pseudodiff run --tables: seconds", "Peak memory (GB)"], [row], float_format=".2f")


def benchmark_gene_counts(arguments: argparse.Namespace) -> None:
    n_cells = arguments.medium // 5
    paths = [
        ensure_counts_file(arguments.cache, n_cells),
        ensure_unfiltered_file(arguments.cache, n_cells, arguments.genes),
    ]
    if arguments.prepare:
        return
    pseudodiff.tl.pseudotime(read_zarr(ensure_counts_file(arguments.cache, N_WARM_UP_CELLS)))
    rows = []
    for adata in map(read_zarr, paths):
        seconds = measure_seconds(pseudodiff.tl.pseudotime, adata)
        rows.append([f"{adata.n_vars:,}", f"{seconds:.2f}", score_stored_run(adata)])
    print_table([f"Genes, at {n_cells:,} cells", "Seconds", "Discordant pair fraction"], rows)


def benchmark_rare_lineage(arguments: argparse.Namespace) -> None:
    """Evaluate each lineage at a low and a high frequency, to isolate the error that is due to its rarity."""
    designs = ((arguments.medium, RARE_FRACTION), (arguments.medium // 20, COMMON_FRACTION))
    inputs = [
        (seed, ensure_branch_file(arguments.cache, n_cells, fraction, seed))
        for seed in range(N_RARE_SEEDS)
        for n_cells, fraction in designs
    ]
    if arguments.prepare:
        return
    rows = []
    for seed, path in inputs:
        adata = read_zarr(path)
        pseudodiff.tl.pseudotime(adata)
        is_branch = (adata.obs["lineage"] == "1").to_numpy()
        errors = [score_stored_run(adata[is_branch]), score_stored_run(adata[~is_branch])]

        pseudodiff.tl.lineages(adata)
        n_lineages = pseudodiff.get.fates(adata).shape[1]

        pseudotime_bin = (4 * adata.obs["true_time"].clip(upper=0.99)).astype(int)
        adata.obs["group"] = np.where(is_branch, "branch", pseudotime_bin.astype(str))
        pseudodiff.tl.lineages(adata, "group")
        is_terminal = "branch" in pseudodiff.get.fates(adata)
        rows.append([seed, f"{adata.n_obs:,}", f"{is_branch.mean():.1%}", *errors, n_lineages, is_terminal])
    header = [
        "Simulation",
        "Cells",
        "In the lineage",
        "Discordant pair fraction in it",
        "In the other lineage",
        "Lineages found without groups",
        "Its group is a terminal state",
    ]
    print_table(header, rows)


def plot_scaling(
    cell_counts: list[int],
    in_memory_seconds: np.ndarray,
    command_seconds: np.ndarray,
    peak_gigabytes: np.ndarray,
    path: Path,
) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    runtime_ax, memory_ax = figure.subplots(1, 2, sharex=True)
    runtime_ax.loglog(cell_counts, command_seconds, "o-", color="C0", label=COMMAND_LABEL)
    runtime_ax.loglog(cell_counts, in_memory_seconds, "s-", color="C1", label=f"{PSEUDOTIME_CALL}, in memory")
    runtime_ax.set(ylabel="Seconds")
    runtime_ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    runtime_ax.yaxis.set_major_formatter("{x:g}")
    memory_ax.semilogx(cell_counts, peak_gigabytes, "o-", color="C0")
    memory_ax.set(ylabel="Peak memory (GB)", ylim=(0, 1.1 * peak_gigabytes.max()))
    for ax in figure.axes:
        ax.set_xlabel("Cells (2,000 genes)")
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.minorticks_off()
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


BENCHMARKS = {
    "cells": benchmark_cell_counts,
    "tables": benchmark_tables,
    "genes": benchmark_gene_counts,
    "rare": benchmark_rare_lineage,
    "functions": benchmark_functions,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cache", type=Path, required=True, help="directory for the generated inputs")
    parser.add_argument("--parts", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--sizes", type=int, nargs="+", default=[300, 30_000, 300_000], metavar="CELLS")
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS), metavar="NAME", help="for functions")
    parser.add_argument("--medium", type=int, default=100_000, metavar="CELLS", help="for cells, genes and rare")
    parser.add_argument("--largest", type=int, default=1_000_000, metavar="CELLS")
    parser.add_argument("--genes", type=int, default=30_000)
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="per function call")
    parser.add_argument("--figure", type=Path, default=Path("scaling.png"))
    parser.add_argument("--prepare", action="store_true", help="only generate the inputs")
    arguments = parser.parse_args()
    for name in arguments.parts:
        BENCHMARKS[name](arguments)
    if not arguments.prepare:
        print(describe_environment("anndata", "zarr", "dask"))


if __name__ == "__main__":
    main()
