"""A model or a function of any framework, behind one NumPy-facing interface."""

import contextlib
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np

from triptych.verify.user_models.arrays import (
    FRAMEWORKS,
    Array,
    Framework,
    framework_of,
    from_numpy,
    is_a,
    is_float,
    map_arrays,
    to_numpy,
)
from triptych.verify.user_models.contents import Item, contents, is_module
from triptych.verify.user_models.state import is_lazy, unchanged
from triptych_specs.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from triptych.verify.user_models.modules import Module

Model: TypeAlias = Any  # their function, or their module of any framework
Call = Callable[..., Any]  # takes a model and its inputs, and returns whatever that does
Result = TypeVar("Result")


@dataclass(frozen=True)
class Weight:
    """A floating-point array that a model holds. One that is shared has its first path."""

    path: str
    array: Array
    trainable: bool = True  # False for a buffer or a running statistic


class Subject:
    """Something to call. As it stands, this class holds a function or an MLX module.

    `subject(ids)` calls it on NumPy inputs. `subject.run(call, ids)` does `call(model, ids)`.
    """

    kind = "function"

    def __init__(self, model: Model, framework: Framework) -> None:
        self.model, self.framework = model, framework

    def contents(self) -> list[Item]:
        return contents(self.model)

    def weights(self) -> dict[str, Weight]:
        items = self.contents()
        frozen = {id(array) for item in items for array in _untrained(item.value)}
        found: dict[int, Weight] = {}
        for item in items:
            array = item.value
            if framework_of(array) and is_float(array) and not _is_uninitialised(array):
                found.setdefault(id(array), Weight(item.path, array, id(array) not in frozen))
        weights: dict[str, Weight] = {}
        for weight in found.values():
            path = weight.path
            while path in weights:  # two closures may use one name
                path += "'"
            weights[path] = Weight(path, weight.array, weight.trainable)
        return weights

    def array(self, array: Array) -> Array:
        """A copy of any framework's array, as this one's."""
        return from_numpy(to_numpy(array), self.framework)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The settings under which to make its arrays and call it: products in full precision."""
        if self.framework != "jax":
            yield
            return
        import jax

        arrays = [w.array for w in self.weights().values() if framework_of(w.array) == "jax"]
        wide = jax.enable_x64.value or any(array.dtype == np.float64 for array in arrays)
        with jax.default_matmul_precision("highest"), jax.enable_x64(wide):
            yield

    def unchanged(self) -> contextlib.AbstractContextManager[None]:
        """Undoes, on exit, whatever calls inside did to the model and to random generators."""
        return unchanged(item.value for item in self.contents())

    def run(self, call: Callable[..., Result], *inputs: object, **kwargs: object) -> Result:
        """`call(model, *inputs, **kwargs)`, with each array made the framework's own."""
        with self.running():
            inputs, kwargs = map_arrays(self.array, (inputs, kwargs))
            return call(self.model, *inputs, **kwargs)

    def __call__(self, *inputs: object, **kwargs: object) -> Array:
        return self.run(lambda model, *args, **named: model(*args, **named), *inputs, **kwargs)

    def copy(self) -> Self:
        """A subject whose state a call can change without touching this one's."""
        return self


def hold(model: Model, framework: str | None = None) -> Subject:
    """Take hold of a module or a function. `framework` says which arrays a function takes.

    Without it, a function takes the arrays of the framework that it holds or mentions.
    """
    framework = "jax" if framework == "flax" else framework
    if framework is not None and framework not in FRAMEWORKS:
        hint = did_you_mean(str(framework), FRAMEWORKS)
        raise InputError(f"a framework is torch, jax, mlx or numpy, not {framework!r}{hint}")
    if isinstance(model, type):
        raise InputError(f"{model.__name__} is a class: pass a model that is built from it")
    if is_a(model, "flax.linen", "Module") and model.scope is None:
        raise InputError("a Linen module needs its variables: pass model.bind(variables)")
    if is_a(model, "mlx.nn", "Module"):
        return Subject(model, "mlx")
    if is_module(model):
        return hold_module(model)
    if not callable(model):
        raise InputError(f"expected a model or a function, not {type(model).__name__}")
    return Subject(model, framework or _likely_framework(model))


def hold_module(model: Model) -> "Module":
    """Each framework is imported only if the model is one of its own."""
    if is_a(model, "torch.nn", "Module"):
        from triptych.verify.user_models.torch_module import TorchModule

        module = TorchModule(model)
        return module.copy() if any(map(is_lazy, model.modules())) else module
    from triptych.verify.user_models.jax_modules import EquinoxModule, LinenModule, NnxModule

    if is_a(model, "flax.nnx", "Module"):
        return NnxModule(model)
    return EquinoxModule(model) if is_a(model, "equinox", "Module") else LinenModule(model)


def _likely_framework(function: Model) -> Framework:
    values = [item.value for item in contents(function)]
    held = [framework_of(value) for value in values]
    packages = [
        value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__
        for value in values
    ]
    homes = (name.partition(".")[0] for name in packages)
    mentioned = ["jax" if home in ("jaxlib", "flax", "equinox") else home for home in homes]
    candidates: tuple[Framework, ...] = ("jax", "mlx", "torch")
    for evidence in (held, mentioned):
        if (likeliest := max(candidates, key=evidence.count)) in evidence:
            return likeliest
    return "numpy"


def _untrained(value: Model) -> list[object]:
    """The arrays that a module or a variable holds, but not as parameters."""
    if is_a(value, "torch.nn", "Module"):
        return [*value._buffers.values(), *vars(value).values()]
    if is_a(value, "mlx.nn", "Module"):
        return [item for key, item in value.items() if key.startswith("_")]
    if is_a(value, "flax.nnx", "Module"):
        return [*vars(value).values()]
    if is_a(value, "flax.nnx", "Variable") and not is_a(value, "flax.nnx", "Param"):
        return [value.get_raw_value()]
    if is_a(value, "flax.linen", "Module") and value.scope:
        others = [tree for name, tree in value.variables.items() if name != "params"]
        return [item.value for item in contents(others)]
    return []


def _is_uninitialised(array: Array) -> bool:
    return is_a(array, "torch.nn.parameter", "UninitializedTensorMixin")
