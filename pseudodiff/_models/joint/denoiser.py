"""The denoiser of the joint model, which acts on landmark pseudotimes whitened by the base distribution."""

import torch
from torch import Tensor, nn

from pseudodiff._models.joint.gaussian_head import LowRankGaussian
from pseudodiff._models.nn.diffusion import TIMESTEP_EMBEDDING_WIDTH, Denoiser, embed_timestep
from pseudodiff._models.nn.layers import TransformerBlock, build_mlp, zero_initialize

N_STATE_FEATURES = 5


class PseudotimeDenoiser(nn.Module):
    """A Transformer over landmarks, conditioned on the tokens of the Gaussian head."""

    def __init__(self, context_width: int, width: int, depth: int) -> None:
        super().__init__()
        self.context = nn.Sequential(nn.LayerNorm(context_width), nn.Linear(context_width, width))
        self.embed = build_mlp(TIMESTEP_EMBEDDING_WIDTH + N_STATE_FEATURES, width, width)
        self.blocks = nn.Sequential(*(TransformerBlock(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.out = zero_initialize(nn.Linear(width, 3))

    def build_conditional_denoiser(self, base: LowRankGaussian, correlation_sqrt: Tensor) -> Denoiser:
        """The denoiser for `base`, where `correlation_sqrt` is `base.compute_correlation_power(0.5)`."""
        context = self.context(base.tokens)
        marginal_sd = correlation_sqrt.norm(dim=-1)
        mean = base.mean.detach()
        scale = base.scale.detach()

        def denoise(noisy: Tensor, timestep: Tensor) -> Tensor:
            correlated = (correlation_sqrt @ noisy[..., None])[..., 0]
            pseudotime = mean + scale * correlated
            log_mean_square = noisy.square().mean(1, keepdim=True).log().expand_as(noisy)
            state = torch.stack([noisy, noisy.abs(), correlated / marginal_sd, 4 * pseudotime - 2, log_mean_square], -1)
            timestep_embedding = embed_timestep(timestep)[:, None].expand(-1, noisy.shape[1], -1)
            tokens = self.blocks(context + self.embed(torch.cat([state, timestep_embedding], -1)))
            shift, gain, log_variance_ratio = self.out(self.norm(tokens)).unbind(-1)
            v_prediction = shift + gain * noisy
            return torch.stack([v_prediction, 3 * torch.tanh(log_variance_ratio / 3)], -1)

        return denoise
