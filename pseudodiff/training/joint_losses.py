"""The losses of the joint model, and the augmentation that is resampled at each training step."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from pseudodiff._models.joint.endpoints import compute_root_log_prior
from pseudodiff._models.joint.features.portraits import swap_layers
from pseudodiff._models.joint.network import JointNetwork
from pseudodiff._models.nn.layers import FeatureDict, concatenate_features
from pseudodiff._models.nn.readout import TruncatedLogistic
from pseudodiff.simulation.sampler import BatchedSampler
from pseudodiff.training.examples import Examples

# The probability that each kind of conditioning is unmasked. The keys are the prefixes of its feature names.
CONDITIONING_PROBABILITIES = {"root": 0.2, "terminal": 0.07, "stage": 0.1}
NO_TRAJECTORY_CONDITIONING_FACTOR = 0.4  # users rarely specify a root for steady-state tissue
EXPRESSION_ONLY_ROOT_PROBABILITY = 0.4
PROLIFERATION_SCORE_PROBABILITY = 0.65  # that a data set has the gene symbols which this score needs
GENE_SUBSAMPLING_PROBABILITY = 0.75
MAX_SUBSAMPLED_GENES = 96
LAYER_SWAP_PROBABILITY = 0.2
RANKING_TEMPERATURE = 0.05  # in pseudotime


def compute_joint_losses(network: JointNetwork, examples: Examples, generator: torch.Generator) -> dict[str, Tensor]:
    """The weighted scalar loss terms, whose sum is minimized. The keys are stored in `Model.history`."""
    examples, has_swapped_layers = _augment_batch(examples, generator)
    features = examples.features
    pseudotime = examples.landmark_pseudotime
    trunk_output = network.trunk(features)

    # As in inference, the root state is restricted to the neighborhood of the specified root cells.
    root_logits = (examples.root_probability + 1e-6).log() + compute_root_log_prior(features)
    root_index = torch.multinomial(root_logits.softmax(-1), 1, generator=generator)[:, 0]
    dataset_index = torch.arange(len(pseudotime), device=pseudotime.device)
    base_distribution = network.predict_base_distribution(features, trunk_output, dataset_index, root_index)

    directed_root_loss = -(examples.root_probability * trunk_output.root_log_probability).sum(-1)
    undirected_root_loss = -(examples.root_probability * trunk_output.undirected_root_log_probability).sum(-1)
    is_conditioned = concatenate_features(features.conditioning).flatten(1).any(1)
    direction_loss = binary_cross_entropy_with_logits(
        trunk_output.direction_logit, examples.has_direction.float(), reduction="none"
    )
    precedence_loss = _compute_precedence_loss(trunk_output.precedence_logits, features.conductance, pseudotime)
    dataset_losses = {  # each [datasets]; they apply only to data sets with a trajectory
        "root": torch.where(examples.has_direction, directed_root_loss, undirected_root_loss),
        # Data sets without a splicing delay are too rare to teach the undirected head to use the conditioning.
        "conditioning": 0.3 * undirected_root_loss * is_conditioned,
        "direction": 2 * direction_loss,
        "precedence": precedence_loss * ~has_swapped_layers,
        "auxiliary": 4 * (trunk_output.auxiliary_pseudotime - pseudotime).abs().mean(1),
        "absolute_error": 8 * (base_distribution.mean - pseudotime).abs().mean(1),
    }
    if examples.is_simulated:
        landmark_covariates = concatenate_features(examples.landmark_covariates)
        landmark_context = network.build_landmark_context(features, trunk_output, landmark_covariates)
        true_and_predicted = torch.stack([pseudotime, base_distribution.mean], -1)
        cell_covariates = concatenate_features(examples.cell_covariates)
        loc, scale = network.readout(landmark_context, examples.cell_coordinates, cell_covariates, true_and_predicted)
        dataset_losses["gaussian"] = base_distribution.compute_loss(pseudotime)
        dataset_losses["diffusion"] = 0.5 * network.compute_diffusion_loss(base_distribution, pseudotime, generator)
        cell_distribution = TruncatedLogistic(loc[..., 0], scale[..., 0])
        dataset_losses["readout"] = -cell_distribution.compute_log_density(examples.cell_pseudotime).mean(1)
        dataset_losses["ranking"] = 4 * _compute_ranking_loss(loc[..., 1], examples.cell_pseudotime)

    has_trajectory = examples.has_trajectory.float()
    losses = {name: (loss * has_trajectory).mean() for name, loss in dataset_losses.items()}
    losses["trajectory"] = 2 * binary_cross_entropy_with_logits(trunk_output.trajectory_logit, has_trajectory)
    return losses


def _augment_batch(examples: Examples, generator: torch.Generator) -> tuple[Examples, Tensor]:
    """Mask most of the conditioning and subsample the genes, so that a replayed batch differs at each step.

    Also returns the mask [datasets] of data sets whose layers were swapped, which reverses their splicing delay.
    """
    features = examples.features
    sampler = BatchedSampler(generator, len(examples.cell_pseudotime))
    conditioning_masks = _sample_conditioning_masks(examples, sampler)

    def mask_conditioning(feature_dict: FeatureDict) -> FeatureDict:
        return {name: values * conditioning_masks.get(name.split("_")[0], 1) for name, values in feature_dict.items()}

    gene_slice = _sample_gene_slice(features.genes["mean"].shape[1], sampler)
    portraits = {name: values[..., gene_slice].contiguous() for name, values in features.portraits.items()}
    # A specified root must override the splicing direction, so some data sets with a root get swapped layers.
    is_swapped = conditioning_masks["root"] & sampler.sample_bernoulli(LAYER_SWAP_PROBABILITY, 1, 1)
    portraits = {name: swapped.where(is_swapped, portraits[name]) for name, swapped in swap_layers(portraits).items()}
    has_proliferation_score = sampler.sample_bernoulli(PROLIFERATION_SCORE_PROBABILITY, 1, 1)
    features = features._replace(
        portraits=portraits,
        genes={name: values[:, gene_slice] for name, values in features.genes.items()},
        conditioning=mask_conditioning(features.conditioning),
        proliferation=features.proliferation * has_proliferation_score,
    )
    augmented = examples._replace(
        features=features,
        cell_covariates=mask_conditioning(examples.cell_covariates),
        landmark_covariates=mask_conditioning(examples.landmark_covariates),
    )
    return augmented, is_swapped.flatten()


def _sample_conditioning_masks(examples: Examples, sampler: BatchedSampler) -> dict[str, Tensor]:
    """For each kind of conditioning, sample the mask [datasets, 1, 1] of the data sets that keep it."""
    trajectory_factor = torch.where(examples.has_trajectory, 1, NO_TRAJECTORY_CONDITIONING_FACTOR)
    probability_factor = examples.is_simulated * trajectory_factor[:, None, None]
    masks = {
        name: sampler.sample_bernoulli(probability * probability_factor, 1, 1)
        for name, probability in CONDITIONING_PROBABILITIES.items()
    }
    # Expression-only data needs at least one kind of conditioning.
    has_other_conditioning = masks["terminal"] | masks["stage"]
    needs_root = sampler.sample_bernoulli(EXPRESSION_ONLY_ROOT_PROBABILITY, 1, 1) | ~has_other_conditioning
    is_expression_only = examples.features.quality["is_expression_only"][:, :1] > 0
    masks["root"] |= needs_root & is_expression_only
    return masks


def _sample_gene_slice(n_genes: int, sampler: BatchedSampler) -> slice:
    """Sample a slice of all genes, or a strided one of at most `MAX_SUBSAMPLED_GENES`."""
    should_subsample = sampler.sample_bernoulli(GENE_SUBSAMPLING_PROBABILITY)[0]
    stride = math.ceil(n_genes / MAX_SUBSAMPLED_GENES) if should_subsample else 1
    offset = int(sampler.sample_integers(stride)[0])
    return slice(offset, None, stride)


def _compute_ranking_loss(prediction: Tensor, pseudotime: Tensor) -> Tensor:
    """The pairwise ranking loss [datasets]: a smooth fraction of discordant cell pairs, with near ties downweighted.

    `prediction` and the true `pseudotime` are [datasets, cells].
    """
    true_difference = pseudotime[:, None] - pseudotime[..., None]
    pair_weight = (true_difference / (2 * RANKING_TEMPERATURE)).clamp(0, 1)
    discordance = softplus((prediction[..., None] - prediction[:, None]) / RANKING_TEMPERATURE).log1p()
    return (pair_weight * discordance).sum((1, 2)) / (pair_weight.sum((1, 2)) + 1e-6)


def _compute_precedence_loss(logits: Tensor, conductance: Tensor, pseudotime: Tensor) -> Tensor:
    """The precedence loss [datasets]: the weighted logistic loss of which of two neighboring landmarks is later.

    It provides many labels per data set, whereas the root provides one. `logits` and `conductance` are
    [datasets, landmarks, landmarks], and `pseudotime` is [datasets, landmarks].
    """
    true_difference = pseudotime[:, None] - pseudotime[..., None]
    pair_weight = (conductance + 0.01) * true_difference.abs().clamp(max=0.15)
    logistic_loss = softplus(-logits * true_difference.sign())
    return 3 * (pair_weight * logistic_loss).sum((1, 2)) / (pair_weight.sum((1, 2)) + 1e-6)
