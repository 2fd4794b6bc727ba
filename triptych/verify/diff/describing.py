"""Putting into words how the outputs, and the first values that part, differ."""

from collections.abc import Iterator

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.captures import Capture
from triptych.verify.diff.layouts import aligned
from triptych.verify.diff.outputs import OutputPair
from triptych.verify.diff.parting import Parting
from triptych.verify.diff.patterns import Pattern, by_position, by_value, reordering
from triptych.verify.recording.rounding import HALVES, epsilon
from triptych.verify.recording.values import Value, widened

_HERE, _OUTPUT = "Here", "The output"


def describe(
    original: Capture, port: Capture, pair: OutputPair, parting: Parting | None
) -> list[Pattern]:
    """One pattern of each kind, with those of the first difference before those of the output."""
    found = [
        *(_at_the_parting(parting, port) if parting else ()),
        *_at_the_output(original, port, pair),
    ]
    patterns: dict[str, Pattern] = {}
    for pattern in filter(None, found):
        patterns.setdefault(pattern.kind, pattern)
    return list(patterns.values())


def _at_the_output(original: Capture, port: Capture, pair: OutputPair) -> Iterator[Pattern | None]:
    expected, actual = original.outputs[pair.original].array, port.outputs[pair.port].array
    tolerance = 2 * pair.tolerance or 100 * epsilon(pair.precision)
    for name, array in (("original", expected), ("port", actual)):
        if count := np.count_nonzero(np.isnan(widened(array))):
            yield Pattern(
                "nan", f"The {name}'s output has NaN in {count:,} of {array.size:,} places."
            )
        elif np.isposinf(widened(array)).any():
            yield Pattern("nan", f"The {name}'s output has infinities.")
    yield (order := reordering(expected, actual, min(tolerance, 1e-3), _OUTPUT))
    if expected.squeeze().shape != actual.squeeze().shape:
        shapes = f"{expected.shape} in the original and {actual.shape} in the port"
        yield Pattern("shape", f"The output has the shape {shapes}.")
    elif not order and expected.dtype.kind != "c" != actual.dtype.kind:
        actual = actual.reshape(expected.shape)
        yield by_value(expected, actual, tolerance, _OUTPUT)
        yield by_position(expected, actual, tolerance, port.inputs, _OUTPUT)


def _at_the_parting(parting: Parting, port: Capture) -> Iterator[Pattern | None]:
    value = parting.port.values[parting.first_port]
    operands = [parting.port.values[index] for index in value.parents]
    if parting.factor is not None:
        yield Pattern("factor", f"{_HERE}: off by a constant factor of {parting.factor:.6g}.")
        return
    if value.sketch and value.sketch.broken:
        yield Pattern("nan", f"{_HERE}: the port's first NaN or infinity.")
    half = next((v.dtype for v in (value, *operands) if v.dtype in HALVES), None)
    if half and parting.port.twins.precision not in HALVES:
        yield Pattern("rounded", f"{_HERE}: rounded to half precision ({half}).")
        return
    yield _masks(parting)
    match = parting.port.twins.nearest(parting.first_port)
    tolerance = match.tolerance if match else 10 * epsilon(parting.port.twins.precision)
    if match and match.is_twin:
        twin = parting.original.values[match.index]
        if twin.data is not None and value.data is not None:
            yield reordering(twin.data, value.data, tolerance, _HERE)
    elif arrays := _counterparts(parting):
        yield by_value(*arrays, tolerance, _HERE)
        yield by_position(*arrays, 4 * tolerance, port.inputs, _HERE)
    elif value.kind == "product":
        yield _misarranged_operand(parting)


def _masks(parting: Parting) -> Pattern | None:
    sides = (parting.original, parting.first_original), (parting.port, parting.first_port)
    mine, theirs = (search.values[index].sketch for search, index in sides)
    if not (mine and theirs) or mine.hidden == theirs.hidden or mine.size != theirs.size:
        return None
    # The other side may mask in a later step.
    if not mine.hidden or not theirs.hidden:
        return None
    counts = f"{theirs.hidden:,} values in the port and {mine.hidden:,} in the original"
    return Pattern("mask", f"{_HERE}: a mask hides {counts}.")


def _counterparts(parting: Parting) -> tuple[HostArray, HostArray] | None:
    """The original's value that the port's was meant to be, and the port's, laid out alike."""
    actual = parting.port.values[parting.first_port].data
    if actual is None or actual.dtype.kind == "c":
        return None
    nearest = parting.port.twins.nearest(parting.first_port)
    indices = [parting.first_original, *(i for i in parting.original.frontier[:60])]
    if nearest and nearest.distance < 1e-3:
        # With too small an epsilon, the nearest is their value before they add theirs.
        is_taken = parting.original.twins.has_twin(nearest.index)
        indices = [parting.first_original, nearest.index] if is_taken else [nearest.index]
    values = (parting.original.values[index] for index in indices)
    arrays = [
        v.data
        for v in values
        if v.data is not None and v.size == actual.size and v.data.dtype.kind != "c"
    ]
    options = [aligned(array, actual) for array in arrays[:12]]
    best = max(options, key=lambda option: round(option[2], 6), default=None)
    return (best[0], best[1]) if best and best[2] > 0.5 else None


def _misarranged_operand(parting: Parting) -> Pattern | None:
    """A product of the right values is wrong if one of them is in the wrong order."""
    mine = _operands(parting.original.values, parting.first_original)
    for actual in _operands(parting.port.values, parting.first_port):
        for expected in mine:
            if expected.size == actual.size and aligned(expected, actual)[2] < 0.9999:
                tolerance = max(1e-5, epsilon(parting.port.twins.precision) / 8)
                if pattern := reordering(expected, actual, tolerance, "What this line takes in"):
                    return pattern
    return None


def _operands(values: list[Value], index: int) -> list[HostArray]:
    parents = (values[parent] for parent in values[index].parents)
    return [value.data for value in parents if value.varies and value.data is not None]
