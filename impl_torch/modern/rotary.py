"""Rotary positions: a query's product with a key comes to depend on their distance alone.

Su et al. (2021), "RoFormer: Enhanced Transformer with Rotary Position Embedding".
"""

import torch
from jaxtyping import Float, Integer
from torch import Tensor, nn

from impl_torch.modern.long_context import magnitude, stretch
from triptych_specs.config import TransformerConfig

Heads = Float[Tensor, "batch len heads d_head"]
Waves = Float[Tensor, "#batch len 1 pairs"]


class Rotary(nn.Module):
    """Turns each pair (a, b) of a head by the angle θ = position * base^(-2 pair / width)."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, self.width = config, config.d_rotary
        self.halves = config.positions == "rotary_halves"

    def forward(self, x: Heads, positions: Integer[Tensor, "#batch len"]) -> Heads:
        cos, sin = self.waves(positions, x.dtype)
        turned, rest = x[..., : self.width], x[..., self.width :]
        a, b = self.split_pairs(turned)
        turned = self.join_pairs(a * cos - b * sin, a * sin + b * cos)
        return torch.cat([turned, rest], dim=-1) if rest.shape[-1] else turned

    def waves(
        self, positions: Integer[Tensor, "#batch len"], dtype: torch.dtype
    ) -> tuple[Waves, Waves]:
        angles, size = self.angles(positions)[:, :, None], magnitude(self.config)
        return (size * torch.cos(angles)).to(dtype), (size * torch.sin(angles)).to(dtype)

    def angles(self, positions: Integer[Tensor, "#batch len"]) -> Float[Tensor, "#batch len pairs"]:
        """In float64, because a float32 angle is off by up to 0.004 at position 100,000."""
        config = self.config
        pair = torch.arange(self.width // 2, dtype=torch.float64, device=positions.device)
        frequencies = config.rotary_base ** (-2 * pair / self.width)
        angles = positions[..., None] * stretch(frequencies, config)
        if not config.rotates_by_length:
            return angles
        long = positions[..., None] * stretch(frequencies, config, is_long=True)
        return torch.where(positions.max() < config.original_len, angles, long)

    def split_pairs(
        self, x: Float[Tensor, "*rows width"]
    ) -> tuple[Float[Tensor, "*rows pairs"], Float[Tensor, "*rows pairs"]]:
        """The paper pairs neighbours. Most checkpoints pair a head's first half with its second."""
        half = self.width // 2
        return (x[..., :half], x[..., half:]) if self.halves else (x[..., 0::2], x[..., 1::2])

    def join_pairs(
        self, a: Float[Tensor, "*rows pairs"], b: Float[Tensor, "*rows pairs"]
    ) -> Float[Tensor, "*rows width"]:
        return torch.stack([a, b], dim=-2 if self.halves else -1).reshape(*a.shape[:-1], self.width)
