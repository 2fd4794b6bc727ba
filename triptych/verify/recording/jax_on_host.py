"""Running JAX's small computations with NumPy, because compiling them takes far longer.

XLA compiles each operation anew for each shape, and a cache has other shapes at every step. Code
under `jit` is still traced, so what it closes over is frozen as usual. Operations that are not
listed here go to XLA, as do half precision, large arrays and every device but the CPU.
"""

import contextlib
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import pxla
from scipy import special

from triptych.models.running.backends import HostArray
from triptych.verify.user_models.arrays import Array

Params = Mapping[str, Any]  # each primitive has its own
Axes = Sequence[int]

_LARGEST = 1 << 20  # elements
_DTYPES = tuple(map(np.dtype, ("bool", "int32", "int64", "float32", "float64")))
_IS_ON_HOST = ContextVar("is_on_host", default=False)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    evaluate, is_clean = core.EvalTrace.process_primitive, core.trace_state_clean

    def process(
        trace: core.EvalTrace, primitive: core.Primitive, args: Sequence[Array], params: Params, /
    ) -> object:
        if _IS_ON_HOST.get() and all(map(_is_small, avals := [core.typeof(x) for x in args])):
            if primitive.name == "jit":
                return list(core.eval_jaxpr(params["jaxpr"].jaxpr, params["jaxpr"].consts, *args))
            if function := _PRIMITIVES.get(primitive.name):
                made, _ = primitive.abstract_eval(*avals, **params)
                if primitive.multiple_results or _is_small(made):
                    with np.errstate(all="ignore"):
                        return jax.tree.map(
                            as_jax, function(*map(np.asarray, args), **params), made
                        )
        with _switched(False):
            return evaluate(trace, primitive, args, params)

    with (
        mock.patch.object(core.EvalTrace, "process_primitive", process),
        # Where this is true, `jit` compiles at once. Otherwise it asks `process_primitive`.
        mock.patch.object(core, "trace_state_clean", lambda: is_clean() and not _IS_ON_HOST.get()),
        _switched(jax.default_backend() == "cpu" and jax.device_count() == 1),
    ):
        yield


def as_jax(values: HostArray, aval: core.ShapedArray, device: jax.Device | None = None) -> Array:
    """An array that is as weakly typed as `aval` says, so that promotion stays the same."""
    device = device or jax.devices()[0]
    sharding = jax.sharding.SingleDeviceSharding(device)
    copy = np.array(values, aval.dtype, order="C").reshape(aval.shape)
    return pxla.batched_device_put(aval, sharding, [copy], [device], False)


@contextlib.contextmanager
def _switched(is_on: bool) -> Iterator[None]:
    token = _IS_ON_HOST.set(is_on)
    try:
        yield
    finally:
        _IS_ON_HOST.reset(token)


def _is_small(aval: core.AbstractValue) -> bool:
    return isinstance(aval, core.ShapedArray) and aval.dtype in _DTYPES and aval.size <= _LARGEST


def _broadcast(x: HostArray, shape: Axes, broadcast_dimensions: Axes, **_: object) -> HostArray:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _dot(
    a: HostArray, b: HostArray, dimension_numbers: Sequence[Sequence[Axes]], **_: object
) -> HostArray:
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    left, right = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for one, other in zip((*summed_a, *batch_a), (*summed_b, *batch_b), strict=True):
        right[other] = left[one]
    free = [x for x in (*left, *right) if (x in left) != (x in right)]
    result = "".join([*(left[axis] for axis in batch_a), *free])
    return np.einsum(f"{left},{''.join(right)}->{result}", a, b, optimize=a.size + b.size > 10_000)


def _window(whole: Axes, starts: Sequence[HostArray], sizes: Axes) -> tuple[slice, ...]:
    """As XLA does, a window that does not fit is moved until it does."""
    firsts = (
        min(max(int(x), 0), n - size) for x, n, size in zip(starts, whole, sizes, strict=True)
    )
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update(x: HostArray, update: HostArray, *starts: HostArray) -> HostArray:
    x = x.copy()
    x[_window(x.shape, starts, update.shape)] = update
    return x


def _slice(
    x: HostArray, start_indices: Axes, limit_indices: Axes, strides: Axes | None
) -> HostArray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _elementwise(function: Callable[..., HostArray]) -> Callable[..., HostArray]:
    return lambda *operands, **_: function(*operands)


_SAME_NAME = "abs cos exp floor log log1p sign sin sqrt square tanh"
_ELEMENTWISE: dict[str, Callable[..., HostArray]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("convert_element_type", "squeeze", "stage", "stop_gradient"), np.asarray),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.fmod},
    **{"max": np.maximum, "min": np.minimum, "neg": np.negative, "pow": np.power},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"not": np.invert, "logistic": special.expit, "erf": special.erf, "erfc": special.erfc},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which, cases),
}
# Each result is then given the dtype and the shape that JAX says it has.
_PRIMITIVES: dict[str, Callable[..., HostArray | list[HostArray]]] = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "dot_general": _dot,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x.shape, starts, slice_sizes)],
    "dynamic_update_slice": _update,
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "reduce_max": lambda x, axes, **_: x.max(axes),
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reshape": lambda x, dimensions, **_: x if dimensions is None else x.transpose(dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
}
