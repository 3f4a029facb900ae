"""Shared code of the benchmarks: data loading, preprocessing, metrics, command line and output format."""

import argparse
import logging
import platform
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from anndata import AnnData, read_h5ad
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import shortest_path

import pseudodiff
from pseudodiff._results.pseudotime import DIRECTION_CONFIDENCE_THRESHOLD

LAYERS = ("spliced", "unspliced")
SMALL_DATASET_CELLS = 500
# Added to both errors of a ratio. Labels are imperfect, so a near-zero error must not dominate a mean of ratios.
ERROR_FLOOR = 0.01

Benchmarks = Mapping[str, Callable[[argparse.Namespace], None]]  # by their names on the command line


def create_parser(description: str) -> argparse.ArgumentParser:
    """Create a parser whose first positional argument is the data directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA", help="directory of the reference .h5ad files")
    return parser


def run_benchmarks(benchmarks: Benchmarks, parser: argparse.ArgumentParser) -> None:
    """Run the benchmarks that the last positional arguments name, without pseudodiff's warnings."""
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    arguments = parser.parse_args()
    logging.getLogger("pseudodiff").setLevel(logging.ERROR)
    for name in arguments.benchmarks:
        benchmarks[name](arguments)


def load_dataset(directory: Path, name: str) -> AnnData:
    return read_h5ad(directory / f"{name}.h5ad")


def load_datasets(directory: Path, names: Iterable[str] | None = None) -> dict[str, AnnData]:
    """Load the `.h5ad` files of `directory` by name: those in `names`, or by default all."""
    if names is None:
        names = sorted(path.stem for path in directory.glob("*.h5ad"))
    return {name: load_dataset(directory, name) for name in names}


def shuffle_counts(adata: AnnData, seed: int = 0) -> tuple[AnnData, np.ndarray]:
    """Return only the counts and gene names, with the cells permuted, and the inverse permutation [cells].

    Neither labels nor row indices can then leak the true pseudotime. Indexing a per-cell result with the inverse
    permutation restores the order of `adata`.
    """
    permutation = np.random.default_rng(seed).permutation(adata.n_obs)
    layers = {name: csr_matrix(adata.layers[name][permutation]) for name in LAYERS}
    return AnnData(layers["spliced"].copy(), var=adata.var[[]], layers=layers), permutation.argsort()


def preprocess_adata(adata: AnnData) -> None:
    """Apply scVelo's preprocessing in place. Small data sets get fewer neighbors, to avoid oversmoothing."""
    pseudodiff.pp.recipe(adata, n_neighbors=10 if adata.n_obs < SMALL_DATASET_CELLS else 30)


def infer_pseudotime(adata: AnnData, **options) -> np.ndarray:
    """Run `tl.pseudotime` in place, and return the posterior mean [cells]."""
    pseudodiff.tl.pseudotime(adata, **options)
    return adata.obs["pseudotime_mean"].to_numpy()


def get_retained_samples(adata: AnnData) -> np.ndarray:
    """Return the posterior samples [cells, samples] from which `obs["pseudotime_var"]` is computed."""
    summary = adata.uns["pseudotime"]
    samples = adata.obsm["pseudotime_samples"]
    if summary["direction_confidence"] >= DIRECTION_CONFIDENCE_THRESHOLD:
        return samples[:, summary["leading"]]
    return samples


def compute_known_order(adata: AnnData) -> tuple[np.ndarray, np.ndarray]:
    """Return the cluster codes [cells], and the transitive closure of `uns["edges"]` as a mask [codes, codes]."""
    edges = np.asarray(adata.uns["edges"], dtype=str)
    labels = adata.obs["clusters"].to_numpy(dtype=str)
    names, codes = np.unique(np.concatenate([labels, edges.ravel()]), return_inverse=True)
    parent_codes, child_codes = codes[len(labels) :].reshape(-1, 2).T
    adjacency = np.zeros((len(names), len(names)))
    adjacency[parent_codes, child_codes] = 1
    path_lengths = shortest_path(adjacency)
    is_ancestor = np.isfinite(path_lengths) & (path_lengths > 0)
    return codes[: len(labels)], is_ancestor


def find_first_stage(adata: AnnData) -> np.ndarray:
    """Return a mask [cells] of the earliest 5% by `obs["true_time"]`, else of the cluster with most descendants."""
    if "true_time" in adata.obs:
        true_time = adata.obs["true_time"]
        return (true_time <= true_time.quantile(0.05)).to_numpy()
    cluster_codes, is_ancestor = compute_known_order(adata)
    return cluster_codes == is_ancestor.sum(1).argmax()


def compute_discordant_fraction(adata: AnnData, pseudotime: np.ndarray) -> float:
    """Return the discordant pair fraction: of the cell pairs with a known order, the fraction that is reversed.

    The known order is that of `obs["true_time"]`, or else that of `obs["clusters"]` along any path of `uns["edges"]`.
    A tie in `pseudotime` [cells] counts as half a discordant pair.
    """
    pseudotime = np.asarray(pseudotime, dtype=float)
    if np.isnan(pseudotime).any():
        return np.nan
    if "true_time" in adata.obs:
        true_ranks = np.unique(adata.obs["true_time"], return_inverse=True)[1]
        n_discordant, n_pairs = _count_pairs_across_ranks(true_ranks, pseudotime)
    else:
        cluster_codes, is_ancestor = compute_known_order(adata)
        n_discordant, n_pairs = sum(
            _count_pairs(pseudotime[cluster_codes == ancestor], pseudotime[cluster_codes == descendant])
            for ancestor, descendant in np.argwhere(is_ancestor)
        )
    return float(n_discordant / n_pairs)


def _count_pairs(early_pseudotime: np.ndarray, late_pseudotime: np.ndarray) -> np.ndarray:
    """Return [discordant pairs, all pairs] between an earlier and a later group of cells."""
    late_pseudotime = np.sort(late_pseudotime)
    n_discordant = sum(late_pseudotime.searchsorted(early_pseudotime, side).sum() for side in ("left", "right")) / 2
    return np.array([n_discordant, len(early_pseudotime) * len(late_pseudotime)])


def _count_pairs_across_ranks(true_ranks: np.ndarray, pseudotime: np.ndarray) -> np.ndarray:
    """Return [discordant pairs, all pairs] among cells of different integer `true_ranks`, by divide and conquer."""
    is_early = true_ranks <= (true_ranks.min() + true_ranks.max()) // 2
    if is_early.all():
        return np.zeros(2)
    between_halves = _count_pairs(pseudotime[is_early], pseudotime[~is_early])
    within_halves = sum(_count_pairs_across_ranks(true_ranks[half], pseudotime[half]) for half in (is_early, ~is_early))
    return between_halves + within_halves


def compute_crps(samples: np.ndarray, true_values: np.ndarray) -> float:
    """Return the mean continuous ranked probability score of `samples` [cells, samples], by the unbiased estimator."""
    n_samples = samples.shape[1]
    rank_weights = 2 * np.arange(n_samples) - n_samples + 1
    half_mean_difference = np.sort(samples) @ rank_weights / (n_samples * max(n_samples - 1, 1))
    absolute_error = np.abs(samples - true_values[:, None]).mean(1)
    return float((absolute_error - half_mean_difference).mean())


def measure_cpu_time(function: Callable, *arguments: object, **options: object) -> tuple:
    """Return the result of `function`, and its CPU seconds."""
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, float_format: str = ".3f") -> None:
    """Print a Markdown table and a blank line. `None` and NaN are printed as a dash."""

    def format_value(value: object) -> str:
        if isinstance(value, float | np.floating):
            return "-" if np.isnan(value) else format(value, float_format)
        return "-" if value is None else str(value)

    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(format_value, row)), "|")
    print(flush=True)


def print_frame(frame: pd.DataFrame, *, float_format: str = ".3f") -> None:
    """Print `frame` with `print_table`, with its index as the first column."""
    header = [frame.index.name or "", *map(str, frame.columns)]
    print_table(header, frame.itertuples(), float_format=float_format)


def describe_environment(*packages: str) -> str:
    """Return one line with the processor, the cores available to this process, the memory and the package versions."""
    import torch

    if platform.system() == "Linux":
        model_names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        processor = model_names[0] if model_names else platform.machine()
        n_cores = len(psutil.Process().cpu_affinity())
    else:
        processor = platform.processor()
        n_cores = psutil.cpu_count()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = ", ".join(f"{name} {version(name)}" for name in ("pseudodiff", "torch", *packages))
    memory_gib = psutil.virtual_memory().total / 2**30
    return f"{processor}, cores: {n_cores}, {memory_gib:.0f} GiB, {gpu}; Python {platform.python_version()}, {versions}"
