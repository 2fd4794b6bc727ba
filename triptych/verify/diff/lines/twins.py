"""Finding, for a value on one side, the same numbers on the other, whatever their layout."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np
from jaxtyping import Float, Int

from triptych.verify.recording.rounding import HALVES, allowed_epsilon
from triptych.verify.recording.values import Sketch, Value

_ALLOWANCE, _HALF_ALLOWANCE = 3.0, 1.0  # times the measured noise
_MOST_NOISE = 1e-4
_SHORTLIST = 16

Rows = Int[np.ndarray, " rows"]


@dataclass(frozen=True)
class Match:
    index: int
    distance: float
    tolerance: float
    factor: float = 1.0  # mine over theirs

    @property
    def is_twin(self) -> bool:
        return self.distance <= self.tolerance


class Twins:
    """Looks among `theirs` for the values in `mine`.

    `error` is how far apart the outputs are. A difference far below that is not the one sought.
    """

    def __init__(self, mine: list[Value], theirs: list[Value], precision: str, error: float):
        self.mine, self.theirs, self.precision, self.error = mine, theirs, precision, error
        firsts: dict[int, tuple[int, Sketch]] = {}
        for index, value in enumerate(theirs):
            if value.sketch and value.is_telling and not value.weight:
                firsts.setdefault(id(value.sketch), (index, value.sketch))
        # One row for each of their values that is more than a rearrangement of an earlier one.
        self.indices = [index for index, _ in firsts.values()]
        self.sketches = [sketch for _, sketch in firsts.values()]
        self._noise = np.array([self.noise_of(theirs[index]) for index in self.indices])
        groups: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        for row, sketch in enumerate(self.sketches):
            groups[sketch.counts].append(row)
        self._groups = {
            counts: (np.array(rows), np.stack([self.sketches[row].ranks for row in rows]))
            for counts, rows in groups.items()
        }
        self.nearest, self.scaled = cache(self._nearest), cache(self._scaled)

    def has_twin(self, index: int) -> bool:
        match = self.nearest(index)
        return match is not None and match.is_twin

    def nearest_to(self, sketch: Sketch, noise: float) -> Match | None:
        if sketch.counts not in self._groups:
            return None
        rows, ranks = self._groups[sketch.counts]
        if len(rows) > _SHORTLIST:  # a few ranks rule most of them out
            few = np.linspace(0, len(sketch.ranks) - 1, 12).astype(int)[1:-1]
            likely = np.argsort(np.abs(ranks[:, few] - sketch.ranks[few]).sum(1), stable=True)
            rows, ranks = rows[likely[:_SHORTLIST]], ranks[likely[:_SHORTLIST]]
        distances, tolerances = sketch.distance(ranks), self._tolerances(sketch, noise, rows)
        best = np.lexsort((distances, distances > tolerances))[0]
        return Match(self.indices[rows[best]], float(distances[best]), float(tolerances[best]))

    def noise_of(self, value: Value) -> float:
        """A broken model may be chaotic, and then its values would be twins of anything."""
        noise = value.noise if self.precision in HALVES else min(value.noise, _MOST_NOISE)
        return noise + allowed_epsilon(value.dtype, self.precision) / 4

    def rounding(self, noise: float, rows: Rows) -> Float[np.ndarray, " rows"]:
        """How far from each of their rows rounding can put a value of mine."""
        allowance = _HALF_ALLOWANCE if self.precision in HALVES else _ALLOWANCE
        return allowance * (noise + self._noise[rows])

    def _nearest(self, index: int) -> Match | None:
        value = self.mine[index]
        if value.sketch is None or not value.is_telling:
            return None
        return self.nearest_to(value.sketch, self.noise_of(value))

    def _scaled(self, index: int) -> Match | None:
        """The last of their values that is this one but for a constant factor."""
        value, sketch = self.mine[index], self.mine[index].sketch
        if not sketch or not sketch.is_telling or sketch.size < 6:
            return None
        if sketch.counts not in self._groups:
            return None
        rows, ranks = self._groups[sketch.counts]
        factors = np.abs(sketch.ranks).sum() / np.abs(ranks).sum(axis=1)
        distances = sketch.distance(ranks * factors[:, None])
        tolerances = self.rounding(self.noise_of(value), rows)
        fits = (distances <= tolerances) & (np.abs(factors - 1) > np.maximum(1e-3, 5 * tolerances))
        if not fits.any():
            return None
        last = np.flatnonzero(fits & (distances <= 4 * distances[fits].min() + tolerances / 8))[-1]
        figures = (float(x[last]) for x in (distances, tolerances, factors))
        return Match(self.indices[rows[last]], *figures)

    def _tolerances(self, sketch: Sketch, noise: float, rows: Rows) -> Float[np.ndarray, " rows"]:
        # Sorting shrinks a difference, by up to the square root of the number of elements.
        negligible = min(self.error, 1) / 50 / max(sketch.size, 500) ** 0.5
        return np.maximum(self.rounding(noise, rows), negligible)
