"""The batches, losses and training task of the per-gene model."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pseudodiff._kinetics import RatePrior
from pseudodiff._models.gene.curve import PhaseCurveMixture, build_curve, compute_responsibilities, get_bin_centers
from pseudodiff._models.gene.features import MAX_CONTEXT_CELLS, MAX_TOKENS, extract_portrait_features
from pseudodiff._models.gene.fitting import initialize_latents, run_gauss_newton
from pseudodiff._models.gene.network import GeneNetwork, compute_bin_cross_entropy
from pseudodiff.simulation.sampler import BatchedSampler
from pseudodiff.simulation.single_gene import simulate_genes
from pseudodiff.training.loop import Task

TOKENS_PER_BATCH = 1300
# Tokens per gene, sampled uniformly. Low counts are the most frequent: they are cheap, and teach shapes nearly as well.
TOKEN_COUNTS = (30, 40, 40, 40, 40, 64, 64, 64, MAX_TOKENS, MAX_TOKENS)
READOUT_CELLS_PER_BATCH = 160
FULL_CONTEXT_PROBABILITY = 0.7  # that a batch has MAX_CONTEXT_CELLS cells
HARD_GENE_FRACTION = 0.5
BATCH_REUSE = 3
MAX_VALIDATION_BATCHES = 24

# Genes per batch that get a Gauss-Newton curve fit. The fit is expensive, and only the time-warp and diffusion
# losses use it.
FITTED_GENES_PER_BATCH = 8
N_GAUSS_NEWTON_ITERATIONS = 16
GAUSS_NEWTON_DAMPING = 500
HYPOTHESIS_ERROR_SCALE = 0.07  # pseudotime error of a hypothesis that has the correct shape

NON_WINNER_WEIGHT = 0.03  # gives a gradient to hypotheses that rarely have the lowest loss
WINNER_TEMPERATURE = 0.04  # hypotheses within about this loss of the winner share its target probability


class GeneExamples(NamedTuple):
    """A training batch of phase portraits."""

    features: Tensor  # [genes, tokens, features]
    coordinates: Tensor  # [genes, tokens + readout cells, 2]
    pseudotime: Tensor  # [genes, tokens + readout cells]
    fitted_gene_indices: Tensor  # [fitted genes]
    curve: PhaseCurveMixture  # of the fitted genes
    responsibilities: Tensor  # [fitted genes, bins, tokens]
    n_cells: int  # per gene, in the simulation


def create_gene_task(rate_prior: RatePrior, validation_fraction: float) -> Task:
    """`validation_fraction`, from 0 to 1, scales the number of validation batches."""
    generate_batch = partial(simulate_gene_examples, rate_prior)

    def generate_validation_batches(generator: torch.Generator) -> list[GeneExamples]:
        n_batches = max(1, round(MAX_VALIDATION_BATCHES * validation_fraction))
        return [generate_batch(generator) for _ in range(n_batches)]

    return Task(generate_batch, compute_gene_losses, generate_validation_batches, BATCH_REUSE)


def simulate_gene_examples(rate_prior: RatePrior, generator: torch.Generator) -> GeneExamples:
    """Simulate a batch of genes, and fit phase curves to `FITTED_GENES_PER_BATCH` of them."""
    sampler = BatchedSampler(generator, 1)
    n_tokens = TOKEN_COUNTS[int(sampler.sample_integers(len(TOKEN_COUNTS)))]
    n_genes = TOKENS_PER_BATCH // n_tokens
    n_retained_cells = n_tokens + READOUT_CELLS_PER_BATCH // n_genes
    if sampler.sample_bernoulli(FULL_CONTEXT_PROBABILITY):
        n_cells = MAX_CONTEXT_CELLS
    else:
        n_cells = round(float(sampler.sample_log_uniform(n_retained_cells, MAX_CONTEXT_CELLS)))
    simulation = simulate_genes(
        rate_prior, n_genes=n_genes, n_cells=n_cells, generator=generator, hard_fraction=HARD_GENE_FRACTION
    )
    coordinates, features, monomials = extract_portrait_features(simulation.values, n_tokens)

    gene_permutation = sampler.sample_uniform(0, 1, n_genes)[0].argsort()
    fitted_gene_indices = gene_permutation[:FITTED_GENES_PER_BATCH]
    fitted_monomials = monomials[fitted_gene_indices]
    curve = _fit_curves(fitted_monomials, simulation.pseudotime[fitted_gene_indices], rate_prior, generator)
    return GeneExamples(
        features=features,
        coordinates=coordinates[:, :n_retained_cells].clone(),
        pseudotime=simulation.pseudotime[:, :n_retained_cells].clone(),
        fitted_gene_indices=fitted_gene_indices,
        curve=curve,
        responsibilities=compute_responsibilities(curve.compute_coefficients(), fitted_monomials[:, :n_tokens])[0],
        n_cells=n_cells,
    )


def _fit_curves(
    monomials: Tensor, pseudotime: Tensor, rate_prior: RatePrior, generator: torch.Generator
) -> PhaseCurveMixture:
    """Fit curves to `monomials` [genes, cells, 6], starting from the perturbed true `pseudotime` [genes, cells]."""
    log_rate_moments = rate_prior.compute_log_moments().to(monomials.device)
    bin_probabilities = _simulate_hypothesis(pseudotime, BatchedSampler(generator, len(pseudotime)))
    initial_latents = initialize_latents(bin_probabilities, monomials[..., 2], log_rate_moments)
    latents = run_gauss_newton(
        initial_latents, monomials, log_rate_moments, N_GAUSS_NEWTON_ITERATIONS, GAUSS_NEWTON_DAMPING
    )[0]
    return build_curve(latents, log_rate_moments)


def _simulate_hypothesis(pseudotime: Tensor, sampler: BatchedSampler) -> Tensor:
    """Simulate the bin probabilities [genes, bins, cells] of a hypothesis with the correct shape.

    The true `pseudotime` [genes, cells] gets a smooth warp and Gaussian noise, and is binned with a Student's t kernel.
    """
    frequencies = torch.tensor([[1], [2]], device=pseudotime.device)
    sine_basis = torch.sin(torch.pi * pseudotime[:, None] * frequencies)
    warp = HYPOTHESIS_ERROR_SCALE * (sampler.sample_normal(2, 1) * sine_basis).sum(1)
    noise = HYPOTHESIS_ERROR_SCALE / 2 * sampler.sample_normal(pseudotime.shape[1])
    perturbed_pseudotime = pseudotime + warp + noise
    residual = (perturbed_pseudotime[:, None] - get_bin_centers(pseudotime.device)[:, None]) / HYPOTHESIS_ERROR_SCALE
    return (-3 * residual.square().log1p()).softmax(1)


def compute_gene_losses(network: GeneNetwork, examples: GeneExamples, generator: torch.Generator) -> dict[str, Tensor]:
    """The weighted scalar loss terms. The keys are stored in `Model.history`.

    The `bins` term is a winner-takes-all loss: it trains mainly the hypothesis that is closest to the true pseudotime.
    """
    n_tokens = examples.features.shape[1]
    token_coordinates = examples.coordinates[:, :n_tokens]
    token_pseudotime = examples.pseudotime[:, :n_tokens]
    tokens, bin_logits, hypothesis_logits = network.encode(examples.features)
    bin_loss = compute_bin_cross_entropy(bin_logits, token_pseudotime)  # [genes, hypotheses]
    winner_probability = torch.softmax(-bin_loss.detach() / WINNER_TEMPERATURE, -1)

    fitted = examples.fitted_gene_indices
    time_warp = network.time_warp(examples.curve, examples.n_cells)
    warped_logits = time_warp.compute_bin_logits(examples.responsibilities)
    diffusion_loss = network.compute_diffusion_loss(
        tokens[fitted], token_coordinates[fitted], warped_logits.detach(), token_pseudotime[fitted], generator
    )
    neighborhood = network.readout.find_neighborhood(tokens, token_coordinates, examples.coordinates[:, n_tokens:])
    log_density = network.readout.compute_log_density(neighborhood, token_pseudotime, examples.pseudotime[:, n_tokens:])
    return {
        "bins": bin_loss.amin(1).mean() + NON_WINNER_WEIGHT * bin_loss.mean(),
        "hypothesis": 0.2 * cross_entropy(hypothesis_logits, winner_probability),
        "time_warp": 0.3 * compute_bin_cross_entropy(warped_logits[:, None], token_pseudotime[fitted]).mean(),
        "diffusion": 0.5 * diffusion_loss.mean(),
        "readout": -0.2 * log_density.mean(),
    }
