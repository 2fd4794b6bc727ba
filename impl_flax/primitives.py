"""Flax's own layers, with the defaults changed that would break agreement."""

from functools import partial

import jax
from flax import nnx

from shared.config import TransformerConfig

# On GPUs and TPUs, JAX rounds the inputs of a float32 product unless it is told not to.
HIGHEST = jax.lax.Precision.HIGHEST

Linear = partial(nnx.Linear, precision=HIGHEST, kernel_init=nnx.initializers.xavier_uniform())


class LayerNorm(nnx.LayerNorm):
    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        # Flax's epsilon is 1e-6, and its fast variance, E[x²] - E[x]², fails at a large mean.
        super().__init__(
            config.d_model, epsilon=config.layer_norm_eps, use_fast_variance=False, rngs=rngs
        )
