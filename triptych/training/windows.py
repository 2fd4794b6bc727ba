"""Batches from one long run of tokens: each row is a window on it."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Integer

from triptych.training.packing import BatchShape, Position
from triptych.training.text_corpus import Tokens
from triptych_specs.training import PackedBatch, Rows


class Windows:
    """A row's labels are `width` tokens of the text, and its input is those shifted right.

    The input starts with `start_id`, for a model that expects one. Otherwise it starts with the
    token before the window, and the text is a ring: its last token comes before its first.
    """

    def __init__(self, tokens: Tokens, width: int, batch_tokens: int, start_id: int | None) -> None:
        self._tokens, self._start_id = tokens, start_id
        width = min(width, len(tokens))
        self._count = math.ceil(len(tokens) / width)
        self.shape = BatchShape(min(max(batch_tokens // width, 1), self._count), 0, width)

    def in_order(self) -> Iterator[PackedBatch]:
        """Every token once. What the last batch has left over is padding."""
        rows, _, width = self.shape
        for first in range(0, self._count, rows):
            yield self._batch(width * np.arange(first, first + rows), wrap=False)

    def shuffled(self, seed: int, start: Position) -> Iterator[tuple[PackedBatch, Position]]:
        """Full batches without end, each with the position after it. Each epoch cuts elsewhere."""
        rows, _, width = self.shape
        for epoch in itertools.count(start.epoch):
            random = np.random.default_rng([seed, 3, epoch])
            starts = random.integers(width) + width * random.permutation(self._count)
            for index in range(start.batch if epoch == start.epoch else 0, self._count // rows):
                batch = self._batch(starts[index * rows : (index + 1) * rows], wrap=True)
                yield batch, Position(epoch, index + 1)

    def _batch(self, starts: Integer[np.ndarray, " rows"], wrap: bool) -> PackedBatch:
        positions = np.tile(np.arange(self.shape.tgt_width, dtype=np.int32), (len(starts), 1))
        places, length = starts[:, None] + positions, len(self._tokens)
        ids, labels = (np.array(self._tokens[(places - shift) % length]) for shift in (1, 0))
        if self._start_id is not None:
            ids[:, 0] = self._start_id
        real = ((places < length) | wrap).astype(np.int32)
        return PackedBatch(None, Rows(ids, positions, sentences=real), labels)
