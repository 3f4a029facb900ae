"""The joint model: one time for every cell, from all genes together."""

import torch
from torch import Tensor, nn

from pseudodiff._models.joint.component_regression import Components, components_of
from pseudodiff._models.joint.denoiser import TimeDenoiser
from pseudodiff._models.joint.endpoints import compute_endpoint_distances
from pseudodiff._models.joint.features.extraction import CELL_TRAITS, Features
from pseudodiff._models.joint.gaussian_head import FirstGuess, Guesser
from pseudodiff._models.joint.trunk import Context, Trunk
from pseudodiff._models.nn.diffusion import Diffusion
from pseudodiff._models.nn.readout import Anchors, Readout


class JointNetwork(nn.Module):
    """p(trajectory) p(origin | trajectory) p(landmark times | origin) p(cell time | landmark times)."""

    def __init__(
        self,
        width: int = 64,
        trunk_depth: int = 3,
        guess_depth: int = 3,
        denoiser_width: int = 32,
        steps: int = 4,
        gene_width: int = 20,
        component_width: int = 48,
        n_components: int = 12,
        uses_endpoints: bool = False,
    ) -> None:
        super().__init__()
        self.config = dict(
            width=width, trunk_depth=trunk_depth, guess_depth=guess_depth, denoiser_width=denoiser_width, steps=steps
        )
        self.config |= dict(
            gene_width=gene_width,
            component_width=component_width,
            n_components=n_components,
            uses_endpoints=uses_endpoints,
        )
        self.trunk = Trunk(width, trunk_depth, gene_width)
        self.guesser = Guesser(width, guess_depth, component_width, uses_endpoints)
        self.denoiser = TimeDenoiser(width, denoiser_width, depth=2)
        self.readout = Readout(width, CELL_TRAITS)
        self.diffusion = Diffusion(steps)

    def guess(self, features: Features, context: Context, sets: Tensor, origin: Tensor) -> FirstGuess:
        """One first guess for each pair of a data set's index and an origin, both [guesses]."""
        distances = torch.stack([x[sets, origin] for x in features.distances.values()], -1)
        tokens, pairs = context.tokens.index_select(0, sets), context.pairs.index_select(0, sets)
        components = Components._make(x[sets] for x in components_of(features, self.config["n_components"]))
        return self.guesser(
            tokens, pairs, features.conductance[sets], distances, components, compute_endpoint_distances(features)[sets]
        )

    def anchors(self, features: Features, context: Context, traits: Tensor) -> Anchors:
        return Anchors(features.centres, features.gradient, self.readout.keys(context.tokens), traits)

    def diffusion_loss(self, guess: FirstGuess, time: Tensor, generator: torch.Generator) -> Tensor:
        """[sets] for the landmarks' true time [sets, n]."""
        residual = ((time - guess.mean) / guess.scale).detach()
        whitened = (guess.correlation_power(-0.5) @ residual[..., None])[..., 0].clamp(-6, 6)
        return self.diffusion.loss(self.denoiser.given(guess, guess.correlation_power(0.5)), whitened, generator)

    def sample_times(self, guess: FirstGuess, noise: Tensor) -> Tensor:
        """[sets, n] from standard normal noise [steps + 1, sets, n]."""
        colour = guess.correlation_power(0.5)
        whitened = self.diffusion.sample(self.denoiser.given(guess, colour), noise)
        return guess.mean + guess.scale * (colour @ whitened[..., None])[..., 0]
