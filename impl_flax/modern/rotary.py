"""Rotary positions: a query's product with a key comes to depend on their distance alone.

Su et al. (2021), "RoFormer: Enhanced Transformer with Rotary Position Embedding".
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Integer

from impl_flax.modern.long_context import magnitude, stretch
from impl_flax.primitives import exact_angles
from triptych_specs.config import TransformerConfig

Heads = Float[Array, "batch len heads d_head"]
Waves = Float[Array, "#batch len 1 pairs"]


class Rotary(nnx.Module):
    """Turns each pair (a, b) of a head by the angle θ = position * base^(-2 pair / width)."""

    def __init__(self, config: TransformerConfig) -> None:
        self.config, self.width = config, config.d_rotary
        self.halves = config.positions == "rotary_halves"

    def __call__(self, x: Heads, positions: Integer[Array, "#batch len"]) -> Heads:
        cos, sin = self.waves(positions, x.dtype)
        turned, rest = x[..., : self.width], x[..., self.width :]
        a, b = self.split_pairs(turned)
        turned = self.join_pairs(a * cos - b * sin, a * sin + b * cos)
        return jnp.concatenate([turned, rest], axis=-1) if rest.shape[-1] else turned

    def waves(
        self, positions: Integer[Array, "#batch len"], dtype: np.dtype
    ) -> tuple[Waves, Waves]:
        angles, size = self.angles(positions)[:, :, None], magnitude(self.config)
        return (size * jnp.cos(angles)).astype(dtype), (size * jnp.sin(angles)).astype(dtype)

    def angles(self, positions: Integer[Array, "#batch len"]) -> Float[Array, "#batch len pairs"]:
        """In float64, because a float32 angle is off by up to 0.004 at position 100,000."""
        config, pair = self.config, np.arange(self.width // 2, dtype=np.float64)
        frequencies = config.rotary_base ** (-2 * pair / self.width)
        angles = exact_angles(positions, stretch(frequencies, config), config.max_len)
        if not config.rotates_by_length:
            return angles
        long = exact_angles(positions, stretch(frequencies, config, is_long=True), config.max_len)
        return jnp.where(positions.max() < config.original_len, angles, long)

    def split_pairs(
        self, x: Float[Array, "*rows width"]
    ) -> tuple[Float[Array, "*rows pairs"], Float[Array, "*rows pairs"]]:
        """The paper pairs neighbours. Most checkpoints pair a head's first half with its second."""
        half = self.width // 2
        return (x[..., :half], x[..., half:]) if self.halves else (x[..., 0::2], x[..., 1::2])

    def join_pairs(
        self, a: Float[Array, "*rows pairs"], b: Float[Array, "*rows pairs"]
    ) -> Float[Array, "*rows width"]:
        return jnp.stack([a, b], axis=-2 if self.halves else -1).reshape(*a.shape[:-1], self.width)
