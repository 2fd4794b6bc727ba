"""What the difference between two arrays looks like."""

from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Bool

from triptych.models.running.backends import HostArray
from triptych.verify.agreement import scales_of
from triptych.verify.diff.judging import rms
from triptych.verify.diff.layouts import rearrangement
from triptych.verify.diff.result import Pattern
from triptych.verify.recording.rounding import HALVES, epsilon
from triptych.verify.recording.values import sketch, widened

_LEAVING_OUT = "To leave that out, name the pad id with padding=ID, or --pad-id ID."

Mask = Bool[np.ndarray, "..."]


def reordering(
    expected: HostArray, actual: HostArray, tolerance: float, what: str
) -> Pattern | None:
    mine, theirs = sketch(expected), sketch(actual)
    if (
        mine.counts != theirs.counts
        or not mine.is_telling
        or mine.distance(theirs.ranks) > tolerance
    ):
        return None
    steps = rearrangement(expected, actual, 10 * tolerance)
    if steps is None:
        return Pattern("order", f"{what}: the same values in another order.")
    if expected.shape == actual.shape and "transpose" not in steps:
        return None
    order = "order" if "transpose" in steps else "shape"
    return Pattern("order", f"{what}: the same values in another {order}, port = original{steps}.")


def by_value(expected: HostArray, actual: HostArray, tolerance: float, what: str) -> Pattern | None:
    """The simplest rule that turns one into the other. Both have the same shape."""
    expected, actual = (np.atleast_1d(widened(x)) for x in (expected, actual))
    is_ordinary = (np.abs(expected) < 1e8) & (np.abs(actual) < 1e8)
    if not is_ordinary.all():
        expected, actual = expected[is_ordinary], actual[is_ordinary]
    gap = actual - expected
    if expected.size < 3 or rms(gap) <= tolerance * rms(expected) / 4:
        return None
    for half in HALVES:
        with np.errstate(over="ignore"):
            is_rounded = np.array_equal(actual.astype(half), actual)
        if (
            is_rounded
            and rms(gap) < epsilon(half) * rms(expected)
            and tolerance < epsilon(half) / 8
        ):
            return Pattern("rounded", f"{what}: rounded to half precision ({half}).")
    # Against the gap alone, a small factor would fit any small values.
    unexplained = min(rms(gap), rms(actual)) / 100
    limit = min(max(tolerance * rms(expected), unexplained), rms(gap) / 3)
    factor, offset = float(_factors(expected, gap, None)) + 1, float(gap.mean(dtype=np.float64))
    rules = [
        (gap - (factor - 1) * expected, "factor", f"a constant factor of {factor:.7g}"),
        (gap - offset, "offset", f"a constant offset of {offset:.3g}"),
    ]
    left, kind, words = min(rules, key=lambda rule: rms(rule[0]))
    if rms(left) <= limit:
        return Pattern(kind, f"{what}: off by {words}.")
    if expected.ndim > 1 and expected.shape[-1] > 3 and expected.size > expected.shape[-1]:
        others = tuple(range(expected.ndim - 1))
        for axis, each in ((-1, "row"), (others, "feature")):
            if rms(gap - _factors(expected, gap, axis) * expected) <= limit:
                return Pattern(f"{each} factor", f"{what}: off by one factor for each {each}.")
            if rms(gap - gap.mean(axis, keepdims=True)) <= limit:
                return Pattern(f"{each} offset", f"{what}: off by one offset for each {each}.")
    return None


def by_position(
    expected: HostArray,
    actual: HostArray,
    tolerance: float,
    inputs: Mapping[str, HostArray],
    what: str,
) -> Pattern | None:
    """Which rows or positions are right. Both have the same shape, with any batch axis first."""
    expected, actual = (widened(x).clip(-1e8, 1e8) for x in (expected, actual))
    wrong = ~(np.abs(actual - expected) <= 2 * tolerance * scales_of(expected))
    if not wrong.any():
        return None
    for padding in _paddings(inputs):
        grid = _on_grid(wrong, padding.shape)
        if grid is not None and not (grid & ~padding).any():
            return Pattern("padding", f"{what}: wrong at padding only. {_LEAVING_OUT}")
    for shape in dict.fromkeys(map(grid_shape, inputs.values())):
        grid = _on_grid(wrong, shape) if shape else None
        if grid is None:
            continue
        positions = np.atleast_1d(grid.reshape(-1, shape[-1]).any(axis=0))
        first, count = int(positions.argmax()), int(positions.sum())
        if first == 1 and count == len(positions) - 1:
            return Pattern("position 0", f"{what}: right at position 0 only.")
        if first > 1 and count == len(positions) - first:
            return Pattern(
                "positions", f"{what}: right before position {first}, and wrong from there on."
            )
        if count == len(positions) - 1 > 1 and not positions[-1]:
            return Pattern("positions", f"{what}: right at the last position only.")
        rows, padded = grid.any(axis=-1), (p.any(axis=-1) for p in _paddings(inputs))
        if not rows.all() and any(np.array_equal(rows, others) for others in padded):
            return Pattern("padded rows", f"{what}: wrong only in the rows that have padding.")
    return None


def _factors(expected: HostArray, gap: HostArray, axis: int | tuple[int, ...] | None) -> HostArray:
    """By least squares, how much of `expected` there is in `gap`."""
    sums = [
        (x * expected.astype(np.float64)).sum(axis, keepdims=axis is not None)
        for x in (gap, expected)
    ]
    return sums[0] / np.where(sums[1] > 0, sums[1], 1)


def grid_shape(array: HostArray) -> tuple[int, ...]:
    """(batch, len) or (len,), for ids or for a sequence of feature vectors."""
    if not epsilon(array.dtype.name):
        return array.shape if array.ndim <= 2 else ()
    return array.shape[:2] if array.ndim == 3 else ()


def _on_grid(wrong: Mask, shape: tuple[int, ...]) -> Mask | None:
    """Whether anything is wrong at each row and position, if the array has those axes."""
    if shape[:-1] == (1,) and wrong.shape[:1] != (1,):
        wrong = wrong[None]
    batch = len(shape) - 1
    axes = [axis for axis in range(batch, wrong.ndim) if wrong.shape[axis] == shape[-1]]
    if not axes or wrong.shape[:batch] != shape[:batch] or shape[-1] < 2:
        return None
    others = tuple(axis for axis in range(batch, wrong.ndim) if axis != axes[0])
    return np.asarray(wrong.any(axis=others))


def _paddings(inputs: Mapping[str, HostArray]) -> Iterator[Mask]:
    """What may be padding: one value that fills the start or the end of rows, but no whole row."""
    for array in inputs.values():
        if array.ndim not in (1, 2) or not array.size:
            continue
        for fill in np.unique(array[..., [0, -1]]):
            mask = array == fill
            runs = [np.logical_and.accumulate(m, axis=-1) for m in (mask, mask[..., ::-1])]
            for run in (runs[0], runs[1][..., ::-1]):
                is_long = fill == 0 or run.sum(axis=-1).max() > 1
                if run.any() and is_long and not run.all(axis=-1).any():
                    yield run
