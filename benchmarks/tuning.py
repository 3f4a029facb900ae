"""The effect of fine-tuning on time point labels, on a given prior, and on a prior matched to unlabeled data.

python benchmarks/tuning.py DATA stages turnover plates real [--steps 120] [--seeds 3]
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from calibration import evaluate_simulations
from common import compute_known_order, create_parser, load_dataset, load_datasets, print_frame, run_benchmarks
from conditioning import evaluate_run
from perturbations import add_batch_effect

import pseudodiff
from pseudodiff import Model, Prior

# RNA turnover is too fast for a measurable splicing delay, but most genes have a late induction. The simulations are
# small to shorten training.
FAST_TURNOVER_PRIOR = Prior.clean(
    degradation=(150, 300),
    depth=(20, 40),
    late_boost=1.0,
    boost_share=(0.6, 0.9),
    n_cells=(100, 800),
    n_genes=(50, 200),
)
# Read counts from plates, without UMIs: 100 times the largest depth in pretraining, and a higher dispersion.
PLATE_READS_PRIOR = Prior.clean(depth=(3000, 6000), dispersion=(1, 1.5), branching=0.5, nuisance=0.5)
N_SIMULATIONS = 24

Metrics = dict[str, float]


def evaluate_on_datasets(datasets: dict[str, AnnData], model: Model | None) -> Metrics:
    return {name: evaluate_run(adata, model=model) for name, adata in datasets.items()}


def evaluate_on_prior(prior: Prior, model: Model | None) -> Metrics:
    means = evaluate_simulations(prior, N_SIMULATIONS, model=model, n_samples=40).mean()
    return {
        "mean absolute error": means["absolute_error"],
        "correct direction": means["is_forward"],
        "90% coverage": means[0.9],
    }


def compare_models(
    train_model: Callable[..., Model], evaluate_model: Callable[[Model | None], Metrics], arguments: argparse.Namespace
) -> None:
    """Print the metrics and the error on the pancreas, for the pretrained model and one fine-tuned model per seed."""
    pancreas = load_datasets(arguments.data_directory, ["pancreas"])
    models = {"pretrained": None}
    for seed in range(arguments.seeds):
        models[f"seed {seed}"] = train_model(steps=arguments.steps, rng=seed)
    rows = {name: evaluate_model(model) | evaluate_on_datasets(pancreas, model) for name, model in models.items()}
    print_frame(pd.DataFrame(rows).T)


def benchmark_stage_labels(arguments: argparse.Namespace) -> None:
    marrow = load_dataset(arguments.data_directory, "marrow")
    cluster_codes, is_ancestor = compute_known_order(marrow)
    is_in_tree = is_ancestor.any(0) | is_ancestor.any(1)
    tree_depth = is_ancestor.sum(0)
    marrow.obs["stage"] = np.where(is_in_tree, tree_depth, np.nan)[cluster_codes]

    rng = np.random.default_rng(0)
    training_indices, test_indices = np.array_split(rng.permutation(marrow.n_obs), 2)
    training_set = marrow[training_indices].copy()
    all_cells = np.ones(len(test_indices), bool)
    test_set = add_batch_effect(marrow[test_indices].copy(), all_cells, log_sd=0.3, depth_factor=1, rng=rng)
    train_model = partial(pseudodiff.train, training_set, time_key="stage")
    compare_models(train_model, partial(evaluate_on_datasets, {"second half of marrow": test_set}), arguments)


def benchmark_given_prior(arguments: argparse.Namespace) -> None:
    train_model = partial(pseudodiff.train, prior=FAST_TURNOVER_PRIOR)
    compare_models(train_model, partial(evaluate_on_prior, FAST_TURNOVER_PRIOR), arguments)


def benchmark_matched_prior(arguments: argparse.Namespace) -> None:
    adata = pseudodiff.datasets.simulated(400, 120, prior=PLATE_READS_PRIOR)
    compare_models(partial(pseudodiff.train, adata), partial(evaluate_on_prior, PLATE_READS_PRIOR), arguments)


def benchmark_real_data(arguments: argparse.Namespace) -> None:
    for name in ("pancreas", "pancreas_wide", "dentate", "marrow"):
        adata = load_dataset(arguments.data_directory, name)
        compare_models(partial(pseudodiff.train, adata), partial(evaluate_on_datasets, {name: adata}), arguments)


BENCHMARKS = {
    "stages": benchmark_stage_labels,
    "turnover": benchmark_given_prior,
    "plates": benchmark_matched_prior,
    "real": benchmark_real_data,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seeds", type=int, default=3)
    run_benchmarks(BENCHMARKS, parser)


if __name__ == "__main__":
    main()
