"""Layers of the joint and gene Transformers. All are permutation equivariant in their tokens."""

import torch
from torch import Tensor, nn

N_HEADS = 4

FeatureDict = dict[str, Tensor]
"""Features by name. The insertion order is the network's input order, and therefore part of the checkpoint format."""


def concatenate_features(features: FeatureDict, *names: str) -> Tensor:
    """Concatenate the features in `names`, by default all of them, along the last axis."""
    return torch.cat([features[name] for name in names or features], -1)


def build_mlp(
    in_features: int, hidden_features: int, out_features: int, linear_class: type[nn.Linear] = nn.Linear
) -> nn.Sequential:
    """A multilayer perceptron with one hidden layer and a SiLU activation."""
    return nn.Sequential(
        linear_class(in_features, hidden_features),
        nn.SiLU(),
        linear_class(hidden_features, out_features),
    )


def zero_initialize(layer: nn.Linear) -> nn.Linear:
    """Set the weight and bias of `layer` to zero in place, and return it."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class ChannelLinear(nn.Linear):
    """A linear layer over axis 1 of [batch, channels, ...]. With few channels, this layout is faster."""

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] == (1,):  # one matrix product is faster than a batch of matrix-vector products
            return super().forward(input[..., 0])[..., None]
        weight = self.weight.expand(len(input), -1, -1)
        output = torch.baddbmm(self.bias[:, None], weight, input.flatten(2))
        return output.unflatten(2, input.shape[2:])


class TransformerBlock(nn.Module):
    """Pre-norm self-attention and feed-forward layers, with an optional attention bias.

    With `use_pair_values`, each head also outputs the attention-weighted mean of one pair feature.
    """

    def __init__(self, width: int, *, use_pair_values: bool = False) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.ffn_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.out_proj = zero_initialize(nn.Linear(width + use_pair_values * N_HEADS, width))
        self.ffn = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), zero_initialize(nn.Linear(2 * width, width)))

    def forward(
        self, tokens: Tensor, attention_bias: Tensor | None = None, pair_values: Tensor | None = None
    ) -> Tensor:
        """Update `tokens` [batch, n, width]. `attention_bias` and `pair_values` are [batch, N_HEADS, n, n]."""
        projected = self.query_key_value(self.attention_norm(tokens))
        query, key, value = projected.unflatten(-1, (3, N_HEADS, -1)).permute(2, 0, 3, 1, 4)
        if attention_bias is None:
            head_outputs = nn.functional.scaled_dot_product_attention(query, key, value)
        else:
            scaled_query = query * query.shape[-1] ** -0.5
            attention = torch.softmax(scaled_query @ key.mT + attention_bias, -1)
            head_outputs = attention @ value
            if pair_values is not None:
                mean_pair_value = (attention * pair_values).sum(-1, keepdim=True)
                head_outputs = torch.cat([head_outputs, mean_pair_value], -1)
        tokens = tokens + self.out_proj(head_outputs.transpose(1, 2).flatten(2))
        return tokens + self.ffn(self.ffn_norm(tokens))
