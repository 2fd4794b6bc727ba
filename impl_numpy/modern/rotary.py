"""Rotary positions: a query's product with a key comes to depend on their distance alone.

Su et al. (2021), "RoFormer: Enhanced Transformer with Rotary Position Embedding".
"""

import numpy as np
from jaxtyping import Float, Integer
from numpy import ndarray

from impl_numpy.modern.long_context import magnitude, stretch
from impl_numpy.primitives import Module
from triptych_specs.config import TransformerConfig

Heads = Float[ndarray, "batch len heads d_head"]
Waves = Float[ndarray, "#batch len 1 pairs"]


class Rotary(Module):
    """Turns each pair (a, b) of a head by the angle θ = position * base^(-2 pair / width)."""

    def __init__(self, config: TransformerConfig) -> None:
        self.config, self.width = config, config.d_rotary
        self.halves = config.positions == "rotary_halves"

    def __call__(self, x: Heads, positions: Integer[ndarray, "#batch len"]) -> Heads:
        cos, sin = self.waves(positions, x.dtype)
        turned, rest = x[..., : self.width], x[..., self.width :]
        a, b = self.split_pairs(turned)
        turned = self.join_pairs(a * cos - b * sin, a * sin + b * cos)
        return np.concatenate([turned, rest], axis=-1) if rest.shape[-1] else turned

    def waves(
        self, positions: Integer[ndarray, "#batch len"], dtype: np.dtype
    ) -> tuple[Waves, Waves]:
        angles, size = self.angles(positions)[:, :, None], magnitude(self.config)
        return (size * np.cos(angles)).astype(dtype), (size * np.sin(angles)).astype(dtype)

    def angles(
        self, positions: Integer[ndarray, "#batch len"]
    ) -> Float[ndarray, "#batch len pairs"]:
        """In float64, because a float32 angle is off by up to 0.004 at position 100,000."""
        config, pair = self.config, np.arange(self.width // 2, dtype=np.float64)
        frequencies = config.rotary_base ** (-2 * pair / self.width)
        angles = positions[..., None] * stretch(frequencies, config)
        if not config.rotates_by_length:
            return angles
        long = positions[..., None] * stretch(frequencies, config, is_long=True)
        return np.where(positions.max() < config.original_len, angles, long)

    def split_pairs(
        self, x: Float[ndarray, "*rows width"]
    ) -> tuple[Float[ndarray, "*rows pairs"], Float[ndarray, "*rows pairs"]]:
        """The paper pairs neighbours. Most checkpoints pair a head's first half with its second."""
        half = self.width // 2
        return (x[..., :half], x[..., half:]) if self.halves else (x[..., 0::2], x[..., 1::2])

    def join_pairs(
        self, a: Float[ndarray, "*rows pairs"], b: Float[ndarray, "*rows pairs"]
    ) -> Float[ndarray, "*rows width"]:
        return np.stack([a, b], axis=-2 if self.halves else -1).reshape(*a.shape[:-1], self.width)
