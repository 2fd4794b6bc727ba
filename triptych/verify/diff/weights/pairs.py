"""Pairing two models' weights by their values."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.captures import HeldWeight
from triptych.verify.diff.layouts import sample, transpositions
from triptych.verify.recording.rounding import HALVES
from triptych.verify.recording.values import Sketch, sketch, widened

ALTERED = ("rounded", "scaled", "shifted", "recomputed", "summed")

Part = tuple[slice, ...]  # an index into an array


@dataclass(frozen=True, eq=False)
class WeightPair:
    """`relation` says what the port's weight is to the original's. One of the two may be a part."""

    relation: str
    original: str
    port: str
    detail: str = ""
    original_part: Part = ()
    port_part: Part = ()


class Weights:
    """One side's weights: those that were used in their order of use, and then the others."""

    def __init__(self, held: Mapping[str, HeldWeight]) -> None:
        self.held = {name: weight for name, weight in held.items() if weight.array.size}
        self.names = sorted(
            self.held, key=lambda name: (not self.is_used(name), held[name].first_use or 0)
        )
        self.sketches = {name: sketch(self.array(name)) for name in self.names}

    def array(self, name: str) -> HostArray:
        return self.held[name].array

    def is_used(self, name: str) -> bool:
        return self.held[name].first_use is not None

    def is_telling(self, name: str) -> bool:
        return self.sketches[name].is_telling


def pair_weights(original: Weights, port: Weights) -> list[WeightPair]:
    """A weight that the port uses is preferred to a copy that it merely holds."""
    pairs: list[WeightPair] = []
    for is_used in (True, False):
        done = {pair.original for pair in pairs}
        mine = [name for name in original.names if name not in done]
        theirs = [name for name in port.names if port.is_used(name) == is_used]
        for find in (_equal, _altered, _parts, _sums):
            found = list(find(original, port, mine, theirs))
            mine = [name for name in mine if name not in {pair.original for pair in found}]
            theirs = [name for name in theirs if name not in {pair.port for pair in found}]
            pairs += found
    return pairs


def arrangement(source: HostArray, target: HostArray) -> tuple[str, str]:
    """How the same elements are laid out in the second array, as a word and in detail."""
    wanted = sample(target)
    for number, (axes, view) in enumerate(transpositions(source)):
        if np.allclose(sample(view), wanted, rtol=1e-6, atol=0):
            if number:
                return "transposed", f"as {axes}" if source.ndim > 2 else ""
            is_same = source.squeeze().shape == target.squeeze().shape
            return (
                ("same", "") if is_same else ("reshaped", f"from {source.shape} to {target.shape}")
            )
    return "reordered", ""


def key(sketch: Sketch) -> Hashable:
    return sketch.counts, (sketch.ranks.astype(np.float32) + 0.0).tobytes()


def _equal(
    original: Weights, port: Weights, mine: list[str], theirs: list[str]
) -> Iterator[WeightPair]:
    """Weights with equal values, such as untrained gains, pair in their order of use."""
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, (weights, names) in enumerate(((original, mine), (port, theirs))):
        for name in names:
            groups[key(weights.sketches[name])][side].append(name)
    for names, others in groups.values():
        if names and others:
            used = [name for name in names if original.is_used(name)] or names
            # A table that one side ties, the other may hold twice.
            count = (
                max(len(used), len(others))
                if original.is_telling(used[0])
                else min(len(used), len(others))
            )
            for number in range(count):
                name, other = used[min(number, len(used) - 1)], others[min(number, len(others) - 1)]
                relation, detail = arrangement(original.array(name), port.array(other))
                yield WeightPair(relation, name, other, detail)


def _altered(
    original: Weights, port: Weights, mine: list[str], theirs: list[str]
) -> Iterator[WeightPair]:
    left = [name for name in theirs if port.is_telling(name)]
    for name in filter(original.is_telling, mine):
        for other in left:
            if change := _change(original.sketches[name], port.sketches[other]):
                yield WeightPair(change[0], name, other, change[1])
                left.remove(other)
                break


def _change(before: Sketch, after: Sketch) -> tuple[str, str] | None:
    if before.counts != after.counts:
        return None
    old, new = before.ranks, after.ranks
    if before.distance(new) < 0.01:
        for half in HALVES:
            if np.array_equal(old.astype(half), new) or np.array_equal(new.astype(half), old):
                return "rounded", f"to {half}"
        if before.distance(new) < 1e-4:
            return "recomputed", ""
    factor, offset = np.abs(new).sum() / np.abs(old).sum(), (new - old).mean()
    if after.distance(old * factor) < 1e-6:
        return "scaled", f"by {factor:.6g}"
    return ("shifted", f"by {offset:.6g}") if after.distance(old + offset) < 1e-5 else None


def _parts(
    original: Weights, port: Weights, mine: list[str], theirs: list[str]
) -> Iterator[WeightPair]:
    for name in filter(original.is_telling, mine):
        for other in filter(port.is_telling, theirs):
            if found := _part(port.array(other), original.array(name), original.sketches[name]):
                part, change = found
                yield WeightPair(*_named("packed", name, other, part, change), port_part=part)
            elif found := _part(original.array(name), port.array(other), port.sketches[other]):
                part, change = found
                yield WeightPair(*_named("split", name, other, part, change), original_part=part)


def _named(
    relation: str, name: str, other: str, part: Part, change: str
) -> tuple[str, str, str, str]:
    return ("rounded", name, other, change) if change else (relation, name, other, _written(part))


def _part(whole: HostArray, piece: HostArray, wanted: Sketch) -> tuple[Part, str] | None:
    """The slice along one axis that holds the piece, and how it was rounded if it was.

    The piece may be in any order that keeps its first element first.
    """
    first = float(piece[(0,) * piece.ndim])
    for axis, length in enumerate(whole.shape if whole.size > piece.size else ()):
        width, remainder = divmod(piece.size * length, whole.size)
        if remainder:
            continue
        edge = whole[(0,) * axis + (slice(length - width + 1),) + (0,) * (whole.ndim - axis - 1)]
        gaps = np.abs(widened(edge) - first)
        for start in np.argsort(gaps)[:4].tolist():
            if gaps[start] > abs(first) / 128:
                break
            part = (slice(None),) * axis + (slice(start, start + width),)
            found = sketch(whole[part])
            if key(found) == key(wanted):
                return part, ""
            if (change := _change(wanted, found)) and change[0] == "rounded":
                return part, change[1]
    return None


def _sums(
    original: Weights, port: Weights, mine: list[str], theirs: list[str]
) -> Iterator[WeightPair]:
    """PyTorch's recurrent layers have two biases where one would do."""
    biases = {name: widened(x) for name in mine if (x := original.array(name)).ndim == 1}
    for one, two in combinations(biases, 2):
        for other in theirs if biases[one].size == biases[two].size else ():
            total = port.array(other)
            if total.shape == biases[one].shape and np.allclose(
                biases[one] + biases[two], widened(total)
            ):
                yield WeightPair("summed", one, other, f"with {two}")
                yield WeightPair("summed", two, other, f"with {one}")


def _written(part: Part) -> str:
    return "[" + ", ".join(":" if s.stop is None else f"{s.start}:{s.stop}" for s in part) + "]"
