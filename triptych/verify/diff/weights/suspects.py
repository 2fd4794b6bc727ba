"""A note on each weight, and on those that the first difference casts doubt on.

A port may store its weights as it likes, so none is accused unless it is read where the values
part.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from triptych.verify.diff.layouts import aligned
from triptych.verify.diff.lines.divergence import Divergence
from triptych.verify.diff.lines.graph import Graph
from triptych.verify.diff.result import WeightNote
from triptych.verify.diff.weights.pairs import ALTERED, WeightPair, Weights, arrangement
from triptych.verify.recording.values import ancestors, sketch, widened

# The layouts of convolution kernels in PyTorch and in JAX, from either to the other.
_USUAL_KERNELS = ("", "as (2, 1, 0)", "as (2, 3, 1, 0)", "as (3, 2, 0, 1)", "as (2, 3, 0, 1)")


def weight_notes(original: Weights, port: Weights, pairs: list[WeightPair]) -> list[WeightNote]:
    """What became of each weight, with none accused yet."""
    was_recorded = any(map(port.is_used, port.names))

    def kind(name: str, otherwise: str) -> str:
        return "never used" if was_recorded and not port.is_used(name) else otherwise

    mine, theirs = {pair.original for pair in pairs}, {pair.port for pair in pairs}
    used = filter(original.is_used, original.names)
    return [
        *(WeightNote(kind(p.port, p.relation), p.original, p.port, p.detail) for p in pairs),
        *(WeightNote("unpaired", name, None) for name in used if name not in mine),
        *(WeightNote(kind(n, "unpaired"), None, n) for n in port.names if n not in theirs),
    ]


class Suspects:
    def __init__(
        self, original: Weights, port: Weights, pairs: list[WeightPair], divergence: Divergence
    ) -> None:
        self.original, self.port, self.pairs, self.divergence = original, port, pairs, divergence
        self._mine = _weights_at(divergence.original, divergence.first_original)
        self._theirs = _weights_at(divergence.port, divergence.first_port)
        self._before = ancestors(divergence.port.values, [divergence.first_port])
        self._swap, self._neutral = self._swapped_by_name(), self._left_neutral()
        self._theirs += [self._neutral] if self._neutral else []

    def marked_in(self, notes: list[WeightNote]) -> list[WeightNote]:
        """Each suspect comes first, and takes the place of the plain notes on its weights."""
        suspects = list(self._among(notes))
        named = {(s.original, s.port) for s in suspects}
        named |= {half for one, other in named for half in ((one, None), (None, other))}
        return suspects + [note for note in notes if (note.original, note.port) not in named]

    def _among(self, notes: list[WeightNote]) -> Iterator[WeightNote]:
        if self._swap:
            for one, other in (self._swap, self._swap[::-1]):
                yield _suspect("swapped", one, f"holds the values that belong in {other.port}")
            return
        yield from self._never_loaded(notes)
        for note in notes:
            if note.original not in self._mine:
                continue
            is_allowed = note.detail == f"to {self.divergence.precision}"
            if note.kind == "never used":
                yield replace(note, detail="is loaded, but the port never reads it", suspect=True)
            elif note.kind in ("rounded", "scaled", "shifted") and not is_allowed:
                yield replace(note, detail=f"is {note.kind} {note.detail}", suspect=True)
        for pair in self.pairs:
            is_intact = pair.relation not in ALTERED and self.port.is_used(pair.port)
            if pair.original in self._mine and is_intact and self.port.is_telling(pair.port):
                yield from self._misread(pair) if pair.port in self._theirs else self._unread(pair)

    def moved_back(self) -> Divergence:
        """The values part only after a neutral weight, or two swapped ones, have been read."""
        if self._neutral and (use := self.port.held[self._neutral].first_use) is not None:
            return replace(self.divergence, first_port=use)
        if self._swap is None:
            return self.divergence
        first, second = self._swap
        mine, theirs = self.original.held[second.original], self.port.held[first.port]
        if mine.first_use is None or theirs.first_use is None:
            return self.divergence
        return replace(self.divergence, first_original=mine.first_use, first_port=theirs.first_use)

    def _swapped_by_name(self) -> tuple[WeightPair, WeightPair] | None:
        """Two weights read just before the divergence that each hold what the other's name says."""
        port = self.port
        recent = [name for name in port.names if port.held[name].first_use in self._before][-6:]
        pairs = [pair for pair in self.pairs if port.is_telling(pair.port)]
        for one in (pair for name in recent for pair in pairs if pair.port == name):
            for other in pairs:
                letters = _initials(one.original, other.original)
                is_crossed = letters and letters[::-1] == _initials(one.port, other.port)
                if is_crossed and port.array(one.port).size == port.array(other.port).size:
                    return one, other
        return None

    def _left_neutral(self) -> str | None:
        """A gain of ones or a bias of zeros, read last, where the original reads a trained one."""
        port, paired = self.port, {pair.port for pair in self.pairs}
        missing = set(self._mine) - {pair.original for pair in self.pairs}
        sizes = {self.original.array(name).size for name in missing}
        sizes -= {port.array(name).size for name in self._theirs if name not in paired}
        read = [name for name in port.names if port.held[name].first_use in self._before]
        for name in reversed([name for name in read if name not in self._theirs][-3:]):
            if name not in paired and not port.is_telling(name) and port.array(name).size in sizes:
                return name
        return None

    def _never_loaded(self, notes: list[WeightNote]) -> Iterator[WeightNote]:
        counts = Counter(pair.original for pair in self.pairs if not pair.original_part)
        copies = {pair.port: pair.original for pair in self.pairs if counts[pair.original] > 1}
        unpaired = {note.port for note in notes if note.original is None}
        spare = [name for name in self._theirs if name in unpaired or name in copies]
        missing = [n.original for n in notes if n.port is None and n.original in self._mine]
        stand_ins = {
            name: next((s for s in spare if self.port.array(s).size == array.size), None)
            for name in filter(None, missing)
            for array in [self.original.array(name)]
        }
        for name, other in stand_ins.items():
            if other and self.original.array(name).size > 64:
                arrays = self.original.array(name), self.port.array(other)
                if aligned(*arrays)[2] > 0.5:  # reworked on purpose, as when a norm is folded in
                    return
        for name, other in stand_ins.items():
            if other in copies:
                detail = f"holds the values of {copies[other]} instead"
            elif other is not None:
                array = widened(self.port.array(other))
                is_constant = array.min() == array.max()
                detail = f"is all {array.max():g}" if is_constant else "holds other values"
            elif self.original.held[name].trainable and self.original.is_telling(name):
                detail = "has values that were not found in the port"
            else:
                continue
            yield WeightNote("never loaded", name, other, detail, True)

    def _misread(self, pair: WeightPair) -> Iterator[WeightNote]:
        """Both sides read it here. Is the port's in the order that its code expects?"""
        expected = self.original.array(pair.original)[pair.original_part]
        relation, detail = arrangement(expected, self.port.array(pair.port)[pair.port_part])
        is_unusual = relation == "reordered" or detail not in _USUAL_KERNELS
        if self.divergence.value.operation.startswith("conv_"):
            if is_unusual and expected.ndim > 2:
                yield _suspect(relation, pair, f"is {relation} {detail}".strip())
        elif self._would_mend(pair):
            is_square = expected.shape[0] ** 2 == expected.size
            if relation == "reshaped" or (is_square and relation != "reordered"):
                yield _suspect("transposed", pair, "has the right values, but needs a transpose")
            else:
                yield _suspect("reordered", pair, "has the right values in the wrong order")

    def _unread(self, pair: WeightPair) -> Iterator[WeightNote]:
        """Only the original reads it here. Does the port read another in its place?"""
        expected = self.original.array(pair.original)
        for other in self.pairs:
            is_stand_in = other.port in self._theirs and other.original not in self._mine
            is_alike = self.original.array(other.original).shape == expected.shape
            if is_stand_in and is_alike and (expected.ndim == 1 or self._would_mend(pair)):
                yield _suspect("swapped", other, f"is read in the place of {pair.original}")
                return

    def _would_mend(self, pair: WeightPair) -> bool:
        """Whether what the port multiplies here, times the original's matrix, is a right value."""
        side = self.divergence.port
        value = self.divergence.value
        matrix = widened(self.original.array(pair.original)[pair.original_part].squeeze())
        flats = [matrix.reshape(math.prod(matrix.shape[:n]), -1) for n in range(1, matrix.ndim)]
        for index in side.parents(self.divergence.first_port):
            rows = side.values[index].data
            rows = side.values[side.producer(index)].data if rows is None else rows
            for option in (x for flat in flats for x in (flat, flat.T)):
                if rows is not None and rows.size % len(option) == 0:
                    product = sketch(widened(rows).reshape(-1, len(option)) @ option)
                    match = side.twins.nearest_to(product, 4 * side.twins.noise_of(value))
                    if (
                        match
                        and match.is_twin
                        and not side.twins.has_twin(self.divergence.first_port)
                    ):
                        return True
        return False


def _weights_at(side: Graph, index: int) -> list[str]:
    """The weights that the value reads, or that the rest of its line does before any product."""
    values, run = side.values, [index]
    for later in range(index + 1, len(values)):
        if values[later].place != values[index].place or values[later].kind == "product":
            break
        run.append(later)
    if values[index].kind == "layout":  # a slice of a packed product
        run += side.operands(index)
    fixed = [parent for i in run for parent in values[i].parents if not values[parent].varies]
    names = (values[i].weight for i in sorted(ancestors(values, fixed)))
    return list(dict.fromkeys(filter(None, names)))


def _suspect(kind: str, pair: WeightPair, detail: str) -> WeightNote:
    return WeightNote(kind, pair.original, pair.port, detail, True)


def _initials(one: str, other: str) -> str:
    """Where two siblings' names first differ: "kv" for k_proj and v_proj, or for wk and wv."""
    parts = one.split("."), other.split(".")
    if len(parts[0]) != len(parts[1]) or sum(a != b for a, b in zip(*parts, strict=True)) != 1:
        return ""
    letters = next((a + b for a, b in zip(one, other, strict=False) if a != b), "").lower()
    return letters if letters.isalpha() else ""
