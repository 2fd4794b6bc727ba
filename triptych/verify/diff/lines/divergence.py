"""Choosing, on each side, the one value to point at."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.layouts import aligned
from triptych.verify.diff.lines.graph import Graph
from triptych.verify.diff.lines.twins import Twins
from triptych.verify.recording.rounding import HALVES
from triptych.verify.recording.values import Value, ancestors


@dataclass(frozen=True)
class Divergence:
    original: Graph
    port: Graph
    first_original: int
    first_port: int
    factor: float | None  # of the port's values over the original's, if that is all that differs

    @property
    def precision(self) -> str:
        return self.port.twins.precision

    @property
    def value(self) -> Value:
        """The port's first value that differs."""
        return self.port.values[self.first_port]


def find_divergence(
    original: list[Value],
    port: list[Value],
    ends: Sequence[tuple[int | None, int | None]],
    precision: str,
    error: float,
    is_part: bool = False,
) -> Divergence | None:
    """`ends` are the outputs that differ, as a value on each side, and `error` is by how much.

    With `is_part`, the port computes only a part of each value, and so can confirm none.
    """
    known = [(one, other) for one, other in ends if one is not None and other is not None]
    if not known:  # a side was not recorded
        return None
    there, back = Twins(original, port, precision, error), Twins(port, original, precision, error)
    mine = Graph(there, back, [end for end, _ in known])
    theirs = Graph(back, there, [end for _, end in known])
    mine.parts.anchor, theirs.parts.anchor = (min(s.unconfirmed, default=0) for s in (theirs, mine))
    first_port, factor = _first(theirs)
    last = theirs.last_agreeing(first_port)
    if is_part:
        first_original = _next_after(mine, last[1] if last else -1, port[first_port])
    else:
        first_original, _ = _first(mine, ancestors(original, [last[1]] if last else []))
    return Divergence(mine, theirs, first_original, first_port, factor)


def arises_in_one_step(divergence: Divergence, copied: Collection[str]) -> bool:
    """Whether a slight error does so, as rounding does not: that builds up.

    The exception is a table that each side computed beforehand, whose rounding was not measured.
    `copied` names the port's weights that are no such table.
    """
    side, index = divergence.port, divergence.first_port
    if divergence.precision in HALVES:
        return False
    if not side.is_nearly_a_part(index) and not divergence.factor:
        # The first may be nearest to the wrong value, such as theirs before its epsilon is added.
        close = list(filter(side.is_close, [index, *side.descendants(index)]))[:3]
        misses = [
            match.distance
            for i in close
            if (match := side.twins.nearest(i)) and (i == close[0] or match.distance <= 1e-4)
            if match.distance >= (1.5 if i == index else 3) * match.tolerance
        ]
        if not misses:
            return False
        if misses[0] > 1e-4:
            return True
    values = side.values
    fixed = ancestors(values, [i for i in values[index].parents if not values[i].varies])
    tables = (values[i] for i in fixed if values[i].kind == "source")
    return all(v.weight in copied for v in tables if v.is_telling or (v.weight and not v.sketch))


def _first(side: Graph, right: Collection[int] = ()) -> tuple[int, float | None]:
    """A wrong factor, order or mask passes for style at first, so those are followed back."""
    index = next((i for i in side.live if i not in right and side.is_suspect(i)), None)
    if index is None:
        index = next((end for end in side.ends if not side.has_counterpart(end)), side.ends[0])
    if side.is_near_miss(index) and not side.twins.scaled(index):
        return index, None
    if rescaling := _rescaling(side, index):
        return rescaling
    found = (find(side, index) for find in (_misordering, _transposing, _masking))
    return next((earlier for earlier in found if earlier is not None), side.producer(index)), None


def _next_after(side: Graph, index: int, like: Value) -> int:
    """The next value that is computed, on the same line as `like` if there is one."""
    later = [i for i in side.live if i > index and side.values[i].is_telling] or side.ends
    line = like.place.file, like.place.line
    same = (i for i in later if (side.values[i].place.file, side.values[i].place.line) == line)
    return next(same, next((i for i in later if side.values[i].kind != "layout"), later[0]))


def _rescaling(side: Graph, index: int) -> tuple[int, float] | None:
    """If the value, or what it is made from, is right but for a factor: where that came in."""

    def only_scaled(indices: list[int]) -> list[int]:
        twins = side.twins
        return [
            i for i in indices if twins.scaled(i) and not (twins.has_twin(i) or side.is_part(i))
        ]

    starts = only_scaled([index])
    if not starts and side.values[index].kind != "product":  # which would have kept the factor
        operands = side.operands(index)
        # A leaky ReLU, which takes both x and a multiple of x, is no x with a wrong factor.
        starts = [i for i in only_scaled(operands) if not set(side.operands(i)) & set(operands)]
    if not starts or not (match := side.twins.scaled(index := max(starts))):
        return None
    while not _is_scaling(side, index) and (earlier := only_scaled(side.operands(index))):
        index = max(earlier)
    return index, match.factor


def _is_scaling(side: Graph, index: int) -> bool:
    value = side.values[index]
    is_by_a_number = sum(side.values[parent].is_telling for parent in value.parents) == 1
    is_by_weight = any(side.values[parent].weight for parent in value.parents)
    return value.operation.startswith(("mul", "div")) and is_by_a_number and not is_by_weight


def _masking(side: Graph, index: int) -> int | None:
    """The mask that feeds it, if that hides another share than any mask on their side does."""

    def masked_operands(index: int) -> list[int]:
        return [i for i in side.operands(index) if _hidden_share(side.values[i])]

    operands = masked_operands(index)
    if not operands or side.twins.has_twin(index := max(operands)):
        return None
    share, visible = _hidden_share(side.values[index]), _visible(side.values[index])
    while operands := masked_operands(index):
        index = max(operands)
    # A cache with spare slots hides a larger share, and leaves as many.
    masks = (value for value in side.twins.theirs if value.varies and _hidden_share(value))
    is_usual = any(_hidden_share(x) == share or _visible(x) == visible for x in masks)
    return None if is_usual else index


def _visible(value: Value) -> int:
    return value.size - (value.sketch.hidden if value.sketch else 0)


def _hidden_share(value: Value) -> float:
    return value.sketch.hidden / value.sketch.size if value.sketch and value.is_telling else 0.0


def _transposing(side: Graph, index: int) -> int | None:
    """The square matrices that feed it, if they are the other side's transposed."""
    for operand in side.operands(index) if side.values[index].kind != "product" else ():
        if _is_transposed(side, operand):
            while (earlier := side.operands(operand)) and _is_transposed(side, earlier[-1]):
                operand = earlier[-1]
            return operand
    return None


def _is_transposed(side: Graph, index: int) -> bool:
    data = side.values[index].data
    if data is None or data.ndim < 2 or data.shape[-1] != data.shape[-2]:
        return False
    twins = [twin.reshape(data.shape) for twin in _twin_arrays(side, index)]
    straight, crossed = (
        any(np.allclose(twin, x, rtol=1e-3, atol=1e-4 * np.abs(twin).max()) for twin in twins)
        for x in (data, data.swapaxes(-1, -2))
    )
    return crossed and not straight


def _misordering(side: Graph, index: int) -> int | None:
    """Rows in the wrong order stay twins through any step that treats each row alike.

    This follows such steps back, to the line that first put the rows out of order.
    """

    def is_misordered(index: int) -> bool:
        twins, data = _twin_arrays(side, index), side.values[index].data
        return data is not None and bool(twins) and all(aligned(x, data)[2] < 0.9999 for x in twins)

    starts = [index] if side.twins.has_twin(index) else side.operands(index)
    start = max(filter(is_misordered, starts), default=None)
    while start is not None:
        chain = [start]
        while side.values[chain[-1]].kind == "layout" and side.parents(chain[-1]):
            chain.append(max(side.parents(chain[-1])))
        if not is_misordered(chain[-1]):
            return next(filter(is_misordered, reversed(chain)))
        # If no operand is out of order, its weights are, which may well be by design.
        start = max(filter(is_misordered, side.parents(chain[-1])), default=None)
    return None


def _twin_arrays(side: Graph, index: int) -> list[HostArray]:
    """Its twin, in each layout that the other side had it in."""
    match = side.twins.nearest(index)
    if match is None or not match.is_twin or side.twins.precision in HALVES:
        return []
    sketch = side.twins.theirs[match.index].sketch
    return [
        value.data
        for value in side.twins.theirs
        if value.data is not None and value.data.dtype.kind != "c" and value.sketch and sketch
        if value.sketch.counts == sketch.counts and np.array_equal(value.sketch.ranks, sketch.ranks)
    ]
