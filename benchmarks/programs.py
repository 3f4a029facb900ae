"""Evaluate the test and the onsets of tl.rank_genes on simulations, with tradeSeq and scFates as baselines.

python benchmarks/programs.py [--simulations 10] [--baselines tradeSeq scFates] [--baseline-simulations 1]

All methods use the same pseudotime, which was inferred from the tested counts. They are compared by the number of true
discoveries at a realized false discovery proportion of 0.05, and by CPU time.
"""

import argparse
import logging
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from anndata import AnnData
from common import print_table
from scipy.sparse import csr_matrix

import pseudodiff as pd
from pseudodiff.datasets._simulated import convert_to_anndata
from pseudodiff.simulation import Simulation, simulate

N_CELLS = 1000
N_GENES = 300
FDR = 0.05
LEVEL = 0.9
CONFOUNDERS = {"nuisance": 1, "depth_trend": 1, "uneven_quality": 1, "dominant_genes": 0.5, "depth": (0.3, 3)}
PRIORS = {
    "Droplet": pd.Prior.clean(),
    "Plate": pd.Prior.clean(plate=1),
    "Droplet, confounded": pd.Prior.clean(**CONFOUNDERS),
    "Plate, confounded": pd.Prior.clean(plate=1, **CONFOUNDERS),
}


def simulate_run(prior: pd.Prior, seed: int) -> tuple[AnnData, Simulation]:
    generator = torch.Generator().manual_seed(seed)
    simulation = simulate(prior, n_sets=1, n_cells=N_CELLS, n_genes=N_GENES, generator=generator)
    adata = convert_to_anndata(simulation)
    pd.tl.pseudotime(adata, root={"clusters": "Stage 1"})
    return adata, simulation


def shuffle_genes_independently(adata: AnnData, seed: int) -> AnnData:
    """Return the cells without a trajectory, and with a pseudotime that is fitted to their noise."""
    null = AnnData(csr_matrix(np.random.default_rng(seed).permuted(adata.X.toarray(), axis=0)))
    pd.tl.pseudotime(null, root=null.obs_names[0])
    return null


def compute_true_onsets(simulation: Simulation) -> np.ndarray:
    """[genes]: the time at which the noise-free curve crosses its half height, if it is a single rise or fall."""
    curve_time = simulation.curve_pseudotime[0, 0].numpy()
    is_observed = (curve_time >= simulation.pseudotime.min().item()) & (
        curve_time <= simulation.pseudotime.max().item()
    )
    curve_time = curve_time[is_observed]
    curves = simulation.curves[0, 0].numpy()[is_observed]
    is_monotonic = np.abs(curves[-1] - curves[0]) > np.ptp(curves, axis=0) / 2
    is_above = curves > (curves.min(0) + curves.max(0)) / 2
    is_crossing = is_above[1:] != is_above[:-1]
    crossing_time = (curve_time[1:] + curve_time[:-1])[is_crossing.argmax(0)] / 2
    return np.where((is_crossing.sum(0) == 1) & is_monotonic & simulation.is_dynamic[0].numpy(), crossing_time, np.nan)


def count_true_discoveries(p_values: np.ndarray, is_dynamic: np.ndarray) -> int:
    """The most true discoveries at any p-value threshold whose false discovery proportion is at most `FDR`."""
    p_values = np.nan_to_num(p_values, nan=1)
    is_discovered = p_values <= np.unique(p_values)[:, None]
    true_counts = (is_discovered & is_dynamic).sum(1)
    return int(true_counts[true_counts >= (1 - FDR) * is_discovered.sum(1)].max(initial=0))


def run_tradeseq(adata: AnnData) -> np.ndarray:
    from tradeseq import association_test, fit_gam

    subset = AnnData(var=adata.var[[]], obs=adata.obs[[]], layers={"counts": adata.X.toarray().round()})
    subset.obsm["pseudotime"] = adata.obs[["pseudotime_mean"]].to_numpy()
    subset.obsm["cell_weights"] = np.ones((adata.n_obs, 1))
    fit_gam(subset, verbose=False)
    return association_test(subset)["pvalue"].to_numpy()


def run_scfates(adata: AnnData) -> np.ndarray:
    """scFates fits its own principal curve, whose pseudotime is then replaced. Its test needs R's mgcv."""
    import scanpy
    import scFates

    normalized = AnnData(adata.X.copy())
    scanpy.pp.normalize_total(normalized)
    scanpy.pp.log1p(normalized, base=10)
    scanpy.pp.pca(normalized)
    scFates.tl.curve(normalized, Nodes=10, use_rep="X_pca", ndims_rep=5)
    scFates.tl.root(normalized, int(normalized.uns["graph"]["tips"][0]))
    scFates.tl.pseudotime(normalized)
    normalized.obs["t"] = adata.obs["pseudotime_mean"].to_numpy()
    normalized.uns["pseudotime_list"]["0"]["t"] = normalized.obs["t"]
    start = time.process_time()
    scFates.tl.test_association(normalized)
    adata.uns["baseline_start"] = start  # the curve is not part of the test's runtime
    return normalized.var["p_val"].to_numpy()


BASELINES = {"tradeSeq": run_tradeseq, "scFates": run_scfates}


def evaluate_simulation(prior: pd.Prior, seed: int, baselines: dict[str, Callable], metrics: dict[str, list]) -> None:
    adata, simulation = simulate_run(prior, seed)
    is_dynamic = adata.var["dynamic"].to_numpy()
    start = time.process_time()
    table = pd.tl.rank_genes(adata, level=LEVEL).loc[adata.var_names]
    seconds = time.process_time() - start
    is_discovered = table["q_value"].to_numpy() < FDR
    metrics["False discovery rate"].append((is_discovered & ~is_dynamic).sum() / max(is_discovered.sum(), 1))
    metrics["Recall"].append(is_discovered[is_dynamic].mean())
    null_q_values = pd.tl.rank_genes(shuffle_genes_independently(adata, seed))["q_value"]
    metrics["False discovery rate without a trajectory"].append((null_q_values < FDR).any())

    true_onsets = compute_true_onsets(simulation)
    is_evaluated = np.isfinite(true_onsets) & is_discovered
    is_covered = (table["onset_low"] <= true_onsets) & (true_onsets <= table["onset_high"])
    metrics["Coverage of 90% onset intervals"].append(is_covered[is_evaluated].mean())
    metrics["Median width of those"].append((table["onset_high"] - table["onset_low"])[is_evaluated].median())

    for name, run_baseline in baselines.items():
        start = time.process_time()
        p_values = run_baseline(adata)
        baseline_seconds = time.process_time() - adata.uns.pop("baseline_start", start)
        metrics[f"CPU time of {name} relative to pseudodiff"].append(baseline_seconds / seconds)
        metrics[f"True discoveries of {name}"].append(count_true_discoveries(p_values, is_dynamic))
        metrics[f"True discoveries of pseudodiff on {name}'s simulations"].append(
            count_true_discoveries(table["p_value"].to_numpy(), is_dynamic)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=10, help="number of simulations per prior")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=[])
    parser.add_argument("--baseline-simulations", type=int, default=1, help="number of those on which baselines run")
    options = parser.parse_args()
    logging.getLogger("pseudodiff").setLevel(logging.ERROR)
    columns = []
    for prior_index, prior in enumerate(PRIORS.values()):
        metrics = defaultdict(list)
        for index in range(options.simulations):
            names = options.baselines if index < options.baseline_simulations else []
            evaluate_simulation(prior, 1000 * prior_index + index, {name: BASELINES[name] for name in names}, metrics)
        columns.append(metrics)
    rows = [[name, *(np.nanmean(metrics[name]) for metrics in columns)] for name in columns[0]]
    print_table(["Mean over simulations", *PRIORS], rows)


if __name__ == "__main__":
    main()
