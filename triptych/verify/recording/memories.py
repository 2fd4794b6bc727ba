"""Which value each array holds, when arrays share memory and are written in place."""

import weakref
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from triptych.verify.user_models.arrays import Array, framework_of, to_numpy


class View(NamedTuple):
    """How an array looks into its memory, in bytes. In JAX and MLX it is the whole of it."""

    address: int = 1
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    item_size: int = 1


@dataclass
class Memory:
    """One allocation."""

    owner: weakref.ref[object]
    writes: list[tuple[View, int]] = field(default_factory=list)
    weights: dict[View, tuple[str, Array]] = field(default_factory=dict)
    _known: dict[View, tuple[int, int]] = field(default_factory=dict)  # value, and writes by then

    def contents(self, view: View) -> tuple[int | None, list[int]]:
        """The value that it was last known to hold, and those that were written to it since."""
        index, count = self._known.get(view, (None, 0))
        return index, [value for where, value in self.writes[count:] if overlap(view, where)]

    def remember(self, view: View, index: int) -> None:
        self._known[view] = index, len(self.writes)


class Memories:
    """An allocation is forgotten when it is freed, since its address will be used again."""

    def __init__(self) -> None:
        self._by_owner: dict[int, Memory] = {}
        self._mlx = _MlxOwners()

    def find(self, array: Array) -> tuple[Memory, View]:
        (owner, view), by_owner = self._owner_and_view(array), self._by_owner
        key = id(owner)
        if key not in by_owner:
            by_owner[key] = Memory(weakref.ref(owner, lambda _: by_owner.pop(key, None)))
        return by_owner[key], view

    def bind(self, array: Array, index: int, in_place: bool = False) -> None:
        """The array now holds that value. Unless it is new or was written, it is a mere view."""
        is_new = id(self._owner_and_view(array)[0]) not in self._by_owner
        memory, view = self.find(array)
        if is_new or in_place:
            memory.writes.append((view, index))
        memory.remember(view, index)

    def _owner_and_view(self, array: Array) -> tuple[object, View]:
        framework = framework_of(array)
        if framework == "torch":
            size = array.element_size()
            strides = tuple(size * stride for stride in array.stride())
            address = 1 + size * array.storage_offset()  # an address of 0 would mean none
            return array.untyped_storage(), View(address, tuple(array.shape), strides, size)
        if not isinstance(array, np.ndarray):
            return self._mlx.of(array) if framework == "mlx" else array, View()
        owner = array
        base: object = array
        while (base := getattr(base, "base", None)) is not None:
            owner = base if isinstance(base, np.ndarray) else owner
        return owner, View(array.ctypes.data, array.shape, array.strides, array.itemsize)


class _MlxOwners:
    """One object for each MLX array, whose Python object is a new one across `mx.compile`."""

    def __init__(self) -> None:
        self._by_layout = weakref.WeakValueDictionary[object, np.ndarray]()
        self._holders: dict[int, tuple[weakref.ref[object], np.ndarray]] = {}
        # What a compiled function returns has no Python object for a moment.
        self._released: deque[object] = deque(maxlen=16)

    def of(self, array: Array) -> np.ndarray:
        host, key, holders, released = to_numpy(array), id(array), self._holders, self._released
        layout = host.ctypes.data, host.shape, host.strides, host.dtype
        owner = self._by_layout.setdefault(layout, host)
        holders[key] = weakref.ref(array, lambda _: released.append(holders.pop(key))), owner
        return owner


def overlap(one: View, other: View) -> bool:
    return one == other or np.may_share_memory(_outline(one), _outline(other), max_work=1000)  # type: ignore[arg-type]


def _outline(view: View) -> np.ndarray:
    """An array over that memory, which is only measured and never read."""
    layout = {"shape": view.shape, "strides": view.strides, "typestr": f"|V{view.item_size}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (view.address, True)}))
