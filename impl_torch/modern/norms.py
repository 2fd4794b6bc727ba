"""RMSNorm: a norm with no centring, and no bias.

Zhang and Sennrich (2019), "Root Mean Square Layer Normalization".
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from impl_torch.primitives import LayerNorm
from triptych_specs.config import TransformerConfig


class RMSNorm(nn.Module):
    """RMSNorm(x) = x / sqrt(mean(x²) + eps) * gain."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows width"]:
        mean_square = (x * x).mean(dim=-1, keepdim=True)
        return x * torch.rsqrt(mean_square + self.eps) * self.weight


def make_norm(config: TransformerConfig, width: int | None = None) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(width or config.d_model, config.layer_norm_eps)
    return LayerNorm(config, width)
