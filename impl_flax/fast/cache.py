"""The cache, compiled, and with every size rounded up to one of a few."""

import numpy as np
from flax import nnx
from jaxtyping import Bool, Float, Integer

from impl_flax.cache import Cache
from impl_flax.fast.buckets import grow, round_up
from impl_flax.fast.compiled import compile_stack, compiled
from impl_flax.fast.model import FastTransformer
from impl_flax.model import Transformer


class CompiledCache:
    """It adds spare rows and tokens, which the mask hides, and replaces no part of the model."""

    def __init__(self, model: Transformer, room: int, beams: int = 1, **source: np.ndarray) -> None:
        if not isinstance(model, FastTransformer):
            model = nnx.clone(model, variables=False)  # it shares the weights
            model.output = nnx.data(compiled(model.output))
            compile_stack(model.decoder)
        if source:
            batch, length = source["src"].shape
            length = min(round_up(length, bits=2, step=16), model.config.max_len)
            size = round_up(batch, bits=2), length
            source = {name: grow(x, size, name == "src_padding") for name, x in source.items()}
        self.cache, self.rows, self.spare = Cache(model, room, beams, **source), 0, 0

    def step(
        self,
        tokens: Integer[np.ndarray, "batch new"],
        positions: Integer[np.ndarray, "batch new"],
        mask: Bool[np.ndarray, "batch 1 new all"],
        last: int,
    ) -> Float[np.ndarray, "batch last vocab"]:
        (batch, new), before = tokens.shape, 0
        if not self.rows:  # spare tokens go before the first ones, where they push none out
            self.rows = round_up(batch, bits=2)
            self.spare = before = round_up(new, bits=2, step=8) - new if new > last else 0
            self.cache.room = round_up(self.cache.room + before, bits=2, step=16)
        width, end = before + new, self.spare + mask.shape[-1]
        hidden = np.ones((self.rows, 1, width, end), bool)
        hidden[:batch, :, before:, self.spare :] = mask
        ids, places = np.zeros((2, self.rows, width), int)
        ids[:batch, before:], places[:batch, before:] = tokens, positions
        if end > self.cache.room:
            self.cache.room = round_up(max(end, 2 * self.cache.room), bits=2, step=16)
        return self.cache.step(ids, places, hidden, last)[:batch]

    def keep(self, rows: Integer[np.ndarray, " kept"]) -> None:
        if not self.rows // 2 < len(rows) <= self.rows:  # a small gain is not worth a compilation
            self.rows = round_up(len(rows), bits=2)
        self.cache.keep(grow(rows, (self.rows,)))
