"""Posterior sampling of every cell's pseudotime from a single gene."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pseudodiff._models.gene.curve import (
    N_BINS,
    PhaseCurveMixture,
    compute_monomials,
    compute_responsibilities,
    get_bin_centers,
)
from pseudodiff._models.gene.features import (
    MAX_CONTEXT_CELLS,
    MAX_TOKENS,
    Portrait,
    expand_tails,
    extract_portrait_features,
)
from pseudodiff._models.gene.fitting import OptimizationPhase, fit_curves, initialize_latents
from pseudodiff._models.gene.network import Encoding, GeneNetwork
from pseudodiff._models.gene.preprocessing import clip_and_scale, impute_censored_values
from pseudodiff._models.nn.stratified_sampling import sample_stratified_uniform
from pseudodiff._precision import use_float32

N_LANDMARK_SETS = 4  # random subsets of the cells, among which the posterior samples are divided
SAMPLE_CHUNK_SIZE = 25
READOUT_CHUNK_SIZE = 25_000  # cells x samples
MAX_CELLS_WITHOUT_GRID = 6000
GRID_SPACING = 0.04  # in standard deviations; much smaller than the distance between landmarks
N_REFITS = 6  # fast fits to other subsamples, which test the stability of the direction
REFIT_PHASE = OptimizationPhase(n_starts=8, n_cells=300, n_iterations=8, damping=150)
MIN_DIRECTION_CORRELATION = 0.5  # an ordering with a higher correlation with the posterior mean has the same direction


class GenePosterior(NamedTuple):
    samples: np.ndarray  # [cells, samples], each sample scaled to [0, 1]
    direction_confidence: float


@use_float32()
@torch.inference_mode()
def sample_gene(network: GeneNetwork, values: np.ndarray, *, n_samples: int, seed: int) -> GenePosterior:
    """Sample the pseudotime posterior given one gene's smoothed (spliced, unspliced) `values` [cells, 2]."""
    n_cells = len(values)
    device = next(network.parameters()).device
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so that the noise is identical on every device
    sorted_indices = np.lexsort(values.T)  # makes the landmarks independent of the input order of the cells
    permutations = [
        sorted_indices[torch.randperm(n_cells, generator=generator).numpy()] for _ in range(N_LANDMARK_SETS)
    ]
    shuffled = torch.as_tensor(clip_and_scale(values)[np.stack(permutations)], dtype=torch.float32, device=device)

    # Fit one curve per hypothesis of the encoder, and select a curve for each posterior sample.
    portraits = extract_portrait_features(shuffled, min(n_cells, MAX_TOKENS))
    encoding = network.encode(portraits.features)
    initial_latents = _initialize_hypothesis_latents(network, portraits, encoding)
    monomials = compute_monomials(impute_censored_values(shuffled[0], MAX_CONTEXT_CELLS, generator)[None])
    curves, curve_probability = fit_curves(
        initial_latents.flatten(0, 1), encoding.hypothesis_logits.flatten(), monomials, network.log_rates
    )
    uniform = sample_stratified_uniform(generator, n_samples).to(device)
    curve_index = torch.searchsorted(curve_probability.cumsum(0)[:-1], uniform)

    samples = np.empty((n_cells, n_samples), np.float32)
    for set_index, permutation in enumerate(permutations[:n_samples]):
        portrait = Portrait._make(field[set_index, None] for field in portraits)
        tokens = encoding.tokens[set_index, None]
        columns = slice(set_index, None, N_LANDMARK_SETS)
        set_samples = _sample_landmark_set(network, portrait, tokens, curves, curve_index[columns], generator)
        samples[permutation, columns] = set_samples.cpu().numpy()
    samples -= samples.min(0)
    samples /= samples.max(0)

    # All samples depend on one fit, which can converge to either direction. Refits to other cells detect that.
    posterior_mean = samples.mean(1)[permutations[0]]
    refit_agreement = _compute_refit_agreement(
        network, shuffled[0], posterior_mean, initial_latents, encoding.hypothesis_logits, generator
    )
    context_samples = samples[permutations[0][:MAX_CONTEXT_CELLS]]
    sample_agreement = _has_same_direction(context_samples.T, posterior_mean[:MAX_CONTEXT_CELLS]).mean()
    return GenePosterior(samples, float(sample_agreement * refit_agreement))


def _initialize_hypothesis_latents(network: GeneNetwork, portraits: Portrait, encoding: Encoding) -> Tensor:
    """The initial curve latents [landmark_sets, hypotheses, latents] of each hypothesis."""
    _, n_hypotheses, n_tokens, _ = encoding.bin_logits.shape
    unspliced = portraits.monomials[:, :n_tokens, 2].repeat_interleave(n_hypotheses, 0)
    responsibilities = encoding.bin_logits.flatten(0, 1).exp().mT
    return initialize_latents(responsibilities, unspliced, network.log_rates).unflatten(0, (-1, n_hypotheses))


def _compute_refit_agreement(
    network: GeneNetwork,
    values: Tensor,
    posterior_mean: np.ndarray,
    initial_latents: Tensor,
    hypothesis_logits: Tensor,
    generator: torch.Generator,
) -> float:
    """Probability that a fit to a subsample of `values` [cells, 2] has the direction of `posterior_mean` [cells]."""
    agreements = []
    for refit_index in range(N_REFITS):
        set_index = refit_index % N_LANDMARK_SETS
        permutation = torch.randperm(len(values), generator=generator)
        subsample = impute_censored_values(values[permutation], REFIT_PHASE.n_cells, generator)
        monomials = compute_monomials(subsample[None])
        curves, curve_probability = fit_curves(
            initial_latents[set_index], hypothesis_logits[set_index], monomials, network.log_rates, [REFIT_PHASE]
        )
        responsibilities, _ = compute_responsibilities(curves.compute_coefficients(), monomials)
        pseudotime = (get_bin_centers(values.device) @ responsibilities).cpu().numpy()
        subsample_mean = posterior_mean[permutation[: REFIT_PHASE.n_cells].numpy()]
        agreements.append(curve_probability.cpu().numpy() @ _has_same_direction(pseudotime, subsample_mean))
    return min(float(np.mean(agreements)), 1)


def _has_same_direction(pseudotime: np.ndarray, posterior_mean: np.ndarray) -> np.ndarray:
    """Mask [orderings] of the rows of `pseudotime` [orderings, cells] that correlate with `posterior_mean` [cells]."""
    centered = pseudotime - pseudotime.mean(1, keepdims=True)
    centered_mean = posterior_mean - posterior_mean.mean()
    threshold = MIN_DIRECTION_CORRELATION * np.linalg.norm(centered, axis=1) * np.linalg.norm(centered_mean)
    return centered @ centered_mean > threshold


def _sample_landmark_set(
    network: GeneNetwork,
    portrait: Portrait,
    tokens: Tensor,
    curves: PhaseCurveMixture,
    curve_index: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """Pseudotime samples [cells, samples], with the first cells as landmarks and one `curve_index` per sample."""
    device = tokens.device
    n_landmarks = tokens.shape[1]
    n_samples = len(curve_index)
    landmarks = portrait.points[:, :n_landmarks]
    coefficients = curves.compute_coefficients()
    time_warp = network.time_warp(curves, portrait.monomials.shape[1])

    def compute_bin_logits(points: Tensor) -> Tensor:
        """Log probability [curves, cells, N_BINS] of the pseudotime bins of `points` [1, cells, 2]."""
        responsibilities, _ = compute_responsibilities(coefficients, compute_monomials(expand_tails(points)))
        return time_warp.compute_bin_logits(responsibilities)

    def sample_landmark_pseudotime(bin_logits: Tensor) -> Tensor:
        noise = torch.randn(network.diffusion.n_steps + 1, len(bin_logits), n_landmarks, generator=generator)
        return network.sample_pseudotime(tokens, landmarks, bin_logits, noise.to(device))

    bin_logits = compute_bin_logits(landmarks)
    sample_chunks = [sample_landmark_pseudotime(bin_logits[chunk]) for chunk in curve_index.split(SAMPLE_CHUNK_SIZE)]
    landmark_pseudotime = torch.cat(sample_chunks).T.contiguous()  # [landmarks, samples]
    bin_index = (landmark_pseudotime * N_BINS).long().clamp(max=N_BINS - 1)
    flat_bin_index = curve_index * N_BINS + bin_index  # into the flattened axes [curves, N_BINS]
    landmark_logits = bin_logits.transpose(0, 1).flatten(1).gather(1, flat_bin_index)

    def sample_cell_pseudotime(points: Tensor) -> Tensor:
        neighborhood = network.readout.find_neighborhood(tokens, landmarks, points[None])
        # An anchor's bias is the log probability of its sampled bin for the cell, minus that for the anchor itself.
        neighbor_bin_index = neighborhood.gather_values(flat_bin_index[None]).flatten(1)
        cell_logits = compute_bin_logits(points[None]).transpose(0, 1).flatten(1).gather(1, neighbor_bin_index)
        anchor_bias = cell_logits.unflatten(1, (-1, n_samples)) - neighborhood.gather_values(landmark_logits[None])
        uniform = sample_stratified_uniform(generator, 2, len(points), n_samples).to(device)
        return network.readout.sample(neighborhood, landmark_pseudotime, anchor_bias, uniform)

    pseudotime = landmark_pseudotime
    query_points, query_index = _round_to_grid(portrait.points[0, n_landmarks:])
    if len(query_points):
        point_chunks = query_points.split(max(READOUT_CHUNK_SIZE // n_samples, 16))
        query_pseudotime = torch.cat([sample_cell_pseudotime(chunk) for chunk in point_chunks])
        pseudotime = torch.cat([landmark_pseudotime, query_pseudotime[query_index]])
    warp_noise = torch.randn(n_samples, 2, generator=generator).to(device)
    return time_warp.transform_pseudotime(pseudotime, curve_index, warp_noise)


def _round_to_grid(points: Tensor) -> tuple[Tensor, Tensor | slice]:
    """The unique grid points nearest to `points` [cells, 2], and each cell's index among them.

    Up to `MAX_CELLS_WITHOUT_GRID` points are returned unchanged.
    """
    if len(points) <= MAX_CELLS_WITHOUT_GRID:
        return points, slice(None)
    grid_coordinates = (points / GRID_SPACING).round()
    grid_keys = grid_coordinates[:, 0].long() * 2**16 + grid_coordinates[:, 1].long()
    unique_keys, inverse_index = grid_keys.unique(return_inverse=True)
    unique_coordinates = grid_coordinates.new_empty(len(unique_keys), 2).index_copy_(0, inverse_index, grid_coordinates)
    return GRID_SPACING * unique_coordinates, inverse_index
