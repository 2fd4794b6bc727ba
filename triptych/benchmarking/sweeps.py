"""The same work at several sizes, and where the ranking flips."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from triptych.benchmarking.ratios import ratio
from triptych.benchmarking.records import Race, Run
from triptych.benchmarking.verdict import rivals
from triptych_specs.errors import InputError, require_at_least, require_at_most

Point = dict[str, int]

MOST_POINTS = 200


@dataclass(frozen=True)
class Crossover:
    axis: str
    between: list[int]
    faster_below: str
    faster_above: str
    at: Point  # the other sizes

    def __str__(self) -> str:
        where = f"between {self.axis} {self.between[0]} and {self.between[1]}"
        at = f", at {spell(self.at)}" if self.at else ""
        return f"{self.faster_above} overtakes {self.faster_below} {where}{at}."


def points_of(sweep: Mapping[str, Sequence[int]]) -> list[Point]:
    """Every combination of the sizes. With nothing to sweep, that is one empty point."""
    count = 1
    for axis, sizes in sweep.items():
        if not isinstance(sizes, Sequence) or not sizes:
            raise InputError(f"to sweep {axis}, give a list of sizes, not {sizes!r}")
        for size in sizes:
            require_at_least(1, **{axis: size})
        count *= len(sizes)
    require_at_most(MOST_POINTS, **{"the number of points in a sweep": count})
    combinations = itertools.product(*(sorted(set(sizes)) for sizes in sweep.values()))
    return [dict(zip(sweep, sizes, strict=True)) for sizes in combinations]


def spell(point: Point) -> str:
    return ", ".join(f"{axis} {size}" for axis, size in point.items())


def grouped(run: Run) -> list[list[Race]]:
    """The races of one sweep together, and every other race alone."""
    groups: dict[object, list[Race]] = {}
    for race in run.workloads:
        groups.setdefault((race.name, *race.point) if race.point else id(race), []).append(race)
    return list(groups.values())


def title_of(races: list[Race]) -> str:
    """What their titles have in common."""
    first, *others = (re.split(", | × ", race.title) for race in races)
    common = [part for part in first if all(part in other for other in others)]
    return ", ".join(common) if others else races[0].title


def lines_along(axis: str, races: list[Race]) -> list[list[Race]]:
    """The races that differ in nothing but one size, from the smallest up."""
    lines: dict[str, list[Race]] = {}
    for race in sorted(races, key=lambda race: race.point[axis]):
        lines.setdefault(spell(_without(axis, race.point)), []).append(race)
    return list(lines.values())


def crossovers(races: list[Race]) -> Iterator[Crossover]:
    """Where one of two rivals is clearly ahead, and at the next size that is clear, the other."""
    names = dict.fromkeys(name for race in races for name in rivals(race))
    for axis, pair in itertools.product(races[0].point, itertools.combinations(names, 2)):
        for line in lines_along(axis, races):
            clear = [(race.point[axis], x) for race in line if (x := _faster(race, *pair))]
            for (below, before), (above, after) in itertools.pairwise(clear):
                if before != after:
                    at = _without(axis, line[0].point)
                    yield Crossover(axis, [below, above], before, after, at)


def _faster(race: Race, one: str, other: str) -> str | None:
    best = rivals(race)
    sign = ratio(best[other], best[one]).sign if one in best and other in best else 0
    return {1: one, -1: other}.get(sign)


def _without(axis: str, point: Point) -> Point:
    return {name: size for name, size in point.items() if name != axis}
