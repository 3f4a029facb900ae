"""A network on pairs of nodes that predicts their relations in the lineage tree."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pseudodiff._models.lineage.features import N_NODE_FEATURES, N_PAIR_FEATURES, TreeFeatures


class PairPredictions(NamedTuple):
    """The outputs of `LineageNetwork`. In training, each has a leading axis over data sets."""

    parent_logit: Tensor  # [nodes, nodes] log weight of the edge from the row to the column
    disconnected_logit: Tensor  # [nodes] log weight (groups) or log odds (clusters) of having no parent
    terminal_logit: Tensor  # [nodes] log odds that a lineage ends in the node
    same_path_logit: Tensor  # [nodes, nodes] log odds that both nodes lie on one path from the root to a leaf
    branch_time: Tensor  # [nodes, nodes] location of the logistic distribution of their branch time, if they do not
    branch_time_scale: Tensor  # [nodes, nodes] scale of that distribution


class PairBlock(nn.Module):
    """Updates each pair from the paths through a third node, and from the maxima over its row and its column."""

    def __init__(self, width: int, message_channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.message_proj = nn.Linear(width, 4 * message_channels)
        self.pooled_proj = nn.Linear(2 * message_channels, 2 * width, bias=False)
        self.hidden_proj = nn.Linear(width + message_channels, width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, pairs: Tensor) -> Tensor:
        """`pairs` and the result have shape [datasets, nodes, nodes, width]."""
        normalized = self.norm(pairs)
        first_edge, second_edge, row_messages, column_messages = self.message_proj(normalized).chunk(4, -1)

        first_edge = first_edge.permute(0, 3, 1, 2).contiguous().sigmoid()
        second_edge = second_edge.permute(0, 3, 1, 2).contiguous().sigmoid()
        path_scores = (first_edge.square() @ second_edge.square() + 1e-3).log().permute(0, 2, 3, 1) / 2

        pooled = torch.cat([row_messages.amax(2), column_messages.amax(1)], -1)
        row_update, column_update = self.pooled_proj(pooled).chunk(2, -1)

        hidden = self.hidden_proj(torch.cat([normalized, path_scores], -1))
        hidden = hidden + row_update[:, :, None] + column_update[:, None]
        return pairs + self.out_proj(hidden.relu())


class LineageNetwork(nn.Module):
    """Maps `TreeFeatures` to `PairPredictions`. It is equivariant to permutations of the nodes."""

    def __init__(self, width: int = 32, message_channels: int = 8, depth: int = 3) -> None:
        super().__init__()
        self.config = {"width": width, "message_channels": message_channels, "depth": depth}
        self.embed_pairs = nn.Linear(N_PAIR_FEATURES, 2 * width)
        self.embed_nodes = nn.Linear(N_NODE_FEATURES, 2 * width, bias=False)
        self.blocks = nn.Sequential(*(PairBlock(width, message_channels) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(PairPredictions._fields)))

    def forward(self, nodes: Tensor, pairs: Tensor) -> PairPredictions:
        """`nodes` is [datasets, nodes, N_NODE_FEATURES], and `pairs` is [datasets, nodes, nodes, N_PAIR_FEATURES]."""
        pair_embedding, reverse_embedding = self.embed_pairs(pairs).chunk(2, -1)
        row_embedding, column_embedding = self.embed_nodes(nodes).chunk(2, -1)
        hidden = pair_embedding + reverse_embedding.transpose(1, 2)
        hidden = hidden + row_embedding[:, :, None] + column_embedding[:, None]

        parent, disconnected, terminal, *symmetric_outputs = self.head(self.blocks(hidden)).unbind(-1)
        same_path, location, log_scale = (output + output.mT for output in symmetric_outputs)
        return PairPredictions(
            parent_logit=2 * parent,
            disconnected_logit=2 * disconnected.diagonal(dim1=1, dim2=2),
            terminal_logit=2 * terminal.diagonal(dim1=1, dim2=2),
            same_path_logit=same_path,
            branch_time=0.3 + location / 10,
            branch_time_scale=0.005 + (log_scale / 2 - 3).exp(),
        )

    @torch.no_grad()
    def predict_pairs(self, features: TreeFeatures) -> PairPredictions:
        """The predictions for one partition, in float64 and without a leading axis."""
        outputs = self(torch.from_numpy(features.nodes)[None], torch.from_numpy(features.pairs)[None])
        return PairPredictions(*(output[0].double() for output in outputs))
