"""The cache: decoding a token at a time without reading the earlier ones again.

Tokens meet only in a layer's mixer. So the decoder runs on the new tokens alone, and each mixer is
given a `State`, in which it keeps what it will need of them later.

JAX compiles a function anew for each shape, so a state's arrays have all their room from the start,
and the mask hides what is not filled yet. They cannot be changed, so each step makes new ones.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Integer, PyTree

from impl_flax.masks import Mask
from triptych_specs.layers import Layer, describe_layers

if TYPE_CHECKING:
    from impl_flax.model import Transformer

PerToken = Float[Array, "batch tokens heads width"]
Positions = Integer[Array, "batch tokens"]


@jax.tree_util.register_dataclass
@dataclass
class State:
    """What one mixer keeps: arrays with a row for each row of the batch."""

    arrays: list[Array] = field(default_factory=list)
    start: int = 0  # how many tokens came before this step
    positions: Positions | None = None  # of every token so far, and of the room for more

    def prepare(self, start: int, positions: Positions) -> None:
        self.start, self.positions = start, positions

    def extend(self, *new: Array) -> list[Array]:
        """Take in what the mixer has made of the new tokens, and return all that it is to read."""
        self.arrays = list(new) or self.arrays
        return self.arrays

    def columns(self, mask: Mask) -> tuple[Mask, Positions | None]:
        """The mask and the positions of the tokens that the mixer reads, out of all so far."""
        return mask, self.positions

    def keep(self, rows: Integer[Array, " kept"]) -> None:
        self.arrays = _take(self.arrays, rows)


@jax.tree_util.register_dataclass
@dataclass
class Source(State):
    """Cross-attention's keys and values, which the first step makes once and for all."""

    def extend(self, *new: PerToken) -> list[PerToken]:
        return [x.swapaxes(1, 2) for x in super().extend(*(by_head(x, x.shape[1]) for x in new))]


@jax.tree_util.register_dataclass
@dataclass
class Slots(State):
    """A slot for every token: its key and value, or the latent that they are made from."""

    def prepare(self, start: int, positions: Positions) -> None:
        super().prepare(start, positions)
        if self.arrays and (missing := positions.shape[1] - self.arrays[0].shape[2]):
            self.arrays = _grow(self.arrays, 0, missing)

    def extend(self, *new: PerToken) -> list[PerToken]:
        assert self.positions is not None
        arrays = self.arrays or [by_head(x, self.positions.shape[1]) for x in new]
        self.arrays = [
            jax.lax.dynamic_update_slice_in_dim(array, x.swapaxes(1, 2), self.start, axis=2)
            for array, x in zip(arrays, new, strict=True)
        ]
        return [array.swapaxes(1, 2) for array in self.arrays]


@jax.tree_util.register_dataclass
@dataclass
class Window(State):
    """The last `size` tokens' slots. The older ones have left the window, so memory stays flat.

    Padding takes a slot too, so it must come before a row's tokens or after them, not in between.
    """

    size: int = field(default=0, metadata={"static": True})

    def prepare(self, start: int, positions: Positions) -> None:
        super().prepare(start, positions)
        size = min(self.size, positions.shape[1])
        if self.arrays and (missing := size - self.arrays[0].shape[2]):
            self.arrays = _grow(self.arrays, missing, 0)

    def extend(self, *new: PerToken) -> list[PerToken]:
        assert self.positions is not None
        size = min(self.size, self.positions.shape[1])
        held = self.arrays or [jnp.zeros_like(by_head(x[:, :1], size)) for x in new]
        seen = [
            jnp.concatenate([old[:, :, 1:], x.swapaxes(1, 2)], axis=2)  # the oldest leaves
            for old, x in zip(held, new, strict=True)
        ]
        self.arrays = [x[:, :, -size:] for x in seen]
        return [x.swapaxes(1, 2) for x in seen]

    def columns(self, mask: Mask) -> tuple[Mask, Positions]:
        assert self.positions is not None
        tokens = self.start + jnp.arange(1 - min(self.size, mask.shape[3]), mask.shape[2])
        return mask[..., tokens] | (tokens < 0), self.positions[:, tokens]


@jax.tree_util.register_dataclass
@dataclass
class Recurrent(State):
    """A summary of all the tokens so far, of a fixed size. Each step replaces it."""

    def columns(self, mask: Mask) -> tuple[Mask, None]:
        return jax.lax.dynamic_slice_in_dim(mask, self.start, mask.shape[2], axis=3), None


class LayerCache(NamedTuple):
    own: State | None = None
    cross: State | None = None


NO_CACHE = LayerCache()


def make_state(layer: Layer, beams: int) -> State:
    """The kind that the description of the layer's mixer asks for. Beams take turns in one row."""
    if layer.state.kind == "recurrent":
        return Recurrent()
    return Window(size=layer.state.window * beams) if layer.state.window else Slots()


class Cache:
    """A decoder's states. It takes and returns NumPy arrays, so that one search serves all three.

    There is `room` for so many tokens in a row, and it doubles when it runs out, so that keys are
    seldom copied. `source` holds the arguments of `model.encode`.
    """

    def __init__(
        self, model: "Transformer", room: int, beams: int = 1, **source: np.ndarray
    ) -> None:
        self.model, self.room = model, room
        states = [make_state(layer, beams) for layer in describe_layers(model.config, "decoder")]
        self.layers = [LayerCache(state, Source() if source else None) for state in states]
        self.positions = np.zeros((1, 0), int)  # of every token so far
        self.memory = self.src_mask = None
        if source:
            self.memory = model.encode(**jax.device_put(source))
            self.src_mask = jax.device_put(source["src_padding"][:, None, None, :])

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
        start, end = mask.shape[-1] - tokens.shape[1], mask.shape[-1]
        self.room = self.room if end <= self.room else max(end, 2 * self.room)
        self.positions = np.hstack([self.positions, positions]) if start else positions
        spare = (0, self.room - end)
        mask = np.pad(mask, ((0, 0), (0, 0), (0, 0), spare), constant_values=True)
        every = np.pad(self.positions, ((0, 0), spare))
        ids, hidden, new, every = jax.device_put((tokens, mask, positions, every))
        for own, _ in self.layers:
            cast(State, own).prepare(start, every)
        states = self.model.decoder(ids, hidden, new, self.memory, self.src_mask, self.layers)
        self.memory = None  # the layers have its keys and values now
        states = states if last == states.shape[1] else states[:, -last:]
        return np.asarray(self.model.predict(states))

    def keep(self, rows: Integer[np.ndarray, " kept"]) -> None:
        """Go on with these rows of the batch. One that is named twice becomes two."""
        kept = jax.device_put(rows)
        for state in (state for layer in self.layers for state in layer if state is not None):
            state.keep(kept)
        self.positions = self.positions[rows]
        self.src_mask = _take(self.src_mask, kept)


def by_head(x: PerToken, room: int) -> Float[Array, "batch heads room width"]:
    """A copy with room for more, in which each head's tokens lie together for quick reading."""
    return _grow([x.swapaxes(1, 2)], 0, room - x.shape[1])[0]


@partial(jax.jit, static_argnums=(1, 2))
def _grow(arrays: list[Array], before: int, after: int) -> list[Array]:
    return [jnp.pad(array, ((0, 0), (0, 0), (before, after), (0, 0))) for array in arrays]


@jax.jit
def _take(arrays: PyTree[Array], rows: Integer[Array, " kept"]) -> PyTree[Array]:
    return jax.tree.map(lambda array: array[rows], arrays)
