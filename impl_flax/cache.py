"""The key-value cache: decoding a token at a time without recomputing the earlier ones.

Private to `triptych`. It takes and returns NumPy arrays, so that one search serves all three.

An input's beams write into one row of slots, and a mask shows each of them its own ancestors.
So a beam changes its parent without any key being moved, and a prompt is kept once.

JAX compiles a function anew for each shape. So every size here is rounded up to one of a few,
the slot to write is a value and not a shape, and all the layers share one compiled step.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Integer

from impl_flax.buckets import grow, round_up
from impl_flax.flat import Flat
from impl_flax.layers import DecoderLayer, Memory, SourceMask, States
from impl_flax.masks import Mask
from impl_flax.model import Transformer
from triptych_specs.inputs import check_room, check_target

# A head's keys lie together, as its product with a query wants them.
Slots = Float[Array, "inputs heads slots d_head"]


class LayerCache(NamedTuple):
    own: list[Slots]  # the keys and values of self-attention, filled as decoding goes
    memory: list[Slots]  # those of cross-attention, computed once


@partial(jax.jit, donate_argnames="cache")  # donated, so that it is written in place
def layer_step(
    flat_layer: Flat,
    cache: LayerCache,
    x: States,
    start: int,
    tgt_mask: Mask,
    src_mask: SourceMask | None,
) -> tuple[States, LayerCache]:
    """A `DecoderLayer` on the new tokens alone, whose keys and values go in from slot `start`."""
    layer: DecoderLayer = flat_layer.restored()
    h = layer.self_attention_norm.before(x)
    own = [
        jax.lax.dynamic_update_slice_in_dim(slots, new.swapaxes(1, 2), start, axis=2)
        for slots, new in zip(cache.own, layer.self_attention.project(h), strict=True)
    ]
    key, value = (slots[:, :, : tgt_mask.shape[-1]].swapaxes(1, 2) for slots in own)
    h = layer.self_attention.attend(h, key, value, tgt_mask)
    x = layer.self_attention_norm.after(x, h)

    if src_mask is not None:
        h = layer.cross_attention_norm.before(x)
        key, value = (slots.swapaxes(1, 2) for slots in cache.memory)
        h = layer.cross_attention.attend(h, key, value, src_mask)
        x = layer.cross_attention_norm.after(x, h)

    h = layer.feed_forward(layer.feed_forward_norm.before(x))
    return layer.feed_forward_norm.after(x, h), LayerCache(own, cache.memory)


class Cache:
    """Room for `capacity` tokens in each of `beams` rows per input. It starts with one row each."""

    def __init__(
        self,
        model: Transformer,
        batch_size: int,
        capacity: int,
        src: Integer[np.ndarray, "batch src_len"] | None = None,
        src_padding: Bool[np.ndarray, "batch src_len"] | None = None,
        beams: int = 1,
    ) -> None:
        config, table = model.config, model.decoder.embedding.tokens.embedding
        self.model, self.capacity = model, capacity
        self.length = self.filled = 0  # a beam's tokens, and all the beams' slots
        room, slots = round_up(batch_size, bits=2), beams * round_up(capacity, bits=2, step=16)
        self.hidden = np.zeros((room, 1, slots), dtype=bool)  # from each beam
        self.inputs = batch_size  # the rest of the room is spare
        shape = (room, config.num_heads, slots, config.d_head)
        self.flat_layers = [Flat.of(layer) for layer in model.decoder.layers]
        self.flat_embedding = Flat.of(model.decoder.embedding)
        self.flat_output = Flat.of((model.decoder.norm, model.output))
        self.layers = [
            LayerCache([jnp.zeros(shape, table.dtype), jnp.zeros(shape, table.dtype)], [])
            for _ in model.decoder.layers
        ]
        self.src_mask = None
        if src is not None and src_padding is not None:
            size = room, min(round_up(src.shape[1], bits=2, step=16), config.max_len)
            padding = jnp.asarray(grow(src_padding, size, True))
            memory = model.encode(jnp.asarray(grow(src, size)), src_padding=padding)
            self.src_mask = padding[:, None, None, :]
            for layer, cache in zip(model.decoder.layers, self.layers, strict=True):
                cache.memory.extend(_project(layer.cross_attention, memory))

    def step(
        self,
        tokens: Integer[np.ndarray, "rows new"],
        positions: Integer[np.ndarray, "rows new"],
        padding: Bool[np.ndarray, "rows new"],
    ) -> Float[np.ndarray, "rows vocab"]:
        """Read new tokens, and return the logits after the last of them."""
        check_target(self.model.config, np.asarray, tokens, padding, positions)
        (room, beams, slots), (rows, new), start = self.hidden.shape, tokens.shape, self.filled
        self._append(padding.reshape(self.inputs, beams, new))
        # A prompt gets spare tokens. They lie in the future, and later steps overwrite them.
        is_prompt = beams == 1 and new > 1
        width = min(round_up(new, bits=2, step=8), slots - start) if is_prompt else new
        end = start + beams * width
        # Only the first slots are read, so that a large cache costs little while it is empty.
        seen = min(beams * round_up(-(-end // beams), bits=1, step=64), slots)
        future = np.arange(seen) > np.arange(start, end)[:, None]
        tgt_mask = jnp.asarray(self.hidden[:, None, :, :seen].repeat(width, axis=2) | future)

        grown = (grow(x, (room * beams, width)).reshape(room, -1) for x in (tokens, positions))
        x = _embed(self.flat_embedding, *grown)
        for index, layer in enumerate(self.flat_layers):
            cache = self.layers[index]
            x, self.layers[index] = layer_step(layer, cache, x, start, tgt_mask, self.src_mask)
        last = np.arange(beams) * width + new - 1
        return np.asarray(_predict(self.flat_output, x, last))[:rows]

    def reorder(self, parents: Integer[np.ndarray, "inputs beams"]) -> None:
        """Let each row continue its parent row. Inputs that have ended are left out."""
        room, beams, slots = self.hidden.shape
        if len(parents) <= room // 2:  # a smaller gain is not worth a compilation
            room = round_up(len(parents), bits=2)
        self.hidden = self.hidden.reshape(-1, slots)[grow(parents, (room, parents.shape[1]))]
        if len(parents) == self.inputs:
            return
        self.inputs, kept = len(parents), grow(parents[:, 0] // beams, (room,))
        for index, cache in enumerate(self.layers):
            self.layers[index] = _take(cache, kept)
        self.src_mask = _take(self.src_mask, kept)

    def _append(self, padding: Bool[np.ndarray, "inputs beams new"]) -> None:
        """Give new tokens the next slots, beam after beam, and hide them from the other beams."""
        inputs, beams, new = padding.shape
        check_room(self.length, new, self.capacity)
        start, end = self.filled, self.filled + beams * new
        others = np.arange(beams).repeat(new) != np.arange(beams)[:, None]
        self.hidden[:inputs, :, start:end] = others | padding.reshape(inputs, 1, -1)
        self.length, self.filled = self.length + new, end


@jax.jit
def _project(attention: Any, memory: Memory) -> list[Slots]:
    return [x.swapaxes(1, 2) for x in attention.project(memory)]


@jax.jit
def _embed(embedding: Flat, tokens: Array, positions: Array) -> States:
    return embedding.restored()(tokens, positions)


@jax.jit
def _predict(parts: Flat, x: States, last: Integer[Array, " beams"]) -> Float[Array, "rows vocab"]:
    (norm, output), x = parts.restored(), x[:, last]
    return jax.lax.collapse(output(x if norm is None else norm(x)), 0, 2)


@jax.jit
def _take(arrays: Any, kept: Integer[Array, " inputs"]) -> Any:
    return jax.tree.map(lambda array: array[kept], arrays)
