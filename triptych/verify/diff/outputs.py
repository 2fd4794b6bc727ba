"""Pairing two models' outputs, and judging each pair against the noise of rounding."""

import math
from dataclasses import dataclass, replace

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.captures import Capture, Output
from triptych.verify.recording.rounding import HALVES, coarsest, epsilon
from triptych.verify.recording.values import widened

# An error within this many times the measured noise is certainly rounding.
_ALLOWANCE = 1.5
# Up to a further factor, or up to a fixed error, it is rounding unless one step accounts for it.
# The measurement overstates rounding in half precision, so that gets less.
_LEEWAY, _HALF_LEEWAY = 5.0, 4 / 3
_SLIGHT = {"float32": 1e-4, "float64": 1e-11}
_HIDDEN = -1e8  # a logit below this is masked, whatever its value


@dataclass(frozen=True)
class OutputPair:
    original: str
    port: str
    precision: str
    error: float = math.inf  # max|port - original| / max|original|
    typical_error: float = math.inf  # the same, in root mean squares
    tolerance: float = 0.0  # for `error`
    excess: float = math.inf  # the worse of the two errors, as a multiple of its tolerance

    @property
    def agrees(self) -> bool:
        return self.excess <= 1

    @property
    def is_slight(self) -> bool:
        """Whether an unusual but honest way of rounding could account for it."""
        return self.excess <= self._factor or self.error <= _SLIGHT.get(self.precision, 0)

    @property
    def leeway(self) -> float:
        """The largest error that is slight."""
        return max(self._factor * self.tolerance, _SLIGHT.get(self.precision, 0))

    @property
    def _factor(self) -> float:
        return _HALF_LEEWAY if self.precision in HALVES else _LEEWAY


def pair_outputs(original: Capture, port: Capture) -> list[OutputPair]:
    """By name or position where the two are built alike, and otherwise by shape and value."""
    precision = coarsest((original.precision, port.precision))

    def judged(mine: str, theirs: str) -> OutputPair:
        pair = judge(original.outputs[mine], port.outputs[theirs], precision)
        return replace(pair, original=mine, port=theirs)

    names, others = list(original.outputs), list(port.outputs)
    is_alike = set(names) == set(others)
    shared = [n for n in names if n in others and (is_alike or any(map(str.isalpha, n)))]
    pairs = [judged(name, name) for name in shared]
    names, others = ([n for n in side if n not in shared] for side in (names, others))
    alike = [
        judged(name, other)
        for name in names
        for other in others
        if _squeezed(original.outputs[name].array) == _squeezed(port.outputs[other].array)
    ]
    # Those that agree pair off first. The rest pair in order.
    for pair in sorted(alike, key=lambda pair: not pair.agrees):
        if pair.original in names and pair.port in others:
            pairs.append(pair)
            names.remove(pair.original)
            others.remove(pair.port)
    if not pairs:
        return [judged(names[0], others[0])]
    if len(names) == len(others):
        pairs += map(judged, names, others)
    return pairs


def judge(original: Output, port: Output, precision: str) -> OutputPair:
    """NaN, an infinity that the two do not share, or another shape give an infinite error."""
    expected, actual = (widened(side.array).ravel() for side in (original, port))
    if _squeezed(original.array) != _squeezed(port.array) or expected.size != actual.size:
        return OutputPair("", "", precision)
    is_shared = (np.maximum(expected, actual) < _HIDDEN) | (np.minimum(expected, actual) == np.inf)
    if is_shared.any():
        expected, actual = expected[~is_shared], actual[~is_shared]
    if not (np.isfinite(expected).all() and np.isfinite(actual).all()):
        return OutputPair("", "", precision)
    gaps = np.abs(actual - expected)
    errors = np.array([gaps.max(initial=0), rms(gaps)], float)
    sizes = np.array([np.abs(expected).max(initial=0) or 1, rms(expected) or 1], float)
    noise = np.hypot.reduce([[side.largest_noise, side.typical_noise] for side in (original, port)])
    is_whole = not any(epsilon(side.array.dtype.name) for side in (original, port))
    allowed = _ALLOWANCE * (noise + (0 if is_whole else epsilon(precision) / 2) * sizes)
    excess = max(errors / allowed) if allowed.all() else math.inf if errors.any() else 0
    figures = *(errors / sizes), allowed[0] / sizes[0], excess
    return OutputPair("", "", precision, *map(float, figures))


def is_random(output: Output, precision: str) -> bool:
    """Whether two calls differed by more than threads that sum in another order would explain."""
    array = widened(output.array)
    largest = float(np.abs(array[np.isfinite(array) & (array > _HIDDEN)]).max(initial=0))
    return output.unsteadiness > min(64 * epsilon(precision), 0.02) * largest


def rms(array: HostArray) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).mean())) if array.size else 0.0


def _squeezed(array: HostArray) -> tuple[int, ...]:
    return tuple(length for length in array.shape if length != 1)
