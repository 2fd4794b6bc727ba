"""Making a capture: two plain calls, a recorded one, and one that rounds differently."""

import math
from dataclasses import replace

import numpy as np

from triptych.models.costs.needs import largest_step
from triptych.models.running.backends import HostArray
from triptych.system.memory import require_memory
from triptych.system.terminal import Progress
from triptych.verify.diff.backward import capture_backward
from triptych.verify.diff.captures import Capture, HeldWeight, Output
from triptych.verify.diff.inputs import inputs_for, own_config
from triptych.verify.diff.judging import token_errors
from triptych.verify.recording.rounding import HALVES, epsilon, working_precision
from triptych.verify.recording.runs import Inputs, Run, run_plainly, run_recorded
from triptych.verify.recording.tape import COPIES, KEPT_BYTES, Jitter, Steer, TapeFull
from triptych.verify.recording.values import Value, ancestors, widened
from triptych.verify.user_models.arrays import is_float, to_numpy
from triptych.verify.user_models.crashes import Crash, their_code
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError

_ADVICE = "use a smaller batch or shorter inputs"
# An output is held for each call, and comparing two takes several temporary copies.
_OUTPUT_COPIES = 20


def require_memory_to_start(calls: list[tuple[Subject, Inputs]], gradients: bool) -> None:
    """Before anything runs. Only a MODEL's shapes are known without a call."""
    needed = KEPT_BYTES * len(calls)
    for subject, given in calls:
        if gradients:
            needed += 3 * sum(to_numpy(w.array).nbytes for w in subject.weights().values())
        if config := own_config(subject):
            arrays = inputs_for(subject, given).arrays()
            src, tgt = (arrays[x].shape if x in arrays else () for x in ("src", "tgt"))
            rows, src_len, tgt_len = (src or tgt or (1,))[0], (1, *src)[-1], (1, *tgt)[-1]
            if max(src_len, tgt_len) <= config.max_len:  # or the model has a better message
                needed += 4 * COPIES * largest_step(config, rows, src_len, tgt_len)
    require_memory(needed, _ADVICE)


def plain_capture(subject: Subject, given: Inputs, name: str) -> Capture:
    """The outputs alone. What one of our own models refuses is bad input, and no crash."""
    inputs = inputs_for(subject, given)
    with subject.unchanged():
        try:
            with their_code(name):
                first = run_plainly(subject, inputs)
        except Crash as crash:
            if own_config(subject) and isinstance(crash.__cause__, InputError):
                raise InputError(f"{name} cannot take these inputs: {crash.__cause__}") from None
            raise
        if not first:
            raise InputError(f"{name} returned no array")
        size = sum(widened(array).nbytes for array in first.values())
        require_memory(KEPT_BYTES + _OUTPUT_COPIES * size, _ADVICE)
        with their_code(name):
            second = run_plainly(subject, inputs)
    outputs = {
        key: Output(x, unsteadiness=_unsteadiness(x, second.get(key))) for key, x in first.items()
    }
    precision = working_precision([], [array.dtype.name for array in first.values()], {})
    return Capture(subject.framework, precision, given.arrays(), outputs)


def make_capture(
    subject: Subject,
    given: Inputs,
    name: str,
    gradients: bool,
    progress: Progress,
    padding: HostArray | None = None,
) -> Capture:
    progress(f"Running {name}")
    capture, inputs = plain_capture(subject, given, name), inputs_for(subject, given)
    picks: list[HostArray] = []

    def note(_: Value, indices: HostArray) -> HostArray:
        picks.append(indices.copy())
        return indices

    def recorded(stage: str, jitter: Jitter | None, steer: Steer | None) -> Run:
        def on_count(count: int) -> None:
            if count % 5000 == 0:
                progress(f"{stage}: {count:,} operations")

        progress(stage)
        with subject.unchanged(), their_code("recording it"):
            return run_recorded(subject, inputs, jitter, on_count, steer)

    try:
        run = recorded(f"Recording {name}", None, note)
    except (Crash, TapeFull) as error:
        return replace(capture, weights=_weights(subject, None), unrecorded=str(error))
    weights, arrays = _weights(subject, run), [x.array for x in capture.outputs.values()]
    stored = {path: weight.array.dtype.name for path, weight in weights.items()}
    precision = working_precision(run.values, [array.dtype.name for array in arrays], stored)
    outputs = {key: replace(x, end=run.ends.get(key)) for key, x in capture.outputs.items()}
    # One call is a poor sample if there are few outputs, or if rounding can flip a choice.
    is_few = any(array.size < 32 for array in arrays)
    for seed in range(1, 4 if is_few or precision in HALVES or makes_choices(run.values) else 2):
        # In half precision a flip could not be told from noise, and would widen the tolerance.
        steer = _repeating(picks) if precision in HALVES and all(map(is_float, arrays)) else None
        try:
            other = recorded(f"Measuring the noise of {name}", Jitter(precision, seed), steer)
        except (Crash, TapeFull):  # their code may insist on an exact result
            break
        _note_noise(run.values, other.values)
        for key, output in outputs.items():
            if key in other.outputs and other.outputs[key].shape == output.array.shape:
                outputs[key] = replace(output, rerounded=(*output.rerounded, other.outputs[key]))
    _reconnect(run.values)
    capture = replace(
        capture, precision=precision, outputs=outputs, values=run.values, weights=weights
    )
    if gradients:
        progress(f"Taking the gradients of {name}")
        capture = capture_backward(subject, inputs, capture, name, padding)
    return capture


def _repeating(picks: list[HostArray]) -> Steer:
    earlier = iter(picks)
    return lambda _, now: then if (then := next(earlier, now)).shape == now.shape else now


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


def makes_choices(values: list[Value]) -> bool:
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
