"""Comparing two backward passes."""

import math
from dataclasses import replace
from itertools import chain

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.agreement import TOLERANCES
from triptych.verify.diff.captures import Capture, Output
from triptych.verify.diff.judging import Judgement
from triptych.verify.diff.layouts import sample, transpositions
from triptych.verify.diff.lines.divergence import Divergence, find_divergence
from triptych.verify.diff.lines.twins import Twins
from triptych.verify.diff.result import Gradients
from triptych.verify.diff.weights.pairs import WeightPair
from triptych.verify.recording.values import Value, ancestors, widened
from triptych_specs.errors import InputError

# A weight that was changed in these ways has another gradient, and rightly so.
_INCOMPARABLE = ("scaled", "recomputed")
_STOPS = ("detach", "stop_gradient")


def compare_gradients(
    original: Capture,
    port: Capture,
    pairs: list[WeightPair],
    names: tuple[str, str],
    output: Judgement,
) -> tuple[Gradients, Divergence | None]:
    mine, theirs = _gradients(original, "original"), _gradients(port, "port")
    pairs = [pair for pair in pairs if pair.relation not in _INCOMPARABLE]
    pairs += [WeightPair("same", name, name) for name in mine if name.startswith("input ")]
    pairs = [p for p in pairs if p.original in mine and p.port in theirs]
    if not pairs:
        raise InputError("there are no gradients to compare: no weight or input is on both sides")
    largest = (
        max(float(np.abs(widened(mine[p.original].array)).max(initial=0)) for p in pairs) or 1.0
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
    ends = [(original.outputs[names[0]].end, port.outputs[names[1]].end)]
    forward = find_divergence(original.values, port.values, ends, output.precision, 1.0)
    if forward and (stop := _at_a_stop(forward, wrong)):
        return result, stop
    recordings = original.backward_values, port.backward_values
    for value in chain(*recordings):  # whose noise is not measured, but is about this
        value.noise = output.tolerance / 4
    ends = [(mine[pair.original].end, theirs[pair.port].end) for pair in wrong]
    return result, find_divergence(*recordings, ends, output.precision, max(error, 0.1))


def _gradients(side: Capture, name: str) -> dict[str, Output]:
    if side.gradients is None:
        reason = side.unrecorded or "it was captured without gradients=True"
        raise InputError(f"the {name} has no gradients, because {reason}")
    return side.gradients


def _gap(pair: WeightPair, pairs: list[WeightPair], original: Capture, port: Capture) -> float:
    """Weights with equal values may be paired crosswise, or be the copies of one tied weight."""
    mine, theirs = _gradients(original, "original"), _gradients(port, "port")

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


def _at_a_stop(forward: Divergence, wrong: list[WeightPair]) -> Divergence | None:
    """A value that one side alone holds back from the gradient, downstream of a wrong one."""
    for side, other, names in (
        (forward.port, forward.original, {pair.port for pair in wrong}),
        (forward.original, forward.port, {pair.original for pair in wrong}),
    ):
        twins = Twins(side.values, other.values, forward.precision, 0.01)
        stopped = Twins(side.values, list(filter(_is_stop, other.values)), forward.precision, 0.01)
        for index in sorted(ancestors(side.values, side.ends), reverse=True):
            if not _is_stop(side.values[index]) or stopped.has_twin(index):
                continue
            upstream = {side.values[i].weight for i in ancestors(side.values, [index])}
            if upstream & names or all(name.startswith("input ") for name in names):
                match = twins.nearest(index)
                twin = match.index if match and match.is_twin else other.ends[0]
                mine, theirs = (twin, index) if side is forward.port else (index, twin)
                return replace(forward, first_original=mine, first_port=theirs)
    return None


def _is_stop(value: Value) -> bool:
    """Libraries stop gradients too, as softmax does at its maximum, but on no line that says so."""
    return value.operation in _STOPS and any(
        word in value.place.source for word in (*_STOPS, ".data")
    )
