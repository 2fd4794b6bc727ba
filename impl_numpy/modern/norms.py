"""RMSNorm: a norm with no centring, and no bias.

Zhang and Sennrich (2019), "Root Mean Square Layer Normalization".
"""

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from impl_numpy.primitives import LayerNorm, Module, unset
from triptych_specs.config import TransformerConfig


class RMSNorm(Module):
    """RMSNorm(x) = x / sqrt(mean(x²) + eps) * gain."""

    def __init__(self, width: int, eps: float) -> None:
        self.eps = eps
        self.weight = unset(width)

    def __call__(self, x: Float[ndarray, "*rows width"]) -> Float[ndarray, "*rows width"]:
        mean_square = np.vecdot(x, x)[..., None] / x.shape[-1]
        return x / np.sqrt(mean_square + self.eps) * self.weight


def make_norm(config: TransformerConfig, width: int | None = None) -> Module:
    if config.norm == "rms":
        return RMSNorm(width or config.d_model, config.layer_norm_eps)
    return LayerNorm(config, width)
