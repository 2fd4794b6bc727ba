"""The list of values that one call computes, which each framework's recorder adds to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.system.memory import require_memory
from triptych.verify.recording.memories import Memories, overlap
from triptych.verify.recording.operations import PICKING, REORDERING, kind_of
from triptych.verify.recording.places import Locator, Sighting
from triptych.verify.recording.rounding import HALVES, allowed_epsilon, coarsest, epsilon, jittered
from triptych.verify.recording.values import Detail, Kind, Value, sketch
from triptych.verify.user_models.arrays import Array, to_numpy
from triptych_specs.errors import InputError

KEPT_BYTES = 400_000_000  # of whole arrays; past that, only sketches are kept
MOST_VALUES = 200_000
COPIES = 6  # of a result, at the peak of sorting it or of rounding it differently
_LARGE = 1 << 24  # elements; below this, asking how much memory is left costs more than it saves
_SMALL = 1 << 16  # elements; a larger array is not kept again each time that it is rearranged


# Given the scores and the indices that an operation picked by them, the indices to go on with.
Steer = Callable[[Value, HostArray], HostArray]


class TapeFull(BaseException):
    """Not an `Exception`, so that their code does not catch it."""


@dataclass(frozen=True)
class Jitter:
    precision: str
    seed: int


class Tape:
    """With `jitter`, results are rounded differently, and only their sketches are kept."""

    def __init__(
        self,
        locator: Locator,
        jitter: Jitter | None = None,
        on_count: Callable[[int], None] = lambda _: None,
        steer: Steer | None = None,
    ) -> None:
        self.values: list[Value] = []
        self.locator, self.jitter, self._on_count = locator, jitter, on_count
        self._steer = steer
        self._sightings: list[Sighting] = []
        self._memories = Memories()
        self._bytes_left = 0 if jitter else KEPT_BYTES

    def name_weight(self, path: str, array: Array) -> None:
        memory, view = self._memories.find(array)
        memory.weights.setdefault(view, (path, array))

    def add_input(self, array: Array) -> None:
        index = self._add("input", "source", to_numpy(array), (), self.locator.here())
        self.values[index].varies = True
        self._memories.bind(array, index)

    def index_of(self, array: Array, seen: Sighting) -> int:
        """The value that an array holds now. One that was not seen being made is added."""
        memory, view = self._memories.find(array)
        index, writers = memory.contents(view)
        if index is not None and not writers:
            return index
        host = to_numpy(array)
        if writers:
            place = self._sightings[writers[-1]] if len(memory.writes) > 1 else seen
            parents = (*([] if index is None else [index]), *writers)
            index = self._add("written", "layout", host, parents, place)
        elif view in memory.weights:
            index = self._add("weight", "source", host, (), seen, memory.weights[view][0])
        elif wholes := [x for other, (_, x) in memory.weights.items() if overlap(view, other)]:
            index = self._add("slice", "layout", host, self.operands(wholes, seen), seen)
        else:
            index = self._add("constant", "source", host, (), seen)
        memory.remember(view, index)
        return index

    def operands(self, arrays: Iterable[Array], seen: Sighting) -> tuple[int, ...]:
        """To be called before the operation, which may overwrite them."""
        return tuple(self.index_of(array, seen) for array in arrays)

    def rerounded(self, operation: str, parents: Sequence[int], result: Array) -> HostArray | None:
        """What the result is to be replaced with, if anything."""
        kind = kind_of(operation)
        if self._steer and operation in PICKING and "int" in str(result.dtype):
            return self._steer(self.values[parents[0]], to_numpy(result))
        if self.jitter is None or kind in ("layout", "choice"):
            return None
        host, operands = to_numpy(result), [self.values[index] for index in parents]
        dtypes = {host.dtype.name, *(operand.dtype for operand in operands)}
        if "float" not in host.dtype.name or not host.size or (kind == "cast" and len(dtypes) == 1):
            return None
        _require_memory_for(host)
        dtype = coarsest(dtypes)
        # Sums in half precision are accumulated in float32.
        terms = 1 if dtype in HALVES else _terms(kind, operands, host.size)
        size = allowed_epsilon(dtype, self.jitter.precision)
        return jittered(host, size, self.jitter.seed, terms)

    def record(
        self,
        operation: str,
        parents: tuple[int, ...],
        result: Array,
        seen: Sighting,
        in_place: bool = False,
        detail: Detail | None = None,
        steps: Sequence[HostArray] = (),
    ) -> None:
        """`steps` are values that a fused operation computes on its way, and does not return."""
        parents += tuple(self._add("step", "arithmetic", x, parents, seen) for x in steps)
        index = self._add(operation, kind_of(operation), to_numpy(result), parents, seen)
        self.values[index].detail = detail or Detail()
        self._memories.bind(result, index, in_place)

    def finish(self) -> list[Value]:
        uses = {
            index: weight
            for index, value in enumerate(self.values)
            for parent in value.parents
            if value.varies and (weight := self.values[parent].weight)
        }
        for value, place in zip(
            self.values, self.locator.places(self._sightings, uses), strict=True
        ):
            value.place = place
        self._memories = Memories()
        return self.values

    def _add(
        self,
        operation: str,
        kind: Kind,
        host: HostArray,
        parents: tuple[int, ...],
        seen: Sighting,
        weight: str | None = None,
    ) -> int:
        if len(self.values) == MOST_VALUES:
            raise TapeFull(f"it performs more than {MOST_VALUES:,} operations")
        operands = [self.values[index] for index in parents]
        varies = any(operand.varies for operand in operands)
        sources = {operand.weight for operand in operands if operand.weight or operand.size > 1}
        if not varies and len(sources) == 1:
            (weight,) = sources
        value = Value(
            operation, kind, host.shape, host.dtype.name, parents, varies=varies, weight=weight
        )
        is_small = host.size <= _SMALL
        if epsilon(value.dtype) and (is_small or not weight):
            is_same = operation in REORDERING and len(operands) == 1
            is_same = is_same and (operands[0].size, operands[0].dtype) == (host.size, value.dtype)
            _require_memory_for(host)
            value.sketch = operands[0].sketch if is_same else sketch(host)
            is_worth_keeping = is_small or not (is_same or operation == "step")
            if is_worth_keeping and not weight and host.nbytes <= self._bytes_left:
                value.data = np.array(host)
                self._bytes_left -= host.nbytes
        self.values.append(value)
        self._sightings.append(seen)
        self._on_count(len(self.values))
        return len(self.values) - 1


def _require_memory_for(result: HostArray) -> None:
    """A call that fits may not fit when it is recorded, as when fused attention is opened up."""
    if result.size >= _LARGE:
        try:
            require_memory(COPIES * result.size * max(result.itemsize, 4))
        except InputError:
            raise TapeFull(f"a result of shape {result.shape} is too large to record") from None


def _terms(kind: Kind, operands: list[Value], size: int) -> int:
    """About how many terms were summed for each element of a result."""
    sizes = sorted(operand.size for operand in operands)
    if kind == "sum" and sizes:
        return sizes[-1] // size
    if kind == "product" and len(sizes) > 1:
        return max(2, round((sizes[-1] * sizes[-2] / size) ** 0.5))
    return 1
