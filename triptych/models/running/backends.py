"""The three implementations behind one NumPy-facing interface. Each is imported on first use."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from jaxtyping import Shaped

from triptych.models.running.interface import Cache, Implementation, Model
from triptych.system.hardware import PREALLOCATE
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.weights import Weight

HostArray = Shaped[np.ndarray, "..."]


class Backend:
    """One implementation on one device. As it stands, this class is NumPy's."""

    name = "numpy"
    label = "NumPy"

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        if device != "cpu":
            self._check_device()

    def module(self) -> Implementation:
        """The package, which mypy holds to the interface here."""
        import impl_numpy

        return impl_numpy

    def tune(self, model: Any, dtype: str | None = None) -> Model:
        """As `optimize`, but without a copy: `model` is used up."""
        from impl_numpy.fast import FastTransformer

        return FastTransformer(model, dtype)

    def cache(self, model: Any, room: int, beams: int, source: Mapping[str, HostArray]) -> Cache:
        from impl_numpy import cache

        return cache.Cache(model, room, beams, **source)

    def running(self, dtype: str = "float32") -> AbstractContextManager[object]:
        """The settings under which to build and call a model, undone on exit."""
        return nullcontext()

    def build(self, config: TransformerConfig, weights: Mapping[str, Weight]) -> Model:
        return self.module().Transformer.from_weights(config, weights)

    def trace_once(self, model: Model, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The trace, in any order, of a model whose like will not be run again."""
        return model.trace(**arguments)

    def array(self, array: HostArray) -> Any:
        """A NumPy array as the framework's own, on the device."""
        return array

    def arrays(self, arrays: Mapping[str, HostArray]) -> dict[str, Any]:
        return {name: self.array(array) for name, array in arrays.items()}

    def numpy(self, array: Any) -> HostArray:
        return np.asarray(array)

    def _check_device(self) -> None:
        raise InputError(f"NumPy runs on the CPU only, not on {self.device!r}")


class TorchBackend(Backend):
    name = "torch"
    label = "PyTorch"

    def module(self) -> Implementation:
        import impl_torch

        return impl_torch

    def tune(self, model: Any, dtype: str | None = None) -> Model:
        from impl_torch.fast import FastTransformer

        return FastTransformer(model, dtype)

    def cache(self, model: Any, room: int, beams: int, source: Mapping[str, HostArray]) -> Cache:
        from impl_torch import cache

        return cache.Cache(model, room, beams, **source)

    @contextmanager
    def running(self, dtype: str = "float32") -> Iterator[None]:
        import torch

        precision = torch.backends.cuda.matmul.fp32_precision
        torch.backends.cuda.matmul.fp32_precision = "ieee"  # not TF32
        try:
            with torch.no_grad():
                yield
        finally:
            torch.backends.cuda.matmul.fp32_precision = precision

    def build(self, config: TransformerConfig, weights: Mapping[str, Weight]) -> Model:
        import impl_torch

        return impl_torch.Transformer.from_weights(config, weights).to(self.device)

    def array(self, array: HostArray) -> Any:
        import torch

        return torch.tensor(array, device=self.device)

    def numpy(self, array: Any) -> HostArray:
        import torch

        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def _check_device(self) -> None:
        import torch

        if not torch.cuda.is_available():
            raise InputError("PyTorch sees no CUDA device: install a CUDA build of torch")


class FlaxBackend(Backend):
    name = "flax"
    label = "Flax"

    def module(self) -> Implementation:
        import impl_flax

        return impl_flax

    def tune(self, model: Any, dtype: str | None = None) -> Model:
        from impl_flax.fast import FastTransformer

        return FastTransformer(model, dtype)

    def cache(self, model: Any, room: int, beams: int, source: Mapping[str, HostArray]) -> Cache:
        from impl_flax.fast.cache import CompiledCache

        return CompiledCache(model, room, beams, **source)

    @contextmanager
    def running(self, dtype: str = "float32") -> Iterator[None]:
        import jax

        with jax.enable_x64(dtype == "float64"), jax.default_device(self._jax_device()):
            yield

    def build(self, config: TransformerConfig, weights: Mapping[str, Weight]) -> Model:
        import jax
        from flax import nnx

        # Uncommitted weights would move to JAX's default device at each call outside `running`.
        model = super().build(config, weights)
        nnx.update(model, jax.device_put(nnx.state(model), self._jax_device()))
        return model

    def trace_once(self, model: Model, arguments: Mapping[str, Any]) -> dict[str, Any]:
        import jax

        # One quick compilation, where an eager call has one for each operation and shape.
        quick = {"xla_backend_optimization_level": 0}
        trace = jax.jit(lambda model, arguments: model.trace(**arguments), compiler_options=quick)
        return trace(model, arguments)

    def array(self, array: HostArray) -> Any:
        import jax

        return jax.device_put(array, self._jax_device())

    def _jax_device(self) -> Any:
        """If this is what starts JAX, it leaves PyTorch room on the GPU, unless told otherwise."""
        import jax

        is_set = PREALLOCATE in os.environ
        os.environ.setdefault(PREALLOCATE, "false")
        try:
            return jax.local_devices(backend=self.device)[0]
        finally:
            if not is_set:
                os.environ.pop(PREALLOCATE, None)

    def _check_device(self) -> None:
        try:
            self._jax_device()
        except RuntimeError:
            raise InputError("JAX sees no CUDA device: install jax[cuda13]") from None


_BACKENDS = {backend.name: backend for backend in (TorchBackend, FlaxBackend, Backend)}
IMPLEMENTATIONS = tuple(_BACKENDS)
LABELS = {name: backend.label for name, backend in _BACKENDS.items()}


def device_for(impl: str, device: str) -> str:
    """Where an implementation runs when all three are asked to use `device`."""
    return "cpu" if impl == "numpy" else device


def get_backend(impl: str, device: str = "cpu") -> Backend:
    if impl not in _BACKENDS:
        hint = did_you_mean(str(impl), _BACKENDS)
        raise InputError(f"impl must be torch, flax or numpy, not {impl!r}{hint}")
    if device not in ("cpu", "cuda"):
        raise InputError(f"device must be cpu or cuda, not {device!r}")
    return _BACKENDS[impl](device)
