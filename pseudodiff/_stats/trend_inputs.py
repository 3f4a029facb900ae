"""The weighted cells and the expression from which the trends of all genes are estimated."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from pseudodiff._preprocessing.subsampling import subsample_by_priority
from pseudodiff._stats import trends
from pseudodiff._stats.composition import remove_common_trend


@dataclass(frozen=True)
class TrendInputs:
    cells: np.ndarray  # [cells] sorted indices into adata.obs
    weights: np.ndarray  # [lineages, cells] 0 outside a lineage
    pseudotime: np.ndarray  # [cells] the posterior mean
    samples: np.ndarray  # [cells, samples]
    is_dominant_mode: np.ndarray  # [samples] bool
    spliced: sp.csr_matrix  # [cells, genes] normalized
    unspliced: sp.csr_matrix  # [cells, genes]

    def subsample(self) -> TrendInputs:
        """Return at most `MAX_SUBSAMPLE_CELLS` cells."""
        return self._select_rows(*subsample_lineages(self.weights, trends.MAX_SUBSAMPLE_CELLS))

    def select_lineage(self, index: int = 0) -> TrendInputs:
        """Return the cells of one lineage, with the expression corrected for composition bias along it."""
        rows = np.flatnonzero(self.weights[index])
        lineage = self._select_rows(rows, self.weights[index, rows][None])
        spliced = remove_common_trend(lineage.spliced, lineage.pseudotime, lineage.weights[0])
        unspliced = remove_common_trend(lineage.unspliced, lineage.pseudotime, lineage.weights[0])
        return replace(lineage, spliced=spliced, unspliced=unspliced)

    def select_lineages(self) -> list[TrendInputs]:
        return [self.select_lineage(index) for index in range(len(self.weights))]

    def select_genes(self, genes: np.ndarray) -> TrendInputs:
        return replace(self, spliced=self.spliced[:, genes], unspliced=self.unspliced[:, genes])

    def make_mean_smoother(self) -> trends.Smoother:
        """Build the first lineage's smoother along the posterior mean, which is less noisy than a single sample."""
        return trends.make_smoother(self.pseudotime[:, None], self.weights[0], bootstrap=False)

    def make_posterior_smoother(self, max_samples: int | None = None) -> trends.Smoother:
        """Build the first lineage's smoother along each posterior sample, with a bootstrap of the cells."""
        return trends.make_smoother(self.samples[:, :max_samples], self.weights[0])

    def _select_rows(self, rows: np.ndarray, weights: np.ndarray) -> TrendInputs:
        if len(rows) == len(self.cells):
            return replace(self, weights=weights)
        return replace(
            self,
            cells=self.cells[rows],
            weights=weights,
            pseudotime=self.pseudotime[rows],
            samples=self.samples[rows],
            spliced=self.spliced[rows],
            unspliced=self.unspliced[rows],
        )


def subsample_lineages(weights: np.ndarray, max_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of at most `max_cells` columns of `weights` [lineages, cells], and their adjusted weights.

    Every lineage has the same total priority, so a rare one retains its cells.
    """
    priority = (weights / weights.sum(1, keepdims=True)).sum(0)
    candidates = np.flatnonzero(priority)
    selected, adjusted_priority = subsample_by_priority(candidates, priority[candidates], max_cells)
    return selected, weights[:, selected] * (adjusted_priority / priority[selected])
