"""Training examples of the joint model from real cells with known time points or stages."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pseudodiff._models.joint.cells import Cells
from pseudodiff._models.joint.sampling import MIN_CELLS, infer_posterior
from pseudodiff._models.model import Model
from pseudodiff._preprocessing.sparse import CSRArrays
from pseudodiff.simulation.sampler import BatchedSampler
from pseudodiff.training.examples import Examples, Targets, build_examples

DATASETS_PER_BATCH = 8
N_PSEUDO_LABEL_SAMPLES = 40
VALIDATION_CELL_FRACTION = 0.3
MAX_EXAMPLE_CELLS = 2000
MAX_EXAMPLE_GENES = 800
ROOT_QUANTILE = 0.02


@dataclass(frozen=True)
class PseudoLabeledCells:
    """Real cells with samples of their pseudotime, which serve as training targets."""

    counts: Tensor  # [cells, layers, genes]
    pseudotime_samples: Tensor  # [cells, samples]

    @property
    def has_unspliced(self) -> bool:
        return self.counts.shape[1] == 2

    def select_cells(self, indices: Tensor) -> PseudoLabeledCells:
        return PseudoLabeledCells(self.counts[indices], self.pseudotime_samples[indices])

    def split_cells(self, generator: torch.Generator) -> tuple[PseudoLabeledCells, PseudoLabeledCells]:
        """Split into training and validation cells. Both get all cells if the latter would be under `MIN_CELLS`."""
        permutation = torch.randperm(len(self.counts), generator=generator, device=generator.device)
        n_validation_cells = round(len(permutation) * VALIDATION_CELL_FRACTION)
        if n_validation_cells < MIN_CELLS:
            shuffled = self.select_cells(permutation)
            return shuffled, shuffled
        return self.select_cells(permutation[n_validation_cells:]), self.select_cells(permutation[:n_validation_cells])


def create_pseudo_labels(teacher: Model, cells: Cells, seed: int, device: str) -> PseudoLabeledCells:
    """Label `cells` with the mean of their time point rank and a posterior sample of `teacher` given the time points.

    The rank alone is too noisy a target. Cells without a time point get the posterior sample.
    """
    assert cells.stage is not None
    posterior = infer_posterior(teacher.network, cells, n_samples=N_PSEUDO_LABEL_SAMPLES, seed=seed, device=device)
    layers = [CSRArrays.from_dense(layer.numpy()) for layer in cells.layers]
    posterior_samples = torch.tensor(posterior.sample_pseudotime(layers, cells, 0)[:, :-2])
    timepoint_rank = cells.stage[:, None]
    pseudo_labels = torch.where(timepoint_rank.isnan(), posterior_samples, (posterior_samples + timepoint_rank) / 2)
    return PseudoLabeledCells(torch.stack(cells.layers, 1).to(device), pseudo_labels.to(device))


def sample_timepoint_examples(dataset: PseudoLabeledCells, generator: torch.Generator) -> Examples:
    """Sample a batch of augmented copies of `dataset`: subsets of its cells and genes, with random capture rates."""
    sampler = BatchedSampler(generator, DATASETS_PER_BATCH)
    n_total_cells, _, n_total_genes = dataset.counts.shape
    cell_fraction = float(sampler.sample_uniform(0.5, 1)[0])
    gene_fraction = float(sampler.sample_uniform(0.7, 1)[0])
    n_cells = max(MIN_CELLS, round(min(n_total_cells, MAX_EXAMPLE_CELLS) * cell_fraction))
    n_genes = round(min(n_total_genes, MAX_EXAMPLE_GENES) * gene_fraction)
    cell_indices = sampler.sample_uniform(0, 1, n_total_cells).argsort(1)[:, :n_cells]
    gene_indices = sampler.sample_uniform(0, 1, n_total_genes).argsort(1)[:, :n_genes]
    subsets = [dataset.counts[rows][..., columns] for rows, columns in zip(cell_indices, gene_indices, strict=True)]
    counts = torch.stack(subsets)  # [datasets, cells, layers, genes]
    capture_log_sd = sampler.sample_uniform(0, 0.4, 1, 1, 1)
    counts *= torch.exp(capture_log_sd * sampler.sample_normal(1, 1, n_genes))

    sample_index = sampler.sample_integers(dataset.pseudotime_samples.shape[1], 1)
    pseudotime = dataset.pseudotime_samples[cell_indices, sample_index]
    # The losses unmask this root only for expression-only data.
    is_root = pseudotime == pseudotime.quantile(ROOT_QUANTILE, 1, keepdim=True, interpolation="lower")
    cells = Cells(counts[:, :, -1], root=is_root).with_layers(counts.unbind(2))
    all_true = torch.ones_like(pseudotime, dtype=torch.bool)
    targets = Targets(
        pseudotime, descends_from_root=all_true, has_trajectory=all_true[:, 0], has_direction=all_true[:, 0]
    )
    examples = build_examples(cells, targets, generator)

    minimum, maximum = examples.landmark_pseudotime.aminmax(dim=1, keepdim=True)
    rescaled_pseudotime = 0.03 + 0.94 * (examples.landmark_pseudotime - minimum) / (maximum - minimum + 1e-6)
    return examples._replace(landmark_pseudotime=rescaled_pseudotime, is_simulated=False)
