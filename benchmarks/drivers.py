"""Evaluate tl.driver_genes on simulations, with CellRank's lineage drivers and tradeSeq's pattern test as baselines.

python benchmarks/drivers.py [--simulations 30] [--tradeseq 3]

All three methods use the same pseudotime and fates, which were inferred from the tested counts. tradeSeq-python is
slow, so it runs only on the first `--tradeseq` simulations of each protocol.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from anndata import AnnData
from common import print_table
from lineages import KEY, match_terminals_to_lineages
from pandas import Series
from sklearn.metrics import average_precision_score
from true_trees import infer_pseudotime_from_root, simulate_tree_adata

import pseudodiff as pd
from pseudodiff._results.fates import read_nodes, read_tree
from pseudodiff._stats.lineages.driver_statistics import LOG_FOLD_CHANGE_THRESHOLD
from pseudodiff.simulation import Simulation
from pseudodiff.simulation.trees.ground_truth import GroundTruth

N_CELLS = 1000
N_GENES = 200
# The positive class of the ranking metrics. The negative class is at most `LOG_FOLD_CHANGE_THRESHOLD`.
MIN_POSITIVE_LOG_FOLD_CHANGE = 1.0


def compute_true_fold_change(
    simulation: Simulation, truth: GroundTruth, lineage_mask: np.ndarray, background_mask: np.ndarray
) -> np.ndarray:
    """[genes]: the maximum over pseudotime quintiles of the absolute log2 fold change in noise-free expression.

    Each cell in `lineage_mask` is matched with the 5 cells in `background_mask` that are nearest in true pseudotime.
    """
    curves = simulation.curves[0].numpy()
    curve_pseudotime = simulation.curve_time[0].numpy()
    step_index = (curve_pseudotime[truth.lineage] < truth.pseudotime[:, None]).sum(1)
    expected = curves[truth.lineage, step_index.clip(max=curve_pseudotime.shape[1] - 1)] + 1e-9
    lineage_cells = np.flatnonzero(lineage_mask & (truth.lineage >= 0))
    background_cells = np.flatnonzero(background_mask & (truth.lineage >= 0))
    sorted_cells = lineage_cells[np.argsort(truth.pseudotime[lineage_cells])]
    fold_changes = []
    for cell_indices in np.array_split(sorted_cells, min(5, len(sorted_cells))):
        distance = np.abs(truth.pseudotime[background_cells] - truth.pseudotime[cell_indices, None])
        matched_cells = background_cells[distance.argsort(1)[:, :5]].ravel()
        fold_changes.append(np.log2(expected[cell_indices].mean(0) / expected[matched_cells].mean(0)))
    return np.abs(fold_changes).max(0)


def run_cellrank(adata: AnnData, lineage: str, background: str) -> Series:
    """Absolute correlation with the fate probability, among the cells that are not committed to a third lineage."""
    normalized = adata.copy()
    library_sizes = normalized.X.sum(1, keepdims=True)
    normalized.X = np.log1p(normalized.X / library_sizes.clip(min=1) * np.median(library_sizes))
    is_selected = pd.get.fates(adata)[[lineage, background]].sum(axis=1) > 0.1
    normalized.obs["selected"] = is_selected.map({True: "yes", False: "no"}).astype("category")
    estimator = pd.tl.to_cellrank(normalized)
    table = estimator.compute_lineage_drivers(lineages=[lineage], cluster_key="selected", clusters=["yes"])
    return table[f"{lineage}_corr"].abs()


def run_tradeseq(adata: AnnData, lineage: str, background: str) -> Series:
    """Wald statistic of the pattern test."""
    from tradeseq import fit_gam, pattern_test

    weights = pd.get.fates(adata)[[lineage, background]].fillna(0).to_numpy(float)
    is_selected = (weights.sum(1) > 0.1) & (adata.X.sum(1) > 0)
    layers = {"counts": adata.X[is_selected].round()}
    subset = AnnData(var=adata.var, obs=adata.obs.iloc[is_selected, :0], layers=layers)
    subset.obsm["pseudotime"] = adata.obs[[f"{KEY}_mean"] * 2].to_numpy()[is_selected]
    subset.obsm["cell_weights"] = weights[is_selected] / weights[is_selected].sum(1, keepdims=True)
    fit_gam(subset, verbose=False)
    return pattern_test(subset)["waldStat"]


def measure_wall_time(function: Callable, *arguments: object, **options: object) -> tuple:
    """The return value of `function`, and its wall-clock seconds."""
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def evaluate_simulation(seed: int, plate: int, baselines: dict[str, Callable], metrics: dict[str, list]) -> bool:
    """Compare the two largest lineages and append to `metrics`. Returns False if the simulation is skipped."""
    prior = pd.Prior(branching=1, plate=plate, batches=0, time_course=0)
    adata, truth, simulation = simulate_tree_adata(seed, prior, N_CELLS, N_GENES)
    infer_pseudotime_from_root(adata)
    pd.tl.lineages(adata)
    tree = read_tree(adata, KEY)
    node_index = read_nodes(adata, KEY, tree)
    terminal_nodes = sorted(match_terminals_to_lineages(tree, node_index, truth))[:2]
    if len(terminal_nodes) < 2:
        return False
    lineage, background = (tree.names[node] for node in terminal_nodes)
    cell_masks = [node_index == node for node in terminal_nodes]
    true_fold_change = Series(compute_true_fold_change(simulation, truth, *cell_masks), adata.var_names)
    try:
        table, seconds = measure_wall_time(pd.tl.driver_genes, adata, lineage, against=background)
    except pd.InputError as error:  # too few fate-biased cells
        print(f"Simulation {seed}: {error}", file=sys.stderr)
        return False
    discoveries = table.index[table["q_value"] < 0.05]
    is_null = true_fold_change <= LOG_FOLD_CHANGE_THRESHOLD
    metrics["False discovery rate at q < 0.05"].append(is_null[discoveries].sum() / max(len(discoveries), 1))
    is_positive = true_fold_change > MIN_POSITIVE_LOG_FOLD_CHANGE
    labels = is_positive[is_null | is_positive]
    if not 0 < labels.mean() < 1:
        return True
    metrics["Recall of twofold changes"].append(labels.index[labels].isin(discoveries).mean())

    def compute_average_precision(scores: Series) -> float:
        return average_precision_score(labels, scores.reindex(labels.index).fillna(scores.min()))

    average_precision = compute_average_precision(Series(-np.arange(len(table)), table.index))
    for name, baseline in baselines.items():
        scores, baseline_seconds = measure_wall_time(baseline, adata, lineage, background)
        metrics[f"Average precision of {name}"].append(compute_average_precision(scores))
        metrics[f"Average precision of pseudodiff on {name}'s simulations"].append(average_precision)
        metrics[f"Runtime of {name} relative to pseudodiff"].append(baseline_seconds / seconds)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=30, help="number of simulations per protocol")
    parser.add_argument("--tradeseq", type=int, default=3, help="number of those on which tradeSeq runs")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    metrics_by_protocol = {"Droplet": defaultdict(list), "Plate": defaultdict(list)}
    for plate, metrics in enumerate(metrics_by_protocol.values()):
        seed = options.first_seed + 10_000 * plate
        n_completed = 0
        while n_completed < options.simulations:
            baselines = {"CellRank": run_cellrank}
            if len(metrics.get("Average precision of tradeSeq", [])) < options.tradeseq:
                baselines["tradeSeq"] = run_tradeseq
            n_completed += evaluate_simulation(seed, plate, baselines, metrics)
            seed += 1
    rows = []
    for name in list(metrics_by_protocol["Plate"]):
        columns = [metrics[name] for metrics in metrics_by_protocol.values()]
        rows.append([name, *(f"{np.mean(values):.3f} (n = {len(values)})" for values in columns)])
    print_table(["Mean over simulations", *metrics_by_protocol], rows)


if __name__ == "__main__":
    main()
