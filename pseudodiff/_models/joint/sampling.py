"""Posterior inference with the joint model: from a context set of cells to samples of the landmarks' pseudotimes."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from pseudodiff._models.joint.cell_embedder import fit_cell_embedder
from pseudodiff._models.joint.cells import Cells
from pseudodiff._models.joint.features.extraction import (
    N_ENCODED_GENES,
    Features,
    build_cell_covariates,
    extract_features,
)
from pseudodiff._models.joint.features.landmarks import Landmarks, sample_landmarks
from pseudodiff._models.joint.gaussian_head import LowRankGaussian
from pseudodiff._models.joint.network import JointNetwork
from pseudodiff._models.joint.posterior import Diagnostics, LandmarkSamples, Posterior
from pseudodiff._models.joint.root import (
    Consensus,
    compute_direction_evidence,
    compute_root_probability,
    compute_root_region_probability,
    find_consensus,
    is_early_root,
    sample_roots,
)
from pseudodiff._models.joint.trunk import TrunkOutput
from pseudodiff._models.nn.layers import concatenate_features
from pseudodiff._models.nn.readout import LandmarkContext
from pseudodiff._precision import use_float32

MAX_CONTEXT_CELLS = 6000
MIN_CELLS = 30
MIN_GENES = 10
N_LANDMARK_SETS = 10  # independent clusterings over which the root posterior is averaged
N_SAMPLED_LANDMARK_SETS = 5  # the first of those, among which the posterior samples are divided
# Genes beyond the first N_ENCODED_GENES are encoded only above this structure score. Others would only add noise.
MIN_STRUCTURE_SCORE = 0.03
# Roots sampled at once. The first batch determines the consensus, which is therefore independent of `n_samples`.
ROOT_BATCH_SIZE = 50


class _AntitheticSamples(NamedTuple):
    pseudotime: Tensor  # [N_SAMPLED_LANDMARK_SETS, landmarks, 2 * pairs per landmark set]
    root_pseudotime: Tensor  # [at least pairs] consensus pseudotime of each pair's root
    consensus: Consensus


@use_float32()
@torch.inference_mode()
def infer_posterior(network: JointNetwork, context: Cells, *, n_samples: int, seed: int, device: str) -> Posterior:
    """The pseudotime posterior given the `context` cells [cells, genes], none of which may be empty."""
    if device != "cpu":
        network = copy.deepcopy(network).to(device)
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so that the noise is identical on every device
    context = context.map(lambda values: values[None].to(device))
    cell_embedder, cells, coordinates, structure_scores = fit_cell_embedder(context, generator)

    # Cluster the cells into several landmark sets, and predict the root in each.
    coordinates = coordinates.expand(N_LANDMARK_SETS, -1, -1)
    log_depth = cells.compute_log_depth()
    landmarks = sample_landmarks(coordinates, log_depth, generator)
    n_genes = int((structure_scores > MIN_STRUCTURE_SCORE).sum().clamp(N_ENCODED_GENES, 2 * N_ENCODED_GENES))
    features = extract_features(cells, coordinates, structure_scores, landmarks, n_genes)
    trunk_output = network.trunk(features)
    root_probability = compute_root_probability(features, trunk_output, landmarks.size)

    n_pairs = math.ceil(n_samples / (2 * N_SAMPLED_LANDMARK_SETS)) * N_SAMPLED_LANDMARK_SETS
    samples = _sample_landmark_sets(network, features, trunk_output, landmarks, root_probability, n_pairs, generator)
    root_pseudotime = samples.root_pseudotime.repeat_interleave(2)[:n_samples]

    # Conditioning on a direction implies that a trajectory exists, so every sample is then ordered.
    trajectory_support = float(trunk_output.trajectory_logit.sigmoid().mean())
    ordered_fraction = 1 if cells.specifies_direction else trajectory_support
    is_unordered = (torch.randperm(n_pairs, generator=generator) + 0.5) / n_pairs > ordered_fraction
    is_unordered[root_pseudotime.argmin() // 2] = False  # one ordered pair keeps the posterior mean informative

    consensus = samples.consensus
    evidence = compute_direction_evidence(network.trunk, features, trunk_output, landmarks.size, consensus.pseudotime)
    is_dominant_mode = is_early_root(root_pseudotime).cpu().numpy()
    diagnostics = Diagnostics(is_dominant_mode, consensus.direction_confidence, trajectory_support, evidence)

    # Collect the inputs that the readout needs for any cell.
    mean_log_depth = log_depth.mean(1, keepdim=True)
    covariates = concatenate_features(build_cell_covariates(cells, log_depth - mean_log_depth))
    landmark_context = network.build_landmark_context(features, trunk_output, landmarks.mean(covariates))
    landmark_samples = LandmarkSamples(
        network.readout,
        LandmarkContext._make(field[:N_SAMPLED_LANDMARK_SETS] for field in landmark_context),
        landmarks.distance_scale[:N_SAMPLED_LANDMARK_SETS],
        mean_log_depth,
        samples.pseudotime,
        compute_root_region_probability(features, landmarks, root_probability),
        is_unordered.to(device),
        n_samples,
        seed,
    )
    return Posterior(diagnostics, cell_embedder, landmark_samples)


def _sample_landmark_sets(
    network: JointNetwork,
    features: Features,
    trunk_output: TrunkOutput,
    landmarks: Landmarks,
    root_probability: Tensor,
    n_pairs: int,
    generator: torch.Generator,
) -> _AntitheticSamples:
    """For each of `n_pairs` antithetic pairs, sample a root, predict its base distribution and run the diffusion."""
    set_index = torch.arange(ROOT_BATCH_SIZE, device=root_probability.device) % N_SAMPLED_LANDMARK_SETS
    pair_batches = []
    root_pseudotime_batches = []
    for batch_start in range(0, n_pairs, ROOT_BATCH_SIZE):
        root_index = sample_roots(features, root_probability, set_index, generator)
        unique_roots, inverse_index = torch.stack([set_index, root_index]).unique(dim=1, return_inverse=True)
        unique_base = network.predict_base_distribution(features, trunk_output, *unique_roots)
        base = LowRankGaussian._make(field[inverse_index] for field in unique_base)
        if batch_start == 0:
            consensus = find_consensus(landmarks, root_probability, set_index, root_index, base.mean)
        base = LowRankGaussian._make(field[: n_pairs - batch_start] for field in base)
        pair_batches.append(_sample_antithetic_pairs(network, base, generator))
        root_pseudotime_batches.append(consensus.pseudotime[set_index, root_index])

    pairs = torch.cat(pair_batches).unflatten(0, (-1, N_SAMPLED_LANDMARK_SETS))  # [pairs per set, sets, landmarks, 2]
    pseudotime = pairs.permute(1, 2, 0, 3).flatten(2)
    return _AntitheticSamples(pseudotime, torch.cat(root_pseudotime_batches), consensus)


def _sample_antithetic_pairs(network: JointNetwork, base: LowRankGaussian, generator: torch.Generator) -> Tensor:
    """Two pseudotime samples [roots, landmarks, 2] per base distribution, with noise of opposite signs."""
    noise = torch.randn(network.diffusion.n_steps + 1, *base.mean.shape, generator=generator).to(base.mean.device)
    duplicated_base = LowRankGaussian._make(torch.cat([field, field]) for field in base)
    pseudotime = network.sample_pseudotime(duplicated_base, torch.cat([noise, -noise], 1))
    return torch.stack(pseudotime.chunk(2), -1)
