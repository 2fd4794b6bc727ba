"""A faster kernel, which never holds all of attention's scores."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Integer

from impl_flax.attention import Kernel, PerKey, PerQuery
from impl_flax.masks import Mask
from impl_flax.primitives import HIGHEST
from triptych_specs.config import TransformerConfig

Positions = Integer[Array, "batch len"] | None

_SCORES_PER_BLOCK, _LEAST_QUERIES = 1 << 20, 64


class FastKernel(Kernel):
    """Attention in blocks. Scores that need adjusting go to the readable kernel."""

    def __init__(self, readable: Kernel, config: TransformerConfig) -> None:
        self.readable = readable if config.adjusts_scores else None
        self.scale = config.attention_scale or 1 / math.sqrt(config.d_head)

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Positions,
        key_positions: Positions,
        causal: bool = False,
    ) -> tuple[PerQuery, None]:
        """With `causal`, the future is hidden too."""
        (batch, queries, num_heads, _), keys = query.shape, key.shape[1]
        rows, size = batch, queries
        if batch * num_heads * queries * keys > _SCORES_PER_BLOCK and queries > _LEAST_QUERIES:
            rows = 1  # a rounded-up length is a small number times a power of two, so it halves
            while size % 2 == 0 and size > max(
                _SCORES_PER_BLOCK // (num_heads * keys), _LEAST_QUERIES
            ):
                size //= 2

        def attend_block(index: Any) -> PerQuery:
            row, start = index // (queries // size) * rows, index % (queries // size) * size
            of_rows, of_block = (
                partial(_cut, axis=0, start=row, size=rows),
                partial(_cut, start=start, size=size),
            )
            hidden = of_block(of_rows(mask), axis=2)
            if causal:
                hidden |= jnp.arange(keys) > start + jnp.arange(size)[:, None]
            factors = of_block(of_rows(query), axis=1), of_rows(key), of_rows(value)
            if self.readable is None:
                return self._attend(*factors, hidden)
            positions = of_block(of_rows(query_positions), axis=1), of_rows(key_positions)
            return self.readable(*factors, hidden, *positions)[0]

        blocks = batch // rows * (queries // size)
        heads = attend_block(0) if blocks == 1 else jax.lax.map(attend_block, jnp.arange(blocks))
        return heads.reshape(query.shape), None

    def _attend(self, query: PerQuery, key: PerKey, value: PerKey, mask: Mask) -> PerQuery:
        (batch, queries, _, d_head), lowest = query.shape, jnp.finfo(query.dtype).min
        # The query heads of a group become more queries for their one key head.
        grouped = (query * self.scale).swapaxes(1, 2).reshape(batch, key.shape[2], -1, d_head)
        scores = jnp.matmul(grouped, key.swapaxes(1, 2).mT, precision=HIGHEST)
        by_head = scores.reshape(batch, -1, queries, key.shape[1])
        scores = jnp.where(mask, lowest, by_head).reshape(scores.shape)
        highest = scores.max(axis=-1, keepdims=True)
        exp = jnp.exp(scores - highest)
        # Dividing after the product is less work. A blind query gets zeros.
        heads = jnp.matmul(exp, value.swapaxes(1, 2), precision=HIGHEST)
        heads *= (highest != lowest) / exp.sum(axis=-1, keepdims=True)
        return heads.reshape(batch, -1, queries, d_head).swapaxes(1, 2)


def _cut(x: Any, axis: int, start: Any, size: int) -> Any:
    """A block of an array. An axis of length 1 is broadcast, and so stays whole."""
    is_whole = x is None or x.shape[axis] in (1, size)
    return x if is_whole else jax.lax.dynamic_slice_in_dim(x, start, size, axis)
