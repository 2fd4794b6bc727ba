"""A user's own models, as `diff` takes them: proven to agree, then timed plain and compiled."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
from triptych.verify.agreement import TOLERANCES, relative_error
from triptych.verify.diff.command_inputs import command_inputs, is_code
from triptych.verify.diff.inputs import given_inputs, inputs_for
from triptych.verify.diff.result import Difference
from triptych.verify.diff.sides import stored_at, subject_of
from triptych.verify.recording.outputs import named_outputs
from triptych.verify.recording.runs import Inputs, copied
from triptych.verify.user_models.importing import imported
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError

Task = list[tuple[str | Path, Inputs]]  # each model's name or its pickle, and its inputs

_LABELS = {"torch": "PyTorch", "jax": "JAX", "mlx": "MLX", "numpy": "NumPy"}
_AXES = ("batch", "length")


@dataclass(frozen=True)
class Side:
    name: str  # empty for a model that was given as an object
    framework: str | None  # as the user gave it
    subject: Subject


@dataclass(frozen=True)
class OwnModels:
    """One model, or an original and its port."""

    sides: list[Side]
    inputs: Inputs
    diff: Callable[..., Difference]
    found: Difference | None = None

    def contestants(self) -> list[Contestant]:
        """They go by their frameworks' names, unless both have the same one."""
        frameworks, contestants = [side.subject.framework for side in self.sides], []
        names = frameworks if len({*frameworks}) == len(frameworks) else ["original", "port"]
        for index, (name, framework) in enumerate(zip(names, frameworks, strict=True)):
            kinds: list[Kind] = ["written"] if framework == "numpy" else ["written", "compiled"]
            imports = ("mlx.core" if framework == "mlx" else framework,)
            for kind in kinds:
                label = f"{_LABELS.get(name, name)}, {ADJECTIVES[kind]}"
                build = partial(_build, index, self.sides[index].framework or framework, kind)
                contestants.append(Contestant(f"{name}-{kind}", label, kind, build, imports))
        return contestants

    def at(self, point: Point, _: list[Contestant]) -> Self:
        """Every input that is as long on an axis as the first one is cut, or repeats itself."""
        inputs, sizes = self.inputs, self._sizes()
        for name, size in point.items():
            if name not in sizes:
                raise InputError(f"these inputs have no {name} to sweep, but {list(sizes)}")
            inputs = inputs.map(partial(_resized, _AXES.index(name), sizes[name], size))
        # A lone model is compared with itself, which finds dropout that was left on.
        pair = self.sides[0].subject, self.sides[-1].subject
        found = self.diff(*(x.model for x in pair), inputs, frameworks=[x.framework for x in pair])
        return replace(self, inputs=inputs, found=found)

    def workload(self, scratch: Path) -> Workload:
        assert self.found is not None
        names = " and ".join(x.name or type(x.subject.model).__name__ for x in self.sides)
        sizes = " × ".join(f"{name} {size}" for name, size in self._sizes().items())
        race = Race(
            name="forward",
            title=f"{names}, forward, {sizes}".removesuffix(", "),
            error_measure="against another call of the same model as written",
            # Unlike a reference in float64, both calls round.
            tolerance=2 * max(self.found.tolerance, TOLERANCES["float32"].output),
            agreement=[self.found.verdict] * (len(self.sides) > 1),
            amount=self._sizes().get("batch") or None,
            unit="rows",
        )
        if not self.found.ok:
            race.agreement, why = str(self.found).splitlines(), "nothing is timed until they agree"
            race.entries = [
                Entry(name="port", label="port", kind="written", status="wrong", detail=why)
            ]
        sources = [x.name or _pickled(x.subject, scratch) for x in self.sides]
        inputs = [inputs_for(x.subject, self.inputs) for x in self.sides]
        return Workload(race, list(zip(sources, inputs, strict=True)), float)

    def _sizes(self) -> dict[str, int]:
        shape = next((x.shape for x in self.inputs.arrays().values() if x.ndim), ())
        return dict(zip(_AXES, shape, strict=False))


def name_of(given: object) -> str:
    return os.fspath(given) if isinstance(given, str | os.PathLike) else ""


def read_inputs(
    models: list[object], inputs: object, text: str | None, tokenizer: str | None
) -> Inputs:
    if inputs is None and text is None:
        raise InputError("there is nothing to time them on: give --inputs FILE.npz or --text")
    if text is not None or name_of(inputs):
        file = None if inputs is None else Path(name_of(inputs))
        return command_inputs([*filter(None, map(name_of, models))], text, file, tokenizer)
    if isinstance(inputs, Mapping):
        return given_inputs((), inputs)
    return given_inputs(inputs if isinstance(inputs, tuple) else (inputs,), None)


@contextmanager
def opened(models: list[object], frameworks: Sequence[str | None] | None) -> Iterator[list[Side]]:
    names = [*map(name_of, models)]
    if stored := [name for name in names if name and not is_code(name) and stored_at(name)]:
        raise InputError(f"{stored[0]} holds values, and only a model can be timed")
    frameworks = [frameworks] * len(models) if isinstance(frameworks, str | None) else frameworks
    if len(frameworks) != len(models):
        raise InputError(f"frameworks must name one for each model, not {frameworks!r}")
    with imported(*filter(is_code, names)) as found:
        yield [
            Side(name, framework, subject_of(found.pop(0) if is_code(name) else x, framework)[0])
            for name, x, framework in zip(names, models, frameworks, strict=True)
        ]


def _resized(axis: int, old: int, new: int, array: HostArray) -> HostArray:
    has_axis = array.shape[axis : axis + 1] == (old,)
    return array.take(range(new), axis, mode="wrap") if has_axis else array


def _pickled(subject: Subject, scratch: Path) -> Path:
    path, model = scratch / f"model-{id(subject)}", subject.model
    if subject.kind == "linen":  # which cannot be pickled while it is bound
        model = partial(model.unbind()[0].apply, model.variables)
    try:
        path.write_bytes(cloudpickle.dumps(model))
    except Exception as error:  # what it holds can refuse in any way
        advice = "name it as FILE.py:NAME"
        raise InputError(f"a model cannot be sent to its process ({error}): {advice}") from None
    return path


def _build(index: int, framework: str, kind: Kind, task: Task, seat: Seat) -> Runner:
    model, inputs = task[index]
    if isinstance(model, Path):
        with model.open("rb") as file:
            model = pickle.load(file)
    subject = seat.for_life.enter_context(opened([model], framework))[0].subject
    if subject.framework == "torch":
        seat.backend("torch")
    seat.for_life.enter_context(subject.running())
    for weight in subject.weights().values():  # MLX would compile the making of them too
        seat.finished(weight.array)
    given = inputs.map(subject.array)

    def arrays(*args: object, **kwargs: object) -> dict[str, object]:
        """On a copy, because Flax lets no trace change a module from outside."""
        return dict(named_outputs(subject.copy().model(*args, **kwargs)))

    function = subject.model
    if kind == "compiled" and subject.framework == "torch":
        function = torch_compiled(function, seat)
    elif kind == "compiled":
        function = (jitted if subject.framework == "jax" else sys.modules["mlx.core"].compile)(
            arrays
        )

    def call() -> dict[str, object]:
        outputs = named_outputs(function(*given.args, **given.kwargs))
        return {name: seat.finished(array) for name, array in outputs}

    def error(output: object) -> float:
        """Measured here, since weights that have no seed differ between processes."""
        actual, plain = copied(output), copied(subject.model(*given.args, **given.kwargs))
        # Masks leave infinities, and `diff` has judged those.
        pairs = [(np.nan_to_num(actual[name]), np.nan_to_num(x)) for name, x in plain.items()]
        return max(relative_error(*pair) for pair in pairs)

    return Runner(call, error)
