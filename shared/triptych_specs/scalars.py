"""NumPy's numbers as Python's own, which never overflow and which JSON and pydantic accept."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def python_value(value: Any) -> Any:
    """A NumPy scalar as a number, and an array as a list. This does not import NumPy."""
    is_numpy = type(value).__module__ == "numpy" and hasattr(value, "tolist")
    return value.tolist() if is_numpy else value


def python_values(value: Any) -> Any:
    """The same, at any depth of dicts, lists and tuples."""
    if type(value) is dict:
        return {key: python_values(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(python_values, value))
    return python_value(value)


def with_python_numbers(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a public function that computes with its sizes, or reports them."""

    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> Result:
        return function(*map(python_value, arguments), **python_values(keywords))

    return wrapped
