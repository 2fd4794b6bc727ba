"""Where in somebody's tensors one of our weights goes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from triptych.verify.check.modules.flow import Tensor
from triptych_specs.errors import first_few
from triptych_specs.weights import Weight


@dataclass(frozen=True)
class Piece:
    """One tensor, or one of the projections that are packed in it."""

    tensor: Tensor
    axis: int | None = None  # the one that is as wide as the model; None for a vector
    is_transposed: bool = False  # that axis is the second of our weight
    shares: tuple[int, ...] = (1,)  # the relative widths of what is packed along the other axes
    part: int = 0
    groups: int = 1  # more than one if the packing repeats for each head

    @property
    def size(self) -> int:
        return math.prod(self.tensor.shape) * self.shares[self.part] // sum(self.shares)

    def write(self, array: Weight, values: Weight) -> None:
        """Values that are too few repeat, and those that are too many are cut off."""
        own = np.atleast_1d(array)[self.tensor.index]
        own = own[None] if self.axis is None else np.moveaxis(own, self.axis, 0)
        packed = own.reshape(len(own), self.groups, -1)
        bounds = np.cumsum((0, *self.shares)) * packed.shape[2] // sum(self.shares)
        target = packed[..., bounds[self.part] : bounds[self.part + 1]]
        values = np.atleast_2d(values.T if self.is_transposed else values)[: len(own)]
        values = values.reshape(len(values), self.groups, -1)
        for start in range(0, target.shape[2], values.shape[2]):
            target[..., start : start + values.shape[2]] = values[..., : target.shape[2] - start]
        if not np.may_share_memory(packed, own):
            own[...] = packed.reshape(own.shape)

    def __str__(self) -> str:
        if len(self.shares) == 1:
            return str(self.tensor)
        each = " of each head" if self.groups > 1 else ""
        return f"{self.tensor} (part {self.part + 1} of {len(self.shares)}{each})"


Placement = tuple[Piece, ...]  # side by side: one piece, or one for each head


def matrix(tensor: Tensor, width: int, out_first: bool, is_output: bool) -> Piece | None:
    """A map from the model's width or, if `is_output`, to it. None if it has no such axis."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size == width]
    return Piece(tensor, axes[-(out_first != is_output)], is_output) if axes else None


def transposed(placement: Placement) -> Placement | None:
    """The other way round, for a square matrix that holds nothing else."""
    (piece, *others), shape = placement, placement[0].tensor.shape
    if others or len(piece.shares) > 1 or piece.axis is None or shape != (shape[0],) * 2:
        return None
    return (replace(piece, axis=1 - piece.axis),)


def size(placement: Placement) -> int:
    return sum(piece.size for piece in placement)


def describe(placement: Placement) -> str:
    return first_few(map(str, placement), 1 if len(placement) > 2 else 2)
