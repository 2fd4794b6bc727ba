"""Faster linear maps. Each matrix takes the quickest route that gives its result."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from impl_torch.fast import fbgemm, onednn
from impl_torch.layers import ACTIVATIONS, FeedForward
from impl_torch.primitives import unchanged
from triptych_specs.layers import Layer
from triptych_specs.tuning import JoinedMaps, linear_maps

_SMALL_MATRIX = 1 << 16  # up to this size, the call costs more than a packed matrix gains


class FastLinear:
    """Linear maps of one input as one product and, optionally, the activation after it."""

    def __init__(
        self,
        matrices: Sequence[Float[Tensor, "_d_out d_in"]],
        bias: Float[Tensor, " d_out"] | None,
        dtype: str | None,
        activation: str | None = None,
    ) -> None:
        weight = matrices[0].detach() if len(matrices) == 1 else torch.cat([*matrices])
        self.shape, self.products, self.activation = weight.shape, dtype, activation
        self.dtype = getattr(torch, dtype) if dtype else weight.dtype
        is_large = weight.is_cpu and weight.numel() > _SMALL_MATRIX
        may_halve = is_large and self.dtype == torch.float32 and fbgemm.works()
        self.scale = fbgemm.exact_scale(matrices) if may_halve else None
        self.bias = None if bias is None else bias.detach().to(self.dtype)
        self.weight: Any
        if self.scale is not None:
            self.route = "fbgemm"
            self.unscale = weight.new_tensor(1 / self.scale)  # a Python number is slower to use
            scaled = weight if self.scale == 1 else weight * self.scale  # a copy may be large
            self.weight = fbgemm.pack(scaled, None if bias is None else bias * self.scale)
        elif is_large and onednn.works(self.dtype):
            self.route, self.weight = "onednn", onednn.pack(weight.to(self.dtype))
        else:
            self.route, self.weight = "plain", weight.to(self.dtype)

    def __call__(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.shape[0])
        return self._multiply(x.to(self.dtype)).to(x.dtype) if self.products else self._multiply(x)

    def _multiply(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        if self.route == "fbgemm":
            y = fbgemm.linear(x, self.weight)
            y = y if self.scale == 1 else y.mul_(self.unscale)
        elif self.route == "onednn" and onednn.is_quicker(x):
            return onednn.linear(x, self.weight, self.bias, self.activation)
        else:
            y = F.linear(x, self.weight.to_dense(), self.bias)
        return y if self.activation is None else ACTIVATIONS[self.activation](y)

    def __reduce__(self) -> tuple[Any, ...]:
        """A packed matrix cannot be copied or pickled, and suits one kind of CPU only."""
        if self.scale is None:
            weight = self.weight.to_dense()
        else:
            weight = fbgemm.unpack(self.weight)[0] / self.scale
        return FastLinear, ([weight], self.bias, self.products, self.activation)


def tune_linear_maps(module: nn.Module, layer: Layer, dtype: str | None) -> list[FastLinear]:
    """Replace each of a layer's linear maps, and return the new ones."""
    tuned = []
    for owner, names in linear_maps(module, layer):
        maps, activation = [getattr(owner, name) for name in names], None
        if isinstance(owner, FeedForward) and names == ["hidden"]:
            activation, owner.activation = layer.config.activation, unchanged
        bias = None if maps[0].bias is None else torch.cat([x.bias for x in maps])
        tuned.append(FastLinear([x.weight for x in maps], bias, dtype, activation))
        parts = JoinedMaps(tuned[-1], [x.out_features for x in maps]).parts()
        for name, part in zip(names, parts, strict=True):
            delattr(owner, name)  # a module's place takes nothing but a module
            setattr(owner, name, part)
    return tuned
