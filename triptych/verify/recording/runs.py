"""One call of a model: plainly, or with every operation recorded."""

import contextlib
import importlib
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.recording import in_numpy
from triptych.verify.recording.outputs import named_outputs
from triptych.verify.recording.places import Locator, outermost
from triptych.verify.recording.rounding import allowed_epsilon, jittered
from triptych.verify.recording.tape import Jitter, Steer, Tape
from triptych.verify.recording.values import Value
from triptych.verify.user_models.arrays import (
    Array,
    framework_of,
    map_arrays,
    named_arrays,
    to_numpy,
)
from triptych.verify.user_models.state import PROCESS_LOCK
from triptych.verify.user_models.subjects import Call, Model, Subject


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    loose: bool = False  # whether a keyword that a model does not know is passed by position

    def arrays(self) -> dict[str, HostArray]:
        named = named_arrays(dict([*enumerate(self.args), *self.kwargs.items()]))
        return {name: np.asarray(array) for name, array in named}

    def map(self, function: Callable[[Array], object]) -> "Inputs":
        args, kwargs = map_arrays(function, (self.args, dict(self.kwargs)))
        return Inputs(args, kwargs, self.loose)


@dataclass(frozen=True)
class Run:
    outputs: dict[str, HostArray]
    values: list[Value]
    ends: dict[str, int]  # the value that each output is


@contextlib.contextmanager
def plainly(subject: Subject) -> Iterator[None]:
    with PROCESS_LOCK, _recorder(subject).plainly():
        yield


@contextlib.contextmanager
def quickly(subject: Subject) -> Iterator[None]:
    """Plainly, for many calls that each have shapes of their own."""
    is_jax = subject.framework == "jax"
    with plainly(subject), _recorder(subject).on_host() if is_jax else contextlib.nullcontext():
        yield


def run_plainly(subject: Subject, inputs: Inputs) -> dict[str, HostArray]:
    with plainly(subject):
        return copied(subject(*inputs.args, **inputs.kwargs))


def run_recorded(
    subject: Subject,
    inputs: Inputs,
    jitter: Jitter | None = None,
    on_count: Callable[[int], None] = lambda _: None,
    steer: Steer | None = None,
    call: Call = operator.call,
) -> Run:
    """Record `call(model, *inputs)`."""
    if jitter:
        inputs = inputs.map(lambda array: _jittered_input(array, jitter))

    def record(is_traced: bool, model: Model, /, *args: object, **kwargs: object) -> Run:
        tape = new_tape(subject, jitter, on_count, steer)
        if subject.framework == "numpy":
            args, kwargs = map_arrays(in_numpy.watched, (args, kwargs))
        for _, array in named_arrays((args, kwargs)):
            if framework_of(array):
                tape.add_input(array)
        whole = partial(call, model, *args, **kwargs)
        if is_traced:
            whole = _recorder(subject).traced(whole)
        with recording(subject, tape):
            result = outermost(whole)
        return finished(tape, result)

    with plainly(subject):
        try:
            return subject.run(partial(record, False), *inputs.args, **inputs.kwargs)
        except Exception:  # which their code may raise in any form, when `jit` is disabled
            if subject.framework != "jax":
                raise
            return subject.run(partial(record, True), *inputs.args, **inputs.kwargs)


def new_tape(
    subject: Subject,
    jitter: Jitter | None = None,
    on_count: Callable[[int], None] = lambda _: None,
    steer: Steer | None = None,
) -> Tape:
    tape = Tape(Locator(subject.contents()), jitter, on_count, steer)
    for path, weight in subject.weights().items():
        if not isinstance(weight.array, np.generic):
            tape.name_weight(path, weight.array)
    return tape


@contextlib.contextmanager
def recording(subject: Subject, tape: Tape) -> Iterator[None]:
    with PROCESS_LOCK:
        held = (subject.contents(),) if subject.framework in ("numpy", "mlx") else ()
        with _recorder(subject).recording(tape, *held):
            yield


def finished(tape: Tape, result: object) -> Run:
    ends = {}
    for name, array in named_outputs(result):
        last = len(tape.values) - 1
        is_array = framework_of(array) and not isinstance(array, np.generic)
        index = tape.index_of(array, tape.locator.here()) if is_array else last
        # An output that was converted outside the framework is the last thing that it computed.
        ends[name] = last if index > last and tape.values[index].operation == "constant" else index
    return Run(copied(result), tape.finish(), {n: index for n, index in ends.items() if index >= 0})


def copied(result: object) -> dict[str, HostArray]:
    return {name: np.array(to_numpy(array)) for name, array in named_outputs(result)}


def _recorder(subject: Subject) -> ModuleType:
    return importlib.import_module(f"{__package__}.in_{subject.framework}")


def _jittered_input(array: HostArray, jitter: Jitter) -> HostArray:
    if "float" not in array.dtype.name or not array.size:
        return array
    return jittered(array, allowed_epsilon(array.dtype.name, jitter.precision), jitter.seed)
