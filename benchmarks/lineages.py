"""Score tl.lineages on simulations with a known tree, without groups and with them.

python benchmarks/lineages.py [--simulations 200] [--model CHECKPOINT]
"""

import argparse
from collections import defaultdict
from itertools import combinations

import numpy as np
from common import print_table
from true_trees import convert_to_adata, infer_pseudotime_from_root

import pseudodiff as pd
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.coordinates import compute_cell_coordinates
from pseudodiff._results.fates import read_nodes, read_tree
from pseudodiff._results.pseudotime import read_result
from pseudodiff._stats.lineages.tree import NO_NODE, NO_PARENT, Tree
from pseudodiff.simulation.trees.annotation import NO_GROUP, sample_annotation
from pseudodiff.simulation.trees.ground_truth import GroundTruth, simulate_random_tree

MIN_LINEAGE_CELLS = 30
MIN_SEPARATION = 4  # standard deviations
CONFIDENCE_THRESHOLD = 0.9
KEY = "pseudotime"

Metrics = dict[str, list]  # metric name -> its values over simulations, edges or groups


def match_terminals_to_lineages(tree: Tree, node_index: np.ndarray, truth: GroundTruth) -> dict[int, int]:
    """Map each terminal node to the true lineage of most of its cells. A lineage is matched at most once."""
    true_labels = np.c_[truth.is_committed, ~truth.is_connected]  # [cells, lineages + 1]
    votes = {node: true_labels[node_index == node].sum(0) for node in np.flatnonzero(tree.is_terminal)}
    matches = {}
    for node in sorted(votes, key=lambda node: -votes[node].max()):
        lineage = votes[node].argmax()
        if votes[node].any() and lineage < truth.n_lineages and lineage not in matches.values():
            matches[node] = lineage
    return matches


def compute_min_separation(coordinates: np.ndarray, truth: GroundTruth) -> float:
    """The distance, in standard deviations, between the later halves of the two most similar true lineages."""
    late_coordinates = []
    for lineage in np.flatnonzero(truth.committed_cell_counts):
        is_committed = truth.is_committed[:, lineage]
        is_late = truth.pseudotime >= np.median(truth.pseudotime[is_committed])
        late_coordinates.append(coordinates[is_committed & is_late])
    min_separation = np.inf
    for first, second in combinations(late_coordinates, 2):
        axis = first.mean(0) - second.mean(0)
        pooled_sd = np.sqrt((np.var(first @ axis) + np.var(second @ axis)) / 2)
        min_separation = min(min_separation, axis @ axis / pooled_sd)
    return min_separation


def score_lineage_count(tree: Tree, truth: GroundTruth, coordinates: np.ndarray, metrics: Metrics) -> None:
    lineage_sizes = truth.committed_cell_counts[truth.committed_cell_counts > 0]
    if lineage_sizes.min() < MIN_LINEAGE_CELLS:
        return
    is_correct = tree.is_terminal.sum() == len(lineage_sizes)
    comparison = "at least" if compute_min_separation(coordinates, truth) >= MIN_SEPARATION else "below"
    metrics[f"Lineage count accuracy, with {MIN_LINEAGE_CELLS} or more cells per lineage"].append(is_correct)
    metrics[f"Lineage count accuracy, separation {comparison} {MIN_SEPARATION} SD"].append(is_correct)
    if len(lineage_sizes) > 1:
        metrics["Lineage count accuracy, branching trees only"].append(is_correct)


def score_branch_edges(tree: Tree, node_index: np.ndarray, truth: GroundTruth, metrics: Metrics) -> None:
    """An edge is correct if the lineages below each of its two nodes form a true clade among the matched lineages."""
    matches = match_terminals_to_lineages(tree, node_index, truth)
    descendants = [[lineage for node, lineage in matches.items() if row[node]] for row in tree.is_ancestor]

    def is_clade(members: list[int]) -> bool:
        outgroup = [lineage for lineage in matches.values() if lineage not in members]
        branch_times = truth.branch_time[members]
        return bool(members) and branch_times[:, members].min() > branch_times[:, outgroup].max(initial=-1)

    for child in np.flatnonzero(tree.parent != NO_PARENT):
        parent = tree.parent[child]
        siblings = [lineage for lineage in descendants[parent] if lineage not in descendants[child]]
        is_correct = is_clade(descendants[child]) and is_clade(descendants[parent])
        comparison = "at least" if tree.edge_probability[parent, child] >= CONFIDENCE_THRESHOLD else "below"
        metrics[f"Edge precision, probability {comparison} {CONFIDENCE_THRESHOLD}"].append(is_correct)
        if is_correct and siblings:
            _, lower, upper = tree.branch_times[child]
            true_branch_time = truth.branch_time[descendants[child]][:, siblings].max().clip(0, 1)
            metrics["Coverage of 90% branch time intervals"].append(lower <= true_branch_time <= upper)
            metrics["Mean width of branch time intervals"].append(upper - lower)


def score_excluded_cells(node_index: np.ndarray, truth: GroundTruth, metrics: Metrics) -> None:
    is_excluded = node_index == NO_NODE
    if not truth.is_connected.all():
        metrics["Excluded fraction of disconnected cells"].append(is_excluded[~truth.is_connected].mean())
    metrics["Excluded fraction of connected cells"].append(is_excluded[truth.is_connected].mean())


def score_group_tree(tree: Tree, is_true_edge: np.ndarray, metrics: Metrics) -> None:
    """`is_true_edge` has shape [nodes + 1, nodes], as in `Annotation`."""
    nodes = np.arange(len(tree.parent))
    has_true_parent = ~is_true_edge[NO_PARENT]
    is_correct = is_true_edge[tree.parent, nodes]
    is_confident = (tree.edge_probability[tree.parent, nodes] >= CONFIDENCE_THRESHOLD) & ~tree.is_root
    is_true_terminal = has_true_parent & ~is_true_edge[:-1].any(1)
    f1_score = 2 * (is_true_terminal & tree.is_terminal).sum() / (is_true_terminal.sum() + tree.is_terminal.sum())
    metrics["With groups: parent accuracy"].extend(is_correct[has_true_parent])
    metrics[f"With groups: edge precision, probability at least {CONFIDENCE_THRESHOLD}"].extend(
        is_correct[is_confident]
    )
    metrics["With groups: F1 of terminal states"].append(f1_score)
    metrics["With groups: recall of disconnected groups"].extend(is_correct[1:][~has_true_parent[1:]])


def print_metrics(columns: dict[str, Metrics]) -> None:
    def format_mean(values: list) -> str:
        return f"{np.mean(values):.2f} of {len(values)}" if values else ""

    unique_names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    rows = []
    for name in sorted(unique_names, key=lambda name: name.startswith("With groups")):
        column_values = [metrics[name] for metrics in columns.values()]
        pooled_values = [value for values in column_values for value in values]
        rows.append([name, *map(format_mean, [*column_values, pooled_values])])
    print_table(["", *columns, "All"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--model", help="a checkpoint of kind 'lineage'; the default is the pretrained model")
    arguments = parser.parse_args()
    columns = {name: defaultdict(list) for name in ("Both layers", "Expression alone")}
    for seed in range(arguments.simulations):
        dataset = simulate_random_tree(seed)
        adata = convert_to_adata(dataset)
        infer_pseudotime_from_root(adata)
        config = ExpressionConfig.from_result(adata, read_result(adata, KEY))
        coordinates = compute_cell_coordinates(adata, config, np.arange(adata.n_obs))
        metrics = columns["Both layers" if config.has_unspliced else "Expression alone"]

        pd.tl.lineages(adata, model=arguments.model)
        tree = read_tree(adata, KEY)
        node_index = read_nodes(adata, KEY, tree)
        score_lineage_count(tree, dataset.truth, coordinates, metrics)
        score_branch_edges(tree, node_index, dataset.truth, metrics)
        score_excluded_cells(node_index, dataset.truth, metrics)

        group_index, is_true_edge = sample_annotation(dataset.truth, coordinates, np.random.default_rng(seed))
        if is_true_edge[:-1].any():
            adata.obs["group"] = np.where(group_index == NO_GROUP, np.nan, group_index)
            pd.tl.lineages(adata, "group", model=arguments.model)
            score_group_tree(read_tree(adata, KEY), is_true_edge, metrics)
    print_metrics(columns)


if __name__ == "__main__":
    main()
