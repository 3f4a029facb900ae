"""`pseudodiff demo`."""

from argparse import Namespace
from functools import partial
from time import perf_counter

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from scipy.stats import spearmanr

from pseudodiff._files import check_output_path, write_outputs
from pseudodiff._results.pseudotime import read_result
from pseudodiff.cli.figure import write_figure
from pseudodiff.cli.outputs import FIGURE_SUFFIXES
from pseudodiff.cli.tables import INTERVAL_QUANTILES
from pseudodiff.datasets import simulated
from pseudodiff.tl import pseudotime

RESULT_KEY = "pseudotime"


def main(arguments: Namespace) -> None:
    """Infer the pseudotime of simulated cells, print its accuracy and write a figure."""
    check_output_path(arguments.figure, FIGURE_SUFFIXES, force=arguments.force)
    adata = simulated(rng=arguments.seed)
    start_time = perf_counter()
    pseudotime(adata, device=arguments.device, key_added=RESULT_KEY, rng=arguments.seed)
    elapsed_seconds = perf_counter() - start_time

    result = read_result(adata, RESULT_KEY)
    correlation = spearmanr(result.mean, adata.obs["true_time"]).statistic
    print(
        f"Inferred the pseudotime of {adata.n_obs:,} simulated cells x {adata.n_vars:,} genes in "
        f"{elapsed_seconds:.1f} s, with no root or labels."
    )
    print(f"Spearman correlation with the true pseudotime: {correlation:.3f}")
    print(f"Direction confidence: {result.direction_confidence:.2f}")
    print(f"Trajectory support: {result.trajectory_support:.2f}")
    figure_writer = partial(write_figure, adata, key=RESULT_KEY, overview=_plot_against_ground_truth)
    write_outputs({arguments.figure: figure_writer}, force=arguments.force)
    print(f"Wrote {arguments.figure}.")


def _plot_against_ground_truth(adata: AnnData, key: str, ax: Axes) -> None:
    """Plot each cell's posterior mean and 90% credible interval against its true pseudotime."""
    result = read_result(adata, key)
    true_pseudotime = adata.obs["true_time"].to_numpy()
    samples = result.get_retained_samples(result.valid_cell_indices)  # [cells, samples]
    lower, upper = np.quantile(samples, INTERVAL_QUANTILES, axis=1)
    ax.vlines(true_pseudotime, lower, upper, color="0.85", linewidth=0.6, label="90% interval")
    ax.scatter(true_pseudotime, result.mean, c=result.mean, s=6, vmin=0, vmax=1, linewidths=0, zorder=2)
    ax.set(title="simulated cells", xlabel="true pseudotime", ylabel="inferred pseudotime")
    ax.legend(frameon=False, fontsize="small")
