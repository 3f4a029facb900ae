"""The mixtures of simulator priors on which the joint model is pretrained."""

from dataclasses import replace
from typing import Any, NamedTuple

from pseudodiff.simulation import Prior


class WeightedPrior(NamedTuple):
    """One component of a mixture of priors."""

    prior: Prior
    has_unspliced: bool
    weight: float  # the fraction of the mixture's batches


# Groups of `Prior` fields, which the mixtures combine.
DROPLET: dict[str, Any] = {
    "n_cells": (1000, 6000),
    "n_genes": (500, 2000),
    "depth": (0.25, 8),
    "plate": 0.0,
    "doublets": 0.6,
    "uneven_quality": 0.75,
    "selected_genes": 0.6,
    "abundance_spread": (0.7, 2.0),
    "state_dependent_depth": 0.65,
    "treatment": 0.1,
}
# The highly variable genes of real droplet data have more signal than the median sample of the default prior.
HIGH_SIGNAL: dict[str, Any] = {
    "log_fold_change": (2.5, 8),
    "dispersion": (0.1, 0.6),
    "depth": (0.6, 12),
    "selected_genes": 0.75,
}
MANY_LINEAGES: dict[str, Any] = {
    "max_lineages": 12,
    "branching": 0.95,
    "rare_lineage": 0.5,
    "converging": 0.05,
    "islands": 0.35,
}
LOW_DEPTH: dict[str, Any] = {
    "depth": (0.1, 0.8),
    "n_cells": (3000, 6000),
    "abundance_spread": (1.1, 2.2),
    "log_fold_change": (3.5, 8),
}
STEADY_STATE: dict[str, Any] = {"no_trajectory": 0.7, "gradients": 0.9}
MERGING: dict[str, Any] = {
    "merging": 0.45,
    "max_lineages": 3,
    "branching": 0.75,
    "returning": 0.6,
    "no_trajectory": 0.05,
    "converging": 0.0,
}
TIME_COURSE: dict[str, Any] = {"static_share": (0.05, 0.7), "treatment": 0.04}

# Droplet data sets of realistic size, which only a GPU simulates fast enough.
LARGE_PRETRAINING_PRIORS = (
    WeightedPrior(Prior(**DROPLET), has_unspliced=True, weight=0.11),
    WeightedPrior(Prior(**DROPLET | HIGH_SIGNAL), has_unspliced=True, weight=0.17),
    WeightedPrior(Prior(**DROPLET | HIGH_SIGNAL | MANY_LINEAGES), has_unspliced=True, weight=0.08),
    WeightedPrior(Prior(**DROPLET | MANY_LINEAGES | LOW_DEPTH), has_unspliced=True, weight=0.04),
    WeightedPrior(Prior(**DROPLET | HIGH_SIGNAL | STEADY_STATE), has_unspliced=True, weight=0.03),
    WeightedPrior(Prior(**DROPLET | HIGH_SIGNAL, islands=0.3, merging=0.05), has_unspliced=False, weight=0.12),
    WeightedPrior(Prior(**DROPLET | HIGH_SIGNAL | MANY_LINEAGES), has_unspliced=False, weight=0.08),
    WeightedPrior(Prior(**DROPLET | MANY_LINEAGES | LOW_DEPTH), has_unspliced=False, weight=0.06),
    WeightedPrior(Prior(**DROPLET | HIGH_SIGNAL | STEADY_STATE), has_unspliced=False, weight=0.04),
    WeightedPrior(Prior(**DROPLET | HIGH_SIGNAL | MERGING), has_unspliced=False, weight=0.08),
    WeightedPrior(Prior.time_courses(**DROPLET | TIME_COURSE), has_unspliced=False, weight=0.05),
    WeightedPrior(Prior.time_courses(**DROPLET | HIGH_SIGNAL | TIME_COURSE), has_unspliced=False, weight=0.06),
    WeightedPrior(
        Prior.time_courses(**DROPLET | HIGH_SIGNAL | MANY_LINEAGES | TIME_COURSE), has_unspliced=False, weight=0.05
    ),
    WeightedPrior(Prior.time_courses(**DROPLET | TIME_COURSE, max_lineages=6), has_unspliced=True, weight=0.03),
)
REDUCED_DROPLET_WEIGHT = 0.42  # total weight of their reduced versions in PRETRAINING_PRIORS


def _reduce_dataset_size(prior: Prior) -> Prior:
    """Adapt `prior` to CPU simulation: fewer cells, and only the most variable genes, which have a higher depth."""
    depth = (2 * prior.depth[0], 2 * prior.depth[1])
    return replace(prior, n_cells=(500, 2000), n_genes=(256, 400), depth=depth, selected_genes=0.85)


# The mixture that every pretraining run of the joint model uses by default.
PRETRAINING_PRIORS = (
    WeightedPrior(Prior(n_cells=(40, 2500)), has_unspliced=True, weight=0.25),
    WeightedPrior(Prior.time_courses(treatment=0.02), has_unspliced=False, weight=0.31),
    WeightedPrior(Prior.time_courses(n_genes=Prior.n_genes, static_share=(0.1, 0.7)), has_unspliced=True, weight=0.02),
    *(
        WeightedPrior(_reduce_dataset_size(prior), has_unspliced, REDUCED_DROPLET_WEIGHT * weight)
        for prior, has_unspliced, weight in LARGE_PRETRAINING_PRIORS
    ),
)
