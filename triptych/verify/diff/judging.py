"""Whether two outputs agree: the error rule, held against the noise that was measured."""

import math
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float

from triptych.models.running.backends import HostArray
from triptych.verify.agreement import TOLERANCES, are_whole, errors_of
from triptych.verify.diff.captures import Output
from triptych.verify.diff.pairing import unbatched
from triptych.verify.recording.rounding import HALVES, epsilon
from triptych.verify.recording.values import widened

# An error within this many times the measured noise is certainly rounding.
_ALLOWANCE = 1.5
# Up to a further factor, or up to an intermediate's tolerance, it is rounding unless one step
# accounts for it. The measurement overstates rounding in half precision, so that gets less.
_LEEWAY, _HALF_LEEWAY = 5.0, 4 / 3
_SENSITIVE = 30  # a token with this many times the noise of the calmer ones sets no tolerance
_JUMP = 0.01  # outside half precision, rounding moves a token this far only by flipping a choice

PerToken = Float[np.ndarray, " tokens"]


@dataclass(frozen=True)
class Judgement:
    """`errors` has 0 for the tokens that are `excused`, which rounding was seen to move as far."""

    precision: str
    errors: PerToken = field(default_factory=lambda: np.full(1, np.inf))
    tolerance: float = 0.0
    overall_error: float = math.inf  # in root mean squares, which tells the search what to look for
    is_whole: bool = False
    excused: int = 0
    jumps: int = 0  # how many of those it moved by flipping a choice
    masked: int = 0  # how many values both sides mask, which are not compared
    is_vacuous: bool = False  # whether no value was left to compare

    @property
    def error(self) -> float:
        return float(self.errors.max(initial=0))

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance

    @property
    def leeway(self) -> float:
        """The largest error that an unusual but honest way of rounding could account for."""
        if self.precision in HALVES:
            return _HALF_LEEWAY * self.tolerance
        least = TOLERANCES.get(self.precision, TOLERANCES["float64"]).intermediate
        return max(_LEEWAY * self.tolerance, least)


def judge(original: Output, port: Output, precision: str) -> Judgement:
    """NaN, an infinity that the two do not share, or another shape give an infinite error."""
    expected, actual = original.array, port.array
    if unbatched(expected.shape) != unbatched(actual.shape) or _is_complex(expected) != _is_complex(
        actual
    ):
        return Judgement(precision)
    is_masked = _both_mask(actual.reshape(expected.shape), expected)
    if is_masked.all():
        return Judgement(precision, is_vacuous=True)
    is_whole = not _is_complex(expected) and are_whole(expected, actual)

    def gaps(one: HostArray, other: HostArray) -> PerToken:
        return token_errors(one, other, is_whole)

    errors = gaps(actual, expected)
    mine, theirs = (
        np.max([np.zeros_like(errors), *(gaps(x, side.array) for x in side.rerounded)], axis=0)
        for side in (original, port)
    )
    # A side that could not be measured is taken to round as the other does.
    noise = np.hypot(mine if original.rerounded else theirs, theirs if port.rerounded else mine)
    is_smooth = np.isfinite(noise) & ((noise <= _JUMP) | (precision in HALVES))
    tolerance = 0.0 if is_whole else _tolerance(noise[is_smooth], precision)

    is_excused = is_smooth & (errors <= _ALLOWANCE * noise)
    if not is_smooth.all():  # a jump excuses a token only if it lands on the other side's value
        landings = [gaps(actual, x) for x in original.rerounded]
        landings += [gaps(x, expected) for x in port.rerounded]
        is_excused |= ~is_smooth & (np.min([errors, *landings], axis=0) <= _LEEWAY * tolerance)
    is_excused &= errors > tolerance
    return Judgement(
        precision,
        np.where(is_excused, 0, errors),
        tolerance,
        _overall_error(actual.reshape(expected.shape)[~is_masked], expected[~is_masked]),
        is_whole,
        excused=int(is_excused.sum()),
        jumps=int((is_excused & ~is_smooth).sum()),
        masked=int(is_masked.sum()),
    )


def token_errors(actual: HostArray, expected: HostArray, is_whole: bool = False) -> PerToken:
    """Each token's error, or each whole number's. What both sides mask is left out."""
    actual = actual.reshape(expected.shape)
    if (is_masked := _both_mask(actual, expected)).any():
        actual, expected = (
            np.where(is_masked, np.zeros((), x.dtype), x) for x in (actual, expected)
        )
    count = expected.size if is_whole else math.prod(expected.shape[:-1])
    if not expected.size:
        return np.zeros(count)
    arrays = (widened(x) if _is_complex(x) else x for x in (actual, expected))
    return errors_of(*(x.reshape(count, -1) for x in arrays)).max(axis=1)


def is_random(output: Output, precision: str) -> bool:
    """Whether two calls differed by more than threads that sum in another order would explain."""
    return output.unsteadiness > min(64 * epsilon(precision), 0.02)


def rms(array: HostArray) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).mean())) if array.size else 0.0


def _tolerance(noise: PerToken, precision: str) -> float:
    noise = noise[noise > 0]
    calm = np.quantile(noise, 0.25, method="lower") if noise.size else 0
    usual = noise[noise <= _SENSITIVE * max(calm, epsilon(precision))].max(initial=0)
    return _ALLOWANCE * (float(usual) + epsilon(precision) / 2)


def _overall_error(actual: HostArray, expected: HostArray) -> float:
    error = rms(widened(actual) - widened(expected)) / (rms(widened(expected)) or 1)
    return math.inf if math.isnan(error) else error


def _both_mask(one: HostArray, other: HostArray) -> Bool[np.ndarray, "..."]:
    """Where both have +inf, or a mask's fill, which is each author's own choice."""
    if not all("float" in x.dtype.name for x in (one, other)):
        return np.zeros(one.shape, bool)
    return np.asarray((_is_fill(one) & _is_fill(other)) | ((one == np.inf) & (other == np.inf)))


def _is_fill(array: HostArray) -> Bool[np.ndarray, "..."]:
    """-inf, about the lowest float32, or a power of ten from -1e9 down. Others were computed."""
    wide = widened(array)
    found = np.asarray(wide < -9e8)
    low = -wide[found].astype(np.float64)
    nearest = 10 ** np.rint(np.log10(low.clip(max=1e38)))
    precision = max(epsilon(array.dtype.name), epsilon("float32"))
    found[found.copy()] = (low > 1e38) | (np.abs(low / nearest - 1) <= precision)
    return found


def _is_complex(array: HostArray) -> bool:
    return array.dtype.kind == "c"
