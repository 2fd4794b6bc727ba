"""Taking the padding out of a batch, so that only the mixers see it as rows."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Integer
from torch import Tensor, nn

from impl_torch.cache import Recurrent
from impl_torch.layers import States
from impl_torch.masks import Mask

_TOKENS_PER_BLOCK = 160
_TOKENS_PER_READ = 512  # so that a recurrent mixer's temporaries stay in the CPU's cache

Given = TypeVar("Given", Tensor, Tensor | None)


class Packing:
    """Moves a batch's real tokens between its rows and one long row. Without padding they stay."""

    def __init__(self, padding: Bool[Tensor, "batch 1 1 len"]) -> None:
        real = ~padding[:, 0, 0]
        self.shape, self.is_full = real.shape, bool(real.all())
        self.aligned_mask = padding
        if self.is_full:
            return
        # For a mixer, each row's tokens move to its start: then padding is always in the future.
        lengths = real.sum(dim=1, keepdim=True)
        columns = torch.arange(max(int(lengths.max()), 1), device=real.device)
        # Where the real tokens lie among the given rows, and among the aligned ones.
        self.real, self.aligned = _indices(real), _indices(columns < lengths)
        # Which packed token fills each place of an aligned row. The mask hides the spare ones.
        self.spread = (lengths.cumsum(dim=0) - lengths + columns).clamp(max=len(self.real) - 1)
        self.aligned_mask = (columns >= lengths)[:, None, None]

    def pack(self, x: Given) -> Given:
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

    def to_aligned(self, x: Given) -> Given:
        if self.is_full or x is None:
            return x
        return x[0].index_select(0, self.spread.flatten()).unflatten(0, self.spread.shape)

    def from_aligned(self, x: Tensor) -> Tensor:
        return x if self.is_full else x.flatten(0, 1).index_select(0, self.aligned)[None]


class PackedMask(NamedTuple):
    """Takes a mask's place among packed tokens. Only the tuned kernel and `InRows` look into it."""

    queries: Packing
    keys: Packing
    causal: bool


class InRows(nn.Module):
    """Gives a recurrent mixer the rows that it reads in order, a part at a time."""

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer = mixer

    def forward(self, x: States, source: States, mask: Mask | PackedMask, *rest: object) -> States:
        if not isinstance(mask, PackedMask):
            return self.mixer(x, source, mask, *rest)
        rows, state = mask.queries.to_aligned(x), Recurrent()
        paddings = mask.queries.aligned_mask.split(_TOKENS_PER_READ, dim=-1)
        reads = zip(rows.split(_TOKENS_PER_READ, dim=1), paddings, strict=True)
        results = [self.mixer(part, part, padding, rest[0], state) for part, padding in reads]
        return mask.queries.from_aligned(torch.cat(results, dim=1))


def _indices(chosen: Bool[Tensor, "batch len"]) -> Integer[Tensor, " tokens"]:
    """Flat indices. A batch that is all padding keeps one token, so that no array is empty."""
    indices = chosen.flatten().nonzero()[:, 0]
    return indices if len(indices) else indices.new_zeros(1)


def _zeros(rows: int, like: Float[Tensor, "tokens width"]) -> Float[Tensor, "rows width"]:
    """NumPy's come from the system cleared and in large pages. PyTorch would write each one."""
    if not like.is_cpu:
        return like.new_zeros(rows, like.shape[1])
    return torch.from_numpy(np.zeros((rows, like.shape[1]), like.numpy().dtype))
