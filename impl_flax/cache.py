"""The key-value cache: decoding a token at a time without recomputing the earlier ones.

Private to `triptych`. It takes and returns NumPy arrays, so that one search serves all three.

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
from impl_flax.layers import DecoderLayer, Memory, SourceMask, States
from impl_flax.masks import Mask
from impl_flax.model import Transformer
from shared.inputs import check_room, check_target

# A head's keys lie together, as its product with a query wants them.
Slots = Float[Array, "rows heads slots d_head"]


class LayerCache(NamedTuple):
    own: list[Slots]  # the keys and values of self-attention, filled as decoding goes
    memory: list[Slots]  # those of cross-attention, computed once; a source's beams share them


@partial(jax.jit, donate_argnames="cache")  # donated, so that it is written in place
def layer_step(
    layer: DecoderLayer,
    cache: LayerCache,
    x: States,
    start: int,
    tgt_mask: Mask,
    src_mask: SourceMask | None,
) -> tuple[States, LayerCache]:
    """A `DecoderLayer` on the new tokens alone, whose keys and values go in from slot `start`."""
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
        h = h.reshape(len(src_mask), -1, h.shape[-1])  # a source's beams become its queries
        key, value = (slots.swapaxes(1, 2) for slots in cache.memory)
        h = layer.cross_attention.attend(h, key, value, src_mask)
        x = layer.cross_attention_norm.after(x, h.reshape(x.shape))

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
        self.model, self.capacity, self.filled = model, capacity, 0
        self.inputs = self.rows = batch_size
        self.room = round_up(batch_size, bits=2)  # inputs, spare ones included
        self.padding = np.zeros((self.room, round_up(capacity, bits=2, step=16)), dtype=bool)
        shape = (self.room, config.num_heads, self.padding.shape[1], config.d_head)
        self.layers = [
            LayerCache([jnp.zeros(shape, table.dtype), jnp.zeros(shape, table.dtype)], [])
            for _ in model.decoder.layers
        ]
        self.src_mask = None
        if src is not None and src_padding is not None:
            size = self.room, min(round_up(src.shape[1], bits=2, step=16), config.max_len)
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
        check_room(self.filled, tokens.shape[1], self.capacity)
        start, end = self.filled, self.filled + tokens.shape[1]
        self.padding[: self.rows, start:end], self.filled = padding, end
        # A prompt gets spare tokens. They lie in the future, and later steps overwrite them.
        rows, slots = self.padding.shape
        new = 1 if end - start == 1 else min(round_up(end - start, bits=2, step=8), slots - start)
        seen = self._window(start + new)
        future = np.arange(seen) > np.arange(start, start + new)[:, None]
        tgt_mask = jnp.asarray(self.padding[:, None, None, :seen] | future)

        decoder = self.model.decoder
        x = _embed(decoder.embedding, grow(tokens, (rows, new)), grow(positions, (rows, new)))
        for index, layer in enumerate(decoder.layers):
            cache = self.layers[index]
            x, self.layers[index] = layer_step(layer, cache, x, start, tgt_mask, self.src_mask)
        logits = _predict(decoder.norm, self.model.output, x, end - start - 1)
        return np.asarray(logits)[: self.rows]

    def reorder(self, parents: Integer[np.ndarray, "inputs beams"]) -> None:
        """Let each row continue its parent row. Inputs that have ended are left out."""
        rows, kept = parents.ravel(), parents[:, 0] // (self.rows // self.inputs)
        if len(kept) <= self.room // 2:  # a smaller gain is not worth a compilation
            self.room = round_up(len(kept), bits=2)
        origin = grow(rows, (self.room * parents.shape[1],))
        if len(origin) != len(self.padding):
            self.layers = [cache._replace(own=_take(cache.own, origin)) for cache in self.layers]
        elif (rows != np.arange(len(rows))).any():
            move = partial(_move, origin=origin, slots=self._window(self.filled))
            self.layers = [cache._replace(own=move(cache.own)) for cache in self.layers]
        if len(kept) < self.inputs and self.src_mask is not None:
            take = partial(_take, origin=grow(kept, (self.room,)))
            self.src_mask = take(self.src_mask)
            self.layers = [cache._replace(memory=take(cache.memory)) for cache in self.layers]
        self.padding, self.inputs, self.rows = self.padding[origin], len(kept), len(rows)

    def _window(self, filled: int) -> int:
        """How many slots to look at, so that a large cache costs little while it is empty."""
        return min(round_up(filled, bits=1, step=64), self.padding.shape[1])


@jax.jit
def _project(attention: Any, memory: Memory) -> list[Slots]:
    return [x.swapaxes(1, 2) for x in attention.project(memory)]


@jax.jit
def _embed(embedding: Any, tokens: Array, positions: Array) -> States:
    return embedding(tokens, positions)


@jax.jit
def _predict(norm: Any, output: Any, x: States, column: int) -> Float[Array, "rows vocab"]:
    x = jax.lax.dynamic_slice_in_dim(x, column, 1, axis=1)
    return output(x if norm is None else norm(x))[:, 0]


@jax.jit
def _take(arrays: Any, origin: Integer[Array, " rows"]) -> Any:
    return jax.tree.map(lambda array: array[origin], arrays)


@partial(jax.jit, static_argnames="slots", donate_argnames="own")
def _move(own: list[Slots], origin: Integer[Array, " rows"], slots: int) -> list[Slots]:
    return [array.at[:, :, :slots].set(array[origin, :, :slots]) for array in own]
