"""A faster kernel, which never holds all of attention's scores."""

import itertools
import math
from typing import Any

import numpy as np
from jaxtyping import Integer
from numpy import ndarray

from impl_numpy.attention import Kernel, PerKey, PerQuery
from impl_numpy.fast.blocks import slices
from impl_numpy.masks import Mask
from triptych_specs.config import TransformerConfig

Positions = Integer[ndarray, "#batch len"] | None

_SCORES_PER_BLOCK, _LEAST_QUERIES = 1 << 20, 64


class FastKernel(Kernel):
    """Attention in blocks, in place. Scores that need adjusting go to the readable kernel."""

    def __init__(self, readable: Kernel, config: TransformerConfig) -> None:
        self.readable = readable if config.adjusts_scores else None
        self.scale = config.attention_scale or 1 / math.sqrt(config.d_head)

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask | None,
        query_positions: Positions,
        key_positions: Positions,
        causal: bool = False,
    ) -> tuple[PerQuery, None]:
        """With `causal`, the future is hidden and there is no mask."""
        (batch, queries, num_heads, _), keys = query.shape, key.shape[1]
        step = max(_SCORES_PER_BLOCK // (num_heads * keys), _LEAST_QUERIES)
        heads = np.empty(query.shape, query.dtype)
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
        return heads, None

    def _attend(self, query: PerQuery, key: PerKey, value: PerKey, mask: Mask | None) -> PerQuery:
        (batch, queries, _, d_head), lowest = query.shape, np.finfo(query.dtype).min
        # The query heads of a group become more queries for their one key head.
        grouped = (query * self.scale).swapaxes(1, 2).reshape(batch, key.shape[2], -1, d_head)
        scores = grouped @ key.transpose(0, 2, 3, 1)
        if mask is not None:
            np.copyto(scores.reshape(batch, -1, queries, key.shape[1]), lowest, where=mask)
        highest = scores.max(axis=-1, keepdims=True)
        scores -= highest
        np.exp(scores, out=scores)
        # Dividing after the product is less work. A blind query gets zeros.
        heads = scores @ value.swapaxes(1, 2)
        heads *= (highest != lowest) / scores.sum(axis=-1, keepdims=True)
        return heads.reshape(batch, -1, queries, d_head).swapaxes(1, 2)


def _cut(x: Any, *cuts: slice) -> Any:
    """A block of an array, whose axes of length 1 are broadcast and so stay whole."""
    if x is None:
        return x
    return x[tuple(cut if n > 1 else slice(None) for cut, n in zip(cuts, x.shape, strict=False))]
