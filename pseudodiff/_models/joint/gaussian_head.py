"""A Gaussian first guess of the landmarks' times, given an origin."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pseudodiff._models.joint.component_regression import COVARIATES, ComponentRegression, Components
from pseudodiff._models.joint.endpoints import EndpointConditioning
from pseudodiff._models.joint.features.geometry import DISTANCES, potential, unit_range
from pseudodiff._models.joint.trunk import PAIR_WIDTH
from pseudodiff._models.nn.layers import HEADS, Block, ChannelLinear, mlp, zeroed

RANK = 8
EDGE_WIDTH = 8
TAIL = 6.0  # degrees of freedom of the likelihood that trains the first guess, so that surprises cannot dominate it


class FirstGuess(NamedTuple):
    """Covariance diag(scale) (I + factors factors') diag(scale). The diffusion runs where it is white."""

    tokens: Tensor  # [sets, n, width]
    mean: Tensor  # [sets, n]
    scale: Tensor  # [sets, n]
    factors: Tensor  # [sets, n, RANK]

    def _inner(self) -> Tensor:
        return self.factors.mT @ self.factors + torch.eye(RANK, device=self.mean.device)

    def loss(self, time: Tensor) -> Tensor:
        """[sets]: negative log likelihood of time [sets, n] per landmark, up to a constant."""
        count, residual = time.shape[1], (time - self.mean) / self.scale
        root = torch.linalg.cholesky_ex(self._inner().double()).L
        explained = torch.linalg.solve_triangular(root, (self.factors.mT @ residual[..., None]).double(), upper=False)
        distance = (residual.double().square().sum(1) - explained.square().sum((1, 2))).clamp(min=0)
        volume = self.scale.log().sum(1) + root.diagonal(dim1=1, dim2=2).log().sum(1)
        return ((volume + (TAIL + count) / 2 * (distance / TAIL).log1p()) / count).float()

    def correlation_power(self, power: float) -> Tensor:
        """[sets, n, n]: (I + factors factors') to the given power, which treats all landmarks alike."""
        values, vectors = torch.linalg.eigh(self._inner().detach().double())
        directions = self.factors.detach().double() @ vectors
        gain = (values**power - 1) / (values - 1).clamp(min=1e-9)
        identity = torch.eye(self.mean.shape[1], device=gain.device)
        return ((directions * gain[:, None]) @ directions.mT).float() + identity


class Guesser(nn.Module):
    """Learns the time between neighbouring landmarks, sums it outwards from the origin, and corrects the sum."""

    def __init__(self, width: int, depth: int, component_width: int, uses_endpoints: bool) -> None:
        super().__init__()
        self.embed = mlp(2 * DISTANCES + 1, width, width)
        self.pair_bias = nn.ModuleList(ChannelLinear(PAIR_WIDTH, HEADS) for _ in range(depth))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.ends = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, EDGE_WIDTH + DISTANCES))
        self.edge_in = ChannelLinear(PAIR_WIDTH + 1, EDGE_WIDTH)
        self.edge_out = zeroed(ChannelLinear(EDGE_WIDTH, 2))
        self.embed_integral = mlp(3, width, width)
        self.embed_covariates = zeroed(nn.Linear(COVARIATES, width))
        self.regressions = nn.ModuleList(ComponentRegression(width, component_width) for _ in range(depth - 1))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 + RANK))
        self.endpoints = EndpointConditioning(width) if uses_endpoints else None

    def forward(
        self,
        tokens: Tensor,
        pairs: Tensor,
        conductance: Tensor,
        distances: Tensor,
        components: Components,
        endpoint_distances: Tensor,
    ) -> FirstGuess:
        """From the trunk's tokens and pairs, the graph, and the distances [sets, n, DISTANCES] from the origin."""
        ranks, is_origin = (distances[:, :, None] > distances[:, None]).float().mean(2), distances[..., :1] == 0
        tokens = tokens + self.embed(torch.cat([4 * distances - 2, 4 * ranks - 2, 2.0 * is_origin], -1))
        if self.endpoints is not None:
            tokens = tokens + self.endpoints.embed_distances(distances, endpoint_distances)
        tokens = self.blocks[0](tokens + self.embed_covariates(components.covariates), 3 * self.pair_bias[0](pairs))
        if self.endpoints is not None:
            distances = self.endpoints.mix_distances(tokens, distances, endpoint_distances)

        ends, blend = self.ends(tokens).split([EDGE_WIDTH, DISTANCES], -1)
        distance = (distances * torch.softmax(2 * blend.mean(1, keepdim=True), -1)).sum(-1, keepdim=True)
        time = self._integrate_edges(distance, ends, pairs, conductance)
        nearby = conductance @ time / conductance.sum(-1, keepdim=True)
        tokens = tokens + self.embed_integral(torch.cat([4 * time - 2, 10 * (nearby - time), 4 * distance - 2], -1))

        reach = torch.tensor([0, 0, 4, 16], device=time.device)[:, None, None]  # two heads attend to similar times
        for regression, bias, block in zip(self.regressions, self.pair_bias[1:], self.blocks[1:], strict=True):
            tokens, time = regression(tokens, time, distances, components)
            tokens = block(tokens, 3 * bias(pairs) - (time - time.mT).abs()[:, None] * reach)
        shift, log_scale, factors = self.out(tokens).split([1, 1, RANK], -1)
        scale = 0.004 + 0.3 * torch.sigmoid(log_scale - 2)
        return FirstGuess(tokens, (0.05 + 0.9 * time + 0.05 * shift)[..., 0], scale[..., 0], 0.04 * factors / scale)

    def _integrate_edges(self, distance: Tensor, ends: Tensor, pairs: Tensor, conductance: Tensor) -> Tensor:
        """[sets, n, 1] from 0 to 1: the times that best fit each edge's step in distance, at a learned pace."""
        step = distance.mT - distance
        edges = self.edge_in(torch.cat([pairs, 6 * step[:, None]], 1)) + ends.mT[..., None] + ends.mT[:, :, None]
        edges = self.edge_out(edges.relu())
        log_pace, log_weight = (4 * torch.tanh((edges + edges.mT) / 4)).unbind(1)
        weight = (conductance + 1e-3) * log_weight.exp()
        return unit_range(potential(weight, (weight * step * (log_pace / 2).exp()).sum(1)[..., None]), 1, 1e-3)
