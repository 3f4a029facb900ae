"""Simulate one data set with a single lineage tree, as NumPy arrays with their ground truth."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from pseudodiff.simulation.experiment import Simulation, simulate
from pseudodiff.simulation.prior import Prior

NEVER = 9.0  # a finite branch time beyond any pseudotime
NO_LINEAGE = -1
MIN_DETECTED_GENES = 8  # per cell

Layers = dict[str, np.ndarray]  # "spliced" and optionally "unspliced", each [cells, genes]


@dataclass(frozen=True)
class GroundTruth:
    """The true position of each cell on the tree. A lineage is a path from the root to a leaf."""

    pseudotime: np.ndarray  # [cells]
    lineage: np.ndarray  # [cells] NO_LINEAGE for disconnected cells
    day: np.ndarray  # [cells] -1 outside time courses
    branch_time: np.ndarray  # [lineages, lineages] the pseudotime at which two lineages diverge

    @property
    def n_lineages(self) -> int:
        return len(self.branch_time)

    @property
    def is_connected(self) -> np.ndarray:
        """[cells] bool: the cell belongs to the tree."""
        return self.lineage >= 0

    def find_reachable_lineages(self, pseudotime: np.ndarray) -> np.ndarray:
        """[cells, lineages] bool: the lineages that each connected cell can follow at `pseudotime` [cells]."""
        return (self.branch_time[self.lineage] > pseudotime[:, None]) & self.is_connected[:, None]

    @cached_property
    def is_reachable(self) -> np.ndarray:
        """[cells, lineages] bool: the lineages that each cell can follow at its true pseudotime."""
        return self.find_reachable_lineages(self.pseudotime)

    @cached_property
    def is_committed(self) -> np.ndarray:
        """[cells, lineages] bool: the cell can follow this lineage and no other."""
        return self.is_reachable & (self.is_reachable.sum(1, keepdims=True) == 1)

    @cached_property
    def committed_cell_counts(self) -> np.ndarray:
        """[lineages]."""
        return self.is_committed.sum(0)

    def select_cells(self, mask: np.ndarray) -> GroundTruth:
        return GroundTruth(self.pseudotime[mask], self.lineage[mask], self.day[mask], self.branch_time)


class TreeDataset(NamedTuple):
    layers: Layers
    is_root: np.ndarray  # [cells] bool: root cells as a user might specify them
    truth: GroundTruth
    simulation: Simulation  # also contains the cells with fewer than MIN_DETECTED_GENES


def simulate_tree(seed: int, prior: Prior, n_cells: int, n_genes: int, *, unspliced: bool = True) -> TreeDataset:
    """Simulate a data set from `prior`, conditional on its topology being a single tree."""
    prior = replace(prior, converging=0, parallel_lineages=0, no_trajectory=0, no_lag=0)
    generator = torch.Generator().manual_seed(seed)
    simulation = simulate(prior, n_sets=1, n_cells=n_cells, n_genes=n_genes, generator=generator, unspliced=unspliced)
    is_retained = (simulation.spliced[0] > 0).sum(1) >= MIN_DETECTED_GENES

    def select_retained(values: torch.Tensor) -> np.ndarray:
        return values[0, is_retained].numpy()

    layers = {"spliced": select_retained(simulation.spliced)}
    if simulation.unspliced is not None:
        layers["unspliced"] = select_retained(simulation.unspliced)
    n_lineages = int(simulation.lineage.max()) + 1
    truth = GroundTruth(
        pseudotime=select_retained(simulation.pseudotime),
        lineage=select_retained(simulation.lineage),
        day=select_retained(simulation.day),
        branch_time=simulation.branch_time[0, :n_lineages, :n_lineages].nan_to_num(NEVER).numpy(),
    )
    return TreeDataset(layers, select_retained(simulation.root), truth, simulation)


def simulate_random_tree(seed: int) -> TreeDataset:
    """Simulate a data set of random size. Three seeds in five give both layers; the others give time courses."""
    rng = np.random.default_rng(seed)
    has_unspliced = seed % 5 < 3
    if has_unspliced:
        prior = Prior(branching=0.75)
        n_cells = sample_log_uniform(300, 2000, rng)
        n_genes = sample_log_uniform(120, 400, rng)
    else:
        prior = Prior.time_courses(branching=0.75)
        n_cells = sample_log_uniform(150, 1000, rng)
        n_genes = sample_log_uniform(200, 1000, rng)
    return simulate_tree(seed, prior, int(n_cells), int(n_genes), unspliced=has_unspliced)


def sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return np.exp(rng.uniform(np.log(low), np.log(high)))
