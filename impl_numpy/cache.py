"""The cache: decoding a token at a time without reading the earlier ones again.

Tokens meet only in a layer's mixer. So the decoder runs on the new tokens alone, and each mixer is
given a `State`, in which it keeps what it will need of them later.
"""

from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float, Integer
from numpy import ndarray

from impl_numpy.masks import Mask
from triptych_specs.layers import Layer, describe_layers

if TYPE_CHECKING:
    from impl_numpy.model import Transformer

PerToken = Float[ndarray, "batch tokens heads width"]
Positions = Integer[ndarray, "batch tokens"]


class State:
    """What one mixer keeps: arrays with a row for each row of the batch."""

    def __init__(self) -> None:
        self.arrays: list[ndarray] = []
        self.start, self.room = 0, 0  # how many tokens came before this step, and may come in all
        self.positions: Positions | None = None  # of every token so far

    def prepare(self, start: int, room: int, positions: Positions) -> None:
        self.start, self.room, self.positions = start, room, positions

    def extend(self, *new: ndarray) -> list[ndarray]:
        """Take in what the mixer has made of the new tokens, and return all that it is to read."""
        self.arrays = list(new) or self.arrays
        return self.arrays

    def columns(self, mask: Mask) -> tuple[Mask, Positions | None]:
        """The mask and the positions of the tokens that the mixer reads, out of all so far."""
        return mask, self.positions

    def keep(self, rows: Integer[ndarray, " kept"]) -> None:
        self.arrays = [array[rows] for array in self.arrays]


class Source(State):
    """Cross-attention's keys and values, which the first step makes once and for all."""

    def extend(self, *new: PerToken) -> list[PerToken]:
        return super().extend(*(by_head(x, x.shape[1]) for x in new))


class Slots(State):
    """A slot for every token: its key and value, or the latent that they are made from."""

    def extend(self, *new: PerToken) -> list[PerToken]:
        end = self.start + new[0].shape[1]
        if not self.arrays or self.arrays[0].shape[1] < self.room:
            self.arrays = [by_head(x, self.room) for x in self.arrays or new]
        for array, x in zip(self.arrays, new, strict=True):
            array[:, self.start : end] = x
        return [array[:, :end] for array in self.arrays]


class Window(State):
    """The last `size` tokens' slots. The older ones have left the window, so memory stays flat.

    Padding takes a slot too, so it must come before a row's tokens or after them, not in between.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def extend(self, *new: PerToken) -> list[PerToken]:
        seen = list(new)
        if self.arrays:
            held = [x[:, 1:] if self.start >= self.size else x for x in self.arrays]  # one leaves
            seen = [np.concatenate(pair, axis=1) for pair in zip(held, new, strict=True)]
        self.arrays = [np.ascontiguousarray(x[:, -self.size :]) for x in seen]
        return seen

    def columns(self, mask: Mask) -> tuple[Mask, Positions]:
        assert self.positions is not None
        first = max(self.start - self.size + 1, 0)
        return mask[..., first:], self.positions[:, first:]


class Recurrent(State):
    """A summary of all the tokens so far, of a fixed size. Each step replaces it."""

    def columns(self, mask: Mask) -> tuple[Mask, None]:
        return mask[..., self.start :], None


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
            self.memory = model.encode(**source)
            self.src_mask = source["src_padding"][:, None, None, :]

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
        for own, _ in self.layers:
            cast(State, own).prepare(start, self.room, self.positions)
        states = self.model.decoder(
            tokens, mask, positions, self.memory, self.src_mask, self.layers
        )
        self.memory = None  # the layers have its keys and values now
        return self.model.predict(states[:, -last:])

    def keep(self, rows: Integer[np.ndarray, " kept"]) -> None:
        """Go on with these rows of the batch. One that is named twice becomes two."""
        for state in (state for layer in self.layers for state in layer if state is not None):
            state.keep(rows)
        self.positions = self.positions[rows]
        self.src_mask = None if self.src_mask is None else self.src_mask[rows]


def by_head(x: PerToken, room: int) -> Float[ndarray, "batch room heads width"]:
    """A copy with room for more, in which each head's tokens lie together for quick reading."""
    batch, tokens, heads, width = x.shape
    array = np.empty((batch, heads, room, width), x.dtype).swapaxes(1, 2)
    array[:, :tokens] = x
    return array
