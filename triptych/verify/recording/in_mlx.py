"""Recording MLX, which has no hook: its functions and its arrays' methods are wrapped meanwhile."""

import contextlib
from collections.abc import Iterable, Iterator

import mlx.core as mx

from triptych.verify.recording.fused import MLX_STEPS, steps_of
from triptych.verify.recording.tape import Tape
from triptych.verify.recording.wrapping import Function, Patch, operation, wrapped
from triptych.verify.user_models.arrays import Arguments, Keywords, map_arrays, named_arrays
from triptych.verify.user_models.contents import Item

plainly = contextlib.nullcontext

_FUNCTION, _METHOD = type(mx.add), type(vars(mx.array)["sum"])
_OPERATORS = {
    f"__{form}{name}__": name.removeprefix("true")
    for name in """abs add and eq floordiv ge getitem gt invert le lshift lt matmul mod mul ne neg
        or pow rshift setitem sub truediv xor""".split()  # noqa: SIM905
    for form in ("", "r", "i")
}


@contextlib.contextmanager
def recording(tape: Tape, contents: Iterable[Item]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _is_compiling():
            stack.callback(mx.enable_compile)
            mx.disable_compile()
        # Such as what `from mlx.core import exp` left them.
        functions = (item for item in contents if isinstance(item.value, _FUNCTION))
        held = ((item, _watching(item.value.__name__, item.value)) for item in functions)
        with wrapped(tape, _wrappers(), held):
            yield


def _is_compiling() -> bool:
    """MLX has no way to ask. A compiled function's Python code runs only at its first call."""
    calls: list[None] = []
    function = mx.compile(lambda: calls.append(None))
    function(), function()
    return len(calls) == 1


def _wrappers() -> Iterator[Patch]:
    for home in (mx, mx.fast, mx.fft, mx.linalg):
        for name, function in vars(home).items():
            if isinstance(function, _FUNCTION):
                yield home, name, _watching(name, function)
    for name, member in vars(mx.array).items():
        if name in ("T", "mT", "real", "imag"):
            yield mx.array, name, property(_watching(name, member.fget))
        elif isinstance(member, _METHOD) and (name in _OPERATORS or not name.startswith("_")):
            yield mx.array, name, _watching(_OPERATORS.get(name, name), member)
    yield mx.array, "__iter__", lambda array: (array[row] for row in range(len(array)))
    yield mx.array, "at", property(_At)


class _At:
    """Stands in for `array.at`, so that `array.at[key].add(values)` is one operation."""

    _own = vars(mx.array)["at"].fget

    def __init__(self, array: mx.array, key: object = None) -> None:
        self._array, self._key = array, key

    def __getitem__(self, key: object) -> "_At":
        return _At(self._array, key)

    def __getattr__(self, name: str) -> Function:
        update = _watching(name, lambda array, key, x: getattr(_At._own(array)[key], name)(x))
        return lambda values: update(self._array, self._key, values)


def _watching(name: str, function: Function) -> Function:
    def watched(*args: object, **kwargs: object) -> object:
        with operation() as tape:
            if tape is None:
                return function(*args, **kwargs)
            return _perform(tape, name, function, args, kwargs)

    return watched


def _perform(
    tape: Tape,
    name: str,
    function: Function,
    args: Arguments,
    kwargs: Keywords,
) -> object:
    operands = [x for _, x in named_arrays((args, kwargs)) if isinstance(x, mx.array)]
    try:
        mx.eval(operands)
    except ValueError:  # inside `vmap`, arrays have no values
        return function(*args, **kwargs)
    seen = tape.locator.here()
    parents = tape.operands([] if name.endswith("_like") else operands, seen)
    result = function(*args, **kwargs)

    def record(array: object) -> None:
        if isinstance(array, mx.array):
            if (moved := tape.rerounded(name, parents, array)) is not None:
                array[...] = mx.array(moved, array.dtype)
            steps = steps_of(MLX_STEPS.get(name), array, *args, **kwargs)
            tape.record(name, parents, array, seen, steps=steps)

    map_arrays(record, args[0] if name == "setitem" else result)
    return result
