"""What is kept of each operation's result: where it was computed, from what, and its sketch."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Float

from triptych.models.running.backends import HostArray

SKETCH_SIZE = 256

# A layout only rearranges or slices, and a choice picks among elements: neither of them rounds.
Kind = Literal["source", "layout", "choice", "cast", "arithmetic", "sum", "product"]
Elements = Float[np.ndarray, " n"]


@dataclass(frozen=True)
class Place:
    """A line of their code, and the module or the chain of calls that was running it."""

    file: str = ""
    line: int = 0
    source: str = ""
    module: str = ""
    callers: tuple[str, ...] = ()  # as "file:line", innermost first


@dataclass(frozen=True)
class Sketch:
    """An array's elements whatever their order: evenly spaced ranks of the sorted ones."""

    ranks: Elements
    size: int
    hidden: int  # how many are a mask's fill value, which is each author's own choice
    broken: int  # how many are NaN or +inf
    scale: float  # the size of a typical element

    @cached_property
    def is_telling(self) -> bool:
        """Whether two arrays are unlikely to share it by chance, as zeros or masks would."""
        return bool(np.count_nonzero(np.diff(self.ranks)) >= 2)

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.size, self.hidden, self.broken

    def distance(self, ranks: Float[np.ndarray, "*others n"]) -> Float[np.ndarray, "*others"]:
        """The mean relative difference, which a few huge elements cannot dominate."""
        return (np.abs(ranks - self.ranks) / (np.abs(self.ranks) + self.scale)).mean(axis=-1)


@dataclass(frozen=True)
class Detail:
    """What an operation's arguments say beyond its operands. Captures do not store it."""

    terms: int = 0  # that a product sums for each element
    sums_last_axis: tuple[bool, bool] = (False, False)  # of each factor, as it lies in memory
    row: int | None = None  # the one that a slice takes from the first axis


@dataclass
class Value:
    operation: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    parents: tuple[int, ...] = ()  # as indices into the recording
    place: Place = Place()
    varies: bool = False  # whether it depends on the inputs
    weight: str | None = None  # the weight that it is, or is made from alone
    sketch: Sketch | None = None
    noise: float = 0.0  # how far rounding moves its sketch
    data: HostArray | None = None  # the array itself, until enough are kept
    detail: Detail = Detail()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_telling(self) -> bool:
        return self.sketch is not None and self.sketch.is_telling


def widened(array: HostArray) -> HostArray:
    """In float32 or float64, with a complex number as a pair."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype in (np.float32, np.float64):
        return array
    return array.astype(np.float32 if "float" in array.dtype.name else np.float64)


def sorted_elements(array: HostArray) -> tuple[Elements, int, int]:
    """The ordinary elements in order, how many are a mask's fill, and how many are NaN or +inf."""
    ordered = np.sort(widened(array), axis=None)
    limits = np.array([-1e8, -9e3, -1e3, np.inf], ordered.dtype)
    hidden, low, middling, end = map(int, np.searchsorted(ordered, limits))
    if low == middling < end and ordered[end - 1] < 1e3:  # a fill of -1e4, far from all the rest
        hidden = low
    return ordered[hidden:end], hidden, ordered.size - end


def sketch(array: HostArray) -> Sketch:
    ordered, hidden, broken = sorted_elements(array)
    size = ordered.size + hidden + broken
    if ordered.size > SKETCH_SIZE:
        ordered = ordered[np.linspace(0, ordered.size - 1, SKETCH_SIZE).astype(int)]
    ranks = ordered.astype(np.float64)
    magnitudes = np.sort(np.abs(ranks[ranks != 0]))
    # Rounding leaves specks where there should be zeros, and they are not typical.
    magnitudes = magnitudes[magnitudes > 1e-6 * magnitudes[-1]] if magnitudes.size else np.ones(1)
    return Sketch(ranks, size, hidden, broken, float(magnitudes[magnitudes.size // 2]))


def ancestors(values: list[Value], starts: list[int]) -> set[int]:
    """These values, and all that they were computed from."""
    found = set(starts)
    for index in range(max(starts, default=-1), -1, -1):
        if index in found:
            found.update(values[index].parents)
    return found
