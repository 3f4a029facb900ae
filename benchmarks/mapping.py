"""Accuracy, novelty detection, coverage and run time of reference mapping with `tl.ingest`.

python benchmarks/mapping.py DATA halves novelty coverage speed
"""

import argparse

import numpy as np
import pandas as pd
from anndata import AnnData
from common import (
    LAYERS,
    compute_discordant_fraction,
    create_parser,
    get_retained_samples,
    load_dataset,
    print_table,
    run_benchmarks,
)
from measurement import measure_seconds
from scipy.sparse import csr_matrix

import pseudodiff
from pseudodiff._results.mapping import NOVELTY_THRESHOLD

FIRST_SEED = 2_000_000
N_SPEED_CELLS = 100_000


def split_cells(adata: AnnData) -> tuple[AnnData, AnnData]:
    """Split the cells at random into a reference and a query of about equal size."""
    is_reference = np.random.default_rng(0).random(adata.n_obs) < 0.5
    return adata[is_reference].copy(), adata[~is_reference].copy()


def perturb_query(adata: AnnData) -> AnnData:
    """Return a degraded copy: half the depth, a log-normal factor per gene (SD 0.3), and 20% of the genes missing."""
    rng = np.random.default_rng(0)
    adata = adata[:, rng.random(adata.n_vars) > 0.2].copy()
    capture_probability = np.minimum(0.5 * np.exp(0.3 * rng.standard_normal(adata.n_vars)), 1)
    for name in LAYERS:
        counts = csr_matrix(adata.layers[name], dtype=np.float32)
        counts.data = rng.binomial(counts.data.astype(int), capture_probability[counts.indices]).astype(np.float32)
        adata.layers[name] = counts
    return adata


def map_query(query: AnnData, reference: AnnData, **options) -> pd.DataFrame:
    """Map a copy of `query` onto `reference`, and return its `obs`."""
    return pseudodiff.tl.ingest(query, reference, copy=True, **options).obs


def benchmark_held_out_half(arguments: argparse.Namespace) -> None:
    reference, held_out = split_cells(load_dataset(arguments.data_directory, "pancreas"))
    pseudodiff.tl.pseudotime(reference, model=arguments.model)
    reference_means = reference.obs.groupby("clusters", observed=True)["pseudotime_mean"].mean()
    rows = []
    for label, query, options in (
        ("Unmodified", held_out, {}),
        ("Degraded", perturb_query(held_out), {}),
        ("Degraded, only spliced counts", perturb_query(held_out), {"layer": "spliced"}),
    ):
        obs = map_query(query, reference, **options)
        error = compute_discordant_fraction(query, obs["pseudotime_mean"])
        novel_fraction = (obs["pseudotime_novelty"] > NOVELTY_THRESHOLD).mean()
        cluster_shifts = []
        for cluster, reference_mean in reference_means.items():
            cluster_obs = map_query(query[query.obs["clusters"] == cluster], reference, **options)
            cluster_shifts.append(abs(cluster_obs["pseudotime_mean"].mean() - reference_mean))
        rows.append([label, error, max(cluster_shifts), novel_fraction])
    header = ["Held-out half", "Discordant pair fraction", "Largest shift of a cluster mapped alone", "Novel fraction"]
    print_table(header, rows)


def benchmark_novelty(arguments: argparse.Namespace) -> None:
    """Print the fraction of query cells flagged as novel when one cluster is held out of the reference."""
    held_out_clusters = {"pancreas": ["Alpha", "Beta", "Delta", "Epsilon"], "marrow": arguments.marrow}
    rows = []
    for name, clusters in held_out_clusters.items():
        complete_reference, query = split_cells(load_dataset(arguments.data_directory, name))
        for cluster in clusters:
            reference = complete_reference[complete_reference.obs["clusters"] != cluster].copy()
            pseudodiff.tl.pseudotime(reference, model=arguments.model)
            is_held_out = query.obs["clusters"] == cluster
            row = [name, cluster]
            for variant in (query, perturb_query(query)):
                is_novel = map_query(variant, reference)["pseudotime_novelty"] > NOVELTY_THRESHOLD
                row += [is_novel[is_held_out].mean(), is_novel[~is_held_out].mean()]
            rows.append(row)
    header = ["Data", "Held-out cluster", "Its cells", "Other cells", "Its cells, degraded", "Other cells, degraded"]
    print_table(header, rows, float_format=".2f")


def benchmark_coverage(arguments: argparse.Namespace) -> None:
    prior = pseudodiff.Prior(no_trajectory=0)
    coverages = []
    for seed in range(FIRST_SEED, FIRST_SEED + arguments.simulations):
        reference, query = split_cells(pseudodiff.datasets.simulated(800, 200, rng=seed, prior=prior))
        pseudodiff.tl.pseudotime(reference, model=arguments.model)
        pseudodiff.tl.ingest(query, reference)
        low, high = np.quantile(get_retained_samples(query), [0.05, 0.95], axis=1, method="weibull")
        coverages.append(query.obs["true_time"].between(low, high).mean())
    print(f"Coverage of the 90% intervals of mapped cells: {np.mean(coverages):.3f}, over {len(coverages)} simulations")


def benchmark_speed(arguments: argparse.Namespace) -> None:
    reference = load_dataset(arguments.data_directory, "pancreas")
    pseudodiff.tl.pseudotime(reference, model=arguments.model)
    cell_indices = np.random.default_rng(0).integers(reference.n_obs, size=N_SPEED_CELLS)
    layers = {name: csr_matrix(reference.layers[name], dtype=np.float32)[cell_indices] for name in LAYERS}
    rng = np.random.default_rng(0)
    for counts in layers.values():
        counts.data = rng.binomial(counts.data.astype(int), 0.5).astype(np.float32)
        counts.eliminate_zeros()
    query = AnnData(var=reference.var[[]], layers=layers)
    seconds = measure_seconds(pseudodiff.tl.ingest, query, reference)
    print(f"Mapped {N_SPEED_CELLS:,} pancreas cells at half the depth in {seconds:.1f} s")


BENCHMARKS = {
    "halves": benchmark_held_out_half,
    "novelty": benchmark_novelty,
    "coverage": benchmark_coverage,
    "speed": benchmark_speed,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--simulations", type=int, default=60)
    parser.add_argument("--marrow", nargs="*", default=[], help="clusters of marrow that `novelty` also holds out")
    parser.add_argument("--model")
    run_benchmarks(BENCHMARKS, parser)


if __name__ == "__main__":
    main()
