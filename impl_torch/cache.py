"""The key-value cache: decoding a token at a time without recomputing the earlier ones.

Private to `triptych`. It takes and returns NumPy arrays, so that one search serves all three.

An input's beams write into one row of slots, and a mask shows each of them its own ancestors.
So a beam changes its parent without any key being moved, and a prompt is kept once.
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
from triptych_specs.inputs import check_room, check_target

# A head's keys lie together, as its product with a query wants them.
Slots = Float[Tensor, "inputs heads slots d_head"]


@dataclass
class LayerCache:
    own: list[Slots]  # the keys and values of self-attention, filled as decoding goes
    memory: list[Slots]  # those of cross-attention, computed once


def layer_step(
    layer: DecoderLayer,
    cache: LayerCache,
    x: States,
    start: int,
    tgt_mask: Mask,
    src_mask: SourceMask | None,
) -> States:
    """A `DecoderLayer` on the new tokens alone, whose keys and values go in from slot `start`."""
    end = start + x.shape[1]
    h = layer.self_attention_norm.before(x)
    for slots, new in zip(cache.own, layer.self_attention.project(h), strict=True):
        slots[:, :, start:end] = new.swapaxes(1, 2)
    key, value = (slots[:, :, :end].swapaxes(1, 2) for slots in cache.own)
    h = layer.self_attention.attend(h, key, value, tgt_mask)
    x = layer.self_attention_norm.after(x, h)

    if src_mask is not None:
        h = layer.cross_attention_norm.before(x)
        key, value = (slots.swapaxes(1, 2) for slots in cache.memory)
        h = layer.cross_attention.attend(h, key, value, src_mask)
        x = layer.cross_attention_norm.after(x, h)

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
        self.model, self.capacity = model, capacity
        self.device = table.device
        self.length = self.filled = 0  # a beam's tokens, and all the beams' slots
        self.hidden = np.zeros((batch_size, 1, beams * capacity), dtype=bool)  # from each beam
        shape = (batch_size, config.num_heads, beams * capacity, config.d_head)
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
        (inputs, beams, _), (rows, new), start = self.hidden.shape, tokens.shape, self.filled
        self._append(padding.reshape(inputs, beams, new))
        future = np.arange(self.filled) > np.arange(start, self.filled)[:, None]
        tgt_mask = self._array(self.hidden[:, None, :, : self.filled].repeat(new, axis=2) | future)

        decoder = self.model.decoder
        x = decoder.embedding(self._array(tokens), self._array(positions))
        x = x.reshape(inputs, beams * new, -1)
        layer: Any
        for layer, cache in zip(decoder.layers, self.layers, strict=True):
            x = layer_step(layer, cache, x, start, tgt_mask, self.src_mask)
        x = x.reshape(rows, new, -1)[:, -1:]
        logits = self.model.output(x if decoder.norm is None else decoder.norm(x))
        return logits[:, 0].numpy(force=True)

    @torch.inference_mode()
    def reorder(self, parents: Integer[np.ndarray, "inputs beams"]) -> None:
        """Let each row continue its parent row. Inputs that have ended are left out."""
        inputs, beams, slots = self.hidden.shape
        self.hidden = self.hidden.reshape(-1, slots)[parents]
        if len(parents) == inputs:
            return
        kept = self._array(parents[:, 0] // beams)
        for cache in self.layers:
            for own in cache.own:
                own[: len(kept), :, : self.filled] = own[kept, :, : self.filled]
            cache.own = [own[: len(kept)] for own in cache.own]
            cache.memory = [memory[kept] for memory in cache.memory]
        self.src_mask = None if self.src_mask is None else self.src_mask[kept]

    def _append(self, padding: Bool[np.ndarray, "inputs beams new"]) -> None:
        """Give new tokens the next slots, beam after beam, and hide them from the other beams."""
        inputs, beams, new = padding.shape
        check_room(self.length, new, self.capacity)
        start, end = self.filled, self.filled + beams * new
        others = np.arange(beams).repeat(new) != np.arange(beams)[:, None]
        self.hidden[:, :, start:end] = others | padding.reshape(inputs, 1, -1)
        self.length, self.filled = self.length + new, end

    def _array(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)
