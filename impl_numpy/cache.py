"""The key-value cache: decoding a token at a time without recomputing the earlier ones.

Private to `triptych`. It takes and returns NumPy arrays, so that one search serves all three.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Integer
from numpy import ndarray

from impl_numpy.layers import DecoderLayer, SourceMask, States
from impl_numpy.masks import Mask
from impl_numpy.model import Transformer
from shared.inputs import check_room, check_target

# A head's keys lie together, as its product with a query wants them.
Slots = Float[ndarray, "rows heads slots d_head"]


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

    def __init__(
        self,
        model: Transformer,
        batch_size: int,
        capacity: int,
        src: Integer[ndarray, "batch src_len"] | None = None,
        src_padding: Bool[ndarray, "batch src_len"] | None = None,
        beams: int = 1,
    ) -> None:
        config, table = model.config, model.decoder.embedding.tokens.weight
        self.model, self.capacity, self.filled = model, capacity, 0
        self.inputs = self.rows = batch_size
        self.padding = np.zeros((batch_size, capacity), dtype=bool)
        shape = (batch_size * beams, config.num_heads, capacity, config.d_head)
        self.layers = [
            LayerCache([np.empty(shape, table.dtype), np.empty(shape, table.dtype)], [])
            for _ in model.decoder.layers
        ]
        self.src_mask = None
        if src is not None and src_padding is not None:
            memory = model.encode(src, src_padding=src_padding)
            self.src_mask = src_padding[:, None, None, :]
            for layer, cache in zip(model.decoder.layers, self.layers, strict=True):
                projected = layer.cross_attention.project(memory)
                cache.memory = [x.swapaxes(1, 2).copy() for x in projected]

    def step(
        self,
        tokens: Integer[ndarray, "rows new"],
        positions: Integer[ndarray, "rows new"],
        padding: Bool[ndarray, "rows new"],
    ) -> Float[ndarray, "rows vocab"]:
        """Read new tokens, and return the logits after the last of them."""
        check_target(self.model.config, np.asarray, tokens, padding, positions)
        check_room(self.filled, tokens.shape[1], self.capacity)
        start, end = self.filled, self.filled + tokens.shape[1]
        self.padding[:, start:end], self.filled = padding, end
        future = np.arange(end) > np.arange(start, end)[:, None]
        tgt_mask = self.padding[:, None, None, :end] | future

        decoder = self.model.decoder
        x = decoder.embedding(tokens, positions)
        for layer, cache in zip(decoder.layers, self.layers, strict=True):
            x = layer_step(layer, cache, x, start, tgt_mask, self.src_mask)
        x = x[:, -1:] if decoder.norm is None else decoder.norm(x[:, -1:])
        return self.model.output(x)[:, 0]

    def reorder(self, parents: Integer[ndarray, "inputs beams"]) -> None:
        """Let each row continue its parent row. Inputs that have ended are left out."""
        rows, kept = parents.ravel(), parents[:, 0] // (self.rows // self.inputs)
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        for slots in (slots for cache in self.layers for slots in cache.own):
            slots[moved, :, : self.filled] = slots[rows[moved], :, : self.filled]
        if len(kept) < self.inputs and self.src_mask is not None:
            self.src_mask = self.src_mask[kept]
            for cache in self.layers:
                cache.memory = [slots[kept] for slots in cache.memory]
        self.padding, self.inputs, self.rows = self.padding[rows], len(kept), len(rows)
