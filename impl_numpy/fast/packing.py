"""Taking the padding out of a batch, so that only the mixers see it as rows."""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Integer, Shaped
from numpy import ndarray

from impl_numpy.cache import Recurrent
from impl_numpy.fast.blocks import slices
from impl_numpy.layers import States
from impl_numpy.masks import Mask
from impl_numpy.primitives import Module

_TOKENS_PER_READ = 512  # so that a recurrent mixer's temporaries stay in the CPU's cache

Given = TypeVar("Given", ndarray, ndarray | None)


class Packing:
    """Moves a batch's real tokens between its rows and one long row. Without padding they stay."""

    def __init__(self, padding: Bool[ndarray, "batch 1 1 len"]) -> None:
        real = ~padding[:, 0, 0]
        self.shape, self.is_full = real.shape, bool(real.all())
        self.aligned_mask = padding
        if self.is_full:
            return
        # For a mixer, each row's tokens move to its start: then padding is always in the future.
        lengths = real.sum(axis=1, keepdims=True)
        columns = np.arange(max(lengths.max(), 1))
        # Where the real tokens lie among the given rows, and among the aligned ones.
        self.real, self.aligned = _indices(real), _indices(columns < lengths)
        # Which packed token fills each place of an aligned row. The mask hides the spare ones.
        self.spread = (lengths.cumsum(axis=0) - lengths + columns).clip(max=len(self.real) - 1)
        self.aligned_mask = (columns >= lengths)[:, None, None]

    def pack(self, x: Given) -> Given:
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

    def to_aligned(self, x: Given) -> Given:
        return x if self.is_full or x is None else x[0][self.spread]

    def from_aligned(self, x: ndarray) -> ndarray:
        return x if self.is_full else x.reshape(-1, *x.shape[2:])[self.aligned][None]


class PackedMask(NamedTuple):
    """Takes a mask's place among packed tokens. Only the tuned kernel and `InRows` look into it."""

    queries: Packing
    keys: Packing
    causal: bool


class InRows(Module):
    """Gives a recurrent mixer the rows that it reads in order, a part at a time."""

    def __init__(self, mixer: Module) -> None:
        self.mixer = mixer

    def __call__(self, x: States, source: States, mask: Mask | PackedMask, *rest: object) -> States:
        if not isinstance(mask, PackedMask):
            return self.mixer(x, source, mask, *rest)
        rows, padding, state = mask.queries.to_aligned(x), mask.queries.aligned_mask, Recurrent()
        reads = ((rows[:, at], padding[..., at]) for at in slices(rows.shape[1], _TOKENS_PER_READ))
        results = [self.mixer(part, part, padding, rest[0], state) for part, padding in reads]
        return mask.queries.from_aligned(np.concatenate(results, axis=1))


def _indices(chosen: Bool[ndarray, "batch len"]) -> Integer[ndarray, " tokens"]:
    """Flat indices. A batch that is all padding keeps one token, so that no array is empty."""
    indices = np.flatnonzero(chosen)
    return indices if len(indices) else np.zeros(1, int)
