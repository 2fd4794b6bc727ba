"""Making a capture: two plain calls, a recorded one, and one that rounds differently."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.system.terminal import Progress
from triptych.verify.diff.backward import capture_backward
from triptych.verify.diff.captures import Capture, HeldWeight, Output
from triptych.verify.diff.judging import token_errors
from triptych.verify.diff.memory import require_memory_for_outputs
from triptych.verify.diff.sides import inputs_for, own_config
from triptych.verify.recording.rounding import HALVES, epsilon, working_precision
from triptych.verify.recording.runs import Inputs, Run, run_plainly, run_recorded
from triptych.verify.recording.tape import Jitter, TapeFull
from triptych.verify.recording.values import Value, ancestors, widened
from triptych.verify.user_models.arrays import to_numpy
from triptych.verify.user_models.crashes import Crash, their_code
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError


def make_capture(
    subject: Subject, given: Inputs, name: str, gradients: bool, progress: Progress
) -> Capture:
    inputs = inputs_for(subject, given)
    progress(f"Running {name}")
    with subject.unchanged():
        first = _first_call(subject, inputs, name)
        if not first:
            raise InputError(f"{name} returned no array")
        require_memory_for_outputs(sum(widened(array).nbytes for array in first.values()))
        with their_code(name):
            second = run_plainly(subject, inputs)
    dtypes = [array.dtype.name for array in first.values()]
    outputs = {
        key: Output(array, unsteadiness=_unsteadiness(array, second.get(key)))
        for key, array in first.items()
    }
    try:
        run = _recorded(subject, inputs, None, f"Recording {name}", progress)
    except (Crash, TapeFull) as error:
        precision = working_precision([], dtypes, {})
        weights = _weights(subject, None)
        return Capture(
            subject.framework, precision, given.arrays(), outputs, [], weights, str(error)
        )
    weights = _weights(subject, run)
    stored = {path: weight.array.dtype.name for path, weight in weights.items()}
    precision = working_precision(run.values, dtypes, stored)
    outputs = {key: replace(output, end=run.ends.get(key)) for key, output in outputs.items()}
    # One call is a poor sample if there are few outputs, or if rounding can flip a choice.
    is_few = any(array.size < 32 for array in first.values())
    for seed in range(1, 4 if is_few or precision in HALVES or _makes_choices(run.values) else 2):
        stage = f"Measuring the rounding noise of {name}"
        try:
            other = _recorded(subject, inputs, Jitter(precision, seed), stage, progress)
        except (Crash, TapeFull):  # their code may insist on an exact result
            break
        _note_noise(run.values, other.values)
        for key, output in outputs.items():
            if key in other.outputs and other.outputs[key].shape == output.array.shape:
                outputs[key] = replace(output, rerounded=(*output.rerounded, other.outputs[key]))
    _reconnect(run.values)
    capture = Capture(subject.framework, precision, given.arrays(), outputs, run.values, weights)
    if gradients:
        progress(f"Taking the gradients of {name}")
        capture = capture_backward(subject, inputs, capture, name)
    return capture


def _first_call(subject: Subject, inputs: Inputs, name: str) -> dict[str, HostArray]:
    """What one of our own models refuses is bad input, and needs no traceback."""
    try:
        with their_code(name):
            return run_plainly(subject, inputs)
    except Crash as crash:
        if own_config(subject) and isinstance(crash.__cause__, InputError):
            raise InputError(f"{name} cannot take these inputs: {crash.__cause__}") from None
        raise


def _recorded(
    subject: Subject, inputs: Inputs, jitter: Jitter | None, stage: str, progress: Progress
) -> Run:
    progress(stage)
    with subject.unchanged(), their_code("recording it"):
        return run_recorded(subject, inputs, jitter, _counting(stage, progress))


def _counting(stage: str, progress: Progress) -> Callable[[int], None]:
    last = time.monotonic()

    def on_count(count: int) -> None:
        nonlocal last
        if time.monotonic() - last > 3:
            last = time.monotonic()
            progress(f"{stage}: {count:,} operations")

    return on_count


def _weights(subject: Subject, run: Run | None) -> dict[str, HeldWeight]:
    values = run.values if run else []
    live = ancestors(values, list(run.ends.values())) if run else set()
    uses: dict[str | None, int] = {}
    for index in sorted(live, key=lambda index: (not values[index].varies, index)):
        for parent in values[index].parents:
            uses.setdefault(values[parent].weight, index)
    return {
        path: HeldWeight(to_numpy(weight.array), uses.get(path), weight.trainable)
        for path, weight in subject.weights().items()
    }


def _makes_choices(values: list[Value]) -> bool:
    """Whether it turns floats into indices, as a router or greedy decoding does."""
    indices = (value for value in values if value.varies and "int" in value.dtype)
    return any(epsilon(values[parent].dtype) for value in indices for parent in value.parents)


def _unsteadiness(array: HostArray, again: HostArray | None) -> float:
    if again is None or again.shape != array.shape:
        return math.inf
    if array.tobytes() == again.tobytes():
        return 0.0
    with np.errstate(all="ignore"):
        return float(token_errors(again, array).max(initial=0))


def _note_noise(values: list[Value], others: list[Value]) -> None:
    """Where rounding sent the two calls down different paths, a value has its parents' noise."""
    for index, value in enumerate(values):
        other = others[index] if index < len(others) else None
        mine, theirs = value.sketch, other and other.operation == value.operation and other.sketch
        if mine and theirs and mine.counts == theirs.counts and mine.ranks.size:
            noise = float(mine.distance(theirs.ranks))
        else:
            noise = max((values[parent].noise for parent in value.parents), default=0.0)
        value.noise = max(value.noise, noise)


def _reconnect(values: list[Value]) -> None:
    """Join up what was computed out of sight, such as by NumPy inside a JAX function.

    It arrives as a constant, but rounding moves it, or it has one row for each id.
    """
    latest, unread = None, {i: v.shape for i, v in enumerate(values) if v.operation == "input"}
    for index, value in enumerate(values):
        if value.operation == "constant" and value.is_telling:
            ids = [
                i
                for i, shape in unread.items()
                if shape == value.shape[:-1] and not epsilon(values[i].dtype)
            ]
            if value.noise and latest is not None:
                value.parents = (latest,)
            elif ids:
                value.parents = (ids[0],)
        value.varies |= any(values[parent].varies for parent in value.parents)
        if value.varies:
            latest = index
        if epsilon(value.dtype):
            for parent in value.parents:
                unread.pop(parent, None)
