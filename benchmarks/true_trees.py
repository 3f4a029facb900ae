"""Simulated data sets with a known lineage tree, as AnnData objects."""

import logging

from anndata import AnnData

import pseudodiff as pd
from pseudodiff.simulation import Simulation
from pseudodiff.simulation.trees.ground_truth import GroundTruth, TreeDataset, simulate_tree


def convert_to_adata(dataset: TreeDataset) -> AnnData:
    """`obs["root"]` marks root cells as a user might specify them. Without unspliced counts there is only `X`."""
    layers = dataset.layers if "unspliced" in dataset.layers else {}
    adata = AnnData(dataset.layers["spliced"].copy(), layers=layers)
    adata.obs["root"] = dataset.is_root
    return adata


def simulate_tree_adata(
    seed: int, prior: pd.Prior, n_cells: int, n_genes: int
) -> tuple[AnnData, GroundTruth, Simulation]:
    dataset = simulate_tree(seed, prior, n_cells, n_genes)
    return convert_to_adata(dataset), dataset.truth, dataset.simulation


def infer_pseudotime_from_root(adata: AnnData) -> None:
    logging.getLogger("pseudodiff").setLevel(logging.ERROR)
    pd.tl.pseudotime(adata, root="root" if adata.obs["root"].any() else None)
