"""Taking the padding out of a batch, so that only attention's kernel sees it as rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Integer
from torch import Tensor

from impl_torch.attention import PerKey, PerQuery
from impl_torch.fast.kernel import FastKernel, Positions
from impl_torch.masks import Mask
from triptych_specs.parts import replaced, with_kernels

_TOKENS_PER_BLOCK = 160


class Packing:
    """Moves a batch's real tokens between its rows and one long row. Without padding they stay."""

    def __init__(self, padding: Bool[Tensor, "batch 1 1 len"]) -> None:
        real = ~padding[:, 0, 0]
        self.shape, self.is_full = real.shape, bool(real.all())
        self.mask, self.aligned_mask = padding, None
        if self.is_full:
            return
        # For attention, each row's tokens move to its start: then padding is always in the future.
        lengths = real.sum(dim=1, keepdim=True)
        columns = torch.arange(max(int(lengths.max()), 1), device=real.device)
        # Where the real tokens lie among the given rows, and among the aligned ones.
        self.real, self.aligned = _indices(real), _indices(columns < lengths)
        # Which packed token fills each place of an aligned row. The mask hides the spare ones.
        self.spread = (lengths.cumsum(dim=0) - lengths + columns).clamp(max=len(self.real) - 1)
        self.mask = padding.flatten()[self.real][None, None, None]
        self.aligned_mask = (columns >= lengths)[:, None, None]

    def pack(self, x: Any) -> Any:
        if self.is_full or x is None:
            return x
        rows = torch.as_tensor(x).expand(*self.shape, *x.shape[2:])
        return rows.flatten(0, 1).index_select(0, self.real)[None]

    def unpack(
        self, x: Float[Tensor, "1 tokens d_model"], then: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Float[Tensor, "batch len width"]:
        """`then(x)` as rows, with zeros at the padding. In blocks, because logits are large."""
        if self.is_full:
            return then(x)
        rows = None
        count = -(-len(self.real) // _TOKENS_PER_BLOCK)
        for tokens, places in zip(
            x.tensor_split(count, 1), self.real.tensor_split(count), strict=True
        ):
            block = then(tokens)[0]
            rows = _zeros(self.shape.numel(), block) if rows is None else rows
            rows.index_copy_(0, places, block)
        assert rows is not None
        return rows.unflatten(0, self.shape)

    def to_aligned(self, x: Any) -> Any:
        if self.is_full or x is None:
            return x
        return x[0].index_select(0, self.spread.flatten()).unflatten(0, self.spread.shape)

    def from_aligned(self, x: PerQuery) -> PerQuery:
        return x if self.is_full else x.flatten(0, 1).index_select(0, self.aligned)[None]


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


def _indices(chosen: Bool[Tensor, "batch len"]) -> Integer[Tensor, " tokens"]:
    """Flat indices. A batch that is all padding keeps one token, so that no array is empty."""
    indices = chosen.flatten().nonzero()[:, 0]
    return indices if len(indices) else indices.new_zeros(1)


def _zeros(rows: int, like: Float[Tensor, "tokens width"]) -> Float[Tensor, "rows width"]:
    """NumPy's come from the system cleared and in large pages. PyTorch would write each one."""
    if not like.is_cpu:
        return like.new_zeros(rows, like.shape[1])
    return torch.from_numpy(np.zeros((rows, like.shape[1]), like.numpy().dtype))
