"""Soft caps, which keep attention's scores and the logits from growing without bound.

Gemma Team (2024), "Gemma 2: Improving Open Language Models at a Practical Size".
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from triptych_specs.config import TransformerConfig


class SoftCap(nnx.Module):
    """cap * tanh(x / cap) is x while that is small, and never exceeds the cap."""

    def __init__(self, cap: float) -> None:
        self.cap = cap

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return self.cap * jnp.tanh(x / self.cap)


def adjust_logits(
    logits: Float[Array, "*rows vocab"], config: TransformerConfig
) -> Float[Array, "*rows vocab"]:
    """T5 and Granite scale their logits, and Gemma 2 caps them."""
    if config.logit_scale != 1:
        logits = logits * config.logit_scale
    return SoftCap(config.logit_cap)(logits) if config.logit_cap else logits
