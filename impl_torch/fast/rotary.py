"""Rotary positions in four operations, with cosines and sines that the layers share."""

import torch
from jaxtyping import Float, Integer
from torch import Tensor

from impl_torch.modern.rotary import Heads, Rotary
from triptych_specs.config import TransformerConfig
from triptych_specs.tuning import OncePerCall

Factors = Float[Tensor, "#batch len 1 width"]


class FastRotary(Rotary):
    """(a, b) becomes (a, b) * (cos, cos) + (b, a) * (-sin, sin)."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.factors = OncePerCall(self._factors)

    def forward(self, x: Heads, positions: Integer[Tensor, "#batch len"]) -> Heads:
        if self.width < x.shape[-1]:
            return torch.cat([self(x[..., : self.width], positions), x[..., self.width :]], dim=-1)
        own, other = self.factors(positions, x.dtype)
        if self.halves:
            return torch.addcmul(x * own, x.roll(self.width // 2, dims=-1), other)
        return torch.addcmul(x * own, x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), other)

    def _factors(
        self, positions: Integer[Tensor, "#batch len"], dtype: torch.dtype
    ) -> tuple[Factors, Factors]:
        cos, sin = self.waves(positions, dtype)
        return self.join_pairs(cos, cos), self.join_pairs(-sin, sin)
