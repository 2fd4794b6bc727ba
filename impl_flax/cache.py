"""The key-value cache: decoding a token at a time without recomputing the earlier ones.

A token's keys and values never change once it has been read, and attention is the only place where
tokens meet. So the real decoder runs on the new tokens alone, with kernels that remember.

JAX compiles a function anew for each shape. So every size here is rounded up to one of a few, the
mask hides the spare slots, and the place to write is passed as a number, which changes no shape.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import dynamic_update_slice_in_dim as write
from jaxtyping import Bool, Float, Integer

from impl_flax.attention import Kernel, PerKey, PerQuery, Scores
from impl_flax.buckets import grow, round_up
from impl_flax.compiled import Compiled, compiled
from impl_flax.layers import States
from impl_flax.masks import Mask
from impl_flax.model import Transformer
from triptych_specs.parts import attentions, replaced, with_kernels


class _Slots(NamedTuple):
    keys: Float[Array, "batch kv_heads room d_head"]  # a head's keys lie together
    values: Float[Array, "batch kv_heads room d_head"]
    positions: Integer[Array, "batch 1 room 1"]


class CachedKernel:
    """Stores each call's keys and values, and attends to all that it has stored so far."""

    def __init__(self, slots: _Slots | None, start: int, kernel: Kernel) -> None:
        self.slots, self.start, self.kernel = slots, start, kernel

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Integer[Array, "batch queries"] | None,
        key_positions: Integer[Array, "batch keys"] | None,
    ) -> tuple[PerQuery, Scores | None]:
        positions = jnp.zeros(key.shape[:2], int) if key_positions is None else key_positions
        new = _Slots(key.swapaxes(1, 2), value.swapaxes(1, 2), positions[:, None, :, None])
        if self.slots is None:
            self.slots = _make_room(new, mask.shape[-1])
        else:  # an array cannot be changed, so this gives new ones
            self.slots = jax.tree.map(
                partial(write, start_index=self.start, axis=2), self.slots, new
            )
        key, value, positions = (slots.swapaxes(1, 2) for slots in self.slots)
        return self.kernel(query, key, value, mask, query_positions, positions[:, :, 0, 0])


class Cache:
    """A decoder that remembers. It takes and returns NumPy arrays, so one search serves all three.

    A slot holds one token's key and value, and each row starts with `room` slots. `source` holds
    the arguments of `model.encode`.
    """

    def __init__(self, model: Transformer, room: int, **source: np.ndarray) -> None:
        self.model = replaced(model, output=compiled(model.output))
        self.room, self.rows = round_up(room, bits=2, step=16), 0
        self.layers = [_CachedLayer(compiled(layer)) for layer in model.decoder.layers]
        embedding, norm = compiled(model.decoder.embedding), compiled(model.decoder.norm)
        self.decoder: Any = replaced(
            model.decoder, embedding=embedding, layers=self.layers, norm=norm
        )
        self.memory = self.src_mask = None
        if source:
            batch, length = source["src"].shape
            length = min(round_up(length, bits=2, step=16), model.config.max_len)
            size = round_up(batch, bits=2), length
            source = {name: grow(x, size, name == "src_padding") for name, x in source.items()}
            self.memory = model.encode(**jax.device_put(source))
            self.src_mask = jnp.asarray(source["src_padding"][:, None, None, :])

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
        (batch, new), start = tokens.shape, mask.shape[-1] - tokens.shape[1]
        self.rows = self.rows or round_up(batch, bits=2)
        # A prompt gets spare tokens. They are hidden, and later steps overwrite them.
        width = round_up(new, bits=2, step=8) if new > last else new
        if start + width > self.room:  # the room doubles, so that keys are seldom copied
            self.room = round_up(max(start + width, 2 * self.room), bits=2, step=16)
        for layer in self.layers:
            layer.prepare(start, self.room)

        tokens, positions = (grow(x, (self.rows, width)) for x in (tokens, positions))
        arrays = jax.device_put(
            (tokens, grow(mask, (self.rows, 1, width, self.room), 1), positions)
        )
        states = self.decoder(*arrays, self.memory, self.src_mask)
        if self.memory is not None and self.memory.size:
            self.memory = self.memory[:, :0]  # its keys are stored now, so later steps pass none
        states = _take(states, np.arange(new - last, new), axis=1) if new > last else states
        return np.asarray(self.model.predict(states))[:batch]

    def keep(self, rows: Integer[np.ndarray, " kept"]) -> None:
        """Keep these rows of the batch and drop the others, which have ended."""
        if len(rows) <= self.rows // 2:  # a smaller gain is not worth a compilation
            self.rows = round_up(len(rows), bits=2)
        kept = grow(rows, (self.rows,))
        for layer in self.layers:
            layer.own, layer.cross = _take((layer.own, layer.cross), kept, axis=0)
        self.memory, self.src_mask = _take((self.memory, self.src_mask), kept, axis=0)


class _CachedLayer:
    """Carries a layer's slots into its compiled call, and the new ones out."""

    def __init__(self, layer: Compiled) -> None:
        self.layer, self.start = layer, 0
        self.own: _Slots | None = None
        self.cross: _Slots | None = None

    def prepare(self, start: int, room: int) -> None:
        self.start = start
        if self.own is not None and self.own.keys.shape[2] < room:
            self.own = _make_room(self.own, room)

    def __call__(self, *arguments: Any) -> States:
        x, self.own, self.cross = _call(self.layer, self.own, self.cross, self.start, *arguments)
        return x


@partial(jax.jit, donate_argnums=(1, 2))  # donated, so that XLA writes the slots in place
def _call(layer: Compiled, own: Any, cross: Any, start: int, *arguments: Any) -> tuple[Any, ...]:
    within, across = partial(CachedKernel, own, start), partial(CachedKernel, cross, 0)
    cached = with_kernels(layer.module(), self_attention=within, cross_attention=across)
    x = cached(*arguments)
    slots = [attention.kernel.slots for attention in attentions(cached)]
    return x, slots[0], slots[1] if len(slots) > 1 else None


@partial(jax.jit, static_argnames="room")
def _make_room(slots: _Slots, room: int) -> _Slots:
    spare = ((0, 0), (0, 0), (0, room - slots.keys.shape[2]), (0, 0))
    return jax.tree.map(lambda array: jnp.pad(array, spare), slots)


@partial(jax.jit, static_argnames="axis")
def _take(arrays: Any, indices: Integer[Array, " taken"], axis: int) -> Any:
    return jax.tree.map(lambda array: jnp.take(array, indices, axis, mode="clip"), arrays)
