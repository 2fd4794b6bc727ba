"""From Q, K and V to the heads' results: the paper's equation, and what has been added to it."""

import math
from functools import partial

from flax import nnx
from jax import Array
from jaxtyping import Integer

from impl_flax.attention import (
    PerKey,
    PerQuery,
    PerValue,
    Results,
    Scores,
    masked_softmax,
    scaled_dot_product_attention,
)
from impl_flax.masks import Mask
from impl_flax.modern.caps import SoftCap
from impl_flax.modern.relative import RelativeBias
from impl_flax.modern.sinks import Sinks
from impl_flax.modern.window import SlidingWindow
from triptych_specs.config import TransformerConfig

Distances = Integer[Array, "#batch queries keys"]


class Kernel(nnx.Module):
    """softmax(cap(scale * Q K^T) + relative bias) V, over the keys within the window.

    Each addition is a module. A kernel that has none may be replaced by a fused one.
    """

    def __init__(self, config: TransformerConfig, scale: float | None) -> None:
        self.scale = scale  # None is the paper's
        self.cap = SoftCap(config.attention_cap) if config.attention_cap else None
        self.relative_bias: RelativeBias | None = nnx.data(None)  # the stack's layers share one
        self.window = SlidingWindow(config.window) if config.window else None
        self.sinks = Sinks(config.num_heads) if config.attention_sinks else None

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerValue,
        mask: Mask,
        query_positions: Integer[Array, "#batch queries"] | None,
        key_positions: Integer[Array, "#batch keys"] | None,
    ) -> tuple[Results, Scores]:
        """Cross-attention has no positions, and so neither a relative bias nor a window."""
        group = query.shape[2] // key.shape[2]  # query heads that share a key head
        key, value = key.repeat(group, axis=2), value.repeat(group, axis=2)
        if self.scale is not None:
            query = query * (self.scale * math.sqrt(query.shape[-1]))
        distances = None
        if query_positions is not None and key_positions is not None:
            distances = query_positions[:, :, None] - key_positions[:, None, :]
        softmax = partial(self.softmax, distances)
        return scaled_dot_product_attention(query, key, value, mask, softmax)

    def softmax(self, distances: Distances | None, scores: Scores, mask: Mask) -> Scores:
        if self.cap is not None:
            scores = self.cap(scores)
        if self.relative_bias is not None and distances is not None:
            scores = scores + self.relative_bias(distances)
        if self.window is not None and distances is not None:
            mask = mask | self.window(distances)
        return masked_softmax(scores, mask) if self.sinks is None else self.sinks(scores, mask)
