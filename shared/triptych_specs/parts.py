"""Running a module with some of its parts replaced, in any framework and without changing it."""

from collections.abc import Callable
from typing import Any, TypeVar

Module = TypeVar("Module")


def replaced(module: Module, /, **parts: object) -> Module:
    """A copy to call, with other parts under these names. It shares the rest, weights included."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **parts)
    return copy


def with_kernels(layer: Module, /, **wrappers: Callable[[Any], object]) -> Module:
    """A copy of a layer in which each named attention, if it has one, has its kernel wrapped."""
    attentions = {
        name: replaced(attention, kernel=wrap(attention.kernel))
        for name, wrap in wrappers.items()
        if (attention := getattr(layer, name, None)) is not None
    }
    return replaced(layer, **attentions)


def attentions(layer: Any) -> list[Any]:
    """A layer's self-attention, and its cross-attention if it has one."""
    names = ("self_attention", "cross_attention")
    return [getattr(layer, name) for name in names if hasattr(layer, name)]
