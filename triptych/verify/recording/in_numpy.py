"""Recording NumPy, through a subclass of its arrays.

`table[ids]` ignores the class of `ids`, and `np.asarray` drops it. So while a function is
recorded, the arrays that it holds and those that it makes are views of that subclass too.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable

import numpy as np

from triptych.verify.recording.tape import Tape
from triptych.verify.recording.wrapping import Function, operation, wrapped
from triptych.verify.user_models.arrays import Arguments, Array, Keywords, map_arrays, named_arrays
from triptych.verify.user_models.contents import Item, is_library_file

plainly = contextlib.nullcontext

_MAKERS = """arange array asanyarray asarray ascontiguousarray empty eye full linspace ones
    zeros""".split()  # noqa: SIM905
# The other methods, such as `sum`, go through ufuncs.
_METHODS = """argmax argmin argpartition argsort astype choose clip compress copy cumprod cumsum
    diagonal dot flatten mean nonzero ravel repeat reshape round searchsorted squeeze swapaxes take
    transpose""".split()  # noqa: SIM905
_IN_PLACE_METHODS = ("fill", "partition", "put", "sort")


class Watched(np.ndarray):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Array, **kwargs: Array) -> Array:
        name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
        written = args[0] if method == "at" else kwargs.get("out", [None])[0]
        return _perform(name, getattr(ufunc, method), args, kwargs, written)

    def __array_function__(
        self, func: Function, types: object, args: Array, kwargs: Keywords
    ) -> Array:
        written = args[0] if func in (np.copyto, np.put_along_axis) else kwargs.get("out")
        return _perform(func.__name__, func, args, kwargs, written)

    def __getitem__(self, key: object) -> Array:
        return _perform("getitem", np.ndarray.__getitem__, (self, key), {})

    def __setitem__(self, key: object, value: object) -> None:
        _perform("setitem", np.ndarray.__setitem__, (self, key, value), {}, self)

    @property
    def T(self) -> Array:
        return self.transpose()


def _method(name: str) -> Function:
    def method(*args: object, **kwargs: object) -> object:
        written = args[0] if name in _IN_PLACE_METHODS else kwargs.get("out")
        return _perform(name, getattr(np.ndarray, name), args, kwargs, written)

    return method


for _name in (*_METHODS, *_IN_PLACE_METHODS):
    setattr(Watched, _name, _method(_name))


def watched(array: Array) -> Array:
    return array.view(Watched) if type(array) is np.ndarray else array


def recording(tape: Tape, contents: Iterable[Item]) -> contextlib.AbstractContextManager[None]:
    makers = ((np, name, _watching(getattr(np, name))) for name in _MAKERS)
    arrays = (item for item in contents if type(item.value) is np.ndarray)
    return wrapped(tape, makers, ((item, watched(item.value)) for item in arrays))


def _watching(maker: Function) -> Function:
    @functools.wraps(maker)
    def make(*args: object, **kwargs: object) -> object:
        if is_library_file(sys._getframe(1).f_code.co_filename):
            return maker(*args, **kwargs)
        return _perform(maker.__name__, maker, args, kwargs)

    return make


def _perform(
    name: str, function: Function, args: Arguments, kwargs: Keywords, written: Array = None
) -> Array:
    target = written
    args, kwargs, written = map_arrays(_plain, (args, kwargs, written))
    with operation() as tape:
        if tape is None:
            result = function(*args, **kwargs)
            return result if target is None or result is None else target
        seen = tape.locator.here()
        read = () if name.endswith("_like") else (args, {**kwargs, "out": None})
        parents = tape.operands(_arrays(read), seen)
        result = function(*args, **kwargs)
        for array in _arrays(result if written is None else written):
            moved = tape.rerounded(name, parents, array)
            if moved is not None and (written is not None or _is_fresh(array, (args, kwargs))):
                array[...] = moved
            tape.record(name, parents, array, seen, in_place=written is not None)
    return map_arrays(watched, result) if target is None or result is None else watched(target)


def _is_fresh(array: np.ndarray, arguments: object) -> bool:
    """A function that we do not know may return a view of a weight, which must not be written."""
    return array.flags.writeable and not any(
        np.may_share_memory(array, x) for x in _arrays(arguments)
    )


def _plain(array: Array) -> Array:
    return np.ndarray.view(array, np.ndarray) if isinstance(array, Watched) else array


def _arrays(tree: object) -> list[np.ndarray]:
    found = (array for _, array in named_arrays(tree) if isinstance(array, np.ndarray))
    return [array for array in found if array.dtype.kind not in "OSU"]
