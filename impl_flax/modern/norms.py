"""RMSNorm: a norm with no centring, and no bias.

Zhang and Sennrich (2019), "Root Mean Square Layer Normalization".
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from impl_flax.primitives import LayerNorm
from triptych_specs.config import TransformerConfig


class RMSNorm(nnx.Module):
    """RMSNorm(x) = x / sqrt(mean(x²) + eps) * gain."""

    def __init__(self, width: int, eps: float) -> None:
        self.eps = eps
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        mean_square = jnp.square(x).mean(axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.eps) * self.scale[...]


def make_norm(config: TransformerConfig, width: int | None = None, *, rngs: nnx.Rngs) -> nnx.Module:
    if config.norm == "rms":
        return RMSNorm(width or config.d_model, config.layer_norm_eps)
    return LayerNorm(config, width, rngs=rngs)
