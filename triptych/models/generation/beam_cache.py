"""Beams over any implementation's cache.

An input's beams write into one row of slots, and a mask shows each of them its own ancestors. So a
beam changes its parent without any key being moved, and a prompt is kept once. A recurrent state
has no slots to share, so in a model that has one, each beam takes a copy of its parent's row.
"""

import numpy as np
from jaxtyping import Bool, Float, Integer

from triptych.models.generation.memory_check import PROMPT_CHUNK, require_growth
from triptych.models.running.backends import Backend
from triptych.models.running.interface import Model
from triptych_specs.errors import InputError
from triptych_specs.inputs import check_target
from triptych_specs.layers import layer_groups

_FIRST_ROOM = 32  # new tokens for each beam; the cache grows if more are used


class BeamCache:
    """Up to `capacity` tokens in each of `beams` rows per input. It starts with one row each."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        batch_size: int,
        capacity: int,
        src: Integer[np.ndarray, "batch src_len"] | None = None,
        src_padding: Bool[np.ndarray, "batch src_len"] | None = None,
        src_types: Integer[np.ndarray, "batch src_len"] | None = None,
        beams: int = 1,
        prompt_length: int = 1,
    ) -> None:
        self._config, self._capacity, self._length = model.config, capacity, 0
        self._hidden = np.zeros((batch_size, 1, 0), dtype=bool)  # the slots, from each beam
        given = {"src": src, "src_padding": src_padding, "src_types": src_types}
        kinds = {group.layer.state.kind for group in layer_groups(self._config, "decoder")}
        # Where the length decides the rotation, all of a beam may have to be read again.
        self._shares_rows = "recurrent" not in kinds and not self._config.rotates_by_length
        beams = beams if self._shares_rows else 1
        room = prompt_length + beams * min(capacity - prompt_length, _FIRST_ROOM - 1)
        self._room, self._dtype = room, "float32"  # until the first logits tell
        self._cache = backend.cache(
            model, room, beams, {k: x for k, x in given.items() if x is not None}
        )

    def step(
        self,
        tokens: Integer[np.ndarray, "rows new"],
        positions: Integer[np.ndarray, "rows new"],
        padding: Bool[np.ndarray, "rows new"],
    ) -> Float[np.ndarray, "rows vocab"]:
        """Read a prompt, or one token for each beam, and return the logits after the last."""
        check_target(self._config, np.asarray, tokens, padding, positions)
        if self._length + tokens.shape[1] > self._capacity:
            raise InputError(
                f"the cache holds {self._capacity} tokens: no room for {tokens.shape[1]} after "
                f"{self._length}"
            )
        self._length += tokens.shape[1]
        length = tokens.shape[1]
        size = length if self._config.rotates_by_length else PROMPT_CHUNK
        # The short chunk comes first, where Flax can round it up.
        for end in reversed(range(length, 0, -size)):
            logits = self._read(
                *(x[:, max(end - size, 0) : end] for x in (tokens, positions, padding))
            )
        self._dtype = logits.dtype.name
        return logits.reshape(len(tokens), -1)

    def reorder(self, parents: Integer[np.ndarray, "inputs beams"]) -> None:
        """Let each row continue its parent row. Inputs that have ended are left out."""
        inputs, beams, slots = self._hidden.shape
        parents = parents if self._shares_rows else parents.reshape(-1, 1)
        self._hidden, rows = self._hidden.reshape(-1, slots)[parents], parents[:, 0] // beams
        if not np.array_equal(rows, np.arange(inputs)):
            self._cache.keep(rows)

    def _read(
        self,
        tokens: Integer[np.ndarray, "rows new"],
        positions: Integer[np.ndarray, "rows new"],
        padding: Bool[np.ndarray, "rows new"],
    ) -> Float[np.ndarray, "inputs beams vocab"]:
        """Give new tokens the next slots, beam after beam, and hide them from the other beams."""
        (inputs, beams, start), new = self._hidden.shape, tokens.shape[1]
        others = np.arange(beams).repeat(new) != np.arange(beams)[:, None]
        self._hidden = np.concatenate([self._hidden, others | padding.reshape(inputs, 1, -1)], 2)
        slots = np.arange(self._hidden.shape[2])
        if len(slots) > self._room:  # the cache is about to double
            require_growth(self._config, inputs, self._room, self._dtype)
            self._room = max(len(slots), 2 * self._room)
        mask = self._hidden[:, None].repeat(new, axis=2) | (slots > slots[start:, None])
        return self._cache.step(
            tokens.reshape(inputs, -1), positions.reshape(inputs, -1), mask, beams
        )
