"""Quantiles of the kinetic rates that scVelo fits to real data. They set the ranges of the per-gene prior.

python benchmarks/gene_rates.py DATA
"""

import numpy as np
import pandas as pd
import scvelo
from anndata import AnnData
from common import create_parser, load_datasets

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.moments import compute_moments
from pseudodiff._input.layers import resolve_layers

DATASETS = ("pancreas", "dentate", "marrow")
N_GENES_PER_DATASET = 30
MIN_LAYER_CORRELATION = 0.5  # below it, a phase portrait is mostly noise
SCVELO_TIME_SPAN = 20  # scVelo rescales each gene's latent time to this length


def fit_rates(adata: AnnData) -> pd.DataFrame:
    """Return the splicing and degradation rates, per trajectory length, of a random sample of genes."""
    moments = compute_moments(adata, np.arange(adata.n_vars), ExpressionConfig(resolve_layers(adata)))
    spliced, unspliced = map(pd.DataFrame, moments)
    candidate_indices = np.flatnonzero(spliced.corrwith(unspliced) > MIN_LAYER_CORRELATION)
    gene_indices = np.random.default_rng(0).permutation(candidate_indices)[:N_GENES_PER_DATASET]
    layers = {"Ms": spliced[gene_indices].to_numpy(), "Mu": unspliced[gene_indices].to_numpy()}
    subset = AnnData(spliced[gene_indices].to_numpy(), layers=layers)
    scvelo.tl.recover_dynamics(subset, "all", fit_connected_states=False, n_jobs=1, show_progress_bar=False)
    # `fit_beta` includes the ratio of the two layers' scales, to which the model is invariant.
    rates = {"splicing": subset.var["fit_beta"] * subset.var["fit_scaling"], "degradation": subset.var["fit_gamma"]}
    return SCVELO_TIME_SPAN * pd.DataFrame(rates).dropna()


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    scvelo.settings.verbosity = 0
    tables = {name: fit_rates(adata) for name, adata in load_datasets(arguments.data_directory, DATASETS).items()}
    tables["pooled"] = pd.concat(tables.values())
    for name, table in tables.items():
        print(f"{name}, {len(table)} genes\n{table.quantile([0.1, 0.5, 0.9]).round(1)}\n")


if __name__ == "__main__":
    main()
