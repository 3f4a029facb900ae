"""The batches, losses and training task of the lineage model."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from pseudodiff._models.lineage.network import LineageNetwork, PairPredictions
from pseudodiff._models.lineage.spanning_trees import build_laplacian, compute_edge_weights
from pseudodiff.training.lineage_examples import Example, simulate_examples
from pseudodiff.training.loop import Task

MIN_SEED = 1_000_000  # lower seeds are reserved for the benchmarks
MIN_CLUSTER_EXAMPLES = 4  # per batch
MAX_VALIDATION_BATCHES = 48
BATCH_REUSE = 9  # simulating a batch costs much more than a step
LABEL_SMOOTHING = 0.01

ExampleStack = dict[str, Tensor]  # examples with equal node counts, stacked along a leading axis
Losses = dict[str, Tensor]


class LineageBatch(NamedTuple):
    cluster_stacks: tuple[ExampleStack, ...]
    group_stacks: tuple[ExampleStack, ...]


def create_lineage_task(validation_fraction: float) -> Task:
    """`validation_fraction`, from 0 to 1, scales the number of validation batches."""

    def sample_validation_batches(generator: torch.Generator) -> list[LineageBatch]:
        n_batches = max(2, round(MAX_VALIDATION_BATCHES * validation_fraction))
        return [sample_lineage_batch(generator) for _ in range(n_batches)]

    return Task(sample_lineage_batch, compute_lineage_losses, sample_validation_batches, BATCH_REUSE)


def sample_lineage_batch(generator: torch.Generator) -> LineageBatch:
    """Simulate trees until there are `MIN_CLUSTER_EXAMPLES` cluster examples and at least one group example."""
    cluster_examples: list[Example] = []
    group_examples: list[Example] = []
    while len(cluster_examples) < MIN_CLUSTER_EXAMPLES or not group_examples:
        seed = int(torch.randint(MIN_SEED, 2**32, (), generator=generator, device=generator.device))
        examples = simulate_examples(seed)
        cluster_examples += examples.cluster_examples
        group_examples += examples.group_examples
    return LineageBatch(
        _stack_by_node_count(cluster_examples, generator.device), _stack_by_node_count(group_examples, generator.device)
    )


def _stack_by_node_count(examples: list[Example], device: torch.device) -> tuple[ExampleStack, ...]:
    buckets = defaultdict(list)
    for example in examples:
        buckets[len(example["nodes"])].append(example)

    def stack_field(bucket: list[Example], name: str) -> Tensor:
        return torch.from_numpy(np.array([example[name] for example in bucket], np.float32)).to(device)

    return tuple({name: stack_field(bucket, name) for name in bucket[0]} for bucket in buckets.values())


def compute_lineage_losses(network: LineageNetwork, batch: LineageBatch, generator: torch.Generator) -> Losses:
    """The weighted scalar loss terms, each averaged over its examples."""

    def average_losses(
        stacks: tuple[ExampleStack, ...], compute_losses: Callable[[PairPredictions, ExampleStack], Losses]
    ) -> Losses:
        n_examples = sum(len(stack["nodes"]) for stack in stacks)
        averages: Losses = {}
        for stack in stacks:
            nodes = _perturb_features(stack["nodes"], generator)
            pairs = _perturb_features(stack["pairs"], generator)
            for name, loss in compute_losses(network(nodes, pairs), stack).items():
                averages[name] = averages.get(name, 0) + loss * len(nodes) / n_examples
        return averages

    cluster_losses = average_losses(batch.cluster_stacks, compute_cluster_losses)
    return cluster_losses | average_losses(batch.group_stacks, compute_group_losses)


def _perturb_features(features: Tensor, generator: torch.Generator) -> Tensor:
    """Randomly scale and shift each feature of each example, so that the network does not overfit the simulator."""
    shape = (2, len(features), *[1] * (features.ndim - 2), features.shape[-1])
    scale, shift = torch.randn(shape, generator=generator, device=generator.device)
    return features * (1 + 0.15 * scale) + 0.1 * shift


def compute_cluster_losses(predictions: PairPredictions, targets: ExampleStack) -> Losses:
    # Pairs of terminal clusters determine the number of lineages, so they get more weight.
    cluster_weight = 0.3 + targets["terminal"]
    pair_weight = cluster_weight[:, None] * cluster_weight[..., None]
    logits = predictions.same_path_logit
    path_loss = targets["same_path"] * softplus(-logits) + targets["diverged"] * softplus(logits)

    residual = (targets["branch_time"] - predictions.branch_time) / predictions.branch_time_scale
    logistic_nll = predictions.branch_time_scale.log() + residual + 2 * softplus(-residual)
    branch_weight = targets["diverged"] * pair_weight
    branch_time_loss = (branch_weight * logistic_nll).sum((1, 2)) / (branch_weight.sum((1, 2)) + 5)
    return {
        "same_path": 10 * (pair_weight * path_loss).mean(),
        "terminal_cluster": 2 * binary_cross_entropy_with_logits(predictions.terminal_logit, targets["terminal"]),
        "disconnected": 0.5 * binary_cross_entropy_with_logits(predictions.disconnected_logit, targets["disconnected"]),
        "branch_time": 0.25 * branch_time_loss.mean(),
    }


def compute_group_losses(predictions: PairPredictions, targets: ExampleStack) -> Losses:
    """The main term is the negative log probability, per group, of the trees that have only true edges."""
    is_true_edge = targets["is_true_edge"]  # [examples, groups + 1, groups]
    n_examples, _, n_groups = is_true_edge.shape
    is_root = torch.arange(n_groups, device=is_true_edge.device) == 0
    weights = compute_edge_weights(predictions, is_root.expand(n_examples, -1))
    tree_nll = build_laplacian(weights).logdet() - build_laplacian(weights * is_true_edge).logdet()
    # Real annotations have exceptions to every rule, so no edge should have a probability near 0.
    uniform_nll = -weights[..., 1:].clamp(min=1e-9).log().mean()

    has_parent = 1 - is_true_edge[:, -1]
    is_leaf = 1 - is_true_edge[:, :-1].amax(2)
    return {
        "edges": (tree_nll.mean() / n_groups + LABEL_SMOOTHING * uniform_nll).float(),
        "terminal_group": 0.5 * binary_cross_entropy_with_logits(predictions.terminal_logit, is_leaf, has_parent),
    }
