"""Making a capture: two plain calls, a recorded one, and one that rounds differently."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.system.terminal import Progress
from triptych.verify.diff.captures import Capture, HeldWeight, Output
from triptych.verify.diff.outputs import rms
from triptych.verify.diff.room import require_room_for_outputs
from triptych.verify.diff.sides import inputs_for, own_config
from triptych.verify.recording.rounding import HALVES, epsilon, working_precision
from triptych.verify.recording.runs import Inputs, Run, run_plainly, run_recorded
from triptych.verify.recording.tape import Jitter, TapeFull
from triptych.verify.recording.values import Value, ancestors, widened
from triptych.verify.user_models.arrays import to_numpy
from triptych.verify.user_models.crashes import Crash, their_code
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError


def measure(
    subject: Subject, given: Inputs, name: str, gradients: bool, progress: Progress
) -> Capture:
    inputs = inputs_for(subject, given)
    progress(f"Running {name}")
    with subject.unchanged():
        first = _first_call(subject, inputs, name)
        if not first:
            raise InputError(f"{name} returned no array")
        require_room_for_outputs(sum(widened(array).nbytes for array in first.values()))
        with their_code(name):
            second = run_plainly(subject, inputs)
    dtypes = [array.dtype.name for array in first.values()]
    outputs = {
        key: Output(array, unsteadiness=_spread(array, second.get(key))[1])
        for key, array in first.items()
    }
    try:
        run = _recorded(subject, inputs, None, f"Recording {name}", progress)
    except (Crash, TapeFull) as error:
        precision = working_precision([], dtypes, {})
        weights = _weights(subject, None)
        return Capture(
            subject.framework, precision, given.arrays(), outputs, [], weights, None, str(error)
        )
    weights = _weights(subject, run)
    stored = {path: weight.array.dtype.name for path, weight in weights.items()}
    precision = working_precision(run.values, dtypes, stored)
    outputs = {key: replace(output, end=run.ends.get(key)) for key, output in outputs.items()}
    # One call is a poor sample if there are few outputs, or if rounding can flip a choice.
    is_few = min(array.size for array in first.values()) < 32
    for seed in range(1, 2 + 2 * (is_few or precision in HALVES)):
        stage = f"Measuring the rounding noise of {name}"
        try:
            other = _recorded(subject, inputs, Jitter(precision, seed), stage, progress)
        except (Crash, TapeFull):  # their code may insist on an exact result
            break
        _note_noise(run.values, other.values)
        outputs = {key: _with_noise(out, run, other, key) for key, out in outputs.items()}
    _reconnect(run.values)
    capture = Capture(subject.framework, precision, given.arrays(), outputs, run.values, weights)
    if gradients:
        from triptych.verify.diff.backward import measure_backward

        progress(f"Taking the gradients of {name}")
        capture = replace(capture, backward=measure_backward(subject, inputs, capture, name))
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


def _spread(array: HostArray, other: HostArray | None) -> tuple[float, float]:
    """The typical and the largest difference, where both are finite."""
    if other is None or other.shape != array.shape:
        return 0.0, 0.0
    with np.errstate(all="ignore"):
        gaps = np.abs(widened(array) - widened(other))
    gaps = np.where(np.isfinite(gaps) & (widened(array) > -1e8), gaps, 0)
    return rms(gaps), float(gaps.max(initial=0))


def _with_noise(output: Output, run: Run, other: Run, key: str) -> Output:
    if key not in run.outputs:
        return output
    typical, largest = _spread(run.outputs[key], other.outputs.get(key))
    return replace(
        output,
        typical_noise=max(output.typical_noise, typical),
        largest_noise=max(output.largest_noise, largest),
    )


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
