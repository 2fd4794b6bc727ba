"""Flax's own layers, with the defaults changed that would break agreement."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from flax import nnx

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

# On GPUs and TPUs, JAX rounds the inputs of a float32 product unless it is told not to.
HIGHEST = jax.lax.Precision.HIGHEST

Linear = partial(nnx.Linear, precision=HIGHEST, kernel_init=nnx.initializers.xavier_uniform())


class LayerNorm(nnx.LayerNorm):
    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        # Flax's epsilon is 1e-6, and its fast variance, E[x²] - E[x]², fails at a large mean.
        super().__init__(
            config.d_model, epsilon=config.layer_norm_eps, use_fast_variance=False, rngs=rngs
        )


def named_modules(model: nnx.Module) -> Iterator[tuple[str, nnx.Module]]:
    for path, module in nnx.iter_modules(model):
        yield ".".join(map(str, path)), module


def check_x64(dtype: np.dtype) -> None:
    """JAX would round float64 to float32 without a word."""
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise InputError(
            "float64 weights need `with jax.enable_x64():` around building and calling"
        )
