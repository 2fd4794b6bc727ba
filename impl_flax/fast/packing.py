"""Taking the padding out of a batch, so that only the mixers see it as rows."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Integer, Shaped

from impl_flax.fast.buckets import grow, round_up
from impl_flax.layers import States
from impl_flax.masks import Mask


class _Alignment(NamedTuple):
    """The part of a `Packing` that a layer needs. Its shapes are all rounded up."""

    spread: Integer[Any, "batch longest"]
    aligned: Integer[Any, " tokens"]
    mask: Bool[Any, "batch 1 1 longest"]

    def to_aligned(self, x: Any) -> Any:
        return None if x is None else x[0][self.spread]

    def from_aligned(self, x: Array) -> Array:
        return x.reshape(-1, *x.shape[2:])[self.aligned][None]


class Packing:
    """Moves a batch's real tokens between its rows and one long row, of a rounded-up length."""

    def __init__(self, padding: Bool[Array, "batch 1 1 len"]) -> None:
        real = self.is_real = ~np.asarray(padding)[:, 0, 0]
        # For a mixer, each row's tokens move to its start: then padding is always in the future.
        lengths = real.sum(axis=1, keepdims=True)
        columns = np.arange(round_up(int(lengths.max()), bits=3, step=4))
        # Where the real tokens lie among the given rows, and among the aligned ones.
        self.real, aligned = _indices(real), _indices(columns < lengths)
        # Which packed token fills each place of an aligned row. The mask hides the spare ones.
        spread = (lengths.cumsum(axis=0) - lengths + columns).clip(max=len(self.real) - 1)
        self.alignment = _Alignment(spread, aligned, (columns >= lengths)[:, None, None])

    def pack(self, x: Any) -> Any:
        if x is None:
            return None
        if x.ndim == 3 and not _is_on_cpu(x):
            return _gather(x, self.real[None])
        rows = np.broadcast_to(x, (*self.is_real.shape, *x.shape[2:]))
        return rows.reshape(-1, *x.shape[2:])[self.real][None]

    def unpack(self, x: Shaped[Array, "1 tokens width"]) -> Shaped[Array, "batch len width"]:
        """With zeros where the padding was. NumPy does it if it can, and compiles nothing."""
        if not _is_on_cpu(x):
            tokens = np.cumsum(self.is_real).reshape(self.is_real.shape) - 1
            return _gather(x, np.where(self.is_real, tokens, len(self.real)))
        rows = _aligned_zeros((*self.is_real.shape, x.shape[2]), x.dtype)
        rows[self.is_real] = np.asarray(x)[0, : self.is_real.sum()]
        return jax.device_put(rows, x.sharding)


@jax.tree_util.register_dataclass
@dataclass
class PackedMask:
    """Takes a mask's place among packed tokens. Only the tuned kernel and `InRows` look into it."""

    queries: _Alignment
    keys: _Alignment
    causal: bool = field(metadata={"static": True})


class InRows(nnx.Module):
    """Gives a recurrent mixer the rows that it reads in order."""

    def __init__(self, mixer: nnx.Module) -> None:
        self.mixer = mixer

    def __call__(self, x: States, source: States, mask: Mask | PackedMask, *rest: object) -> States:
        if not isinstance(mask, PackedMask):
            return self.mixer(x, source, mask, *rest)
        rows = mask.queries.to_aligned(x)
        return mask.queries.from_aligned(self.mixer(rows, rows, mask.queries.mask, *rest))


def _is_on_cpu(x: Any) -> bool:
    return not isinstance(x, Array) or all(device.platform == "cpu" for device in x.devices())


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX takes a NumPy array over without a copy if its address is a multiple of 64."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


@jax.jit
def _gather(x: Array, tokens: Array) -> Array:
    """Vectors by their flat indices. An index past the end gives zeros."""
    return x.reshape(-1, x.shape[-1]).at[tokens].get(mode="fill", fill_value=0)


def _indices(chosen: Bool[np.ndarray, "batch len"]) -> Integer[np.ndarray, " tokens"]:
    """Flat indices, filled up to a round number with spares whose results nobody reads."""
    indices = np.flatnonzero(chosen)
    return grow(indices, (round_up(len(indices), bits=4, step=16),))
