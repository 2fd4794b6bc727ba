"""A capture as one safetensors file: its arrays as tensors, and the rest as JSON in one more."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from triptych.models.running.backends import HostArray
from triptych.system.atomic import replacing_file
from triptych.system.memory import require_memory
from triptych.verify.diff.captures import Backward, Capture, HeldWeight, Output
from triptych.verify.recording.values import Kind, Place, Sketch, Value
from triptych_specs.errors import InputError

FORMAT, VERSION = "triptych-capture", 1


@dataclass(frozen=True)
class _Output:
    array: str
    end: int | None
    typical_noise: float
    largest_noise: float
    unsteadiness: float


@dataclass(frozen=True)
class _Weight:
    array: str
    first_use: int | None
    trainable: bool


@dataclass(frozen=True)
class _Sketch:
    ranks: str
    size: int
    hidden: int
    broken: int
    scale: float


@dataclass(frozen=True)
class _Value:
    operation: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    parents: tuple[int, ...]
    place: int
    varies: bool
    weight: str | None
    sketch: int | None
    noise: float
    data: str | None


@dataclass(frozen=True)
class _Index:
    """The JSON. An array is a tensor's name, and places and sketches are shared by number."""

    framework: str
    precision: str
    unrecorded: str
    inputs: dict[str, str]
    outputs: dict[str, _Output]
    weights: dict[str, _Weight]
    values: list[_Value]
    gradients: dict[str, _Output] | None
    backward_values: list[_Value]
    places: list[Place]
    sketches: list[_Sketch]


def write_capture(capture: Capture, path: Path) -> None:
    if path.exists() and not _is_capture(path):
        raise InputError(f"{path} exists and is not a capture, so it was not replaced")
    tensors: dict[str, HostArray] = {}
    places: dict[Place, int] = {}
    sketches: dict[int, tuple[int, _Sketch]] = {}

    def stored(array: HostArray) -> str:
        # A view would be written in the order of its memory.
        tensors[name := str(len(tensors))] = np.asarray(array, order="C")
        return name

    def value(value: Value) -> _Value:
        sketch, data = value.sketch, value.data
        if sketch and id(sketch) not in sketches:
            sketches[id(sketch)] = len(sketches), _as(_Sketch, sketch, ranks=stored(sketch.ranks))
        return _as(
            _Value,
            value,
            place=places.setdefault(value.place, len(places)),
            sketch=sketches[id(sketch)][0] if sketch else None,
            data=None if data is None or data.dtype.kind == "c" else stored(data),
        )

    def entries(kind: Any, items: dict[str, Any]) -> dict[str, Any]:
        return {key: _as(kind, x, array=stored(x.array)) for key, x in items.items()}

    backward = capture.backward
    index = _Index(
        capture.framework,
        capture.precision,
        capture.unrecorded,
        {name: stored(array) for name, array in capture.inputs.items()},
        entries(_Output, capture.outputs),
        entries(_Weight, capture.weights),
        list(map(value, capture.values)),
        entries(_Output, backward.gradients) if backward else None,
        list(map(value, backward.values)) if backward else [],
        list(places),
        [sketch for _, sketch in sketches.values()],
    )
    tensors["index"] = np.frombuffer(json.dumps(asdict(index)).encode(), np.uint8)
    with replacing_file(path) as partial:
        try:
            save_file(tensors, partial, {"format": FORMAT, "version": str(VERSION)})
        except SafetensorError as error:
            raise InputError(f"cannot write {path}: {error}") from None


def read_capture(path: Path) -> Capture:
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    require_memory(path.stat().st_size)
    try:
        with safe_open(path, "numpy") as file:
            about = file.metadata() or {}
            if about.get("format") != FORMAT:
                raise InputError(f"{path} is not a capture: for a checkpoint, name its folder")
            if about.get("version") != str(VERSION):
                raise InputError(
                    f"{path} is a capture of version {about.get('version')}, and this Triptych "
                    f"reads version {VERSION}: upgrade it, or capture the model again"
                )
            index = TypeAdapter(_Index).validate_python(
                json.loads(file.get_tensor("index").tobytes())
            )
            return _capture(index, file.get_tensor)
    except InputError:
        raise
    except (SafetensorError, ValueError, LookupError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} is not a whole capture: {reason}") from None


def _capture(index: _Index, tensor: Callable[[str], HostArray]) -> Capture:
    sketches = [_as(Sketch, s, ranks=tensor(s.ranks)) for s in index.sketches]

    def values(stored: list[_Value]) -> list[Value]:
        if any(not 0 <= p < number for number, value in enumerate(stored) for p in value.parents):
            raise ValueError("a value comes before one that it is computed from")
        return [
            _as(
                Value,
                value,
                place=index.places[value.place],
                sketch=None if value.sketch is None else sketches[value.sketch],
                data=None if value.data is None else tensor(value.data),
            )
            for value in stored
        ]

    def entries(kind: Any, items: dict[str, Any]) -> dict[str, Any]:
        return {key: _as(kind, x, array=tensor(x.array)) for key, x in items.items()}

    capture = Capture(
        index.framework,
        index.precision,
        {name: tensor(array) for name, array in index.inputs.items()},
        entries(Output, index.outputs),
        values(index.values),
        entries(HeldWeight, index.weights),
        unrecorded=index.unrecorded,
    )
    if index.gradients is None:
        return capture
    return replace(
        capture, backward=Backward(entries(Output, index.gradients), values(index.backward_values))
    )


def _as(kind: Any, source: Any, **changes: Any) -> Any:
    """One dataclass from its counterpart, which has the same fields."""
    return kind(**{field.name: getattr(source, field.name) for field in fields(kind)} | changes)


def _is_capture(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == FORMAT
    except (SafetensorError, OSError):
        return path.is_file() and not path.stat().st_size
