"""A faster kernel, which never holds all of attention's scores."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Integer

from impl_flax.attention import PerKey, PerQuery, PerValue, Results
from impl_flax.fast.packing import PackedMask
from impl_flax.masks import Mask
from impl_flax.modern.kernel import Kernel
from impl_flax.primitives import HIGHEST, named_modules

Positions = Integer[Array, "batch len"] | None

_SCORES_PER_BLOCK, _LEAST_QUERIES = 1 << 20, 64


class FastKernel(nnx.Module):
    """Attention in blocks. A kernel that adds to the equation gets each block."""

    def __init__(self, readable: Kernel | None = None) -> None:
        """Without `readable`, it stands for the paper's `scaled_dot_product_attention`."""
        adds_something = readable and any(path for path, _ in named_modules(readable))
        self.readable = readable if adds_something else None
        self.scale = readable.scale if readable else None

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerValue,
        mask: Mask | PackedMask,
        query_positions: Positions = None,
        key_positions: Positions = None,
    ) -> tuple[Results, None]:
        if not isinstance(mask, PackedMask):
            heads = self._in_blocks(query, key, value, mask, False, query_positions, key_positions)
            return heads, None
        queries, keys = mask.queries, mask.keys
        positions = queries.to_aligned(query_positions), keys.to_aligned(key_positions)
        query, key, value = queries.to_aligned(query), keys.to_aligned(key), keys.to_aligned(value)
        heads = self._in_blocks(query, key, value, keys.mask, mask.causal, *positions)
        return queries.from_aligned(heads), None

    def _in_blocks(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerValue,
        mask: Mask,
        causal: bool,
        query_positions: Positions,
        key_positions: Positions,
    ) -> Results:
        """With `causal`, the future is hidden too."""
        (batch, queries, num_heads, _), keys = query.shape, key.shape[1]
        rows, size = batch, queries
        if batch * num_heads * queries * keys > _SCORES_PER_BLOCK and queries > _LEAST_QUERIES:
            rows = 1  # a rounded-up length is a small number times a power of two, so it halves
            most = max(_SCORES_PER_BLOCK // (num_heads * keys), _LEAST_QUERIES)
            while size % 2 == 0 and size > most:
                size //= 2

        def attend_block(index: Array | int) -> Results:
            row, start = index // (queries // size) * rows, index % (queries // size) * size
            of_rows = partial(_cut, axis=0, start=row, size=rows)
            of_block = partial(_cut, start=start, size=size)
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
        return heads.reshape(batch, queries, num_heads, -1)

    def _attend(self, query: PerQuery, key: PerKey, value: PerValue, mask: Mask) -> Results:
        (batch, queries, _, d_head), lowest = query.shape, jnp.finfo(query.dtype).min
        scale = self.scale or 1 / math.sqrt(d_head)
        # The query heads of a group become more queries for their one key head.
        grouped = (query * scale).swapaxes(1, 2).reshape(batch, key.shape[2], -1, d_head)
        scores = jnp.matmul(grouped, key.swapaxes(1, 2).mT, precision=HIGHEST)
        by_head = scores.reshape(batch, -1, queries, key.shape[1])
        scores = jnp.where(mask, lowest, by_head).reshape(scores.shape)
        highest = scores.max(axis=-1, keepdims=True)
        exp = jnp.exp(scores - highest)
        # Dividing after the product is less work. A blind query gets zeros.
        heads = jnp.matmul(exp, value.swapaxes(1, 2), precision=HIGHEST)
        heads *= (highest != lowest) / exp.sum(axis=-1, keepdims=True)
        return heads.reshape(batch, -1, queries, value.shape[-1]).swapaxes(1, 2)


def _cut(x: Any, axis: int, start: Any, size: int) -> Any:
    """A block of an array. An axis of length 1 is broadcast, and so stays whole."""
    is_whole = x is None or x.shape[axis] in (1, size)
    return x if is_whole else jax.lax.dynamic_slice_in_dim(x, start, size, axis)
