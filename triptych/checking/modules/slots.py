"""Where in somebody's tensors one of our weights goes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from triptych.checking.modules.inventory import Tensor
from triptych_specs.errors import first_few
from triptych_specs.weights import Weight


@dataclass(frozen=True)
class Piece:
    """One tensor, or one of the projections that are packed along its output axis."""

    tensor: Tensor
    matrix: tuple[int, ...]  # the tensor's shape, with the axes that belong together merged
    axes: tuple[int, ...]  # the order of those axes that puts the input first
    part: int = 0
    parts: int = 1
    groups: int = 1  # more than one if the packing repeats for each head

    @property
    def size(self) -> int:
        return math.prod(self.matrix) // self.parts

    def view(self, array: Weight) -> Weight:
        array = array.reshape(self.matrix).transpose(self.axes)
        return array.reshape(*array.shape[:-1], self.groups, self.parts, -1)[..., self.part, :]

    def __str__(self) -> str:
        if self.parts == 1:
            return self.tensor.name
        each = " of each head" if self.groups > 1 else ""
        return f"{self.tensor.name} (part {self.part + 1} of {self.parts}{each})"


Slot = tuple[Piece, ...]  # side by side along the output axis: one piece, or one for each head


def vector(tensor: Tensor) -> Piece:
    return Piece(tensor, (math.prod(tensor.shape),), (0,))


def matrix(tensor: Tensor, d_in: int, out_first: bool) -> Piece:
    d_out = math.prod(tensor.shape) // d_in
    if out_first:
        return Piece(tensor, (d_out, d_in), (1, 0))
    return Piece(tensor, (d_in, d_out), (0, 1))


def part(slot: Slot, index: int, parts: int) -> Slot:
    return tuple(replace(piece, part=index, parts=parts) for piece in slot)


def transposed(slot: Slot) -> Slot:
    return tuple(replace(piece, axes=piece.axes[::-1]) for piece in slot)


def describe(slot: Slot) -> str:
    return first_few(map(str, slot), 1 if len(slot) > 2 else 2)


def fill(slots: Mapping[str, Slot], weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Their tensors, holding our weights."""
    values: dict[str, Weight] = {}
    for name, slot in slots.items():
        shares: Sequence[Weight] = np.split(weights[name], len(slot), axis=-1)
        for piece, share in zip(slot, shares, strict=True):
            tensor = piece.tensor
            if tensor.name not in values:
                values[tensor.name] = np.zeros(tensor.shape, np.float32)
            view = piece.view(values[tensor.name])
            view = view[: len(share)] if share.ndim == 2 else view  # a table may have spare rows
            share = share.flat[:1] if view.size == 1 else share  # one number for a whole norm
            view[...] = share.reshape(view.shape)
    return values
