"""Everything that a model or a function holds, found by walking its attributes and its closure."""

import functools
import inspect
import operator
import os
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triptych.verify.user_models.arrays import framework_of, is_a, joined

_LIBRARIES = (
    *("torch", "jax", "jaxlib", "flax", "equinox", "haiku", "optax", "numpy", "scipy"),
    *("mlx", "mlx.core"),  # the first has no file of its own
    *("einops", "opt_einsum", "ml_dtypes", "jaxtyping", "beartype", "typeguard", "_pytest"),
)
_OURS = str(Path(__file__).parents[2]) + os.sep
_DEEPEST = 24

Put = Callable[[Any], None]
Part = tuple[object, object, Put | None]


@dataclass(frozen=True)
class Item:
    path: str
    value: Any
    put: Put | None = None  # replaces it where it is held, if that can be done


def is_module(value: object) -> bool:
    homes = ("torch.nn", "flax.nnx", "flax.linen", "equinox", "mlx.nn")
    return any(is_a(value, home, "Module") for home in homes)


@functools.cache
def is_library_file(file: str) -> bool:
    """Whether code belongs to a framework, to Python or to us, and so to no model."""
    if file.startswith((_OURS, "<frozen", "<@beartype")):
        return True
    homes = [getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES]
    if file.startswith(tuple(str(Path(home).parent) + os.sep for home in homes if home)):
        return True
    return file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file


def contents(root: object) -> list[Item]:
    """Each object within reach, once, under its first path. Arrays come once for each path."""
    found: list[Item] = []
    seen: set[int] = set()
    # What a function closes over comes before what the functions that it calls do.
    functions = deque([Item("", root)])

    def visit(item: Item, depth: int) -> None:
        if framework_of(item.value):
            found.append(item)
        elif id(item.value) not in seen and depth < _DEEPEST:
            seen.add(id(item.value))
            found.append(item)
            for key, value, put in _parts(item.value, item.put):
                if isinstance(value, types.FunctionType):
                    functions.append(Item("", value))
                elif not isinstance(value, str | bytes | int | float | type | None):
                    visit(Item(joined(item.path, key), value, put), depth + 1)

    while functions:
        visit(functions.popleft(), 0)
    return found


def _parts(value: Any, put: Put | None) -> Iterator[Part]:
    if is_a(value, "flax.nnx", "Variable"):
        yield "", value.get_raw_value(), None
    elif is_a(value, "flax.linen", "Module"):
        for collection in (value.variables if value.scope else {}).values():
            yield "", collection, None
    elif is_a(value, "torch.nn", "Module"):
        for held in (value._parameters, value._buffers, value._modules):
            yield from ((key, item, None) for key, item in held.items())
        yield from (part for part in _entries(vars(value)) if part[0] not in _torch_internals())
    elif isinstance(value, dict):
        yield from _entries(value)
        yield from _attributes(value) if is_module(value) else ()  # as MLX's is a dict
    elif isinstance(value, types.MappingProxyType) or is_a(value, "flax.core", "FrozenDict"):
        yield from ((key, item, None) for key, item in value.items())
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield index, item, functools.partial(value.__setitem__, index)
    elif isinstance(value, tuple):
        yield from _members(value, getattr(value, "_fields", range(len(value))), put)
    elif isinstance(value, functools.partial):
        yield "", value.func, None
        yield "", value.args, functools.partial(_put_arguments, value)
        yield from _entries(value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (("", item, None) for item in (value.__self__, value.__func__))
    elif isinstance(value, types.FunctionType):
        yield from _closure(value)
    elif not isinstance(value, types.ModuleType):
        yield from _attributes(value)


def _attributes(value: object) -> Iterator[Part]:
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict):
        return
    if "__wrapped__" in attributes:  # as `jit` leaves it
        yield "", attributes["__wrapped__"], None
        return
    home = type(value).__module__.partition(".")[0]
    is_theirs = home not in (*_LIBRARIES, *sys.stdlib_module_names) or home == "__main__"
    is_record = isinstance(value, types.SimpleNamespace | Mapping)
    if is_theirs or is_record or is_module(value) or is_a(value, "flax.nnx", "Pytree"):
        yield from (part for part in _entries(attributes) if not str(part[0]).startswith("_pytree"))
        yield "", inspect.getattr_static(type(value), "__call__", None), None


def _closure(function: types.FunctionType) -> Iterator[Part]:
    yield "", getattr(function, "__wrapped__", None), None
    code = function.__code__
    if is_library_file(code.co_filename) and not code.co_filename.startswith(_OURS):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # which is empty
            yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    if defaults := function.__defaults__:
        names = code.co_varnames[: code.co_argcount][-len(defaults) :]
        yield from _members(defaults, names, functools.partial(setattr, function, "__defaults__"))
    yield from _entries(function.__kwdefaults__ or {})
    if not code.co_filename.startswith(_OURS) and "-packages" not in code.co_filename:
        mentioned = _names_in(code)
        yield from (part for part in _entries(function.__globals__) if part[0] in mentioned)


def _members(
    members: tuple[object, ...], keys: Iterable[object], put: Put | None
) -> Iterator[Part]:
    """A member of a tuple is replaced by replacing the tuple."""
    current = list(members)

    def put_member(index: int, member: object) -> None:
        assert put is not None
        current[index] = member
        is_as_it_was = all(map(operator.is_, current, members))
        put(members if is_as_it_was else getattr(members, "_make", tuple)(current))

    for index, key in enumerate(keys):
        yield key, members[index], functools.partial(put_member, index) if put else None


def _put_arguments(partial: Any, arguments: tuple[object, ...]) -> None:
    partial.__setstate__((partial.func, arguments, partial.keywords, vars(partial)))


def _names_in(code: types.CodeType) -> set[str]:
    inner = [item for item in code.co_consts if isinstance(item, types.CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))


def _entries(entries: dict[Any, Any]) -> Iterator[Part]:
    for key, item in list(entries.items()):
        yield key, item, functools.partial(entries.__setitem__, key)


@functools.cache
def _torch_internals() -> set[str]:
    return set(vars(sys.modules["torch.nn"].Module()))
