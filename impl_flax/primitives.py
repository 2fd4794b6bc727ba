"""Flax's own layers, with the defaults changed that would break agreement."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Integer, Shaped

from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError

# On GPUs and TPUs, JAX rounds the inputs of a float32 product unless it is told not to.
HIGHEST = jax.lax.Precision.HIGHEST

Part = Callable[..., nnx.Module]  # makes a module from a config and `rngs`
Values = Float[Array, "*shape"]
M = TypeVar("M", bound=nnx.Module)

Linear = partial(nnx.Linear, precision=HIGHEST, kernel_init=nnx.initializers.xavier_uniform())


class LayerNorm(nnx.LayerNorm):
    def __init__(
        self, config: TransformerConfig, width: int | None = None, *, rngs: nnx.Rngs
    ) -> None:
        # Flax's epsilon is 1e-6, and its fast variance, E[x²] - E[x]², fails at a large mean.
        super().__init__(
            width or config.d_model,
            epsilon=config.layer_norm_eps,
            use_bias=config.norm_bias,
            use_fast_variance=False,
            rngs=rngs,
        )


# Plain functions, which unlike JAX's own stay the same object when a model is copied or pickled.
def unchanged(x: Values) -> Values:
    return x


def relu(x: Values) -> Values:
    return jax.nn.relu(x)


def gelu(x: Values) -> Values:
    return jax.nn.gelu(x, approximate=False)  # JAX defaults to the tanh approximation


def gelu_tanh(x: Values) -> Values:
    return jax.nn.gelu(x, approximate=True)


def silu(x: Values) -> Values:
    return jax.nn.silu(x)


def exact_angles(
    positions: Integer[Array, "batch len"], frequencies: Float[np.ndarray, " pairs"], max_len: int
) -> Float[Array, "batch len pairs"]:
    """positions * frequencies, less whole turns, as if it were multiplied in float64.

    JAX has no float64 by default, and under jit NumPy cannot know the positions. So each is split
    into two digits, and NumPy makes a short table of angles for each digit.
    """
    base = math.isqrt(min(max_len, 2**31)) + 1
    high, low = (np.arange(base)[:, None] * place * frequencies for place in (base, 1))
    return _add_digits(*((x + math.pi) % math.tau - math.pi for x in (high, low)), positions)


@jax.jit
def _add_digits(high: Array, low: Array, positions: Array) -> Array:
    upper, lower = jnp.divmod(positions, len(low))
    return high.at[upper].get(mode="fill", wrap_negative_indices=False) + low[lower]


def into_blocks(
    x: Float[Array, "batch len d"],
    chosen: Integer[Array, "batch len each"],
    owners: int,
    size: int | None = None,
) -> tuple[
    Float[Array, "blocks size d"], Integer[Array, " blocks"], Integer[Array, "batch len each"]
]:
    """Copies of each vector in blocks of one size, one copy for each owner that it has chosen.

    Returns the blocks, each block's owner, and each copy's place among the rows of all blocks.
    There are enough blocks for any choice. The owner of a spare one is `owners`, which is none.
    """
    copies, size = chosen.size, size or -(-chosen.size // owners)
    count = min(copies, (copies + owners * (size - 1)) // size)
    loads = jnp.bincount(chosen.ravel(), length=owners)
    blocks = -(-loads // size)
    gaps = blocks * size - loads  # the rows that fill up each owner's last block
    ranks = chosen.ravel().argsort().argsort().reshape(chosen.shape)
    places = ranks + (gaps.cumsum() - gaps)[chosen]
    rows = jnp.zeros((count * size, x.shape[-1]), x.dtype).at[places].set(x[:, :, None])
    owner = (jnp.arange(count)[:, None] >= blocks.cumsum()).sum(axis=1)
    return rows.reshape(count, size, -1), owner, places


def peek(ids: Shaped[Array, "..."]) -> Shaped[np.ndarray, "..."] | None:
    """The values for the input checks, unless they are not known yet."""
    return None if isinstance(ids, jax.core.Tracer) else np.asarray(ids)


class _OneKey(nnx.RngStream):
    def __call__(self) -> Array:
        return self.key[...]


def shapes_only(make: Callable[..., M], config: TransformerConfig) -> M:
    """A module with shapes in place of its weights and of dropout's random streams."""

    def build() -> M:
        # No number is drawn, and counting keys under a trace takes time quadratic in the depth.
        rngs: Any = nnx.Rngs()
        rngs.default = _OneKey(0, tag="default")
        return make(config, rngs=rngs)

    return nnx.eval_shape(build)


def named_modules(model: nnx.Module) -> Iterator[tuple[str, nnx.Module]]:
    for path, module in nnx.iter_modules(model):
        yield ".".join(map(str, path)), module


def check_x64(dtype: np.dtype) -> None:
    """JAX would round float64 to float32 without a word."""
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise InputError(
            "float64 weights need `with jax.enable_x64():` around building and calling"
        )
