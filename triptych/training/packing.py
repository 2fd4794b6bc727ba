"""Batches by token count. Sentences are packed end to end into rows, so that a run has one shape.

One shape means one compilation in Flax, almost no padding, and batches that mix short sentences
with long ones. A mask keeps the sentences of a row from seeing each other.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Integer

from triptych_specs.training import PackedBatch, Rows

Sentence = Sequence[int]
Indices = Integer[np.ndarray, "pairs"]

_SENTENCES_IN_A_ROW = 3  # fewer leave gaps, and more make attention dearer
_SPARE_PAIRS = 512  # how many more pairs than fit in a batch are looked at to fill its gaps
_LAST_GAP = 1.6  # a gap of fewer mean pairs than this gets the pair that fills it best


@dataclass(frozen=True)
class Position:
    """A place in the data: how many epochs, and how many batches of the next, are done."""

    epoch: int = 0
    batch: int = 0


class BatchShape(NamedTuple):
    rows: int
    src_width: int
    tgt_width: int


class Packer:
    """Cuts tokenized pairs into batches that have room for about `batch_tokens` target tokens.

    Each target ends in its end token. The decoder reads it shifted right, after `start_id`.
    """

    def __init__(
        self,
        sources: Sequence[Sentence],
        targets: Sequence[Sentence],
        batch_tokens: int,
        start_id: int,
    ) -> None:
        self._sources, self._targets, self._start_id = sources, targets, start_id
        self._lengths = np.array([[len(row) for row in side] for side in (sources, targets)])
        means = self._lengths.mean(axis=1)
        # Widths in the ratio of the mean lengths, so that both sides of a row fill up together.
        sentences = max(_SENTENCES_IN_A_ROW, *(self._lengths.max(axis=1) / means))
        src_width, tgt_width = (4 * math.ceil(sentences * mean / 4) for mean in means)
        rows = min(max(batch_tokens // tgt_width, 1), len(sources))
        self.shape = BatchShape(rows, src_width, tgt_width)
        self._last_gap = _LAST_GAP * means.sum()
        self._pool_size = math.ceil(self.shape.rows * sentences) + _SPARE_PAIRS

    def in_order(self) -> Iterator[PackedBatch]:
        """Every pair once."""
        return map(self._assemble, self._plans(np.arange(len(self._sources))))

    def shuffled(self, seed: int, start: Position) -> Iterator[tuple[PackedBatch, Position]]:
        """Batches without end, each with the position after it. Only the seed decides them."""
        for epoch in itertools.count(start.epoch):
            order = np.random.default_rng([seed, 3, epoch]).permutation(len(self._sources))
            done = start.batch if epoch == start.epoch else 0
            for index, plan in itertools.islice(enumerate(self._plans(order)), done, None):
                yield self._assemble(plan), Position(epoch, index + 1)

    def _plans(self, order: Indices) -> Iterator[list[list[int]]]:
        """For each batch, the pairs in each of its rows."""
        pool = order[:0]
        while len(pool) or len(order):
            room = self._pool_size - len(pool)
            pool, order = np.concatenate([pool, order[:room]]), order[room:]
            lengths, waiting = self._lengths[:, pool], np.ones(len(pool), dtype=bool)
            yield [pool[self._fill_row(lengths, waiting)].tolist() for _ in range(self.shape.rows)]
            pool = pool[waiting]

    def _fill_row(self, lengths: Integer[np.ndarray, "2 pool"], waiting: np.ndarray) -> list[int]:
        """Take pairs out of `waiting`: the first that fit, and for the last gap the largest."""
        (src, tgt), taken = lengths, []
        _, src_room, tgt_room = self.shape
        while (fits := waiting & (src <= src_room) & (tgt <= tgt_room)).any():
            merit = fits if src_room + tgt_room > self._last_gap else fits * (src + tgt)
            chosen = int(merit.argmax())
            taken.append(chosen)
            waiting[chosen] = False
            src_room, tgt_room = src_room - src[chosen], tgt_room - tgt[chosen]
        return taken

    def _assemble(self, plan: list[list[int]]) -> PackedBatch:
        rows = [[(self._sources[pair], self._targets[pair]) for pair in row] for row in plan]
        return assemble(rows, self.shape.src_width, self.shape.tgt_width, self._start_id)


def assemble(
    rows: Sequence[Sequence[tuple[Sentence, Sentence]]],
    src_width: int,
    tgt_width: int,
    start_id: int,
) -> PackedBatch:
    """A batch from the pairs of each row."""
    src = _end_to_end([[source for source, _ in row] for row in rows], src_width)
    tgt = _end_to_end([[target for _, target in row] for row in rows], tgt_width)
    shifted = np.where(tgt.positions == 0, start_id, np.roll(tgt.ids, 1, axis=1))
    return PackedBatch(src, tgt._replace(ids=shifted), labels=tgt.ids)


def _end_to_end(rows: Sequence[Sequence[Sentence]], width: int) -> Rows:
    ids, positions, sentences = np.zeros((3, len(rows), width), dtype=np.int32)
    for row, contents in enumerate(rows):
        start = 0
        for number, sentence in enumerate(contents, start=1):
            span = row, slice(start, start + len(sentence))
            ids[span], positions[span], sentences[span] = sentence, range(len(sentence)), number
            start += len(sentence)
    return Rows(ids, positions, sentences)
