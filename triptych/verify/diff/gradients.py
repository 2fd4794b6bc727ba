"""Comparing two backward passes."""

import math
from dataclasses import replace

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.agreement import TOLERANCES
from triptych.verify.diff.captures import Backward, Capture
from triptych.verify.diff.layouts import sample, transpositions
from triptych.verify.diff.outputs import OutputPair
from triptych.verify.diff.parting import Parting, find_parting
from triptych.verify.diff.result import Gradients
from triptych.verify.diff.twins import Twins
from triptych.verify.diff.weight_pairs import WeightPair
from triptych.verify.recording.values import Value, ancestors, widened
from triptych_specs.errors import InputError

_COMPARABLE = (
    "same",
    "transposed",
    "reshaped",
    "reordered",
    "rounded",
    "shifted",
    "summed",
    "packed",
    "split",
)
_STOPS = ("detach", "stop_gradient")


def compare_gradients(
    original: Capture, port: Capture, pairs: list[WeightPair], output: OutputPair
) -> tuple[Gradients, Parting | None]:
    mine, theirs = _backward(original, "original"), _backward(port, "port")
    pairs = [pair for pair in pairs if pair.relation in _COMPARABLE]
    pairs += [
        WeightPair("same", name, name) for name in mine.gradients if name.startswith("input ")
    ]
    pairs = [p for p in pairs if p.original in mine.gradients and p.port in theirs.gradients]
    if not pairs:
        raise InputError("there are no gradients to compare: no weight or input is on both sides")
    largest = (
        max(float(np.abs(widened(mine.gradients[p.original].array)).max(initial=0)) for p in pairs)
        or 1.0
    )
    least = TOLERANCES["float64" if output.precision == "float64" else "float32"].gradient
    tolerance = max(least, 3 * output.tolerance, 4 * output.error)
    errors = {pair: _gap(pair, pairs, original, port) / largest for pair in pairs}
    wrong = [pair for pair in pairs if not errors[pair] <= tolerance]
    uses = {name: weight.first_use or 0 for name, weight in port.weights.items()}
    wrong.sort(key=lambda pair: -uses.get(pair.port, -1))
    error = max(errors.values())
    result = Gradients(
        not wrong, error, tolerance, len(pairs), tuple(dict.fromkeys(p.port for p in wrong))
    )
    if not wrong:
        return result, None
    return result, _at_a_stop(original, port, wrong, output) or _in_the_backward_pass(
        mine, theirs, wrong, output, error
    )


def _backward(side: Capture, name: str) -> Backward:
    if side.backward is None:
        reason = side.unrecorded or "it was captured without gradients=True"
        raise InputError(f"the {name} has no gradients, because {reason}")
    return side.backward


def _gap(pair: WeightPair, pairs: list[WeightPair], original: Capture, port: Capture) -> float:
    """Weights with equal values may be paired crosswise, or be the copies of one tied weight."""
    assert original.backward and port.backward
    mine, theirs = original.backward.gradients, port.backward.gradients

    def gap(one: str, other: str) -> float:
        return _sorted_gap(mine[one].array[pair.original_part], theirs[other].array[pair.port_part])

    best = gap(pair.original, pair.port)
    if pair.original not in original.weights or pair.original_part or pair.port_part:
        return best
    weight = original.weights[pair.original].array
    if weight.min() == weight.max():
        return min(gap(name, pair.port) for name in mine if mine[name].array.size == weight.size)
    tied = [p for p in pairs if p.original == pair.original or p.port == pair.port]
    if len(tied) > 1:
        totals = (
            sum(_laid_out_as(weight, side.weights[name].array, found[name].array) for name in names)
            for side, found, names in (
                (original, mine, {p.original for p in tied}),
                (port, theirs, {p.port for p in tied}),
            )
        )
        return min(best, _sorted_gap(*map(np.asarray, totals)))
    return best


def _sorted_gap(expected: HostArray, actual: HostArray) -> float:
    if expected.size != actual.size:
        return math.inf
    gap = np.abs(np.sort(widened(expected), axis=None) - np.sort(widened(actual), axis=None)).max(
        initial=0
    )
    return float(gap) if np.isfinite(gap) else math.inf


def _laid_out_as(model: HostArray, weight: HostArray, gradient: HostArray) -> HostArray:
    wanted = sample(model)
    axes, _ = min(
        transpositions(weight), key=lambda option: np.abs(sample(option[1]) - wanted).max()
    )
    return widened(gradient).transpose(axes).reshape(model.shape)


def _at_a_stop(
    original: Capture, port: Capture, wrong: list[WeightPair], output: OutputPair
) -> Parting | None:
    """A value that one side alone holds back from the gradient, downstream of a wrong one."""
    ends = original.outputs[output.original].end, port.outputs[output.port].end
    if ends[0] is None or ends[1] is None:
        return None
    sides = (
        (port, original, {p.port for p in wrong}, 1),
        (original, port, {p.original for p in wrong}, 0),
    )
    for side, other, names, number in sides:
        twins = Twins(side.values, other.values, output.precision, 0.01)
        stopped = Twins(side.values, _stops(other.values), output.precision, 0.01)
        live = ancestors(side.values, [ends[number]])  # type: ignore[list-item]
        for index in sorted(live, reverse=True):
            if not _is_stop(side.values[index]) or stopped.has_twin(index):
                continue
            upstream = {side.values[i].weight for i in ancestors(side.values, [index])}
            if upstream & names or all(name.startswith("input ") for name in names):
                parting = find_parting(
                    original.values, port.values, [(ends[0], ends[1])], output.precision, 1.0
                )
                match = twins.nearest(index)
                twin = match.index if match and match.is_twin else ends[1 - number]
                first = (twin, index) if number else (index, twin)
                return replace(parting, first_original=first[0], first_port=first[1])  # type: ignore[arg-type]
    return None


def _stops(values: list[Value]) -> list[Value]:
    return [value for value in values if _is_stop(value)]


def _is_stop(value: Value) -> bool:
    """Libraries stop gradients too, as softmax does at its maximum, but on no line that says so."""
    return value.operation in _STOPS and any(
        word in value.place.source for word in (*_STOPS, ".data")
    )


def _in_the_backward_pass(
    mine: Backward, theirs: Backward, wrong: list[WeightPair], output: OutputPair, error: float
) -> Parting | None:
    ends = [(mine.gradients[pair.original].end, theirs.gradients[pair.port].end) for pair in wrong]
    known = [(one, other) for one, other in ends if one is not None and other is not None]
    if not known:
        return None
    for value in (*mine.values, *theirs.values):  # whose noise is not measured, but is about this
        value.noise = output.tolerance / 4
    return find_parting(mine.values, theirs.values, known, output.precision, max(error, 0.1))
