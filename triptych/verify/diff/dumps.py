"""Tensors that a port in another language dumped, with any names, in any order, and no graph.

The other side's recording supplies the graph: each tensor is placed at the value that it matches.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.diff.array_files import read_arrays
from triptych.verify.diff.captures import DUMP, Capture, Output
from triptych.verify.diff.layouts import correlations
from triptych.verify.diff.lines.depth import error_by_depth
from triptych.verify.diff.lines.parts import Parts
from triptych.verify.diff.lines.twins import Twins
from triptych.verify.diff.pairing import Choice
from triptych.verify.diff.result import Difference, Location, Locations, Pattern
from triptych.verify.recording.outputs import UNASKED
from triptych.verify.recording.rounding import HALVES, coarsest, epsilon
from triptych.verify.recording.values import Place, Value, ancestors, sketch, widened
from triptych.verify.user_models.arrays import is_float
from triptych_specs.errors import InputError

_RELATED = 0.3  # two arrays that correlate less have nothing to do with each other
_ALIKE = 0.998  # rounding to half precision leaves more of a correlation than this
_NO_TWIN = Pattern("no twin", "No dumped tensor has a twin. Are the inputs and weights the same?")
_NO_OUTPUT = Pattern("no output", "Dump the output too, or choose the outputs that were dumped.")


def read_dump(path: Path) -> Capture:
    if path.match("model*.safetensors") and path.with_name("config.json").exists():
        raise InputError(f"{path} is not a capture: for a checkpoint, name its folder")
    arrays = read_arrays(path)
    floats = {name: widened(x) for name, x in arrays.items() if is_float(x) and x.size}
    if not floats:
        raise InputError(f"{path} holds no floating-point tensor")
    # An engine that computes in half precision often writes float32.
    usual = sorted(map(_narrowest, floats.values()), key=epsilon)[(len(floats) - 1) // 2]
    precision = coarsest([usual, *(arrays[name].dtype.name for name in floats)])
    like = Value("dumped", "arithmetic", (), precision, varies=True, noise=2 * epsilon(precision))
    values = [
        replace(like, shape=x.shape, place=Place(str(path), module=name), sketch=sketch(x), data=x)
        for name, x in floats.items()
    ]
    ids = [np.atleast_2d(x) for x in arrays.values() if x.dtype.kind in "iu"]
    outputs = {name: Output(floats.get(name, x)) for name, x in arrays.items()}
    return Capture(DUMP, precision, {"0": ids[0]} if len(ids) == 1 else {}, outputs, values)


def _narrowest(array: HostArray) -> str:
    kinds = (*HALVES, "float32") if sketch(array).is_telling else ("float32",)
    with np.errstate(over="ignore"):
        return next((x for x in kinds if np.array_equal(array.astype(x), array, True)), "float64")


class Dump:
    """Where each dumped tensor, by its number, belongs among the other side's values."""

    def __init__(self, original: Capture, port: Capture) -> None:
        if original.is_dump and port.is_dump:
            raise InputError("both sides are dumped tensors, and one must be a model or a capture")
        self.side = int(port.is_dump)
        self._dump, self._other = (port, original) if port.is_dump else (original, port)
        self._tensors, values = self._dump.values, self._other.values
        live = sorted(ancestors(values, self._other.ends))
        self._live = [i for i in live if values[i].varies and values[i].is_telling]
        arrays = [x.data for x in self._tensors], [values[i].data for i in self._live]
        self._likeness = correlations(*arrays)
        self._taken: list[str] = []
        self._find_twins(0)

    def with_outputs(self, choice: Choice) -> Capture:
        """Each output's tensor is the one that is named for it, or the deepest one of its size."""
        pairs = choice.items() if isinstance(choice, Mapping) else ()
        chosen = {str(a): str(b) for a, b in (pair if self.side else pair[::-1] for pair in pairs)}
        outputs = {}
        for name, output in self._other.outputs.items():
            shape, key = output.array.shape, chosen.get(name, name)
            shapes = {math.prod(x): x for x in ((*shape[:-2], *shape[-1:]), shape)}
            tensor = key if key in self._dump.outputs else None
            if tensor is None and key == name and UNASKED not in name:
                deepest = (self._deepest(size, output.end) for size in reversed(shapes))
                tensor = next(filter(None, deepest), None)
                self._taken += [f"The dumped {tensor!r} is taken for an output."] if tensor else []
            if tensor is not None:
                array = self._dump.outputs[tensor].array
                outputs[key] = Output(array.reshape(shapes.get(array.size, array.shape)))
        return replace(self._dump, outputs=outputs)

    def located_in(self, result: Difference) -> Difference:
        depth = error_by_depth(self._twins, sorted(range(len(self._tensors)), key=self._place))
        result = replace(result, depth=depth, notes=(*result.notes, *self._taken))
        if result.ok:
            return result
        self._find_twins(result.error if math.isfinite(result.error) else 0)
        values, first = self._other.values, self._first_without_a_twin()
        before = ancestors(values, [first[1]] if first else self._other.ends)
        twins = [
            (number, i) for number, i in self._twin_of.items() if i in before and values[i].varies
        ]
        last = max(twins, key=lambda pair: pair[1], default=None)
        steps = (values[i] for i in sorted(before - self._confirmed) if values[i].varies)
        lines = {(x.place.file, x.place.line): x for x in steps if x.kind != "source"}
        patterns = [_NO_OUTPUT if x.kind == "unpaired" else x for x in result.patterns]
        return replace(
            result,
            last=last and self._both(*last),
            first=first and self._both(*first),
            between=tuple(map(Location.of, lines.values())),
            patterns=(*patterns, *([] if self._twin_of else [_NO_TWIN])),
        )

    def _find_twins(self, error: float) -> None:
        precision = coarsest((self._dump.precision, self._other.precision))
        self._twins = Twins(self._tensors, self._other.values, precision, error)
        found = enumerate(map(Parts(self._twins).twin_or_part, range(len(self._tensors))))
        self._twin_of = {number: index for number, index in found if index is not None}
        if precision in HALVES:  # where any two arrays of one distribution pass for twins
            alike = (n for n in self._twin_of if self._likeness[n].max(initial=0) > _ALIKE)
            self._twin_of = {n: self._live[self._likeness[n].argmax()] for n in alike}
        self._confirmed = ancestors(self._other.values, list(self._twin_of.values()))

    def _place(self, number: int) -> float:
        """Its twin, or the value that it resembles most. One that resembles none comes last."""
        likeness = self._likeness[number]
        is_related = likeness.max(initial=0) > _RELATED
        return self._twin_of.get(number, self._live[likeness.argmax()] if is_related else math.inf)

    def _rank(self, number: int) -> float:
        """When it was written, as far as an .npz's order or the layer in its name tells that."""
        place = self._tensors[number].place
        layer = re.search(r"\d{1,9}", place.module)
        return number if place.file.endswith(".npz") else int(layer[0]) if layer else math.inf

    def _deepest(self, size: int, end: int | None) -> str | None:
        """A twin of an earlier value is not the output: such a dump merely stops too soon."""
        final = None if end is None else self._other.values[end].sketch
        options = []
        for number, tensor in enumerate(self._tensors):
            twin = self._twin_of.get(number)
            found = None if twin is None else self._other.values[twin].sketch
            is_early = found and not (final and np.array_equal(found.ranks, final.ranks))
            if tensor.size == size and not is_early:
                place = self._place(number)
                order = place < math.inf, place, twin is None, self._rank(number)
                options.append((order, tensor.place.module))
        return max(options)[1] if options else None

    def _first_without_a_twin(self) -> tuple[int, int] | None:
        """The first value whose best match is a tensor whose best match it is.

        A tensor that resembles nothing is taken for the first value of its size that is in doubt,
        unless it was written later.
        """
        doubted = {i: column for column, i in enumerate(self._live) if i not in self._confirmed}
        best = ((int(self._likeness[:, column].argmax()), i) for i, column in doubted.items())
        found = [(number, i) for number, i in best if self._place(number) == i][:1]
        latest = self._rank(found[0][0]) if found else math.inf
        for number in sorted(range(len(self._tensors)), key=self._rank):
            tensor, is_unplaced = self._tensors[number], self._place(number) == math.inf
            is_judged = tensor.is_telling or (tensor.sketch and tensor.sketch.broken)
            if is_judged and is_unplaced and self._rank(number) <= latest:
                found += [(number, i) for i in doubted if self._other.values[i].size == tensor.size]
        return min(found, key=lambda pair: (pair[1], self._distance(*pair)), default=None)

    def _distance(self, number: int, index: int) -> float:
        mine, theirs = self._tensors[number].sketch, self._other.values[index].sketch
        if mine and theirs and mine.counts == theirs.counts:
            return float(mine.distance(theirs.ranks))
        return 0  # as for NaN, which is the likeliest place

    def _both(self, number: int, index: int) -> Locations:
        both = Location.of(self._other.values[index]), Location.of(self._tensors[number])
        return Locations(*both if self.side else both[::-1])
