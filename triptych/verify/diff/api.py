"""`diff`, `assert_same` and `capture`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from triptych.system.terminal import Progress, quiet
from triptych.verify.diff.captures import Capture
from triptych.verify.diff.capturing import make_capture, require_memory_to_start
from triptych.verify.diff.comparison import compare
from triptych.verify.diff.inputs import given_inputs, inputs_of_captures
from triptych.verify.diff.outputs import Padding, Request
from triptych.verify.diff.pairing import Choice
from triptych.verify.diff.result import Difference
from triptych.verify.diff.sides import NAMES, side_of, subject_of
from triptych.verify.diff.trials import try_hard_inputs, with_cache_checked
from triptych_specs.errors import InputError


def diff(
    original: object,
    port: object,
    *inputs: object,
    kwargs: Mapping[str, object] | None = None,
    frameworks: Sequence[str | None] | None = None,
    outputs: Choice = None,
    padding: Padding = None,
    step: Callable[..., object] | None = None,
    gradients: bool = False,
    progress: Progress = quiet,
) -> Difference:
    """Run two models on the same NumPy inputs, and find the line where their values part.

    Each is a module, a function, a MODEL, a capture or dumped tensors, and neither is changed.
    Without inputs, a language model is tried on short, long, batched and padded ids.
    `frameworks`, such as ("torch", "jax"), says which arrays each function takes. `outputs` chooses
    what to compare, and `padding` what to leave out: a pad id, or an array that is True there.
    With the port's `step(new_ids, cache)`, its cache is checked too. See docs/porting.md.
    """
    given, request = given_inputs(inputs, kwargs), Request(outputs, padding, gradients, progress)
    frameworks = (frameworks,) * 2 if isinstance(frameworks, str | None) else tuple(frameworks)
    if len(frameworks) != 2:
        raise InputError(f"frameworks must name two, such as ('torch', 'jax'), not {frameworks!r}")
    # Both are found before either runs, so that a mistake in the second costs no time.
    sides, notes = zip(*map(side_of, (original, port), frameworks, NAMES), strict=True)
    given = inputs_of_captures(sides, given)
    if given.args or given.kwargs or any(isinstance(side, Capture) for side in sides):
        result = compare(sides, (given, given), request)
        result = with_cache_checked(result, sides, step, given, progress) if step else result
    else:
        result = try_hard_inputs(sides, step, request)
    return replace(result, notes=(*filter(None, notes), *result.notes))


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
    given, (subject, _) = given_inputs(inputs, kwargs), subject_of(model, framework)
    require_memory_to_start([(subject, given)], gradients)
    return make_capture(subject, given, "the model", gradients, progress)
