"""How a model reports its intermediate values without knowing who is listening."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar, runtime_checkable

Array = TypeVar("Array")


@runtime_checkable
class Record(Protocol):
    """Takes a module's result and named intermediates, and hands the result back."""

    def __call__(self, module: object, result: Array, /, **intermediates: Any) -> Array: ...


def no_record(module: object, result: Array, /, **intermediates: Any) -> Array:
    """The `Record` of an ordinary call: keeps nothing."""
    return result


class Recorder:
    """The `Record` behind `Transformer.trace`: keeps each value under its module's path."""

    def __init__(self, named_modules: Iterable[tuple[str, object]]) -> None:
        self._paths = {id(module): path for path, module in named_modules}
        self.values: dict[str, Any] = {}

    def __call__(self, module: object, result: Array, /, **intermediates: Any) -> Array:
        path = self._paths[id(module)]
        self.values |= {f"{path}.{name}": value for name, value in intermediates.items()}
        self.values[path] = result
        return result
