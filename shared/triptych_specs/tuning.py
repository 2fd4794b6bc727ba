"""What the tuned paths decide alike: when packing pays, and which work can be done just once."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from triptych_specs.config import TransformerConfig

_LITTLE_WORK = 1 << 21


def is_little_work(config: TransformerConfig, ids: Any) -> bool:
    """Whether taking the padding out of a batch would cost more than computing on it."""
    if len(getattr(ids, "shape", ())) != 2:
        return False  # the input checks will say what is wrong
    batch, length = ids.shape
    return batch * length * max(config.d_model**2, 2 * length) <= _LITTLE_WORK


def input_maps(path: str, module: Any, linear: type) -> list[tuple[str, ...]]:
    """The names of a module's own linear maps, in groups that read the same input."""
    shared = {
        "self_attention": ("query", "key", "value"),
        "cross_attention": ("key", "value"),
    }.get(path, ("gate", "hidden"))
    every = ("query", "key", "value", "gate", "hidden", "router", "output")
    own = [name for name in every if isinstance(getattr(module, name, None), linear)]
    groups = [tuple(x for x in own if x in shared), *((x,) for x in own if x not in shared)]
    return [group for group in groups if group]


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


def share_waves(layers: Iterable[Any]) -> None:
    """Let the layers that rotate alike compute their cosines and sines once between them."""
    shared: dict[object, OncePerCall] = {}
    for layer in layers:
        if rotary := getattr(layer.self_attention, "rotary", None):
            rotary.waves = shared.setdefault(
                rotary.rotation, OncePerCall(partial(type(rotary).waves, rotary))
            )
