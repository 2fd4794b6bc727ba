"""Tensors that a port in another language dumped, with any names, in any order, and no graph.

The other side's recording supplies the graph: each tensor is placed at the value that it matches.
"""

import math
import re
import statistics
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from triptych.models.running.backends import HostArray
from triptych.system.memory import require_memory
from triptych.verify.diff.captures import DUMP, Capture, Output
from triptych.verify.diff.layouts import correlations
from triptych.verify.diff.lines.depth import error_by_depth
from triptych.verify.diff.lines.parts import Parts
from triptych.verify.diff.lines.twins import Twins
from triptych.verify.diff.pairing import Choice
from triptych.verify.diff.result import Difference, Location, Locations, Pattern
from triptych.verify.recording.outputs import UNASKED
from triptych.verify.recording.rounding import HALVES, coarsest, epsilon
from triptych.verify.recording.values import Place, Value, ancestors, sketch
from triptych_specs.errors import InputError

_RELATED = 0.3  # two arrays that correlate less have nothing to do with each other
_HALF_NOISE = 2  # times its epsilon, for a side in half precision whose noise is not known


def read_arrays(path: Path) -> dict[str, HostArray]:
    """Those of a safetensors file, an .npz, an .npy, or a folder of .npy files."""
    if not path.exists():
        raise InputError(f"no such file: {path}")
    files = sorted(path.rglob("[!.]*.npy")) if path.is_dir() else [path]
    require_memory(2 * sum(file.stat().st_size for file in files), "use smaller arrays")
    arrays: dict[str, HostArray] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                arrays |= load_file(file)
            elif isinstance(stored := np.load(file), np.ndarray):
                arrays[
                    str(file.relative_to(path).with_suffix("")) if path.is_dir() else "arr_0"
                ] = stored
            else:
                with stored:
                    require_memory(
                        sum(x.file_size for x in stored.zip.infolist()), "use smaller arrays"
                    )
                    arrays |= {name: np.asarray(stored[name]) for name in stored}
        except InputError:
            raise
        except (
            ValueError,
            EOFError,
            RuntimeError,
            zipfile.BadZipFile,
            zlib.error,
            SafetensorError,
        ):
            raise InputError(
                f"{file} is not a whole capture, and holds no arrays of numbers"
            ) from None
    if not arrays:
        raise InputError(f"{path} holds no arrays")
    # NumPy's files have no name for bfloat16, and hold it as two raw bytes.
    return {
        name: x.view(ml_dtypes.bfloat16)
        if x.dtype.type is np.void and x.itemsize == 2
        else x.astype(x.dtype.newbyteorder("="), copy=False)
        for name, x in arrays.items()
    }


def read_dump(path: Path) -> Capture:
    """A value's `line` is its rank, as far as an .npz's order or the number in a name tells it."""
    if (
        path.suffix == ".safetensors"
        and path.name.startswith("model")
        and path.with_name("config.json").exists()
    ):
        raise InputError(f"{path} is not a capture: for a checkpoint, name its folder")
    arrays = read_arrays(path)
    floats = {name: x for name, x in arrays.items() if "float" in x.dtype.name and x.size}
    if not floats:
        raise InputError(f"{path} holds no floating-point tensor")
    # An engine that computes in half precision often writes float32.
    held = statistics.median_low(
        (epsilon(kind), kind) for kind in map(_narrowest, floats.values())
    )[1]
    precision = coarsest([held, *(x.dtype.name for x in floats.values())])
    values = []
    for rank, (name, x) in enumerate(floats.items()):
        if path.suffix != ".npz":
            rank = int([*re.findall(r"\d{1,9}", name), 10**9][0])
        noise = _HALF_NOISE * epsilon(precision) if precision in HALVES else 0
        place = Place(str(path), rank, module=name)
        values.append(
            Value(
                "dumped",
                "arithmetic",
                x.shape,
                precision,
                (),
                place,
                True,
                None,
                sketch(x),
                noise,
                x,
            )
        )
    ids = [np.atleast_2d(x) for x in arrays.values() if x.dtype.kind in "iu"]
    outputs = {name: Output(x) for name, x in arrays.items()}
    return Capture(DUMP, precision, {"0": ids[0]} if len(ids) == 1 else {}, outputs, values)


def _narrowest(array: HostArray) -> str:
    with np.errstate(over="ignore"):
        fits = (
            x
            for x in (*HALVES, "float32")
            if np.array_equal(array.astype(x), array, equal_nan=True)
        )
        return next(fits, array.dtype.name) if sketch(array).is_telling else array.dtype.name


class Dump:
    """Where each dumped tensor belongs among the values of the other side."""

    def __init__(self, original: Capture, port: Capture) -> None:
        if original.is_dump and port.is_dump:
            raise InputError("both sides are dumped tensors, and one must be a model or a capture")
        self.number = int(port.is_dump)
        self._dump, self._other = (port, original) if port.is_dump else (original, port)
        self._tensors, self._values = self._dump.values, self._other.values
        self._ends = [x.end for x in self._other.outputs.values() if x.end is not None]
        self._twins = Twins(
            self._tensors, self._values, coarsest((original.precision, port.precision)), 0
        )
        parts, self._twin_of = Parts(self._twins), dict[int, int]()
        for number in range(len(self._tensors)):
            match = self._twins.nearest(number)
            index = match.index if match and match.is_twin else parts.find(number)
            if index is not None:
                self._twin_of[number] = index
        self._confirmed = ancestors(self._values, list(self._twin_of.values()))
        self._open = [
            i
            for i in sorted(ancestors(self._values, self._ends))
            if self._values[i].varies and self._values[i].is_telling
        ]
        self._likeness = correlations(
            [x.data for x in self._tensors], [self._values[i].data for i in self._open]
        )

    def with_outputs(self, choice: Choice) -> Capture:
        """Each output's tensor is the one that is named for it, or the deepest one of its size."""
        chosen = {str(a): str(b) for a, b in choice.items()} if isinstance(choice, Mapping) else {}
        chosen = chosen if self.number else {b: a for a, b in chosen.items()}
        outputs = {}
        for name, output in self._other.outputs.items():
            shape, tensor = output.array.shape, chosen.get(name, name)
            shapes = {math.prod(x): x for x in ((*shape[:-2], *shape[-1:]), shape)}
            if tensor not in self._dump.outputs and name not in chosen and UNASKED not in name:
                tensor = self._deepest(list(shapes)[::-1], output.end)
            if stored := self._dump.outputs.get(tensor or "\0"):
                array = stored.array.reshape(shapes.get(stored.array.size, stored.array.shape))
                outputs[chosen.get(name, name)] = Output(array)
        return replace(self._dump, outputs=outputs)

    def located_in(self, result: Difference) -> Difference:
        order = sorted(range(len(self._tensors)), key=self._place)
        result = replace(result, depth=error_by_depth(self._twins, order))
        if result.ok:
            return result
        first = self._first_without_a_twin()
        before = ancestors(self._values, [first[1]] if first else self._ends)
        twins = [pair for pair in self._twin_of.items() if pair[1] in before]
        last = max(twins, key=lambda pair: pair[1], default=None)
        steps = [
            self._values[i] for i in sorted(before - self._confirmed) if self._values[i].varies
        ]
        lines = {
            (x.place.file, x.place.line, x.place.module): Location.of(x)
            for x in steps
            if x.place.file
        }
        hint = Pattern(
            "no twin", "No dumped tensor has a twin. Are the inputs and weights the same?"
        )
        return replace(
            result,
            last=last and self._both(*last),
            first=first and self._both(*first),
            between=tuple(lines.values()),
            patterns=result.patterns if self._twin_of else (*result.patterns, hint),
        )

    def _place(self, number: int) -> float:
        """One that resembles nothing comes last."""
        likeness = self._likeness[number]
        is_related = likeness.max(initial=0) > _RELATED
        return self._twin_of.get(number, self._open[likeness.argmax()] if is_related else math.inf)

    def _deepest(self, sizes: list[int], end: int | None) -> str | None:
        """A twin of an earlier value is not the output: such a dump merely stops too soon."""
        final = None if end is None else self._values[end].sketch
        for size in sizes:
            options = [n for n, tensor in enumerate(self._tensors) if tensor.size == size]
            wrong = [n for n in options if n not in self._twin_of]
            right = [
                n
                for n in options
                if n not in wrong and _is_alike(self._values[self._twin_of[n]], final)
            ]
            if right and all(
                self._place(n) < self._place(right[0]) for n in wrong if self._place(n) < math.inf
            ):
                return self._tensors[right[0]].place.module
            if wrong:
                return self._tensors[
                    max(wrong, key=lambda n: (self._place(n), self._tensors[n].place.line))
                ].place.module
        return None

    def _first_without_a_twin(self) -> tuple[int, int] | None:
        """It and its value are each the other's best match, unless it resembles nothing."""
        wrong = [
            n
            for n, x in enumerate(self._tensors)
            if n not in self._twin_of and (x.is_telling or (x.sketch and x.sketch.broken))
        ]
        columns = [(column, i) for column, i in enumerate(self._open) if i not in self._confirmed]
        pairs = ((int(self._likeness[:, column].argmax()), i) for column, i in columns)
        found = [(n, i) for n, i in pairs if n in wrong and self._place(n) == i][:1]
        rank = min((self._tensors[n].place.line for n, _ in found), default=math.inf)
        for n in sorted(wrong, key=lambda n: self._tensors[n].place.line):
            if self._tensors[n].place.line <= rank and (
                self._place(n) == math.inf or rank == math.inf
            ):
                found += [
                    (n, i) for _, i in columns if self._values[i].size == self._tensors[n].size
                ][:1]
        return min(found, key=lambda pair: pair[1], default=None)

    def _both(self, number: int, index: int) -> Locations:
        both = Location.of(self._values[index]), replace(Location.of(self._tensors[number]), line=0)
        return Locations(*both if self.number else both[::-1])


def _is_alike(value: Value, final: object) -> bool:
    mine = value.sketch
    return mine is final or bool(mine and final and np.array_equal(mine.ranks, final.ranks))
