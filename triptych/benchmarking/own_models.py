"""A user's own models, as `diff` takes them: proven to agree, then timed plain and compiled."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import cloudpickle
import numpy as np

from triptych.benchmarking.compiling import jitted, torch_compiled
from triptych.benchmarking.contest import Contestant, Runner, Seat, Workload
from triptych.benchmarking.models import ADJECTIVES
from triptych.benchmarking.records import Entry, Kind, Race
from triptych.benchmarking.sweeps import Point
from triptych.models.running.backends import HostArray
from triptych.system.terminal import Progress
from triptych.verify.agreement import TOLERANCES, relative_error
from triptych.verify.diff.api import diff_on
from triptych.verify.diff.command_inputs import command_inputs, is_code
from triptych.verify.diff.pairing import Choice
from triptych.verify.diff.sides import given_inputs, inputs_for, names_a_capture, subject_of
from triptych.verify.recording.outputs import named_outputs
from triptych.verify.recording.runs import Inputs, copied
from triptych.verify.user_models.importing import imported
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError

Task = list[tuple[str | Path, Inputs]]  # each model's name or its pickle, and its inputs

_LABELS = {"torch": "PyTorch", "jax": "JAX", "mlx": "MLX", "numpy": "NumPy"}
_ROLES = ("original", "port")


@dataclass(frozen=True)
class OwnModels:
    """One model, or an original and its port."""

    names: list[str | None]  # None for one that was given as an object
    subjects: list[Subject]
    inputs: Inputs
    outputs: Choice
    progress: Progress = field(repr=False)

    def contestants(self) -> list[Contestant]:
        """They go by their frameworks' names, unless both have the same one."""
        frameworks = [subject.framework for subject in self.subjects]
        sides = frameworks if len({*frameworks}) == len(frameworks) else _ROLES
        kinds: tuple[Kind, ...] = ("written", "compiled")
        return [
            Contestant(
                f"{side}-{kind}",
                f"{_LABELS.get(side, side)}, {ADJECTIVES[kind]}",
                kind,
                partial(_build, index, framework, kind),
                ("mlx.core" if framework == "mlx" else framework,),
            )
            for index, (side, framework) in enumerate(zip(sides, frameworks, strict=False))
            for kind in kinds[: 1 if framework == "numpy" else None]
        ]

    def at(self, point: Point) -> Self:
        """Every input that is as long on that axis as the first one is cut, or repeats itself."""
        inputs = self.inputs
        for name, size in point.items():
            if name not in ("batch", "length"):
                raise InputError(f"your own models' inputs have a batch and a length, not {name!r}")
            if (axis := int(name == "length")) >= len(shape := self._shape()):
                raise InputError(f"the first input has shape {shape}, which has no {name} to sweep")
            inputs = inputs.map(partial(_resized, axis, shape[axis], size))
        return replace(self, inputs=inputs)

    def workload(self, scratch: Path) -> Workload:
        """A lone model is compared with itself, which finds dropout that was left on."""
        original, port = self.subjects[0], self.subjects[-1]
        frameworks = original.framework, port.framework
        found = diff_on(
            original.model, port.model, self.inputs, frameworks, self.outputs, False, self.progress
        )
        pairs = list(zip(self.names, self.subjects, strict=True))
        names = " and ".join(name or type(subject.model).__name__ for name, subject in pairs)
        sizes = [f"{name} {n}" for name, n in zip(("batch", "length"), self._shape(), strict=False)]
        race = Race(
            name="forward",
            title=f"{names}, forward, {' × '.join(sizes)}".removesuffix(", "),
            error_measure="against another call of the same model as written",
            # Unlike a reference in float64, both calls round.
            tolerance=2 * max(found.tolerance, TOLERANCES["float32"].output),
            agreement=str(found).splitlines() if len(pairs) > 1 or not found.ok else [],
            amount=(*self._shape(), 1)[0] or 1,
            unit="rows",
        )
        if not found.ok:
            why = "nothing is timed until they agree"
            race.entries = [
                Entry(name="port", label="The port", kind="written", status="wrong", detail=why)
            ]
        task = [(name or _pickled(x, scratch), inputs_for(x, self.inputs)) for name, x in pairs]
        return Workload(race, task, float)

    def _shape(self) -> tuple[int, ...]:
        return next((x.shape for x in self.inputs.arrays().values() if x.ndim), ())


@contextmanager
def own_models(
    models: Sequence[object],
    inputs: object,
    text: str | None,
    tokenizer: str | None,
    frameworks: Sequence[str | None] | None,
    outputs: Choice,
    progress: Progress,
) -> Iterator[OwnModels]:
    names = [os.fspath(x) if isinstance(x, str | os.PathLike) else None for x in models]
    named = [name for name in names if name]
    if captures := [name for name in named if not is_code(name) and names_a_capture(name)]:
        raise InputError(f"{captures[0]} is no model: a capture cannot be run, and so not timed")
    frameworks = [frameworks] * len(models) if isinstance(frameworks, str | None) else frameworks
    if len(frameworks) != len(models):
        raise InputError(f"frameworks must name one for each model, not {frameworks!r}")
    if isinstance(inputs, str | os.PathLike | None):
        given = command_inputs(named, text, None if inputs is None else Path(inputs), tokenizer)
    elif isinstance(inputs, Mapping):
        given = given_inputs((), inputs)
    else:
        given = given_inputs(inputs if isinstance(inputs, tuple) else (inputs,), None)
    with imported(*filter(is_code, named)) as found:
        models = [
            found.pop(0) if is_code(name or "") else x
            for name, x in zip(names, models, strict=True)
        ]
        yield OwnModels(names, [*map(subject_of, models, frameworks)], given, outputs, progress)


def _resized(axis: int, old: int, new: int, array: HostArray) -> HostArray:
    return (
        array.take(range(new), axis, mode="wrap")
        if array.shape[axis : axis + 1] == (old,)
        else array
    )


def _pickled(subject: Subject, scratch: Path) -> Path:
    path, model = scratch / f"model-{id(subject)}", subject.model
    if subject.kind == "linen":  # which cannot be pickled while it is bound
        model = partial(model.unbind()[0].apply, model.variables)
    try:
        path.write_bytes(cloudpickle.dumps(model))
    except Exception as error:  # what it holds can refuse in any way
        raise InputError(
            f"a model runs in a process of its own, and this one cannot be pickled ({error}): "
            "name it as FILE.py:NAME"
        ) from None
    return path


def _build(index: int, framework: str, kind: Kind, task: Task, seat: Seat) -> Runner:
    model, inputs = task[index]
    if isinstance(model, Path):
        with model.open("rb") as file:
            model = pickle.load(file)
    elif is_code(model):
        (model,) = seat.for_life.enter_context(imported(model))
    subject = subject_of(model, framework)
    if framework == "torch":
        seat.backend("torch")
    seat.for_life.enter_context(subject.running())
    given = inputs.map(subject.array)
    plain = partial(subject.model, *given.args, **given.kwargs)

    def arrays(*args: object, **kwargs: object) -> dict[str, object]:
        """On a copy, because Flax lets no trace change a module from outside."""
        return dict(named_outputs(subject.copy().model(*args, **kwargs)))

    call: Callable[[], object] = plain
    if (framework, kind) == ("jax", "compiled"):
        call = jitted(arrays, given.args, given.kwargs)
    elif kind == "compiled":
        is_mlx = framework == "mlx"
        compiled = (
            sys.modules["mlx.core"].compile(arrays)
            if is_mlx
            else torch_compiled(subject.model, seat)
        )
        call = partial(compiled, *given.args, **given.kwargs)

    def error(output: object) -> float:
        """Measured here, since weights that have no seed differ between processes."""
        actual, reference = copied(output), copied(plain())
        if actual.keys() != reference.keys():
            return np.inf
        return max(relative_error(actual[name], x) for name, x in reference.items())

    return Runner(lambda: {name: seat.finished(x) for name, x in named_outputs(call())}, error)
