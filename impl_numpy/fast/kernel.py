"""A faster kernel, which never holds all of attention's scores."""

import itertools
import math

import numpy as np
from jaxtyping import Integer
from numpy import ndarray

from impl_numpy.attention import PerKey, PerQuery, PerValue, Results
from impl_numpy.fast.blocks import slices
from impl_numpy.fast.packing import Given, PackedMask
from impl_numpy.masks import Mask
from impl_numpy.modern.kernel import Kernel
from impl_numpy.primitives import Module

Positions = Integer[ndarray, "#batch len"] | None

_SCORES_PER_BLOCK, _LEAST_QUERIES = 1 << 20, 64


class FastKernel(Module):
    """Attention in blocks, in place. A kernel that adds to the equation gets each block."""

    def __init__(self, readable: Kernel | None = None) -> None:
        """Without `readable`, it stands for the paper's `scaled_dot_product_attention`."""
        adds_something = readable and any(path for path, _ in readable.named_modules())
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
        queries, keys, causal = mask
        positions = queries.to_aligned(query_positions), keys.to_aligned(key_positions)
        query, key, value = queries.to_aligned(query), keys.to_aligned(key), keys.to_aligned(value)
        hidden = None if causal or keys.is_full else keys.aligned_mask
        heads = self._in_blocks(query, key, value, hidden, causal, *positions)
        return queries.from_aligned(heads), None

    def _in_blocks(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerValue,
        mask: Mask | None,
        causal: bool,
        query_positions: Positions,
        key_positions: Positions,
    ) -> Results:
        """With `causal`, the future is hidden and there is no mask."""
        (batch, queries, num_heads, _), keys = query.shape, key.shape[1]
        step = max(_SCORES_PER_BLOCK // (num_heads * keys), _LEAST_QUERIES)
        heads = np.empty((batch, queries, num_heads, value.shape[-1]), query.dtype)
        for rows, block in itertools.product(slices(batch, step // queries), slices(queries, step)):
            hidden = None if mask is None else _cut(mask, rows, slice(None), block)
            if causal:
                hidden = (np.arange(keys) > np.arange(queries)[block, None])[None, None]
            factors = query[rows, block], key[rows], value[rows]
            if self.readable is None:
                heads[rows, block] = self._attend(*factors, hidden)
                continue
            hidden = np.zeros((1, 1, 1, keys), bool) if hidden is None else hidden
            positions = _cut(query_positions, rows, block), _cut(key_positions, rows)
            heads[rows, block], _ = self.readable(*factors, hidden, *positions)
        return heads

    def _attend(self, query: PerQuery, key: PerKey, value: PerValue, mask: Mask | None) -> Results:
        (batch, queries, _, d_head), lowest = query.shape, np.finfo(query.dtype).min
        scale = self.scale or 1 / math.sqrt(d_head)
        # The query heads of a group become more queries for their one key head.
        grouped = (query * scale).swapaxes(1, 2).reshape(batch, key.shape[2], -1, d_head)
        scores = grouped @ key.transpose(0, 2, 3, 1)
        if mask is not None:
            np.copyto(scores.reshape(batch, -1, queries, key.shape[1]), lowest, where=mask)
        highest = scores.max(axis=-1, keepdims=True)
        scores -= highest
        np.exp(scores, out=scores)
        # Dividing after the product is less work. A blind query gets zeros.
        heads = scores @ value.swapaxes(1, 2)
        heads *= (highest != lowest) / scores.sum(axis=-1, keepdims=True)
        return heads.reshape(batch, -1, queries, value.shape[-1]).swapaxes(1, 2)


def _cut(x: Given, *cuts: slice) -> Given:
    """A block of an array, whose axes of length 1 are broadcast and so stay whole."""
    if x is None:
        return x
    return x[tuple(cut if n > 1 else slice(None) for cut, n in zip(cuts, x.shape, strict=False))]
