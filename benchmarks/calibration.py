"""Calibration of credible intervals, direction confidence and trajectory support on held-out simulations.

python benchmarks/calibration.py coverage expression ablation cells boost boost_scvelo [--figure FILE]
"""

import argparse
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from baseline_methods import run_scvelo_latent_time
from common import compute_crps, get_retained_samples, print_frame, run_benchmarks
from scipy.stats import spearmanr

import pseudodiff
from pseudodiff import Prior
from pseudodiff._models.joint.root import ROOT_PSEUDOTIME_THRESHOLD
from pseudodiff._models.nn.diffusion import Diffusion
from pseudodiff.datasets._simulated import convert_to_anndata
from pseudodiff.simulation import simulate

FIRST_SEED = 1_000_000
MAX_SCORED_CELLS = 2000  # simulated cells are in random order, so the first ones are a uniform sample
NOMINAL_LEVELS = np.arange(1, 10) / 10
CONFIDENCE_BIN_EDGES = [0, 0.6, 0.9, 0.99, 1.01]
SUPPORT_BIN_EDGES = [0, 0.1, 0.5, 0.9, 1.01]
# The earliest cells by true pseudotime represent the true root.
ROOT_CELL_FRACTION = 0.01
MIN_ROOT_CELLS = 3
LATE_INDUCTION_PRIOR = Prior.clean(late_boost=1.0, boost_share=(0.2, 0.2))


def evaluate_run(adata: AnnData, **options) -> dict:
    """Infer the pseudotime of simulated cells, and return its metrics. Coverage is keyed by the nominal level."""
    pseudodiff.tl.pseudotime(adata, **options)
    adata = adata[:MAX_SCORED_CELLS]
    summary = adata.uns["pseudotime"]
    true_pseudotime = adata.obs["true_time"].to_numpy()
    mean = adata.obs["pseudotime_mean"].to_numpy()
    variance = adata.obs["pseudotime_var"]
    samples = get_retained_samples(adata)

    # With Weibull's plotting positions, an interval from few samples covers a new draw at its nominal rate.
    low = np.quantile(samples, (1 - NOMINAL_LEVELS) / 2, axis=1, method="weibull")
    high = np.quantile(samples, (1 + NOMINAL_LEVELS) / 2, axis=1, method="weibull")
    coverage = ((low <= true_pseudotime) & (true_pseudotime <= high)).mean(1)

    absolute_error = np.abs(mean - true_pseudotime)
    correlation = spearmanr(mean, true_pseudotime)[0]
    n_root_cells = max(MIN_ROOT_CELLS, round(ROOT_CELL_FRACTION * adata.n_obs))
    root_indices = true_pseudotime.argsort()[:n_root_cells]
    return {
        **dict(zip(NOMINAL_LEVELS, coverage, strict=True)),
        "direction_confidence": summary["direction_confidence"],
        "trajectory_support": summary["trajectory_support"],
        "is_root_correct": np.median(mean[root_indices]) - mean.min() < ROOT_PSEUDOTIME_THRESHOLD * np.ptp(mean),
        "is_forward": correlation > 0,
        "crps": compute_crps(samples, true_pseudotime),
        "spearman": correlation,
        "absolute_error": absolute_error.mean(),
        "posterior_sd": np.sqrt(variance).mean(),
        "variance_error_correlation": spearmanr(variance, absolute_error)[0],
        "has_trajectory": (adata.obs["lineage"] != "island").any(),
    }


def evaluate_simulations(prior: Prior, n_simulations: int, **options) -> pd.DataFrame:
    """Return the metrics of `n_simulations` simulations of 100 to 2,000 cells and 50 to 400 genes."""
    rng = np.random.default_rng(FIRST_SEED)
    shapes = np.exp(rng.uniform(np.log([100, 50]), np.log([2000, 400]), (2 * n_simulations, 2)))
    datasets = (
        pseudodiff.datasets.simulated(int(n_obs), int(n_vars), rng=FIRST_SEED + index, prior=prior)
        for index, (n_obs, n_vars) in enumerate(shapes)
    )
    with_unspliced = (adata for adata in datasets if adata.layers["unspliced"].nnz)  # the others require a root
    return pd.DataFrame([evaluate_run(adata, **options) for adata in islice(with_unspliced, n_simulations)])


def evaluate_rooted_simulations(n_simulations: int, **options) -> pd.DataFrame:
    """Return the metrics of simulations without unspliced counts, each given its simulated root annotation.

    Three in four are drawn from `Prior.time_courses`.
    """
    rng = np.random.default_rng(FIRST_SEED)
    rows = []
    for index in range(n_simulations):
        is_time_course = index % 4 > 0
        prior = Prior.time_courses() if is_time_course else Prior()
        max_shape = [700, 2500] if is_time_course else [2000, 400]
        n_cells, n_genes = np.exp(rng.uniform(np.log([60, 50]), np.log(max_shape))).astype(int).tolist()
        generator = torch.Generator().manual_seed(FIRST_SEED + index)
        simulation = simulate(prior, n_sets=1, n_cells=n_cells, n_genes=n_genes, generator=generator, unspliced=False)
        try:
            rows.append(evaluate_run(convert_to_anndata(simulation), root=simulation.root[0].numpy(), **options))
        except pseudodiff.InputError as error:
            print(f"Skipped simulation {index}: {error}")
    return pd.DataFrame(rows)


def print_summary(metrics: pd.DataFrame) -> None:
    trajectories = metrics[metrics["has_trajectory"]]
    print(f"{len(metrics)} simulations, of which {len(trajectories)} have a trajectory. Means:")
    columns = [0.5, 0.9, "absolute_error", "variance_error_correlation"]
    print_frame(pd.DataFrame({"all": metrics[columns].mean(), "trajectories": trajectories[columns].mean()}))
    print(f"Fraction of simulations whose 90% intervals cover under 70%: {(metrics[0.9] < 0.7).mean():.3f}")
    correlation = spearmanr(metrics["posterior_sd"], metrics["absolute_error"])[0]
    print(f"Spearman correlation of posterior SD and error between simulations: {correlation:.3f}")


def compute_calibration_curve(
    metrics: pd.DataFrame, probability_column: str, outcome_column: str, bin_edges: list[float]
) -> pd.DataFrame:
    """Return the mean predicted probability and the observed frequency in each bin of the probability."""
    bins = metrics.groupby(pd.cut(metrics[probability_column], bin_edges, right=False), observed=True)
    curve = bins.agg(
        predicted=(probability_column, "mean"), observed=(outcome_column, "mean"), simulations=(outcome_column, "size")
    )
    curve["two standard errors"] = 2 * np.sqrt(curve["predicted"] * (1 - curve["predicted"]) / curve["simulations"])
    return curve


def compute_direction_calibration(metrics: pd.DataFrame) -> pd.DataFrame:
    trajectories = metrics[metrics["has_trajectory"]]
    return compute_calibration_curve(trajectories, "direction_confidence", "is_root_correct", CONFIDENCE_BIN_EDGES)


def plot_calibration(
    metrics: pd.DataFrame, direction_curve: pd.DataFrame, support_curve: pd.DataFrame, path: Path
) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.3), layout="constrained")
    coverage = metrics[NOMINAL_LEVELS]
    axes[0].errorbar(NOMINAL_LEVELS, coverage.mean(), 2 * coverage.sem(), fmt="o", markersize=4)
    axes[0].set(title="Credible intervals", xlabel="Nominal coverage", ylabel="Fraction of cells covered")
    for ax, curve, title, outcome in (
        (axes[1], direction_curve, "Direction confidence", "the correct root"),
        (axes[2], support_curve, "Trajectory support", "a trajectory"),
    ):
        ax.errorbar(curve["predicted"], curve["observed"], curve["two standard errors"], fmt="o", markersize=4)
        ax.set(title=title, xlabel="Predicted probability", ylabel=f"Fraction with {outcome}")
    for ax in axes:
        ax.plot([0, 1], [0, 1], color="0.7", zorder=0)
    figure.savefig(path, dpi=100)


def benchmark_coverage(arguments: argparse.Namespace) -> None:
    metrics = evaluate_simulations(Prior(), arguments.simulations, model=arguments.model)
    print_summary(metrics)
    direction_curve = compute_direction_calibration(metrics)
    support_curve = compute_calibration_curve(metrics, "trajectory_support", "has_trajectory", SUPPORT_BIN_EDGES)
    print_frame(direction_curve)
    print_frame(support_curve)
    if arguments.figure:
        plot_calibration(metrics, direction_curve, support_curve, arguments.figure)


def benchmark_expression_only(arguments: argparse.Namespace) -> None:
    metrics = evaluate_rooted_simulations(arguments.simulations * 3 // 5, model=arguments.model)
    print_summary(metrics)
    print_frame(compute_direction_calibration(metrics))


def benchmark_diffusion_ablation(arguments: argparse.Namespace) -> None:
    """Compare the diffusion sampler with samples of its Gaussian base distribution."""
    prior = Prior(no_trajectory=0)
    n_simulations = arguments.simulations // 5
    diffusion_crps = evaluate_simulations(prior, n_simulations, model=arguments.model)["crps"].mean()
    with patch.object(Diffusion, "sample", lambda self, denoiser, noise: noise[0]):
        gaussian_crps = evaluate_simulations(prior, n_simulations, model=arguments.model)["crps"].mean()
    print(f"CRPS over {n_simulations} simulations: {diffusion_crps:.4f}; Gaussian head only: {gaussian_crps:.4f}")


def benchmark_cell_counts(arguments: argparse.Namespace) -> None:
    """Evaluate nested subsets of the cells of each simulation."""
    prior = Prior(no_trajectory=0.0, no_lag=0.0)
    rows = []
    for seed in range(FIRST_SEED, FIRST_SEED + arguments.simulations // 12):
        adata = pseudodiff.datasets.simulated(100_000, 100, rng=seed, prior=prior)
        for n_cells in (100, 1000, 10_000, 100_000):
            rows.append({"cells": n_cells} | evaluate_run(adata[:n_cells].copy(), model=arguments.model))
    by_cell_count = pd.DataFrame(rows).groupby("cells")[[0.5, 0.9, "posterior_sd", "absolute_error", "is_forward"]]
    print_frame(by_cell_count.mean().join(by_cell_count.sem().add_suffix(" s.e.")).round(3))


def benchmark_late_induction(arguments: argparse.Namespace) -> None:
    metrics = evaluate_simulations(LATE_INDUCTION_PRIOR, arguments.simulations // 5, model=arguments.model)
    n_forward = metrics["is_forward"].sum()
    print(f"Late induction in a fifth of the genes: {n_forward} of {len(metrics)} runs have the correct direction")


def benchmark_late_induction_with_scvelo(arguments: argparse.Namespace) -> None:
    for seed in range(FIRST_SEED, FIRST_SEED + 10):
        adata = pseudodiff.datasets.simulated(500, 80, rng=seed, prior=LATE_INDUCTION_PRIOR)
        correlation = evaluate_run(adata, model=arguments.model)["spearman"]
        pseudodiff.pp.recipe(adata)
        scvelo_correlation = spearmanr(run_scvelo_latent_time(adata), adata.obs["true_time"])[0]
        print(f"Spearman with true time: pseudodiff {correlation:.2f}, scVelo latent time {scvelo_correlation:.2f}")


BENCHMARKS = {
    "coverage": benchmark_coverage,
    "expression": benchmark_expression_only,
    "ablation": benchmark_diffusion_ablation,
    "cells": benchmark_cell_counts,
    "boost": benchmark_late_induction,
    "boost_scvelo": benchmark_late_induction_with_scvelo,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=500)
    parser.add_argument("--figure", type=Path)
    parser.add_argument("--model")
    run_benchmarks(BENCHMARKS, parser)


if __name__ == "__main__":
    main()
