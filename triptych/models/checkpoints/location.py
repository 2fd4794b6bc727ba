"""Where one of our weights lies in a checkpoint, and in what form. It reads and writes alike."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from triptych_specs.shapes import Shape

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored, TensorFile
    from triptych_specs.weights import Weight


@dataclass(frozen=True)
class Part:
    """One of `count` weights that share a stored tensor."""

    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class Location:
    names: tuple[str, ...]  # without the family's prefix; the first that is present is read
    transposed: bool = False  # stored as (out, in)
    packed: Part = field(default_factory=Part)  # side by side along the out axis
    groups: int = 1  # how often the packing repeats: 1 is Q Q K K V V, and 2 is Q K V Q K V
    stacked: Part | None = None  # along a first axis of its own, as experts may be
    offset: float = 0  # our weight is the stored one plus this
    optional: bool = False  # zeros if absent
    row: bool = False  # a vector that is written as a matrix of one row
    otherwise: "Location | None" = None  # another form that it may be stored in

    def stored_shape(self, shape: Shape) -> Shape:
        """The shape of the whole tensor that holds a weight of this shape."""
        shape = (*shape[:-1], self.packed.count * shape[-1])
        shape = shape[::-1] if self.transposed else shape
        return (self.stacked.count, *shape) if self.stacked else shape

    def read(self, tensors: "TensorFile", name: str, shape: Shape, dtype: str) -> "Weight":
        """Our weight, which keeps no other part of the stored tensor in memory."""
        view = self._view(tensors.read(name, self.stacked.index if self.stacked else None))
        weight = view.astype(dtype, copy=self.packed.count > 1).reshape(shape)
        return weight + self.offset if self.offset else weight

    def write(self, weight: "Weight", stored: "Stored") -> None:
        """The inverse of `read`: fill the weight's part of a tensor of `stored_shape`."""
        view = self._view(stored[self.stacked.index] if self.stacked else stored)
        view[...] = (weight - self.offset).reshape(view.shape)

    def _view(self, stored: "Stored") -> "Stored":
        x = stored.T if self.transposed else stored
        x = x.reshape(*x.shape[:-1], self.groups, self.packed.count, -1)
        return x[..., self.packed.index, :]
