"""Any framework's arrays and modules, told apart without importing a framework."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from triptych.models.running.backends import HostArray

# An array of whichever framework their model is in. No static type can say which that is.
Array: TypeAlias = Any
Arguments = Sequence[Array]
Keywords = Mapping[str, Array]
Framework = Literal["torch", "jax", "mlx", "numpy"]
FRAMEWORKS: tuple[Framework, ...] = ("torch", "jax", "mlx", "numpy")


def is_a(value: object, module: str, name: str) -> bool:
    """Whether it is a `module.name`. It cannot be, unless that module has been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def framework_of(value: object) -> Framework | None:
    """Whose array this is, or None if it is no array."""
    if isinstance(value, np.ndarray | np.generic):
        return "numpy"
    if is_a(value, "torch", "Tensor"):
        return "torch"
    if is_a(value, "mlx.core", "array"):
        return "mlx"
    return "jax" if is_a(value, "jax", "Array") else None


def is_float(array: Array) -> bool:
    return "float" in str(array.dtype)


def to_numpy(array: Array) -> HostArray:
    """The array in its own dtype, bfloat16 included. It shares memory where it can."""
    if (framework := framework_of(array)) == "mlx":
        import mlx.core as mx

        if array.dtype == mx.bfloat16:
            return np.asarray(array.view(mx.int16)).view(ml_dtypes.bfloat16)
        return np.asarray(copy.copy(array))  # which keeps the memory if `array` is written to
    if framework != "torch":
        return np.asarray(array)
    import torch

    if array.dtype == torch.bfloat16:
        return array.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return array.numpy(force=True)


def from_numpy(array: HostArray, framework: Framework) -> Array:
    """A copy, as the framework's own array."""
    array = np.array(array, order="C")
    if framework == "jax":
        import jax.numpy as jnp

        return jnp.asarray(array)
    if framework == "mlx":
        import mlx.core as mx

        return mx.array(array)
    if framework == "torch":
        import torch

        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    return array


def map_arrays(function: Callable[[Array], object], tree: Any) -> Any:
    """The same dicts, lists and tuples, with `function` applied to each array."""
    if framework_of(tree):
        return function(tree)
    if type(tree) is dict:
        return {key: map_arrays(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_arrays(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def named_arrays(tree: object, path: str = "") -> Iterator[tuple[str, Array]]:
    """Each array or number in nested containers, under a path such as "states.0"."""
    items: Iterable[tuple[object, object]] = ()
    if framework_of(tree) or isinstance(tree, int | float):
        yield path, tree
    elif isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, list | tuple):
        items = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif dataclasses.is_dataclass(tree):
        items = [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    elif is_a(tree, "types", "SimpleNamespace"):
        items = vars(tree).items()
    for key, item in items:
        yield from named_arrays(item, joined(path, key))


def joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path and key != "" else f"{path}{key}"
