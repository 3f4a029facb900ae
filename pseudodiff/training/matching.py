"""Fit the simulator's prior to summary statistics of unlabeled data sets."""

import math
from typing import Any, NamedTuple

import torch

from pseudodiff._models.joint.cells import Cells
from pseudodiff._models.joint.features.extraction import N_ENCODED_GENES
from pseudodiff._models.joint.features.landmarks import sample_landmarks
from pseudodiff._models.joint.features.portraits import aggregate_counts
from pseudodiff._preprocessing.normalization import compute_size_factors
from pseudodiff._preprocessing.pca import fit_projection
from pseudodiff.simulation import Prior

MAX_SIMULATED_CELLS = 1500  # larger data sets have similar features, and cost more to simulate


class RangeConstraints(NamedTuple):
    margin: float  # the factor by which a fitted range extends beyond the estimates
    lower_bound: float
    upper_bound: float


CONSTRAINTS_BY_PRIOR_FIELD = {
    "n_cells": RangeConstraints(1.5, 30, MAX_SIMULATED_CELLS),
    "n_genes": RangeConstraints(1.5, 10, N_ENCODED_GENES),
    "depth": RangeConstraints(1.8, 1e-3, 1e4),
    "unspliced_ratio": RangeConstraints(1.4, 1e-3, 1e3),
    "abundance_spread": RangeConstraints(1.2, 0.1, 3),
    "dispersion": RangeConstraints(1.5, 0.05, 2.5),
}


def fit_prior(prior: Prior, datasets: list[Cells], generator: torch.Generator) -> Prior:
    """Return `prior` with its measurement ranges narrowed to those of `datasets`. Non-default fields are kept."""
    estimates = [estimate_prior_fields(cells, generator) for cells in datasets]
    settings: dict[str, Any] = {"single_nucleus": 0.0, "plate": 0.0, "selected_genes": 0.0}
    for name, constraints in CONSTRAINTS_BY_PRIOR_FIELD.items():
        settings[name] = _fit_range([estimate[name] for estimate in estimates], constraints)
    return Prior(**settings | prior.changes())


def estimate_prior_fields(cells: Cells, generator: torch.Generator) -> dict[str, float]:
    """Estimate the fields of `CONSTRAINTS_BY_PRIOR_FIELD` from the informative genes of `cells` [cells, genes]."""
    layers = [layer[None] for layer in cells.layers]
    _, coordinates, signal_fraction = fit_projection(layers, generator)
    gene_indices = signal_fraction[0].topk(min(N_ENCODED_GENES, signal_fraction.shape[1])).indices
    landmarks = sample_landmarks(coordinates, cells.compute_log_depth()[None], generator)
    spliced_size_factors = compute_size_factors(layers)[-1]
    fano_factor = aggregate_counts(landmarks, layers[-1][..., gene_indices], spliced_size_factors).dispersion[0, 0]

    mean_counts = torch.stack([layer[0][:, gene_indices].mean(0) + 1e-3 for layer in layers])  # [layers, genes]
    mean_spliced = mean_counts[-1]
    mean_total = mean_counts.sum(0)
    is_abundant = mean_spliced >= mean_spliced.median()
    overdispersion = float(((fano_factor - 1) / mean_spliced)[is_abundant].median())
    return {
        "n_cells": len(cells.spliced),
        "n_genes": len(gene_indices),
        "depth": float(mean_total.mean()),
        "unspliced_ratio": float((mean_counts[0] / mean_spliced).median()),
        "abundance_spread": float(mean_total.log().std()),  # with `depth`, this determines the fraction of zeros
        "dispersion": math.sqrt(math.log1p(max(overdispersion, 0))),
    }


def _fit_range(estimates: list[float], constraints: RangeConstraints) -> tuple[float, float]:
    """The range of `estimates`, widened by the margin and clipped to the bounds so that it keeps a positive width."""
    margin, lower_bound, upper_bound = constraints
    low = min(min(estimates), upper_bound) / margin
    high = max(max(estimates), lower_bound) * margin
    return max(low, lower_bound), min(high, upper_bound)
