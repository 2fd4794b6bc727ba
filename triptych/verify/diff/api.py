"""`diff`, `assert_same` and `capture`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.system.terminal import Progress, quiet
from triptych.verify.diff.captures import Capture, read_capture
from triptych.verify.diff.capturing import make_capture
from triptych.verify.diff.comparison import compare_captures
from triptych.verify.diff.memory import require_memory_to_start
from triptych.verify.diff.pairing import Choice
from triptych.verify.diff.result import Difference
from triptych.verify.diff.sides import given_inputs, names_a_capture, subject_of
from triptych.verify.recording.runs import Inputs
from triptych.verify.user_models.arrays import is_float
from triptych_specs.errors import InputError

_NAMES = ("the original", "the port")


def diff(
    original: object,
    port: object,
    *inputs: object,
    kwargs: Mapping[str, object] | None = None,
    frameworks: Sequence[str | None] | None = None,
    outputs: Choice = None,
    gradients: bool = False,
    progress: Progress = quiet,
) -> Difference:
    """Run two models on the same NumPy inputs, and find the line where their values part.

    Each is a PyTorch, NNX, bound Linen or Equinox module, a MODEL, a function, or a capture or its
    file. `frameworks`, such as ("torch", "jax"), says which arrays each function takes. With a
    capture, the inputs may be left out. `outputs` chooses what to compare, such as "logits",
    and by default that is everything. Neither model is changed.
    """
    given = given_inputs(inputs, kwargs)
    return diff_on(original, port, given, frameworks, outputs, gradients, progress)


def diff_on(
    original: object,
    port: object,
    given: Inputs,
    frameworks: Sequence[str | None] | None,
    outputs: Choice,
    gradients: bool,
    progress: Progress,
) -> Difference:
    frameworks = (frameworks,) * 2 if isinstance(frameworks, str | None) else tuple(frameworks)
    if len(frameworks) != 2:
        raise InputError(f"frameworks must name two, such as ('torch', 'jax'), not {frameworks!r}")
    sides = [_stored(side) or side for side in (original, port)]
    for side, name in zip(sides, _NAMES, strict=True):
        if isinstance(side, Capture):
            given = _inputs_of(side, name, given)
    # Both are found before either runs, so that a mistake in the second costs no time.
    subjects = [
        side if isinstance(side, Capture) else subject_of(side, framework)
        for side, framework in zip(sides, frameworks, strict=True)
    ]
    for side, name in zip(subjects, _NAMES, strict=True):
        if gradients and side.framework == "numpy":
            raise InputError(f"{name} runs in NumPy, which has no gradients")
    require_memory_to_start([s for s in subjects if not isinstance(s, Capture)], given, gradients)
    mine, theirs = (
        side if isinstance(side, Capture) else make_capture(side, given, name, gradients, progress)
        for side, name in zip(subjects, _NAMES, strict=True)
    )
    progress("Pairing their values")
    with np.errstate(all="ignore"):
        return compare_captures(mine, theirs, outputs, gradients)


def assert_same(original: object, port: object, *inputs: object, **options: Any) -> None:
    """Raise an `AssertionError` that holds the answer, unless `diff` finds agreement."""
    __tracebackhide__ = True
    result = diff(original, port, *inputs, **options)
    if not result.ok:
        raise AssertionError(str(result))


def capture(
    model: object,
    *inputs: object,
    kwargs: Mapping[str, object] | None = None,
    framework: str | None = None,
    gradients: bool = False,
    progress: Progress = quiet,
) -> Capture:
    """Record one side of a `diff`. `.save(path)` writes it, to be compared somewhere else."""
    given = given_inputs(inputs, kwargs)
    subject = subject_of(model, framework)
    require_memory_to_start([subject], given, gradients)
    return make_capture(subject, given, "the model", gradients, progress)


def _stored(side: object) -> Capture | None:
    return read_capture(Path(str(side)).expanduser()) if names_a_capture(side) else None


def _inputs_of(capture: Capture, name: str, given: Inputs) -> Inputs:
    """The inputs on which a capture was made, which any that are given must equal."""
    if not given.args and not given.kwargs:
        if any("." in key for key in capture.inputs):
            raise InputError(f"{name} was captured on nested inputs, so pass them again")
        named = {k: x if x.ndim else x.item() for k, x in capture.inputs.items()}
        args = tuple(x for key, x in named.items() if key.isdigit())
        return Inputs(args, {key: x for key, x in named.items() if not key.isdigit()}, loose=True)
    mine, theirs = capture.inputs, given.arrays()
    # One side may have taken by keyword what the other takes by position.
    others = [theirs[key] for key in mine] if set(mine) == set(theirs) else list(theirs.values())
    if len(mine) != len(others) or not all(map(_are_equal, mine.values(), others)):
        raise InputError(f"{name} was captured on other inputs: leave them out to use its own")
    return given


def _are_equal(one: HostArray, other: HostArray) -> bool:
    dtype = np.float32 if is_float(one) else np.float64
    return np.array_equal(one.astype(dtype), other.astype(dtype), equal_nan=True)
