"""Wrote the files in this directory, with the package of commit ecdcb52. Never regenerate them."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import numpy as np
import torch

import pseudodiff as pd

OUTPUT_DIRECTORY = Path(__file__).parent
NETWORK_CONFIGS = {
    "joint": {"width": 16, "trunk_depth": 1, "guess_depth": 2, "denoiser_width": 16},
    "gene": {"width": 16, "depth": 1, "denoiser_width": 16, "readings": 4},
}
ROOT = {"clusters": "Stage 1"}
N_REFERENCE_CELLS = 120
N_EMPTY_CELLS = 2


def write_zipped_zarr(adata, name):
    with TemporaryDirectory() as directory, anndata.settings.override(allow_write_nullable_strings=True):
        adata.write_zarr(f"{directory}/{name}.zarr")
        shutil.make_archive(str(OUTPUT_DIRECTORY / name), "zip", f"{directory}/{name}.zarr")


cells = pd.datasets.simulated(n_obs=150, n_vars=30, rng=0)
for name in ("spliced", "unspliced"):
    counts = cells.layers[name].tolil()
    counts[:N_EMPTY_CELLS] = 0
    cells.layers[name] = counts.tocsr()
adata = cells[:N_REFERENCE_CELLS].copy()
query = cells[N_REFERENCE_CELLS:].copy()
unspliced_totals = np.asarray(adata.layers["unspliced"].sum(0)).ravel()
genes = list(adata.var_names[np.argsort(-unspliced_totals)[:2]])

expected = {}
for kind, config in NETWORK_CONFIGS.items():
    torch.manual_seed(0)
    network = type(pd.Model.load(kind).network)(**config)
    model = pd.train(kind=kind, init=pd.Model(network, kind, kind), steps=4, device="cpu")
    with torch.no_grad():
        for parameter in model.network.parameters():  # a layer that is still near zero would mask the preceding ones
            parameter += 0.02 * torch.randn_like(parameter)
    model.save(OUTPUT_DIRECTORY / f"{kind}.safetensors")
    expected[f"{kind}_hash"] = model.sha256

joint = pd.tl.pseudotime(adata, root=ROOT, model=OUTPUT_DIRECTORY / "joint.safetensors", n_samples=20, copy=True)
expected["joint_samples"] = joint.obsm["pseudotime_samples"]
# Stored moments make the per-gene predictions independent of the neighbor graph.
true_pseudotime = adata.obs["true_time"].to_numpy()
neighbors = np.abs(true_pseudotime[:, None] - true_pseudotime).argsort(axis=1)[:, :10]
moments = {
    "Ms": adata.layers["spliced"].toarray()[neighbors].mean(1),
    "Mu": adata.layers["unspliced"].toarray()[neighbors].mean(1),
}
np.savez_compressed(OUTPUT_DIRECTORY / "moments.npz", **moments)
gene = adata.copy()
gene.layers.update(moments)
pd.tl.gene_pseudotime(gene, genes, model=OUTPUT_DIRECTORY / "gene.safetensors", n_samples=8)
expected["gene_mean"] = pd.get.gene_pseudotime(gene)

pd.tl.pseudotime(adata, root=ROOT, n_samples=20)
pd.tl.lineages(adata, "clusters", terminal_states=["Stage 4", "Stage 5"])
pd.tl.velocity(adata)
pd.tl.gene_pseudotime(adata, genes, n_samples=8)
pd.tl.ingest(query, adata)
write_zipped_zarr(adata, "results")
write_zipped_zarr(query, "mapped")

pd.get.tree(adata).to_csv(OUTPUT_DIRECTORY / "tree.csv")
expected["group_order"] = pd.tl.group_order(adata, "clusters")
np.savez_compressed(OUTPUT_DIRECTORY / "predictions.npz", **expected)
