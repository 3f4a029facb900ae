"""Wrote the files in this directory, with the package of commit 0eae6d7. Never regenerate them."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import numpy as np
import torch

import pseudodiff as pd

OUTPUT_DIRECTORY = Path(__file__).parent
NETWORK_CONFIGS = {
    "joint": {"width": 16, "trunk_depth": 1, "guess_depth": 1, "denoiser_width": 16},
    "gene": {"width": 16, "depth": 1, "denoiser_width": 16, "readings": 4},
}

adata = pd.datasets.simulated(n_obs=100, n_vars=30, rng=0)
genes = list(adata.var_names[np.argsort(-np.asarray(adata.layers["unspliced"].sum(0)).ravel())[:2]])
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

joint = pd.tl.pseudotime(
    adata, root={"clusters": "Stage 1"}, model=OUTPUT_DIRECTORY / "joint.safetensors", n_samples=2000, copy=True
)
expected["joint_mean"] = joint.obsm["pseudotime_samples"].mean(1)
gene = pd.tl.gene_pseudotime(adata, genes, model=OUTPUT_DIRECTORY / "gene.safetensors", n_samples=8, copy=True)
expected["gene_mean"] = pd.get.gene_pseudotime(gene)
np.savez(OUTPUT_DIRECTORY / "predictions.npz", **expected)

pd.tl.pseudotime(adata, n_samples=20)
pd.tl.lineages(adata, "clusters", terminal_states=["Stage 4", "Stage 5"])
pd.tl.gene_pseudotime(adata, genes, n_samples=8)
with TemporaryDirectory() as directory, anndata.settings.override(allow_write_nullable_strings=True):
    adata.write_zarr(f"{directory}/results.zarr")
    shutil.make_archive(str(OUTPUT_DIRECTORY / "results"), "zip", f"{directory}/results.zarr")
