"""Taking the padding out of a batch, so that only attention's kernel sees it as rows."""

import math
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Integer, Shaped
from numpy import ndarray

from impl_numpy.attention import PerKey, PerQuery
from impl_numpy.fast.kernel import FastKernel, Positions
from impl_numpy.masks import Mask
from triptych_specs.parts import replaced, with_kernels


class Packing:
    """Moves a batch's real tokens between its rows and one long row. Without padding they stay."""

    def __init__(self, padding: Bool[ndarray, "batch 1 1 len"]) -> None:
        real = ~padding[:, 0, 0]
        self.shape, self.is_full = real.shape, bool(real.all())
        self.mask, self.aligned_mask = padding, None
        if self.is_full:
            return
        # For attention, each row's tokens move to its start: then padding is always in the future.
        lengths = real.sum(axis=1, keepdims=True)
        columns = np.arange(max(lengths.max(), 1))
        # Where the real tokens lie among the given rows, and among the aligned ones.
        self.real, self.aligned = _indices(real), _indices(columns < lengths)
        # Which packed token fills each place of an aligned row. The mask hides the spare ones.
        self.spread = (lengths.cumsum(axis=0) - lengths + columns).clip(max=len(self.real) - 1)
        self.mask = padding.ravel()[self.real][None, None, None]
        self.aligned_mask = (columns >= lengths)[:, None, None]

    def pack(self, x: Any) -> Any:
        if self.is_full or x is None:
            return x
        rows = np.broadcast_to(x, (*self.shape, *x.shape[2:]))
        return rows.reshape(-1, *x.shape[2:])[self.real][None]

    def unpack(self, x: Shaped[ndarray, "1 tokens width"]) -> Shaped[ndarray, "batch len width"]:
        """With zeros where the padding was."""
        if self.is_full:
            return x
        rows = np.zeros((math.prod(self.shape), x.shape[2]), x.dtype)
        rows[self.real] = x[0]
        return rows.reshape(*self.shape, -1)

    def to_aligned(self, x: Any) -> Any:
        return x if self.is_full or x is None else x[0][self.spread]

    def from_aligned(self, x: PerQuery) -> PerQuery:
        return x if self.is_full else x.reshape(-1, *x.shape[2:])[self.aligned][None]


class PackedKernel:
    """Attention within each of the batch's rows, for tokens that are packed into one."""

    def __init__(self, queries: Packing, keys: Packing, causal: bool, kernel: FastKernel) -> None:
        self.queries, self.keys, self.causal, self.kernel = queries, keys, causal, kernel

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Positions,
        key_positions: Positions,
    ) -> tuple[PerQuery, None]:
        """`mask` hides padding alone, which the packings know of."""
        query, query_positions = map(self.queries.to_aligned, (query, query_positions))
        key, value, key_positions = map(self.keys.to_aligned, (key, value, key_positions))
        hidden = None if self.causal else self.keys.aligned_mask
        heads, _ = self.kernel(
            query, key, value, hidden, query_positions, key_positions, self.causal
        )
        return self.queries.from_aligned(heads), None


def packed(stack: Any, own: Packing, source: Packing, causal: bool) -> Any:
    """The stack, for the tokens of one call."""
    within, across = (
        partial(PackedKernel, own, own, causal),
        partial(PackedKernel, own, source, False),
    )
    layers = [with_kernels(x, self_attention=within, cross_attention=across) for x in stack.layers]
    return replaced(stack, layers=layers)


def _indices(chosen: Bool[ndarray, "batch len"]) -> Integer[ndarray, " tokens"]:
    """Flat indices. A batch that is all padding keeps one token, so that no array is empty."""
    indices = np.flatnonzero(chosen)
    return indices if len(indices) else np.zeros(1, int)
