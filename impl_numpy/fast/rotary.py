"""Rotary positions in four operations, with cosines and sines that the layers share."""

import numpy as np
from jaxtyping import Float, Integer
from numpy import ndarray

from impl_numpy.modern.rotary import Heads, Rotary
from triptych_specs.config import TransformerConfig
from triptych_specs.tuning import OncePerCall

Factors = Float[ndarray, "#batch len 1 width"]


class FastRotary(Rotary):
    """(a, b) becomes (a, b) * (cos, cos) + (b, a) * (-sin, sin)."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.factors = OncePerCall(self._factors)

    def __call__(self, x: Heads, positions: Integer[ndarray, "#batch len"]) -> Heads:
        if self.width < x.shape[-1]:
            turned = self(x[..., : self.width], positions)
            return np.concatenate([turned, x[..., self.width :]], axis=-1)
        own, other = self.factors(positions, x.dtype)
        pairs = x.reshape(*x.shape[:3], *((2, -1) if self.halves else (-1, 2)))
        swapped = pairs[..., ::-1, :] if self.halves else pairs[..., ::-1]
        return x * own + swapped.reshape(x.shape) * other

    def _factors(
        self, positions: Integer[ndarray, "#batch len"], dtype: np.dtype
    ) -> tuple[Factors, Factors]:
        cos, sin = self.waves(positions, dtype)
        return self.join_pairs(cos, cos), self.join_pairs(-sin, sin)
