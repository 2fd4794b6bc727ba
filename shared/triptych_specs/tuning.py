"""What the tuned paths decide alike: when packing pays, and which work can be done just once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from triptych_specs.config import TransformerConfig
from triptych_specs.layers import Layer
from triptych_specs.parts.description import Shape
from triptych_specs.tracing import module_at

PACKS_FROM = 1 << 21  # for less work, taking the padding out costs more than computing on it


def work(config: TransformerConfig, shape: Shape) -> int:
    """A rough measure of what a batch of ids costs."""
    batch, length = shape
    return batch * length * max(config.d_model**2, 2 * length)


def worth_packing(config: TransformerConfig, padding: Any, packs_from: int) -> bool:
    """Where the length decides the rotation, padding counts towards it and has to stay."""
    if config.rotates_by_length and padding[..., -1].all():
        return False
    return work(config, (len(padding), padding.shape[-1])) > packs_from


def linear_maps(module: object, layer: Layer) -> Iterator[tuple[Any, list[str]]]:
    """A layer's linear maps, in groups that read one input, each after the module that has it."""
    groups: dict[tuple[str, str, bool], list[str]] = {}
    for part in layer.sublayers:
        for linear in part.maps():
            for number in range(linear.copies.size if linear.copies else 1):
                path, _, name = f"{part.name}.{linear.name.format(number)}".rpartition(".")
                groups.setdefault((path, linear.reads or name, linear.bias), []).append(name)
    for (path, _, _), names in groups.items():
        yield module_at(module, path), names


class JoinedMaps:
    """One product that stands for several linear maps. The first to be called computes for all."""

    def __init__(self, product: Callable[[Any], Any], widths: Sequence[int]) -> None:
        self._product = product
        self._columns = [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]
        self._last: tuple[Any, Any] | None = None  # an input, and its product

    def parts(self) -> list[Callable[[Any], Any]]:
        """What to put in each map's place."""
        if len(self._columns) == 1:
            return [self._product]
        return [partial(self._part, columns) for columns in self._columns]

    def _part(self, columns: slice, x: Any) -> Any:
        last = self._last  # read once, because another thread may change it
        if last is None or last[0] is not x:
            last = x, self._product(x)
        self._last = None if columns == self._columns[-1] else last
        return last[1][..., columns]


class OncePerCall:
    """A function of the positions, which all the layers of a call ask for with the same array."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function = function
        self._last: tuple[Any, Any] | None = None  # positions, and their result

    def __call__(self, positions: Any, dtype: Any) -> Any:
        last = self._last
        if last is None or last[0] is not positions:
            last = self._last = positions, self._function(positions, dtype)
        return last[1]
