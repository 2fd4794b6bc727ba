"""Recording JAX, by running it eagerly and watching each primitive as it is evaluated.

With `jit` disabled, `scan` and `cond` are Python too, and `vmap` and `remat` end in the same
primitives. Unlike tracing, this also runs code that branches on its values or updates its state.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import jax
import numpy as np
from jax._src import core, source_info_util

from triptych.verify.recording.jax_on_host import Params, as_jax, on_host
from triptych.verify.recording.places import Line, Sighting
from triptych.verify.recording.tape import Tape
from triptych.verify.recording.values import Detail
from triptych.verify.user_models.arrays import Array

plainly = contextlib.nullcontext


def traced(function: Callable[[], object]) -> Callable[[], object]:
    """The same call as a list of primitives, for code that runs only under `jit`.

    `jit` turns its NumPy and Python arguments into JAX's arrays, and does not once it is disabled.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    tree = jax.tree.structure(shapes)
    return lambda: jax.tree.unflatten(tree, core.eval_jaxpr(program.jaxpr, program.consts))


@contextlib.contextmanager
def recording(tape: Tape) -> Iterator[None]:
    thread = threading.get_ident()

    def process(
        trace: core.EvalTrace, primitive: core.Primitive, args: Sequence[Array], params: Params, /
    ) -> object:
        # A remat evaluates its own primitives one by one, and they come back here.
        if threading.get_ident() != thread or primitive.name in ("checkpoint", "remat2"):
            return evaluate(trace, primitive, args, params)
        if primitive.name == "jit":
            return list(core.eval_jaxpr(params["jaxpr"].jaxpr, params["jaxpr"].consts, *args))
        seen = _here(tape)
        parents = tape.operands(filter(_is_array, args), seen)
        result = evaluate(trace, primitive, args, params)
        detail = _detail(primitive.name, args, params)
        results = list(result) if primitive.multiple_results else [result]
        for number, array in enumerate(results):
            if _is_array(array):
                if (moved := tape.rerounded(primitive.name, parents, array)) is not None:
                    results[number] = array = as_jax(moved, array.aval, array.device)
                tape.record(primitive.name, parents, array, seen, detail=detail)
        return results if primitive.multiple_results else results[0]

    with jax.disable_jit(), on_host():
        evaluate = core.EvalTrace.process_primitive
        with mock.patch.object(core.EvalTrace, "process_primitive", process):
            yield


def _detail(name: str, args: Sequence[Array], params: Params) -> Detail | None:
    if name == "dot_general":
        (left, right), (left_axes, right_axes) = args, params["dimension_numbers"][0]
        terms = math.prod(left.shape[axis] for axis in left_axes)
        return Detail(terms, (np.ndim(left) - 1 in left_axes, np.ndim(right) - 1 in right_axes))
    if name == "slice" and args[0].ndim:
        starts, limits = params["start_indices"], params["limit_indices"]
        if tuple(np.subtract(limits, starts)) == (1, *args[0].shape[1:]):
            return Detail(row=starts[0])
    return None


def _here(tape: Tape) -> Sighting:
    current = source_info_util.current()
    if current.traceback is None:
        return tape.locator.here()
    lines = [
        (code, source_info_util.raw_frame_to_frame(code, offset).start_line)
        for code, offset in zip(*current.traceback.raw_frames(), strict=True)
    ]
    return tape.locator.here(lines, _linen_path(lines, current.name_stack))


def _linen_path(lines: list[Line], names: source_info_util.NameStack) -> str:
    """Linen names a scope after each module, and the outermost after the model's class."""
    if not any("linen" in code.co_filename for code, _ in lines):
        return ""
    scopes = [scope.name for scope in names.stack if isinstance(scope, source_info_util.Scope)]
    return ".".join(name.partition(".")[0] for name in scopes[1:] if name != "checkpoint")


def _is_array(value: Array) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray)
    return (
        is_array
        and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
        and value.dtype != jax.dtypes.float0
    )
