"""A model or a function of any framework, behind one NumPy-facing interface."""

import contextlib
import copy
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.user_models.arrays import (
    FRAMEWORKS,
    Framework,
    framework_of,
    from_numpy,
    is_a,
    is_float,
    joined,
    map_arrays,
    to_numpy,
)
from triptych.verify.user_models.contents import Item, contents
from triptych.verify.user_models.state import is_lazy, unchanged
from triptych_specs.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Weight:
    """A floating-point array that a model holds. One that is shared has its first path."""

    path: str
    array: Any  # the framework's own
    trainable: bool = True  # False for a buffer or a running statistic


class Subject:
    """Something to call. As it stands, this class holds a plain function.

    `subject(ids)` calls it on NumPy inputs. `subject.run(call, ids)` does `call(model, ids)`.
    To run a module on other weights, `load` them into a `copy()`.
    """

    kind = "function"

    def __init__(self, model: Any, framework: Framework) -> None:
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

    def array(self, array: Any) -> Any:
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

    def run(self, call: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Any:
        """`call(model, *inputs, **kwargs)`, with each array made the framework's own."""
        with self.running():
            inputs, kwargs = map_arrays(self.array, (inputs, kwargs))
            return call(self.model, *inputs, **kwargs)

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.run(lambda model, *args, **named: model(*args, **named), *inputs, **kwargs)

    def copy(self) -> Self:
        """A subject whose weights and mode can be changed without touching this one's."""
        return type(self)(self._copied(), self.framework)

    def load(self, values: Mapping[str, HostArray]) -> None:
        """Replace the weights at these paths, keeping their dtypes. It is meant for a `copy()`."""
        raise InputError("a function's weights cannot be replaced: pass the model itself")

    def eval(self) -> None:
        """Switch dropout off, where the model has a switch. It is meant for a `copy()`."""

    def _copied(self) -> Any:
        return self.model


class TorchModule(Subject):
    kind = "torch"

    def array(self, array: Any) -> Any:
        tensor, first = super().array(array), next(self.model.parameters(), None)
        return tensor if first is None else tensor.to(first.device)

    def load(self, values: Mapping[str, HostArray]) -> None:
        weights = self.weights()
        for path, value in values.items():
            weights[path].array.detach().copy_(from_numpy(value, "torch"))

    def eval(self) -> None:
        self.model.eval()

    def copy_with(self, copies: dict[int, Any]) -> Self:
        """`copies` is deepcopy's memo: it may name replacements, and receives every copy."""
        return type(self)(self._copied(copies), self.framework)

    def _copied(self, copies: dict[int, Any] | None = None) -> Any:
        import torch

        # Tutorials keep their last attention weights, whose graph deepcopy refuses.
        kept = [item.value for item in self.contents() if isinstance(item.value, torch.Tensor)]
        memo = {} if copies is None else copies
        memo |= {id(tensor): tensor.detach() for tensor in kept if not tensor.is_leaf}
        try:
            with torch.inference_mode(False):
                return copy.deepcopy(self.model, memo)
        except Exception as error:  # their attributes can fail to copy in any way
            reason = str(error).partition("\n")[0]
            raise InputError(f"a copy must run, but copy.deepcopy failed: {reason}") from error


class NnxModule(Subject):
    kind = "nnx"

    def load(self, values: Mapping[str, HostArray]) -> None:
        held = {i.path: i.value for i in self.contents() if is_a(i.value, "flax.nnx", "Variable")}
        for path, value in values.items():
            held[path].set_value(_like(held[path].get_value(), value))

    def eval(self) -> None:
        self.model.eval()

    def _copied(self) -> Any:
        from flax import nnx

        return nnx.clone(self.model)


class LinenModule(Subject):
    """A module that is bound to its variables. Paths leave out the collection's name."""

    kind = "linen"

    def load(self, values: Mapping[str, HostArray]) -> None:
        def replaced(tree: Any, path: str) -> Any:
            if isinstance(tree, Mapping):
                return {key: replaced(item, joined(path, key)) for key, item in tree.items()}
            return _like(tree, values[path]) if path in values else tree

        scope = self.model.scope
        variables = {name: replaced(tree, "") for name, tree in self.model.variables.items()}
        self.model = self.model.bind(variables, rngs=scope.rngs, mutable=scope.mutable)

    def _copied(self) -> Any:
        twin = LinenModule(self.model, "jax")
        twin.load({})
        return twin.model


class EquinoxModule(Subject):
    kind = "equinox"

    def load(self, values: Mapping[str, HostArray]) -> None:
        import jax

        weights = self.weights()
        new = {id(weights[path].array): _like(weights[path].array, x) for path, x in values.items()}
        self.model = jax.tree.map(lambda leaf: new.get(id(leaf), leaf), self.model)

    def eval(self) -> None:
        import equinox

        self.model = equinox.nn.inference_mode(self.model)


def hold(model: Any, framework: str | None = None) -> Subject:
    """Take hold of a module or a function. `framework` says which arrays a function takes.

    Without it, a function takes the arrays of the framework that it holds or mentions.
    """
    framework = "jax" if framework == "flax" else framework
    if framework is not None and framework not in FRAMEWORKS:
        hint = did_you_mean(str(framework), FRAMEWORKS)
        raise InputError(f"a framework is torch, jax or numpy, not {framework!r}{hint}")
    if isinstance(model, type):
        raise InputError(f"{model.__name__} is a class: pass a model that is built from it")
    if is_a(model, "torch.nn", "Module"):
        return _hold_torch(getattr(model, "_orig_mod", model))  # what torch.compile wrapped
    if is_a(model, "flax.nnx", "Module"):
        return NnxModule(model, "jax")
    if is_a(model, "flax.linen", "Module"):
        if model.scope is None:
            raise InputError("a Linen module needs its variables: pass model.bind(variables)")
        return LinenModule(model, "jax")
    if is_a(model, "equinox", "Module"):
        return EquinoxModule(model, "jax")
    if not callable(model):
        raise InputError(f"expected a model or a function, not {type(model).__name__}")
    return Subject(model, framework or _likely_framework(model))


def _hold_torch(model: Any) -> Subject:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("the model is on the meta device, where it cannot compute anything")
    subject = TorchModule(model, "torch")
    return subject.copy() if any(map(is_lazy, model.modules())) else subject


def _likely_framework(function: Any) -> Framework:
    values = [item.value for item in contents(function)]
    held = [framework_of(value) for value in values]
    packages = [
        value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__
        for value in values
    ]
    homes = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "flax": "jax", "equinox": "jax"}
    mentioned = [homes.get(name.partition(".")[0]) for name in packages]
    for evidence in (held, mentioned):
        if "torch" in evidence or "jax" in evidence:
            return "torch" if evidence.count("torch") > evidence.count("jax") else "jax"
    return "numpy"


def _like(old: Any, value: HostArray) -> Any:
    return from_numpy(value.astype(old.dtype), "jax")


def _untrained(value: Any) -> list[Any]:
    """The arrays that a module or a variable holds, but not as parameters."""
    if is_a(value, "torch.nn", "Module"):
        return [*value._buffers.values(), *vars(value).values()]
    if is_a(value, "flax.nnx", "Variable") and not is_a(value, "flax.nnx", "Param"):
        return [value.get_raw_value()]
    if is_a(value, "flax.linen", "Module") and value.scope:
        others = [tree for name, tree in value.variables.items() if name != "params"]
        return [item.value for item in contents(others)]
    return []


def _is_uninitialised(array: Any) -> bool:
    return is_a(array, "torch.nn.parameter", "UninitializedTensorMixin")
