"""The gene encoder, which maps phase portraits to the RNA velocity flow between landmarks."""

import math

import torch
from torch import Tensor, nn

from pseudodiff._models.joint.features.portraits import N_GENE_FEATURES, N_PORTRAIT_FEATURES, VELOCITY_FEATURES
from pseudodiff._models.nn.layers import ChannelLinear, FeatureDict, build_mlp, concatenate_features

N_VELOCITY_CHANNELS = len(VELOCITY_FEATURES)
N_PAIR_OUTPUTS = 4 * N_VELOCITY_CHANNELS
SUMMARY_WIDTH = 32
# In datasets x landmarks x genes. Larger arrays are allocated directly from the operating system, which is slow.
CPU_CHUNK_SIZE = 2**17


class GeneEncoder(nn.Module):
    """Predicts each gene's velocity and position at each landmark, and compares landmarks over all genes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.n_node_outputs = width + N_VELOCITY_CHANNELS + SUMMARY_WIDTH + 1
        self.embed = ChannelLinear(N_PORTRAIT_FEATURES, width)
        self.summary_mlp = nn.Sequential(build_mlp(width + N_GENE_FEATURES, 64, SUMMARY_WIDTH), nn.SiLU())
        self.modulation = nn.Linear(SUMMARY_WIDTH, width + N_VELOCITY_CHANNELS)
        self.hidden = ChannelLinear(width, width)
        self.out = ChannelLinear(width, 2 * N_VELOCITY_CHANNELS)

    def forward(self, portraits: FeatureDict, gene_features: FeatureDict) -> tuple[Tensor, Tensor, Tensor]:
        """Encode `Features.portraits` and `Features.genes`.

        Returns the flow [datasets, N_VELOCITY_CHANNELS, landmarks, landmarks], the pair features
        [datasets, N_PAIR_OUTPUTS, landmarks, landmarks] and the node features [datasets, landmarks, n_node_outputs].
        """
        position = portraits["position"]
        n_chunks = math.ceil(position.numel() / CPU_CHUNK_SIZE) if position.is_cpu else 1
        chunk_outputs = []
        for dataset_indices in torch.arange(len(position), device=position.device).chunk(n_chunks):
            chunk_portraits = {name: values[dataset_indices] for name, values in portraits.items()}
            chunk_gene_features = {name: values[dataset_indices] for name, values in gene_features.items()}
            chunk_outputs.append(self._encode_chunk(chunk_portraits, chunk_gene_features))
        flow, pairs, nodes = map(torch.cat, zip(*chunk_outputs, strict=True))
        return flow, pairs, nodes

    def _encode_chunk(self, portraits: FeatureDict, gene_features: FeatureDict) -> tuple[Tensor, Tensor, Tensor]:
        embedded = self.embed(torch.stack(list(portraits.values()), 1)).relu_()  # [datasets, width, landmarks, genes]
        gene_summary = self.summary_mlp(torch.cat([embedded.mean(2).mT, concatenate_features(gene_features)], -1))
        shift, gate = self.modulation(gene_summary).mT[:, :, None].split([self.width, N_VELOCITY_CHANNELS], 1)
        hidden = (self.hidden(embedded) + shift).relu_()
        gene_weight = torch.sigmoid(2 * gate)
        gene_weight = gene_weight / (gene_weight.sum(-1, keepdim=True) + 1)  # [datasets, channels, 1, genes]

        velocity_correction, position_correction = self.out(hidden).chunk(2, 1)
        velocity = velocity_correction + torch.stack([portraits[name] for name in VELOCITY_FEATURES], 1)
        position = position_correction + portraits["position"][:, None]
        flow, pairs, speed = _compare_landmarks(velocity * gene_weight.sqrt(), position * gene_weight.sqrt())

        n_datasets, _, n_landmarks, n_genes = hidden.shape
        mean_hidden = (hidden.flatten(1, 2) @ gene_weight[:, 0].mT).view(n_datasets, self.width, n_landmarks).mT
        log_gene_count = mean_hidden.new_full((n_datasets, 1, 1), math.log(n_genes / 100))
        dataset_summary = torch.cat([gene_weight[:, 0] @ gene_summary, log_gene_count], -1)
        nodes = torch.cat([mean_hidden, 3 * speed, dataset_summary.expand(-1, n_landmarks, -1)], -1)
        return flow, pairs, nodes


def _compare_landmarks(velocity: Tensor, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Flow, pair features and speed [datasets, landmarks, channels].

    `velocity` and `position` are [datasets, channels, landmarks, genes].
    """
    position = position - position.mean(2, keepdim=True)
    cross_gram = velocity @ position.mT
    position_gram = position @ position.mT
    velocity_gram = velocity @ velocity.mT
    cross_diagonal = cross_gram.diagonal(dim1=2, dim2=3)[..., None]
    squared_norm = position_gram.diagonal(dim1=2, dim2=3)[..., None]
    squared_speed = velocity_gram.diagonal(dim1=2, dim2=3)[..., None]

    distance = (squared_norm + squared_norm.mT - 2 * position_gram).clamp(min=0).add(1e-3).sqrt()
    projected_velocity = (cross_gram - cross_diagonal) / distance  # velocity of i along the displacement from i to j
    flow = 4 * (projected_velocity - projected_velocity.mT)
    speed = (squared_speed + 1e-3).sqrt()
    convergence = 4 * (projected_velocity + projected_velocity.mT)
    velocity_cosine = velocity_gram / (speed * speed.mT)
    pairs = torch.cat([flow, convergence, 2 * distance, velocity_cosine], 1)
    return flow, pairs, speed[..., 0].mT
