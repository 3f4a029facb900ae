"""Wrote moments.npz, with the package of commit 0eae6d7: the input moments of its per-gene predictions."""

from pathlib import Path

import numpy as np
from pseudodiff._data.layers import resolve_layers
from pseudodiff._data.moments import smoothed

import pseudodiff as pd

adata = pd.datasets.simulated(n_obs=100, n_vars=30, rng=0)
spliced, unspliced = smoothed(adata, np.arange(adata.n_vars), resolve_layers(adata))
np.savez_compressed(Path(__file__).with_name("moments.npz"), Ms=spliced, Mu=unspliced)
