"""Faster linear maps."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from impl_flax.primitives import HIGHEST
from triptych_specs.layers import Layer
from triptych_specs.tuning import linear_maps

_FEW_ROWS, _SMALL_MATRIX = 64, 1 << 16


class FastLinear(nnx.Module):
    """A linear map that keeps its matrix as (out, in). XLA joins the activation to it unasked."""

    def __init__(self, weight: Array, bias: Any, dtype: str | None) -> None:
        self.weight = jax.block_until_ready(weight.astype(dtype or weight.dtype))
        self.bias = nnx.data(None if bias is None else bias[...])

    def __call__(self, x: Float[Array, "*rows d_in"]) -> Float[Array, "*rows d_out"]:
        rows = x.reshape(-1, x.shape[-1]).astype(self.weight.dtype)
        options: Any = {"precision": HIGHEST, "preferred_element_type": x.dtype}
        if len(rows) > _FEW_ROWS or self.weight.size <= _SMALL_MATRIX:
            y = jnp.einsum("ri,oi->ro", rows, self.weight, **options)
        else:
            # XLA repacks the right-hand factor on every call, so that should be the small one.
            # The barrier keeps it from swapping them back.
            y = jnp.einsum("oi,ri->or", self.weight, rows, **options)
            y = jax.lax.optimization_barrier(y).T
        y = y if self.bias is None else y + self.bias
        return y.reshape(*x.shape[:-1], len(self.weight))


def tune_linear_maps(module: nnx.Module, layer: Layer, dtype: str | None) -> None:
    """Replace a layer's linear maps. A small one is quickest as it is."""
    for owner, names in linear_maps(module, layer):
        for name in names:
            linear = getattr(owner, name)
            if dtype or linear.kernel.size > _SMALL_MATRIX:
                setattr(owner, name, FastLinear(transposed(linear), linear.bias, dtype))


def transposed(linear: nnx.Linear) -> Array:
    """In the matrix's own memory, which malloc would otherwise keep and never use again."""
    return jax.jit(jnp.transpose, donate_argnums=0)(linear.kernel.get_value())
