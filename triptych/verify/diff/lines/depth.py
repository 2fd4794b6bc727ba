"""How far apart the two sides are at each depth."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from triptych.verify.diff.lines.twins import Twins

_MOST_POINTS, _STRETCH = 32, 12


@dataclass(frozen=True)
class Depth:
    place: str
    error: float  # the mean relative distance between sorted elements
    rounding: float  # how much of that rounding explains


def error_by_depth(twins: Twins, indices: list[int]) -> tuple[Depth, ...]:
    """Of each stretch of these values, the one that the other side comes nearest to, and the last.

    The others may have no counterpart, since there are many ways to reach a right result.
    """
    values = twins.mine
    indices = [i for i in indices if values[i].varies and values[i].kind != "layout"]
    usual = np.quantile([values[i].size for i in indices] or [0], 0.25)
    indices = [i for i in indices if values[i].size >= usual]
    matches = [(values[i], match) for i in indices if (match := twins.nearest(i))]
    length = max(math.ceil(len(matches) / _MOST_POINTS), min(len(matches) // 8, _STRETCH), 1)
    stretches = [matches[:-1][start : start + length] for start in range(0, len(matches), length)]
    points = []
    for stretch in filter(None, [*stretches, matches[-1:]]):
        value, match = min(stretch[::-1], key=lambda x: max(x[1].distance / x[1].tolerance, 1))
        place = value.place.module or f"{Path(value.place.file).name}:{value.place.line}"
        points.append(Depth(place, match.distance, match.tolerance))
    return tuple(points)
