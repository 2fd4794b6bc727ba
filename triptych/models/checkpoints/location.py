"""Where one of our weights lies in a checkpoint, and in what form. It reads and writes alike."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from triptych_specs.shapes import Shape

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored, TensorFile
    from triptych_specs.weights import Weight


@dataclass(frozen=True)
class Part:
    """One of several weights that lie side by side in a tensor, along its out axis."""

    index: int
    widths: tuple[int, ...]
    groups: int = 1  # how often the packing repeats: 1 is Q Q K K V V, and 2 is Q K V Q K V

    def view(self, whole: "Stored") -> "Stored":
        start, stop = (
            sum(self.widths[:end]) // self.groups for end in (self.index, self.index + 1)
        )
        return whole.reshape(*whole.shape[:-1], self.groups, -1)[..., start:stop]


@dataclass(frozen=True)
class Location:
    names: tuple[str, ...]  # without the family's prefix; the first that is present is read
    transposed: bool = False  # stored as (out, in)
    part: Part | None = None
    stacked: tuple[int, int] | None = None  # which of how many along a first axis, as experts are
    unit_axis: int | None = None  # where the stored tensor has one more axis, of length 1
    offset: float = 0  # our weight is the stored one plus this
    optional: bool = False  # zeros if absent
    otherwise: "Location | None" = None  # another form that it may be stored in

    def stored_shape(self, shape: Shape) -> Shape:
        """The shape of the whole tensor that holds a weight of this shape."""
        shape = (*shape[:-1], sum(self.part.widths)) if self.part else shape
        shape = shape[::-1] if self.transposed else shape
        if self.unit_axis is not None:
            shape = (*shape[: self.unit_axis], 1, *shape[self.unit_axis :])
        return (self.stacked[1], *shape) if self.stacked else shape

    def read(self, tensors: "TensorFile", name: str, shape: Shape, dtype: str) -> "Weight":
        """Our weight, which keeps no other part of the stored tensor in memory."""
        view = self._view(tensors.read(name, self.stacked[0] if self.stacked else None))
        weight = view.astype(dtype, copy=self.part is not None).reshape(shape)
        return weight + self.offset if self.offset else weight

    def write(self, weight: "Weight", stored: "Stored") -> None:
        """The inverse of `read`: fill the weight's part of a tensor of `stored_shape`."""
        view = self._view(stored[self.stacked[0]] if self.stacked else stored)
        view[...] = (weight - self.offset).reshape(view.shape)

    def _view(self, stored: "Stored") -> "Stored":
        x = stored if self.unit_axis is None else stored.squeeze(self.unit_axis)
        x = x.T if self.transposed else x
        return self.part.view(x) if self.part else x
