"""Putting into words how the outputs, and the first values that part, differ."""

from collections.abc import Iterator

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.captures import Capture
from triptych.verify.diff.causes import usual_causes
from triptych.verify.diff.judging import Judgement
from triptych.verify.diff.layouts import aligned
from triptych.verify.diff.lines.divergence import Divergence
from triptych.verify.diff.pairing import unbatched
from triptych.verify.diff.patterns import by_position, by_value, reordering
from triptych.verify.diff.result import Pattern
from triptych.verify.recording.rounding import HALVES, epsilon
from triptych.verify.recording.values import Value, widened

_HERE, _OUTPUT = "Here", "The output"


def describe(
    original: Capture,
    port: Capture,
    names: tuple[str, str],
    judged: Judgement,
    divergence: Divergence | None,
) -> list[Pattern]:
    """One pattern of each kind, with those of the first difference before those of the output."""
    ids = next((x for x in original.inputs.values() if x.ndim > 1), np.zeros(1))
    found = [
        next(usual_causes(divergence, len(ids)), None) if divergence else None,
        *(_at_the_divergence(divergence, port) if divergence else ()),
        *_at_the_output(
            original.outputs[names[0]].array, port.outputs[names[1]].array, judged, port
        ),
    ]
    patterns: dict[str, Pattern] = {}
    for pattern in filter(None, found):
        patterns.setdefault(pattern.kind, pattern)
    return list(patterns.values())


def _at_the_output(
    expected: HostArray, actual: HostArray, judged: Judgement, port: Capture
) -> Iterator[Pattern | None]:
    tolerance = 2 * judged.tolerance or 100 * epsilon(judged.precision)
    if judged.is_whole:
        wrong, tolerance = np.flatnonzero(judged.errors), 0.0
        spot = tuple(map(int, np.unravel_index(wrong[0], expected.shape)))
        example = (
            f"At {spot}, the original has {expected[spot]} and the port {actual.flat[wrong[0]]}"
        )
        counts = f"{wrong.size:,} of {expected.size:,} whole numbers differ"
        yield Pattern("whole numbers", f"{_OUTPUT}: {counts}. {example}.")
    for name, array in (("original", expected), ("port", actual)):
        if count := np.count_nonzero(np.isnan(widened(array))):
            yield Pattern(
                "nan", f"The {name}'s output has NaN in {count:,} of {array.size:,} places."
            )
        elif np.isinf(widened(array)).any() and np.isinf(judged.overall_error):
            yield Pattern("nan", f"The {name}'s output has infinities.")
    order = reordering(expected, actual, min(tolerance, 1e-3), _OUTPUT)
    yield order
    if unbatched(expected.shape) != unbatched(actual.shape):
        shapes = f"{expected.shape} in the original and {actual.shape} in the port"
        yield Pattern("shape", f"The output has the shape {shapes}.")
    elif not order and expected.dtype.kind != "c" != actual.dtype.kind:
        actual = actual.reshape(expected.shape)
        yield by_value(expected, actual, tolerance, _OUTPUT)
        yield by_position(expected, actual, tolerance, port.inputs, _OUTPUT)


def _at_the_divergence(divergence: Divergence, port: Capture) -> Iterator[Pattern | None]:
    value = divergence.value
    operands = [divergence.port.values[index] for index in value.parents]
    if divergence.factor is not None:
        yield Pattern("factor", f"{_HERE}: off by a constant factor of {divergence.factor:.6g}.")
        return
    if value.sketch and value.sketch.broken:
        yield Pattern("nan", f"{_HERE}: the port's first NaN or infinity.")
    half = next((v.dtype for v in (value, *operands) if v.dtype in HALVES), None)
    if half and divergence.precision not in HALVES:
        yield Pattern("rounded", f"{_HERE}: rounded to half precision ({half}).")
        return
    yield _masks(divergence)
    match = divergence.port.twins.nearest(divergence.first_port)
    tolerance = match.tolerance if match else 10 * epsilon(divergence.precision)
    if match and match.is_twin:
        twin = divergence.original.values[match.index]
        if twin.data is not None and value.data is not None:
            yield reordering(twin.data, value.data, tolerance, _HERE)
    elif arrays := _counterparts(divergence):
        yield by_value(*arrays, tolerance, _HERE)
        yield by_position(*arrays, 4 * tolerance, port.inputs, _HERE)
    elif value.kind == "product":
        yield _misarranged_operand(divergence)


def _masks(divergence: Divergence) -> Pattern | None:
    sides = (
        (divergence.original, divergence.first_original),
        (divergence.port, divergence.first_port),
    )
    mine, theirs = (search.values[index].sketch for search, index in sides)
    if not (mine and theirs) or mine.hidden == theirs.hidden or mine.size != theirs.size:
        return None
    # The other side may mask in a later step.
    if not mine.hidden or not theirs.hidden:
        return None
    counts = f"{theirs.hidden:,} values in the port and {mine.hidden:,} in the original"
    return Pattern("mask", f"{_HERE}: a mask hides {counts}.")


def _counterparts(divergence: Divergence) -> tuple[HostArray, HostArray] | None:
    """The original's value that the port's was meant to be, and the port's, laid out alike."""
    actual = divergence.value.data
    if actual is None or actual.dtype.kind == "c":
        return None
    nearest = divergence.port.twins.nearest(divergence.first_port)
    indices = [divergence.first_original, *(i for i in divergence.original.unconfirmed[:60])]
    if nearest and nearest.distance < 1e-3:
        # With too small an epsilon, the nearest is their value before they add theirs.
        is_taken = divergence.original.twins.has_twin(nearest.index)
        indices = [divergence.first_original, nearest.index] if is_taken else [nearest.index]
    values = (divergence.original.values[index] for index in indices)
    arrays = [
        v.data
        for v in values
        if v.data is not None and v.size == actual.size and v.data.dtype.kind != "c"
    ]
    options = [aligned(array, actual) for array in arrays[:12]]
    best = max(options, key=lambda option: round(option[2], 6), default=None)
    return (best[0], best[1]) if best and best[2] > 0.5 else None


def _misarranged_operand(divergence: Divergence) -> Pattern | None:
    """A product of the right values is wrong if one of them is in the wrong order."""
    mine = _operands(divergence.original.values, divergence.first_original)
    for actual in _operands(divergence.port.values, divergence.first_port):
        for expected in mine:
            if expected.size == actual.size and aligned(expected, actual)[2] < 0.9999:
                tolerance = max(1e-5, epsilon(divergence.precision) / 8)
                if pattern := reordering(expected, actual, tolerance, "What this line takes in"):
                    return pattern
    return None


def _operands(values: list[Value], index: int) -> list[HostArray]:
    parents = (values[parent] for parent in values[index].parents)
    return [value.data for value in parents if value.varies and value.data is not None]
