"""The key-value cache: decoding a token at a time without recomputing the earlier ones.

A token's keys and values never change once it has been read, and attention is the only place where
tokens meet. So the real decoder runs on the new tokens alone, with kernels that remember.
"""

from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Integer
from torch import Tensor

from impl_torch.attention import Kernel, PerKey, PerQuery, Scores
from impl_torch.masks import Mask
from impl_torch.model import Transformer
from triptych_specs.parts import attentions, replaced, with_kernels


class CachedKernel:
    """Stores each call's keys and values, and attends to all that it has stored so far."""

    def __init__(self, room: int, kernel: Kernel) -> None:
        self.room, self.kernel, self.filled = room, kernel, 0
        self.slots: list[Float[Tensor, "batch room kv_heads d_head"]] = []  # of keys and values
        self.positions: Integer[Tensor, "batch filled"] | None = None

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Integer[Tensor, "batch queries"] | None,
        key_positions: Integer[Tensor, "batch keys"] | None,
    ) -> tuple[PerQuery, Scores | None]:
        start, end = self.filled, self.filled + key.shape[1]
        if not self.slots or end > self.room:
            self.make_room(end, key)
        for slots, new in zip(self.slots, (key, value), strict=True):
            slots[:, start:end] = new
        if self.positions is not None and key_positions is not None:
            key_positions = torch.cat([self.positions, key_positions], dim=1)
        self.filled, self.positions = end, key_positions
        key, value = (slots[:, :end] for slots in self.slots)
        return self.kernel(query, key, value, mask, query_positions, key_positions)

    def make_room(self, needed: int, like: PerKey) -> None:
        """The room doubles when it runs out, so that keys are seldom copied."""
        self.room = self.room if needed <= self.room else max(needed, 2 * self.room)
        (batch, _, heads, d_head), before = like.shape, self.slots
        by_head = batch, heads, self.room, d_head  # in memory, because that is quicker to read
        self.slots = [like.new_empty(by_head).swapaxes(1, 2) for _ in range(2)]
        for slots, old in zip(self.slots, before, strict=False):
            slots[:, : self.filled] = old[:, : self.filled]

    def keep(self, rows: Integer[Tensor, " kept"]) -> None:
        for slots in self.slots:
            slots[: len(rows), : self.filled] = slots[rows, : self.filled]
        self.slots = [slots[: len(rows)] for slots in self.slots]
        self.positions = None if self.positions is None else self.positions[rows]


class Cache:
    """A decoder that remembers. It takes and returns NumPy arrays, so one search serves all three.

    A slot holds one token's key and value, and each row starts with `room` slots. `source` holds
    the arguments of `model.encode`.
    """

    @torch.inference_mode()
    def __init__(self, model: Transformer, room: int, **source: np.ndarray) -> None:
        self.model, self.device = model, model.decoder.embedding.tokens.weight.device
        own, cross = partial(CachedKernel, room), partial(CachedKernel, 0)
        self.layers = [
            with_kernels(layer, self_attention=own, cross_attention=cross)
            for layer in model.decoder.layers
        ]
        self.decoder = replaced(model.decoder, layers=self.layers)
        self.memory = self.src_mask = None
        if source:
            self.memory = model.encode(**{name: self._array(x) for name, x in source.items()})
            self.src_mask = self._array(source["src_padding"][:, None, None, :])

    @torch.inference_mode()
    def step(
        self,
        tokens: Integer[np.ndarray, "batch new"],
        positions: Integer[np.ndarray, "batch new"],
        mask: Bool[np.ndarray, "batch 1 new all"],
        last: int,
    ) -> Float[np.ndarray, "batch last vocab"]:
        """Read new tokens, and return the logits of the `last` few of them.

        `mask` has a column for every token so far: those in the cache, and then the new ones.
        """
        arrays = map(self._array, (tokens, mask, positions))
        states = self.decoder(*arrays, self.memory, self.src_mask)
        if self.memory is not None:  # its keys are stored now, so later steps pass none of it
            self.memory = self.memory[:, :0]
        return self.model.predict(states[:, -last:]).numpy(force=True)

    @torch.inference_mode()
    def keep(self, rows: Integer[np.ndarray, " kept"]) -> None:
        """Keep these rows of the batch and drop the others, which have ended."""
        kept = self._array(rows)
        for layer in self.layers:
            for attention in attentions(layer):
                attention.kernel.keep(kept)
        if self.memory is not None and self.src_mask is not None:
            self.memory, self.src_mask = self.memory[kept], self.src_mask[kept]

    def _array(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)
