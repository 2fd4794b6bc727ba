"""All that a diff needs to know about one side, so that the model need not be run again.

Its file is safetensors: the arrays are tensors, and one more tensor, "index", holds the rest as
JSON. There, an array is a tensor's name, and values share places and sketches by number.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
from pydantic import ConfigDict, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from triptych.models.running.backends import HostArray
from triptych.system.atomic import replacing_file
from triptych.system.memory import require_memory
from triptych.verify.recording.values import Place, Sketch, Value, widened
from triptych_specs.errors import InputError

FORMAT, VERSION = "triptych-capture", 2
DUMP = "dumped tensors"  # in the place of a framework

Json = dict[str, Any]


@dataclass(frozen=True)
class Output:
    array: HostArray
    end: int | None = None  # the value that it is
    rerounded: tuple[HostArray, ...] = ()  # what it became in calls that rounded differently
    unsteadiness: float = 0.0  # its error from one plain call to the next


@dataclass(frozen=True)
class HeldWeight:
    array: HostArray
    first_use: int | None  # the first value that it went into, or None if it was never used
    trainable: bool = True


@dataclass(frozen=True, repr=False)
class Capture:
    """One call of one model. `diff` takes it, or its file, in a model's place."""

    framework: str
    precision: str
    inputs: dict[str, HostArray]
    outputs: dict[str, Output]
    values: list[Value] = field(default_factory=list)
    weights: dict[str, HeldWeight] = field(default_factory=dict)
    unrecorded: str = ""  # why there are no values
    # Those of a fixed random mix of the largest output, by weight or as "input NAME".
    gradients: dict[str, Output] | None = None
    backward_values: list[Value] = field(default_factory=list)

    @property
    def is_dump(self) -> bool:
        return self.framework == DUMP

    @property
    def ends(self) -> list[int]:
        """The values that its outputs are."""
        return [output.end for output in self.outputs.values() if output.end is not None]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, which holds the inputs and the weights too."""
        path = Path(path).expanduser()
        if path.exists() and not (path.is_file() and (is_capture(path) or not path.stat().st_size)):
            raise InputError(f"{path} exists and is not a capture, so it was not replaced")
        tensors = _to_tensors(self)
        with replacing_file(path) as partial:
            try:
                save_file(tensors, partial, {"format": FORMAT, "version": str(VERSION)})
            except SafetensorError as error:
                raise InputError(f"cannot write {path}: {error}") from None

    def __repr__(self) -> str:
        return (
            f"Capture({self.framework}, {self.precision}: {len(self.values):,} values, "
            f"{len(self.weights):,} weights)"
        )


def read_capture(path: Path) -> Capture:
    require_memory(path.stat().st_size)
    try:
        with safe_open(path, "numpy") as file:
            about = file.metadata() or {}
            if about.get("version") not in ("1", str(VERSION)):
                raise InputError(
                    f"{path} is a capture of version {about.get('version')}, and this Triptych "
                    f"reads up to version {VERSION}: upgrade it, or capture the model again"
                )
            return _from_tensors(file.get_tensor, is_first_version=about["version"] == "1")
    except InputError:
        raise
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} is not a whole capture: {reason}") from None


def _to_tensors(capture: Capture) -> dict[str, HostArray]:
    tensors: dict[str, HostArray] = {}
    values = [*capture.values, *capture.backward_values]
    places = list(dict.fromkeys(value.place for value in values))
    sketches = list({id(value.sketch): value.sketch for value in values if value.sketch}.values())
    place_numbers = {place: number for number, place in enumerate(places)}
    sketch_numbers = {id(sketch): number for number, sketch in enumerate(sketches)}

    def encoded(item: Any) -> object:
        if isinstance(item, np.ndarray):  # a view would be written in the order of its memory
            tensors[name := str(len(tensors))] = np.asarray(item, order="C")
            return name
        entry = {part.name: getattr(item, part.name) for part in fields(item)}
        if isinstance(item, Value):
            entry.pop("detail", None)
            entry["place"] = place_numbers[item.place]
            entry["sketch"] = sketch_numbers.get(id(item.sketch))
            entry["data"] = None if "complex" in item.dtype else item.data
        return entry

    # A message of theirs may name their files too.
    unrecorded = re.sub(r"(?<![\w.])(/[\w.-]+){2,}", lambda x: _portable(x[0]), capture.unrecorded)
    portable = [
        replace(x, file=_portable(x.file), callers=tuple(map(_portable, x.callers))) for x in places
    ]
    index = vars(capture) | {"unrecorded": unrecorded, "places": portable, "sketches": sketches}
    text = json.dumps(index, default=encoded)
    return tensors | {"index": np.frombuffer(text.encode(), np.uint8)}


def _portable(file: str) -> str:
    """Relative to its installed package or to the working folder, or else by its name alone."""
    path, here = Path(file), Path.cwd()
    if packages := [folder for folder in path.parents if folder.name.endswith("-packages")]:
        return path.relative_to(packages[0]).as_posix()
    if path.is_relative_to(here) and here != here.parent:
        return path.relative_to(here).as_posix()
    return path.name if path.is_absolute() else file


def _from_tensors(tensor: Callable[[str], HostArray], is_first_version: bool) -> Capture:
    index: Json = json.loads(tensor("index").tobytes())
    places = TypeAdapter(list[Place]).validate_python(index["places"])
    sketches = [Sketch(**entry | {"ranks": tensor(entry["ranks"])}) for entry in index["sketches"]]
    for values in (index["values"], index["backward_values"]):
        for number, value in enumerate(values):
            if not all(0 <= parent < number for parent in value["parents"]):
                raise ValueError("a value comes before one that it is computed from")
            value["place"] = places[value["place"]]
            value["sketch"] = None if value["sketch"] is None else sketches[value["sketch"]]
            value["data"] = None if value["data"] is None else tensor(value["data"])
    index["inputs"] = {name: tensor(stored) for name, stored in index["inputs"].items()}
    for entries in (index["outputs"], index["weights"], index["gradients"] or {}):
        for entry in entries.values():
            entry["array"] = tensor(entry["array"])
            entry["rerounded"] = [tensor(stored) for stored in entry.get("rerounded", ())]
    if is_first_version:
        index["outputs"] = _migrated(index["outputs"])
    adapter = TypeAdapter(tuple[Capture], config=ConfigDict(arbitrary_types_allowed=True))
    return adapter.validate_python([index])[0]


def _migrated(outputs: Mapping[str, Json]) -> dict[str, Json]:
    """Version 1 kept noise as a distance, and each number of a list as an output of its own."""
    lists: dict[str, dict[tuple[int, ...], Json]] = {}
    for name, entry in outputs.items():
        array, stem = entry["array"], re.sub(r"(^|\.)\d+(\.\d+)*$", "", name)
        wide = widened(array)
        entry["unsteadiness"] /= float(np.abs(wide[wide > -1e8]).max(initial=0)) or 1
        if "float" in array.dtype.name:
            entry["rerounded"] = [np.asarray(wide.astype(np.float64) + entry["largest_noise"])]
        elif not array.ndim and stem != name:
            lists.setdefault(stem, {})[tuple(map(int, re.findall(r"\d+", name[len(stem) :])))] = (
                entry
            )
    migrated = dict(outputs)
    for stem, entries in lists.items():
        names = [name for name in outputs if not stem or name.startswith(f"{stem}.")]
        shape = tuple(number + 1 for number in max(entries))
        if len(names) == len(entries) and list(entries) == list(np.ndindex(shape)):
            array = np.reshape([migrated.pop(name)["array"] for name in names], shape)
            migrated[stem] = entries[max(entries)] | {"array": array}
    return migrated


def is_capture(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == FORMAT
    except (SafetensorError, OSError):
        return False
