"""Finding a value inside a larger one, for when only one side loops over heads, steps or rows."""

import math
from collections import Counter, defaultdict
from functools import cache, lru_cache

import numpy as np
from jaxtyping import Bool

from triptych.verify.diff.lines.twins import Twins
from triptych.verify.recording.rounding import HALVES
from triptych.verify.recording.values import Elements, Sketch, Value, sorted_elements

_PROBES = 24
_MOST_WHOLES, _MOST_PIECES = 120, 600
_CHANCE = 1e-7


class Parts:
    """Zeros are left aside throughout, since they may be padding or a cache's empty slots."""

    def __init__(self, twins: Twins) -> None:
        self.twins = twins
        self.anchor = 0  # about where their side has got to, which is searched first
        self._indices = np.array(twins.indices, int)
        self._sizes = np.array([sketch.size for sketch in twins.sketches])
        self._ends = np.array([sketch.ranks[[0, -1]] for sketch in twins.sketches]).reshape(-1, 2)
        self._siblings = Counter(_step_of(twins.theirs[index]) for index in twins.indices)
        self._elements = lru_cache(_MOST_WHOLES)(self._sorted)
        self.find = cache(self._find)

    def twin_or_part(self, index: int) -> int | None:
        match = self.twins.nearest(index)
        return match.index if match and match.is_twin else self.find(index)

    def _find(self, index: int, loosely: float = 0.0) -> int | None:
        """Their value that this one is a part of, or one of several that it is made of."""
        value, twins = self.twins.mine[index], self.twins
        sketch = value.sketch
        if not sketch or not sketch.is_telling or sketch.broken or twins.precision in HALVES:
            return None
        rounding = twins.rounding(twins.noise_of(value), np.arange(len(self._indices)))
        # Each element has to fit here, where a twin's need only fit on average.
        tolerances = np.maximum(4 * rounding, max(loosely, min(twins.error / 100, 5e-5)))
        found = self._whole(value, sketch, tolerances)
        return self._piece(value, sketch, tolerances) if found is None else found

    def _whole(self, value: Value, sketch: Sketch, tolerances: Elements) -> int | None:
        ranks = sketch.ranks[sketch.ranks != 0]
        size = (sketch.size - sketch.hidden) * len(ranks) / len(sketch.ranks)
        margin = tolerances * (np.abs(ranks).max() + sketch.scale)
        covers = (self._ends[:, 0] <= ranks[0] + margin) & (self._ends[:, 1] >= ranks[-1] - margin)
        is_larger = (self._sizes > size) & (self._sizes != sketch.size)
        for row in self._nearby(covers & is_larger)[:_MOST_WHOLES]:
            index = int(self._indices[row])
            # A mask, a maximum or a ReLU keeps elements of its input, whether it is right or not.
            if sketch.hidden:
                is_alike = bool(self.twins.sketches[row].hidden)
            else:
                is_alike = value.kind != "choice" or self.twins.theirs[index].kind == "choice"
            if is_alike and _holds(self._elements(index), sketch, tolerances[row]):
                self.anchor = index
                return index
        return None

    def _piece(self, value: Value, sketch: Sketch, tolerances: Elements) -> int | None:
        """Their pieces must fill it, or be all that one step of their code gave."""
        if value.data is None:
            return None
        elements = sorted_elements(value.data)[0]
        margin = tolerances * (np.abs(sketch.ranks).max() + sketch.scale)
        low, high = sketch.ranks[0] - margin, sketch.ranks[-1] + margin
        fits = (self._ends[:, 0] >= low) & (self._ends[:, 1] <= high) & (self._sizes < sketch.size)
        found: dict[object, list[float]] = defaultdict(list)
        for row in self._nearby(fits)[:_MOST_PIECES]:
            piece, index = self.twins.sketches[row], int(self._indices[row])
            is_alike = bool(piece.hidden) == bool(sketch.hidden)
            if is_alike and _holds(elements, piece, tolerances[row]):
                step = _step_of(self.twins.theirs[index])
                found[step].append((piece.size - piece.hidden) * np.mean(piece.ranks != 0))
                is_full = sum(found[step]) >= 0.99 * np.count_nonzero(elements)
                if is_full or len(found[step]) == self._siblings[step] > 1:
                    return index
        return None

    def _nearby(self, wanted: Bool[np.ndarray, " rows"]) -> list[int]:
        rows = np.flatnonzero(wanted)
        return rows[np.argsort(np.abs(self._indices[rows] - self.anchor))].tolist()

    def _sorted(self, index: int) -> Elements:
        data = self.twins.theirs[index].data
        return np.zeros(0) if data is None else sorted_elements(data)[0]


def _step_of(value: Value) -> object:
    """What the passes of a loop have in common. A chain of calls numbers them, so is left out."""
    place = value.place
    return place.file, place.line, "" if "[" in place.module else place.module, value.operation


def _holds(elements: Elements, piece: Sketch, tolerance: float) -> bool:
    """Whether sorted elements include a piece's, more exactly than their density would explain."""
    if elements.size < 4:
        return False
    ranks = piece.ranks[piece.ranks != 0]
    probes = np.unique(ranks[np.linspace(0, len(ranks) - 1, _PROBES).astype(int)])
    reach = tolerance * (np.abs(probes) + piece.scale)
    low = np.searchsorted(elements, (probes - reach).astype(elements.dtype), "left")
    high = np.searchsorted(elements, (probes + reach).astype(elements.dtype), "right")
    if (low == high).any():
        return False
    first, last = np.maximum(low - 4, 0), np.minimum(high + 3, elements.size - 1)
    spacing = (elements[last] - elements[first]) / (last - first)
    return math.prod(2 * reach / np.maximum(spacing, 2 * reach)) < _CHANCE
