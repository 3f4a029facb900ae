"""False discoveries of the four significance tests under unequal sequencing depth and between real donors.

python benchmarks/false_discoveries.py DATA_DIRECTORY [--depth-repeats 20] [--donor-splits 50]

In `depth`, pancreas cells are assigned to four replicates per condition, one condition keeps a tenth of its counts, and
pseudotime is inferred again. In `donors`, the ten control donors of Habermann et al. (2020) are split into two groups
of five. Driver genes are tested between the two groups' cells of one terminal state. No effect is simulated, so the
false discovery rate is the fraction of experiments with any discovery.
"""

import argparse
import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad
from common import print_frame
from contrasts import CONTRASTS, FDR_THRESHOLD, load_pancreas, run_contrast, simulate_experiment

import pseudodiff

DEPTH_RATIO = 0.1


def count_discoveries(adata: AnnData, terminal_state: str) -> dict[str, int]:
    """Discoveries by test. A test that raises `InputError`, as for conditions without shared states, is omitted."""
    tables = {}
    for contrast in CONTRASTS:
        with suppress(pseudodiff.InputError):
            tables[contrast] = run_contrast(adata, contrast)
    split = adata.copy()
    split.obs["group"] = np.where(adata.obs["group"] == terminal_state, adata.obs["condition"], adata.obs["group"])
    other_terminals = pseudodiff.get.fates(adata).columns.drop(terminal_state)
    with suppress(pseudodiff.InputError):
        pseudodiff.tl.lineages(split, "group", terminal_states=["control", "mutant", *other_terminals])
        tables["drivers"] = pseudodiff.tl.driver_genes(split, "mutant", against="control")
        tables["drivers, sample_key"] = pseudodiff.tl.driver_genes(
            split, "mutant", against="control", sample_key="replicate"
        )
    return {name: int((table["q_value"] < FDR_THRESHOLD).sum()) for name, table in tables.items()}


def run_depth_experiments(data_directory: Path, n_repeats: int) -> pd.DataFrame:
    dataset = load_pancreas(data_directory)
    rows = []
    for repeat in range(n_repeats):
        rng = np.random.default_rng(repeat)
        adata = simulate_experiment(dataset, 4, "none", rng, rerun=True)
        retention = np.where(adata.obs["condition"] == "mutant", DEPTH_RATIO, 1)
        for layer in ("spliced", "unspliced"):
            counts = adata.layers[layer]
            counts.data[:] = rng.binomial(counts.data.astype(int), np.repeat(retention, np.diff(counts.indptr)))
            counts.eliminate_zeros()
        pseudodiff.tl.pseudotime(adata, root={"group": "Ductal"})
        pseudodiff.tl.lineages(adata, "group", terminal_states=["Alpha", "Beta", "Delta", "Epsilon"])
        rows.append(count_discoveries(adata, "Beta"))
    return pd.DataFrame(rows)


def run_donor_experiments(data_directory: Path, n_splits: int) -> pd.DataFrame:
    adata = read_h5ad(data_directory / "droplets" / "alveolar_habermann.h5ad")
    adata = adata[adata.obs["condition"] == "Control"].copy()
    adata.obs["group"] = adata.obs["clusters"]
    adata.obs["replicate"] = adata.obs["sample"]
    pseudodiff.tl.pseudotime(adata, root={"group": "AT2"})
    pseudodiff.tl.lineages(adata, "group", terminal_states=["AT1", "SCGB3A2+"])
    donors = adata.obs["replicate"].cat.categories
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(n_splits):
        is_mutant = adata.obs["replicate"].isin(rng.choice(donors, len(donors) // 2, replace=False))
        adata.obs["condition"] = np.where(is_mutant, "mutant", "control")
        rows.append(count_discoveries(adata, "AT1"))
    return pd.DataFrame(rows)


def print_rates(title: str, discoveries: pd.DataFrame) -> None:
    """Summarize the numbers of `discoveries` [experiments, tests]."""
    print(title, end="\n\n")
    summary = {
        "false discovery rate": (discoveries > 0).sum() / discoveries.count(),
        "mean discoveries": discoveries.mean(),
        "experiments": discoveries.count().astype(str),
    }
    print_frame(pd.DataFrame(summary))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="with pancreas.h5ad and droplets/alveolar_habermann.h5ad")
    parser.add_argument("--depth-repeats", type=int, default=20)
    parser.add_argument("--donor-splits", type=int, default=50)
    options = parser.parse_args()
    logging.getLogger("pseudodiff").setLevel(logging.ERROR)
    if options.depth_repeats:
        print_rates("Tenfold depth", run_depth_experiments(options.data_directory, options.depth_repeats))
    if options.donor_splits:
        print_rates("Donor splits", run_donor_experiments(options.data_directory, options.donor_splits))


if __name__ == "__main__":
    main()
