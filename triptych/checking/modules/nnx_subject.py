"""A Flax NNX model under examination."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from triptych.checking.modules.inventory import Call, Subject, Tensor, Use, holds_sinusoids
from triptych.running.backends import HostArray
from triptych.running.batches import Ids


class NnxSubject(Subject):
    def __init__(self, model: nnx.Module) -> None:
        self.model = nnx.clone(model)
        dropouts = [module for module in self.modules() if isinstance(module, nnx.Dropout)]
        self.was_training = any(not dropout.deterministic for dropout in dropouts)
        self.model.eval()
        self._compiled: dict[Call, Call | None] = {}
        self._parameters = _parameters(self.model)
        tables = {id(m.embedding) for m in self.modules() if isinstance(m, nnx.Embed)}
        self.tensors = {
            name: Tensor(
                name,
                parameter.shape,
                "table" if id(parameter) in tables else "",
                holds_sinusoids(np.asarray(parameter.get_value(), np.float32)),
            )
            for name, parameter in self._parameters.items()
        }

    def modules(self) -> list[Any]:
        return [module for _, module in nnx.iter_modules(self.model)]

    def run(self, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
        # Compiling the whole call takes a fraction of the time that compiling each step does.
        if compiled := self._compiled.setdefault(call, nnx.jit(lambda *args: call(*args))):
            try:
                return _run(self.model, compiled, src, tgt)
            except Exception:  # code that needs values, or fails anyway and will do so again
                self._compiled[call] = None
        return _run(self.model, call, src, tgt)

    def record(self, call: Call, src: Ids | None, tgt: Ids | None) -> list[Use]:
        model = nnx.clone(self.model)
        uses: list[Use] = []
        looking_up: list[Ids | None] = []

        def listen(name: str) -> Any:
            def on_read(_: nnx.Variable, value: Any) -> Any:
                uses.append(Use(name, *looking_up[-1:]))
                return value

            return on_read

        def look_up(embed: nnx.Embed, ids: Any, *args: Any, **kwargs: Any) -> Any:
            looking_up.append(None if isinstance(ids, jax.core.Tracer) else np.asarray(ids))
            try:
                return type(embed).__mro__[1].__call__(embed, ids, *args, **kwargs)
            finally:
                looking_up.pop()

        for name, parameter in _parameters(model).items():
            parameter.set_metadata(on_get_value=listen(name))
        for _, module in list(nnx.iter_modules(model)):
            if isinstance(module, nnx.Embed):
                listening = type(type(module).__name__, (type(module),), {"__call__": look_up})
                object.__setattr__(module, "__class__", listening)
        src_ids, tgt_ids = _ids(src), _ids(tgt)
        try:  # tracing shows the order without computing anything
            uses.clear()
            nnx.eval_shape(lambda model: call(model, src_ids, tgt_ids), model)
        except Exception:
            uses.clear()
            call(model, src_ids, tgt_ids)
        return uses

    def load(self, values: Mapping[str, HostArray]) -> None:
        for name, value in values.items():
            parameter = self._parameters[name]
            parameter.set_value(jnp.asarray(value.astype(parameter.dtype)))


def _ids(ids: Ids | None) -> jax.Array | None:
    return None if ids is None else jnp.asarray(ids.astype(np.int32))


def _run(model: nnx.Module, call: Call, src: Ids | None, tgt: Ids | None) -> Any:
    with jax.default_matmul_precision("highest"):  # a GPU would use TF32
        return call(model, _ids(src), _ids(tgt))


def _parameters(model: nnx.Module) -> dict[str, nnx.Param]:
    found: dict[int, tuple[str, nnx.Param]] = {}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param) and node.get_value() is not None:
            found.setdefault(id(node), (".".join(map(str, path)), node))
    return dict(found.values())
