"""The key-value cache: decoding a token at a time without recomputing the earlier ones.

Private to `triptych`. It takes and returns NumPy arrays, so that one search serves all three.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Integer
from torch import Tensor

from impl_torch.layers import DecoderLayer, SourceMask, States
from impl_torch.masks import Mask
from impl_torch.model import Transformer
from shared.inputs import check_room, check_target

# A head's keys lie together, as its product with a query wants them.
Slots = Float[Tensor, "rows heads slots d_head"]


@dataclass
class LayerCache:
    own: list[Slots]  # the keys and values of self-attention, filled as decoding goes
    memory: list[Slots]  # those of cross-attention, computed once; a source's beams share them


def layer_step(
    layer: DecoderLayer,
    cache: LayerCache,
    x: States,
    start: int,
    tgt_mask: Mask,
    src_mask: SourceMask | None,
) -> States:
    """A `DecoderLayer` on the new tokens alone, whose keys and values go in from slot `start`."""
    rows, end = len(x), start + x.shape[1]
    h = layer.self_attention_norm.before(x)
    for slots, new in zip(cache.own, layer.self_attention.project(h), strict=True):
        slots[:rows, :, start:end] = new.swapaxes(1, 2)
    key, value = (slots[:rows, :, :end].swapaxes(1, 2) for slots in cache.own)
    h = layer.self_attention.attend(h, key, value, tgt_mask)
    x = layer.self_attention_norm.after(x, h)

    if src_mask is not None:
        h = layer.cross_attention_norm.before(x)
        h = h.reshape(len(src_mask), -1, h.shape[-1])  # a source's beams become its queries
        key, value = (slots.swapaxes(1, 2) for slots in cache.memory)
        h = layer.cross_attention.attend(h, key, value, src_mask)
        x = layer.cross_attention_norm.after(x, h.reshape(x.shape))

    h = layer.feed_forward(layer.feed_forward_norm.before(x))
    return layer.feed_forward_norm.after(x, h)


class Cache:
    """Room for `capacity` tokens in each of `beams` rows per input. It starts with one row each."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Transformer,
        batch_size: int,
        capacity: int,
        src: Integer[np.ndarray, "batch src_len"] | None = None,
        src_padding: Bool[np.ndarray, "batch src_len"] | None = None,
        beams: int = 1,
    ) -> None:
        config, table = model.config, model.decoder.embedding.tokens.weight
        self.model, self.capacity, self.filled = model, capacity, 0
        self.device = table.device
        self.inputs = self.rows = batch_size
        self.padding = np.zeros((batch_size, capacity), dtype=bool)
        shape = (batch_size * beams, config.num_heads, capacity, config.d_head)
        self.layers = [
            LayerCache([table.new_empty(shape), table.new_empty(shape)], [])
            for _ in model.decoder.layers
        ]
        self.src_mask = None
        if src is not None and src_padding is not None:
            memory = model.encode(self._array(src), src_padding=self._array(src_padding))
            self.src_mask = self._array(src_padding[:, None, None, :])
            layer: Any
            for layer, cache in zip(model.decoder.layers, self.layers, strict=True):
                projected = layer.cross_attention.project(memory)
                cache.memory = [x.swapaxes(1, 2).contiguous() for x in projected]

    @torch.inference_mode()
    def step(
        self,
        tokens: Integer[np.ndarray, "rows new"],
        positions: Integer[np.ndarray, "rows new"],
        padding: Bool[np.ndarray, "rows new"],
    ) -> Float[np.ndarray, "rows vocab"]:
        """Read new tokens, and return the logits after the last of them."""
        check_target(self.model.config, np.asarray, tokens, padding, positions)
        check_room(self.filled, tokens.shape[1], self.capacity)
        start, end = self.filled, self.filled + tokens.shape[1]
        self.padding[:, start:end], self.filled = padding, end
        future = np.arange(end) > np.arange(start, end)[:, None]
        tgt_mask = self._array(self.padding[:, None, None, :end] | future)

        decoder = self.model.decoder
        x = decoder.embedding(self._array(tokens), self._array(positions))
        layer: Any
        for layer, cache in zip(decoder.layers, self.layers, strict=True):
            x = layer_step(layer, cache, x, start, tgt_mask, self.src_mask)
        x = x[:, -1:] if decoder.norm is None else decoder.norm(x[:, -1:])
        return self.model.output(x)[:, 0].numpy(force=True)

    @torch.inference_mode()
    def reorder(self, parents: Integer[np.ndarray, "inputs beams"]) -> None:
        """Let each row continue its parent row. Inputs that have ended are left out."""
        rows, kept = parents.ravel(), parents[:, 0] // (self.rows // self.inputs)
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        if moved.size:
            to, origin = self._array(moved), self._array(rows[moved])
            for slots in (slots for cache in self.layers for slots in cache.own):
                slots[to, :, : self.filled] = slots[origin, :, : self.filled]
        if len(kept) < self.inputs and self.src_mask is not None:
            self.src_mask = self.src_mask[self._array(kept)]
            for cache in self.layers:
                cache.memory = [slots[self._array(kept)] for slots in cache.memory]
        self.padding, self.inputs, self.rows = self.padding[rows], len(kept), len(rows)

    def _array(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)
