"""A Flax NNX, Flax Linen or Equinox model under examination, as a function of its arrays."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.extend import core

from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Ids
from triptych.verify.check.modules.flow import Flow, Operation, Origin, Tensor, merged
from triptych.verify.check.modules.models import Call, Model, holds_sinusoids

_OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(("gather", "dynamic_slice"), "lookup"),
    **dict.fromkeys(("dot_general", "conv_general_dilated"), "product"),
    **dict.fromkeys(("rsqrt", "sqrt"), "root"),
    "mul": "multiply",
    "div": "divide",
}


class JaxModel(Model):
    tree: Any  # holds its arrays

    def __init__(self, module: Any) -> None:
        self.module, self._calm = module, False
        self.ways_to_stop_dropout = {"its dropout layers switched off": self._without_dropout}
        self._compiled: dict[tuple[Call, bool], Any] = {}

    @abstractmethod
    def _call(self, tree: Any, call: Call, src: Any, tgt: Any) -> Any:
        """Build the model from a tree like `self.tree`, and call it."""

    @abstractmethod
    def _is_learned(self, path: str, array: Any) -> bool: ...

    def run(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        # Compiling the whole call takes a fraction of the time that compiling each step does.
        function, key = partial(self._apply, call), (call, self._calm)
        arguments = self._values, _ids(src), _ids(tgt)
        if compiled := self._compiled.setdefault(key, jax.jit(function)):
            try:
                return compiled(*arguments)
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # the code needs values
                self._compiled[key] = None
        return function(*arguments)

    def trace(self, call: Call, src: Ids | None, tgt: Ids | None) -> Flow:
        flow, values = Flow(), dict(sorted(self._values.items()))
        weights = [Origin((Tensor(path, array.shape),)) for path, array in values.items()]
        given = {"encoder": src, "decoder": tgt}
        sides: dict[Any, Ids] = {side: ids for side, ids in given.items() if ids is not None}
        if self._compiled.get((call, False), True):
            closed = jax.make_jaxpr(partial(self._apply, call))(values, _ids(src), _ids(tgt))
            inputs = [*weights, *(Origin(sides=frozenset([side])) for side in sides)]
            flow.output = _walk(flow, closed.jaxpr, inputs)[0]
            return flow

        def with_known_ids(values: Mapping[str, Any]) -> Any:
            with jax.ensure_compile_time_eval():
                return self._apply(call, values, _ids(src), _ids(tgt))

        closed = jax.make_jaxpr(with_known_ids)(values)
        constants = [
            Origin(
                sides=frozenset(
                    s for s, x in sides.items() if np.array_equal(x.ravel(), np.ravel(c))
                )
            )
            for c in closed.consts
        ]
        flow.output = _walk(flow, closed.jaxpr, weights, constants)[0]
        return flow

    def parameters(self) -> Mapping[str, Any]:
        return self._values

    def rewrite(self, path: str, write: Callable[[HostArray], None]) -> None:
        array = np.array(self._values[path])
        write(array)
        self._values[path] = jnp.asarray(array)

    @cached_property
    def _paths(self) -> dict[int, str]:
        """A shared array has its first path."""
        paths: dict[int, str] = {}
        for keys, leaf in jax.tree.leaves_with_path(self.tree):
            path = jax.tree_util.keystr(keys, simple=True, separator=".")
            is_float = isinstance(leaf, jax.Array | np.ndarray) and "float" in str(leaf.dtype)
            if is_float and self._is_learned(path, leaf) and not holds_sinusoids(np.asarray(leaf)):
                paths.setdefault(id(leaf), path.removeprefix("params.").removesuffix(".value"))
                if leaf.dtype.itemsize == 2:
                    self.half_precision = str(leaf.dtype)
        return paths

    @cached_property
    def _values(self) -> dict[str, Any]:
        leaves = (leaf for leaf in jax.tree.leaves(self.tree) if id(leaf) in self._paths)
        return {self._paths[id(leaf)]: jnp.asarray(leaf, jnp.float32) for leaf in leaves}

    def _apply(self, call: Call, values: Mapping[str, Any], src: Any, tgt: Any) -> Any:
        tree = jax.tree.map(lambda leaf: values.get(self._paths.get(id(leaf), ""), leaf), self.tree)
        with jax.default_matmul_precision("highest"):  # a GPU would use TF32
            return self._call(tree, call, src, tgt)

    @contextlib.contextmanager
    def _without_dropout(self) -> Iterator[None]:
        self._calm = True
        try:
            yield
        finally:
            self._calm = False


class NnxModel(JaxModel):
    def __init__(self, original: nnx.Module) -> None:
        super().__init__(nnx.clone(original))
        dropouts = [m for _, m in nnx.iter_modules(original) if isinstance(m, nnx.Dropout)]
        self.was_training = any(not dropout.deterministic for dropout in dropouts)
        self.module.eval()
        self._graph, self.tree = nnx.split(self.module)
        self._learned = set(map(id, jax.tree.leaves(nnx.state(self.module, nnx.Param))))

    def _is_learned(self, path: str, array: Any) -> bool:
        return id(array) in self._learned

    def _call(self, tree: Any, call: Call, src: Any, tgt: Any) -> Any:
        module = nnx.merge(self._graph, tree, copy=True)
        if self._calm:
            module.set_attributes(nnx.Dropout, rate=0.0, raise_if_not_found=False)
            module.set_attributes(dropout_rate=0.0, raise_if_not_found=False)
        return call(module, src, tgt)


class LinenModel(JaxModel):
    """A module that is not bound gets its variables from its first call."""

    def __init__(self, original: linen.Module) -> None:
        module, self.tree = original.unbind() if original.scope else (original, None)
        super().__init__(module)
        self._keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}

    def run(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        if self.tree is None:
            initialise = linen.init(lambda module: call(module, _ids(src), _ids(tgt)), self.module)
            self.tree = initialise(self._keys)
        return super().run(call, src, tgt)

    def _is_learned(self, path: str, array: Any) -> bool:
        return path.startswith("params.")

    def _call(self, tree: Any, call: Call, src: Any, tgt: Any) -> Any:
        def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            is_dropout = (
                isinstance(context.module, linen.Dropout) and context.method_name == "__call__"
            )
            return args[0] if self._calm and is_dropout else method(*args, **kwargs)

        with linen.intercept_methods(intercept):
            return linen.apply(call, self.module)(tree, src, tgt, rngs=self._keys)


class EquinoxModel(JaxModel):
    def __init__(self, original: Any) -> None:
        import equinox

        super().__init__(equinox.nn.inference_mode(original))
        self.tree, self._dropout = self.module, equinox.nn.Dropout

    def _is_learned(self, path: str, array: Any) -> bool:
        """Equinox keeps masks and rotary tables as it keeps weights, so their values must tell."""
        values = np.asarray(array, np.float32).squeeze()
        if values.ndim < 2:
            return not (values.size > 1 and values[0] == 1 and (np.diff(values) < 0).all())
        first, size = set(values.reshape(-1, values.shape[-1])[0]), np.abs(values).max()
        return not (
            (len(first) == 2 < values.shape[-1])
            or (first in ({0}, {1}) and 0.8 < size <= 1 and np.ptp(values) > 0)
        )

    def _call(self, tree: Any, call: Call, src: Any, tgt: Any) -> Any:
        def is_dropout(node: Any) -> bool:
            return isinstance(node, self._dropout)

        if self._calm:
            tree = jax.tree.map(
                lambda x: self._dropout(0.0) if is_dropout(x) else x, tree, is_leaf=is_dropout
            )
        return call(tree, src, tgt)


def _ids(ids: Ids | None) -> jax.Array | None:
    return None if ids is None else jnp.asarray(ids.astype(np.int32))


def _walk(
    flow: Flow, jaxpr: core.Jaxpr, inputs: Sequence[Origin], constants: Sequence[Origin] = ()
) -> list[Origin]:
    """The origins of a jaxpr's results."""
    origins = dict(zip((*jaxpr.invars, *jaxpr.constvars), (*inputs, *constants), strict=False))

    def origin(atom: Any) -> Origin:
        return origins.get(atom, Origin()) if isinstance(atom, core.Var) else Origin()

    for equation in jaxpr.eqns:
        results = _results(flow, equation, [origin(atom) for atom in equation.invars])
        origins.update(zip(equation.outvars, results, strict=True))
    return [origin(atom) for atom in jaxpr.outvars]


def _results(flow: Flow, equation: core.JaxprEqn, operands: list[Origin]) -> list[Origin]:
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return _scanned(flow, params, operands)
    for value in params.values():
        inner = getattr(value, "jaxpr", value)
        if isinstance(inner, core.Jaxpr) and len(inner.invars) == len(operands):
            return _walk(flow, inner, operands)
    if name == "transpose" and operands[0].tensors:
        return [replace(operands[0], flipped=not operands[0].flipped)]
    out_first, width = False, 0
    if name == "dot_general":
        side = int(bool(operands[1].tensors))
        shape, summed = equation.invars[side].aval.shape, params["dimension_numbers"][0][side]  # type: ignore[attr-defined]
        out_first = (len(shape) - 1 in summed) != operands[side].flipped
        width = int(np.prod([shape[axis] for axis in summed]))
    return [flow.step(_OPERATIONS.get(name, "other"), operands, out_first, width)] * len(
        equation.outvars
    )


def _scanned(flow: Flow, params: Mapping[str, Any], operands: list[Origin]) -> list[Origin]:
    """A scan over stacked tensors is so many layers. Any other is followed once."""
    fixed, carried = params["num_consts"], params["num_carry"]
    carry, stacked = operands[fixed : fixed + carried], operands[fixed + carried :]
    steps = range(params["length"] if any(origin.tensors for origin in stacked) else 1)
    collected = []
    for step in reversed(steps) if params["reverse"] else steps:
        slices = [replace(x, tensors=tuple(tensor[step] for tensor in x.tensors)) for x in stacked]
        results = _walk(flow, params["jaxpr"].jaxpr, [*operands[:fixed], *carry, *slices])
        carry = results[:carried]
        collected.append(results[carried:])
    return [*carry, *map(merged, zip(*collected, strict=True))]
