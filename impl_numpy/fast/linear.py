"""Faster linear maps."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from impl_numpy.fast.blocks import slices
from impl_numpy.layers import ACTIVATIONS, FeedForward
from impl_numpy.primitives import Module, unchanged
from triptych_specs.layers import Layer
from triptych_specs.tuning import JoinedMaps, linear_maps

_FEW_ROWS, _OUTPUTS_PER_BLOCK = 64, 1024
_SMALL_MATRIX = 1 << 16
_VALUES_PER_BLOCK = 1 << 15  # an activation makes many passes: these stay in the cache


class FastLinear:
    """Linear maps of one input as one product and, optionally, the activation after it."""

    def __init__(
        self,
        matrices: Sequence[Float[ndarray, "d_in _d_out"]],
        bias: Float[ndarray, " d_out"] | None,
        activation: str | None = None,
    ) -> None:
        joined = matrices[0] if len(matrices) == 1 else np.concatenate(matrices, axis=1)
        self.weight = np.ascontiguousarray(joined.T)  # (out, in); a tied table is not copied
        self.bias, self.activation = bias, activation

    def __call__(self, x: Float[ndarray, "*rows d_in"]) -> Float[ndarray, "*rows d_out"]:
        rows = x.reshape(-1, x.shape[-1])  # on three axes, @ makes a product per row
        if 1 < len(rows) <= _FEW_ROWS and self.weight.size > _SMALL_MATRIX:
            # BLAS is quicker with the few rows on the right. Blocks are turned back in the cache.
            y = np.empty((len(rows), len(self.weight)), x.dtype)
            for block in slices(len(self.weight), _OUTPUTS_PER_BLOCK):
                y[:, block] = (self.weight[block] @ rows.T).T
        else:
            y = rows @ self.weight.T
        if self.bias is not None:
            y += self.bias
        if self.activation is not None:
            _activate(y.reshape(-1), self.activation)
        return y.reshape(*x.shape[:-1], len(self.weight))


def tune_linear_maps(module: Module, layer: Layer) -> None:
    """Replace each of a layer's linear maps."""
    for owner, names in linear_maps(module, layer):
        maps, activation = [getattr(owner, name) for name in names], None
        if isinstance(owner, FeedForward) and names == ["hidden"]:
            activation, owner.activation = layer.config.activation, unchanged
        bias = None if maps[0].bias is None else np.concatenate([x.bias for x in maps])
        product = FastLinear([x.weight for x in maps], bias, activation)
        parts = JoinedMaps(product, [x.weight.shape[1] for x in maps]).parts()
        vars(owner).update(zip(names, parts, strict=True))


def _activate(values: Float[ndarray, " size"], activation: str) -> None:
    if activation == "relu":
        np.maximum(values, 0, out=values)
        return
    is_float32_gelu = activation == "gelu" and values.dtype == np.float32
    function = _float32_gelu if is_float32_gelu else ACTIVATIONS[activation]
    for block in slices(len(values), _VALUES_PER_BLOCK):
        values[block] = function(values[block])


def _float32_gelu(x: Float[ndarray, " size"]) -> Float[ndarray, " size"]:
    """relu(x) - |x| P(Z > |x|). SciPy's erf is not vectorised, so the tail comes from formula
    26.2.17 of Abramowitz and Stegun, whose error of 7.5e-8 is that of float32."""
    size = np.abs(x)
    t = 1 / (1 + 0.2316419 * size)
    tail = np.zeros_like(x)
    for coefficient in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
        tail += coefficient / math.sqrt(2 * math.pi)
        tail *= t
    tail *= np.exp(-0.5 * x * x)
    return np.maximum(x, 0) - size * tail
