"""Somebody's Flax NNX, Flax Linen or Equinox module.

Each library is imported where it is used, because a user may have only one of them.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from triptych.models.running.backends import HostArray
from triptych.verify.user_models.arrays import Array
from triptych.verify.user_models.modules import Mode, Module
from triptych.verify.user_models.subjects import Call, Model


class JaxModule(Module):
    """It is run as a function of its parameters, so the model itself keeps its own."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, "jax")
        self._has_dropout = True
        # None for a call that needs values, and so cannot be compiled.
        self._compiled: dict[tuple[Call, bool], Callable[..., Array] | None] = {}

    @abstractmethod
    def _tree(self) -> PyTree:
        """What holds its arrays."""

    @abstractmethod
    def _call(self, tree: PyTree, call: Call, *inputs: Array | None) -> Array:
        """Build the model from a tree like its own, and call it."""

    def run_rewritten(self, call: Call, *inputs: HostArray | None) -> Array:
        # Compiling the whole call takes a fraction of the time that compiling each step does.
        function, key = partial(self._apply, call), (call, self._has_dropout)
        arrays = [None if x is None else jnp.asarray(x) for x in inputs]
        if compiled := self._compiled.setdefault(key, jax.jit(function)):
            try:
                return compiled(self._values, *arrays)
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                self._compiled[key] = None
        return function(self._values, *arrays)

    def rewrite(self, path: str, write: Callable[[HostArray], None]) -> None:
        array = np.array(self._values[path])
        write(array)
        self._values[path] = jnp.asarray(array)

    @property
    def ways_to_stop_dropout(self) -> Mapping[str, Mode]:
        return {"its dropout layers switched off": self._without_dropout}

    def _is_learned(self, array: Array) -> bool:
        return id(array) in self._leaves

    @cached_property
    def _leaves(self) -> set[int]:
        return set(map(id, jax.tree.leaves(self._tree())))

    @cached_property
    def _values(self) -> dict[str, jax.Array]:
        halves = (str(x.dtype) for x in self.parameters.values() if x.dtype.itemsize == 2)
        self.half_precision = next(halves, None)
        return {path: jnp.asarray(x, jnp.float32) for path, x in self.parameters.items()}

    def _apply(self, call: Call, values: Mapping[str, Array], *inputs: Array | None) -> Array:
        new = {id(self.parameters[path]): array for path, array in values.items()}
        tree = jax.tree.map(lambda leaf: new.get(id(leaf), leaf), self._tree())
        with jax.default_matmul_precision("highest"):  # a GPU would use TF32
            return self._call(tree, call, *inputs)

    @contextlib.contextmanager
    def _without_dropout(self) -> Iterator[None]:
        self._has_dropout = False
        try:
            yield
        finally:
            self._has_dropout = True


class NnxModule(JaxModule):
    kind = "nnx"

    def copy(self) -> Self:
        from flax import nnx

        return type(self)(nnx.clone(self.model))

    def private_copy(self) -> Self:
        twin = self.copy()
        twin.model.eval()
        return twin

    def _tree(self) -> PyTree:
        from flax import nnx

        return nnx.state(self.model)

    def _call(self, tree: PyTree, call: Call, *inputs: Array | None) -> Array:
        from flax import nnx

        model = nnx.merge(nnx.graphdef(self.model), tree, copy=True)
        if not self._has_dropout:
            model.set_attributes(nnx.Dropout, rate=0.0, raise_if_not_found=False)
            model.set_attributes(dropout_rate=0.0, raise_if_not_found=False)
        return call(model, *inputs)


class LinenModule(JaxModule):
    """Paths leave out the collection's name. An unbound module gets variables from a first call."""

    kind = "linen"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}

    def private_copy(self) -> Self:
        if self.model.scope is None:
            return type(self)(self.model)
        return type(self)(self.model.bind(self._tree(), rngs=self._keys))

    def run_rewritten(self, call: Call, *inputs: HostArray | None) -> Array:
        from flax import linen

        if self.model.scope is None:
            arrays = [None if x is None else jnp.asarray(x) for x in inputs]
            variables = linen.init(call, self.model)(self._keys, *arrays)
            self.model = self.model.bind(variables, rngs=self._keys)
        return super().run_rewritten(call, *inputs)

    def _tree(self) -> PyTree:
        return self.model.variables

    def _call(self, tree: PyTree, call: Call, *inputs: Array | None) -> Array:
        from flax import linen

        def skip_dropout(
            method: Call,
            args: tuple[Array, ...],
            kwargs: Mapping[str, object],
            context: linen.module.InterceptorContext,
        ) -> Array:
            is_call = context.method_name == "__call__"
            is_skipped = isinstance(context.module, linen.Dropout) and not self._has_dropout
            return args[0] if is_call and is_skipped else method(*args, **kwargs)

        with linen.intercept_methods(skip_dropout):
            return linen.apply(call, self.model.unbind()[0])(tree, *inputs, rngs=self._keys)


class EquinoxModule(JaxModule):
    kind = "equinox"

    def private_copy(self) -> Self:
        import equinox

        rebuilt = jax.tree.map(lambda leaf: leaf, self.model)  # so that no submodule is shared
        return type(self)(equinox.nn.inference_mode(rebuilt))

    def _is_learned(self, array: Array) -> bool:
        """Equinox keeps masks and rotary tables as it keeps weights, so their values must tell."""
        values = np.asarray(array, np.float32).squeeze()
        if not super()._is_learned(array) or not values.size:
            return False
        if values.ndim < 2:
            are_frequencies = values.size > 1 and values[0] == 1 and (np.diff(values) < 0).all()
            return not are_frequencies
        first = set(values.reshape(-1, values.shape[-1])[0])
        is_mask = len(first) == 2 < values.shape[-1]
        is_rotation = first in ({0}, {1}) and 0.8 < np.abs(values).max() <= 1 and np.ptp(values) > 0
        return not (is_mask or is_rotation)

    def _tree(self) -> PyTree:
        return self.model

    def _call(self, tree: PyTree, call: Call, *inputs: Array | None) -> Array:
        from equinox.nn import Dropout

        def is_dropout(node: object) -> bool:
            return isinstance(node, Dropout)

        if not self._has_dropout:
            tree = jax.tree.map(
                lambda x: Dropout(0.0) if is_dropout(x) else x, tree, is_leaf=is_dropout
            )
        return call(tree, *inputs)
