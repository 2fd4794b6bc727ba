"""How one array's elements are laid out in another."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from triptych.models.running.backends import HostArray
from triptych.verify.recording.values import widened

_SAMPLE = 2048


def transpositions(array: HostArray) -> Iterator[tuple[tuple[int, ...], HostArray]]:
    """Each order of its axes that gives another order of its elements, its own first."""
    long = [axis for axis, length in enumerate(array.shape) if length > 1]
    for moved in itertools.islice(itertools.permutations(long), 120):
        replacements = dict(zip(long, moved, strict=True))
        axes = tuple(replacements.get(axis, axis) for axis in range(array.ndim))
        yield axes, array.transpose(axes)


def sample(array: HostArray) -> HostArray:
    """The same scattered elements of any array of this size, with fills and NaN as zeros."""
    spots = np.arange(min(array.size, _SAMPLE)) * 1_000_003 % max(array.size, 1)
    elements = widened(array.flat[spots]).astype(np.float64)
    return np.where(np.abs(elements) < 1e8, elements, 0)


def aligned(expected: HostArray, actual: HostArray) -> tuple[HostArray, HostArray, float]:
    """Both in the one layout in which they correlate best, and that correlation."""
    target = _unit(sample(actual))
    options = [
        (abs(target @ _unit(sample(view))), view.reshape, actual)
        for _, view in transpositions(expected)
    ]
    best, reshape, _ = max(options, key=lambda option: option[0])
    # The one with more axes may be the one that has to be transposed.
    target = _unit(sample(expected))
    others = [(abs(target @ _unit(sample(view))), view) for _, view in transpositions(actual)]
    score, view = max(others, key=lambda option: option[0])
    if score > best + 1e-9:
        return expected.reshape(view.shape), view, score
    return reshape(actual.shape), actual, best


def correlations(
    arrays: Sequence[HostArray | None], others: Sequence[HostArray | None]
) -> Float[np.ndarray, "arrays others"]:
    """Of each with each of its size, whatever the order of the first one's axes."""
    found = np.zeros((len(arrays), len(others)))
    for size in {x.size for x in arrays if x is not None}:
        columns = {
            n: _unit(sample(x)) for n, x in enumerate(others) if x is not None and x.size == size
        }
        targets = np.transpose(list(columns.values()))
        for row, array in enumerate(arrays if columns else ()):
            if array is not None and array.size == size:
                views = [_unit(sample(view)) for _, view in transpositions(array)]
                found[row, list(columns)] = np.abs(views @ targets).max(axis=0)
    return found


def rearrangement(source: HostArray, target: HostArray, tolerance: float) -> str | None:
    """The reshape and transpose that make `target` of `source`, as Python, if there are any."""
    flat, wanted = (np.nan_to_num(widened(x).ravel().clip(-1e8, 1e8)) for x in (source, target))
    if flat.size != source.size or flat.size != wanted.size:
        return None
    reach = tolerance * np.abs(flat[flat > -1e8]).max(initial=0)
    axes = _axes(flat, wanted, reach, np.zeros(1, int), [], itertools.count())
    if axes is None:
        return None
    merged: list[tuple[int, int]] = []
    for length, stride in axes:
        if merged and stride == math.prod(merged[-1]):
            merged[-1] = merged[-1][0] * length, merged[-1][1]
        else:
            merged.append((length, stride))
    if len(merged) > 1:
        for order, view in transpositions(source):  # which reads better, where it is enough
            if view.shape == target.shape and np.abs(sample(view) - sample(target)).max() <= reach:
                return f".transpose{order}"
    stored = sorted(merged, key=lambda axis: -axis[1])
    order = tuple(stored.index(axis) for axis in reversed(merged))
    steps = f".reshape{tuple(n for n, _ in stored)}.transpose{order}" if len(merged) > 1 else ""
    return f"{steps}.reshape({', '.join(map(str, target.shape))})"


def _axes(
    flat: HostArray,
    wanted: HostArray,
    reach: float,
    spots: HostArray,
    axes: list[tuple[int, int]],
    tries: Iterator[int],
) -> list[tuple[int, int]] | None:
    """Extend `axes` (length and stride, fastest first), which explain the start of `wanted`."""
    if np.abs(flat[spots] - wanted[: spots.size]).max() > reach or next(tries) > 300:
        return None
    left = flat.size // spots.size
    if left == 1:
        return axes
    for stride in _divisors(flat.size):
        if stride == flat.size or abs(flat[stride] - wanted[spots.size]) > reach:
            continue
        for length in (n for n in _divisors(left) if len(_divisors(n)) == 2):
            is_free = all(stride * length <= s or stride >= s * n for n, s in axes)
            more = (np.arange(length)[:, None] * stride + spots).ravel()
            if is_free and flat.size % (stride * length) == 0 and more.max() < flat.size:
                found = _axes(flat, wanted, reach, more, [*axes, (length, stride)], tries)
                if found is not None:
                    return found
    return None


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _unit(elements: HostArray) -> HostArray:
    centred = elements.ravel() - elements.mean()
    return centred / (np.linalg.norm(centred) or 1)
