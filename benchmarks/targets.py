"""Judging a race against its targets. Each is a ratio of figures from that one race."""

import math
from collections.abc import Sequence

from triptych.benchmarking.records import Entry, Machine, Race, Target
from triptych.benchmarking.tables import format_seconds
from triptych.output.terminal import format_bytes
from triptych.running.backends import IMPLEMENTATIONS

ALL_THREE = tuple(f"{impl}-tuned" for impl in IMPLEMENTATIONS)

# Linear growth has the exponent 1 and quadratic growth 2. Allocators round, so 1 is not exact.
LINEAR_EXPONENT = 1.2


def speedup(
    race: Race, goal: str, factor: float, peers: Sequence[str], each: Sequence[str] = ()
) -> Target:
    """Our fastest tuned contestant, or `each` of those named, against the fastest of the peers.

    A peer's name covers its variants: "nn" is `nn-compiled` too.
    """
    theirs = [entry for entry in race.timed("peer") if _library(entry) in peers]
    tuned = race.timed("tuned")
    ours = [entry for entry in tuned if entry.name in each] if each else tuned[:1]
    if not theirs or not ours:
        return Target(goal=goal, measured="a contestant has no time", met=None)
    rival = theirs[0]
    ratios = {entry.label: _median(rival) / _median(entry) for entry in ours}
    figures = "; ".join(f"{label} {ratio:.2f}×" for label, ratio in ratios.items())
    is_complete = len(ours) >= len(each) and set(map(_library, theirs)) == set(peers)
    return Target(
        goal=goal,
        measured=f"{figures}, against {rival.label} at {format_seconds(_median(rival))}",
        met=_verdict(min(ratios.values()) >= factor, is_complete),
    )


def share_of_products(race: Race, machine: Machine | None, least: float) -> Target:
    goal = f"our best reaches {least:.0%} of the matrix-product rate"
    tuned = race.timed("tuned")
    share = machine.share(race.rate(tuned[0])) if machine and tuned else None
    if share is None:
        return Target(goal=goal, measured="a contestant has no time", met=None)
    return Target(goal=goal, measured=f"{tuned[0].label} {share:.1%}", met=share >= least)


def linear_memory(race: Race, longest: int) -> Target:
    """By each contestant's two longest inputs, where a quadratic term would show most."""
    goal = f"tuned memory grows linearly in all three (exponent at most {LINEAR_EXPONENT})"
    points: dict[tuple[str, str], list[tuple[int, int]]] = {}
    for entry in race.entries:
        if entry.length and entry.call_bytes:
            points.setdefault((entry.label, entry.kind), []).append(
                (entry.length, entry.call_bytes)
            )
    figures, exponents = [], []
    for (label, kind), measured in points.items():
        if len(measured) > 1:
            (short, less), (long, more) = sorted(measured)[-2:]
            exponent = math.log(more / less, long / short)
            figures.append(f"{label} {exponent:.2f}")
            if kind == "tuned" and long == longest:
                exponents.append(exponent)
    holds = all(exponent <= LINEAR_EXPONENT for exponent in exponents)
    met = _verdict(holds, len(exponents) == len(ALL_THREE))
    return Target(goal=goal, measured="; ".join(figures) or "no figures", met=met)


def weights_held_once(race: Race, weight_bytes: int, factor: float) -> Target:
    goal = f"peak memory under {factor}× the weights ({format_bytes(weight_bytes)}) plus imports"
    ratios = {
        entry.label: (entry.peak_bytes - entry.import_bytes) / weight_bytes
        for entry in race.entries
        if entry.kind == "tuned" and entry.peak_bytes and entry.import_bytes
    }
    figures = "; ".join(f"{label} {ratio:.2f}×" for label, ratio in ratios.items())
    met = _verdict(all(x < factor for x in ratios.values()), len(ratios) == len(ALL_THREE))
    return Target(goal=goal, measured=figures or "no figures", met=met)


def _verdict(holds: bool, is_complete: bool) -> bool | None:
    """With a contestant absent, a target can be missed but not met."""
    return None if holds and not is_complete else holds


def _library(entry: Entry) -> str:
    return entry.name.partition("-")[0]


def _median(entry: Entry) -> float:
    assert entry.median_seconds is not None
    return entry.median_seconds
