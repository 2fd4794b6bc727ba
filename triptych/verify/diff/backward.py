"""Taking a model's gradients, with the backward pass recorded as the forward pass is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.system.memory import require_memory
from triptych.verify.diff.captures import Capture, Output
from triptych.verify.recording.places import outermost
from triptych.verify.recording.runs import Inputs, finished, new_tape, recording
from triptych.verify.recording.tape import Tape, TapeFull
from triptych.verify.user_models.arrays import (
    framework_of,
    from_numpy,
    is_float,
    named_arrays,
)
from triptych.verify.user_models.crashes import their_code
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError

Gradients = dict[str, object]
Direction = Callable[[tuple[int, ...]], HostArray]


def require_gradients(sides: Iterable[tuple[str, str]]) -> None:
    for framework, name in sides:
        if framework == "numpy":
            raise InputError(f"{name} runs in NumPy, which has no gradients")
        if framework not in ("torch", "jax"):
            raise InputError(f"{name} is in {framework}: gradients are for PyTorch and JAX only")


def capture_backward(
    subject: Subject, inputs: Inputs, forward: Capture, name: str, padding: HostArray | None
) -> Capture:
    require_gradients([(subject.framework, name)])
    activations = sum(
        4 * value.size for value in forward.values if value.varies and value.kind != "layout"
    )
    require_memory(
        activations + 3 * sum(weight.array.nbytes for weight in forward.weights.values())
    )
    tape = new_tape(subject)
    take = _in_torch if subject.framework == "torch" else _in_jax
    try:
        with subject.unchanged(), their_code(f"taking the gradients of {name}"), subject.running():
            gradients = take(subject, inputs.map(subject.array), tape, partial(_direction, padding))
    except TapeFull as error:
        raise InputError(f"the backward pass of {name} cannot be recorded: {error}") from None
    # What varies in the backward pass is what depends on the output's gradient.
    run = finished(tape, gradients)
    found = {key: Output(array, run.ends.get(key)) for key, array in run.outputs.items()}
    return replace(forward, gradients=found, backward_values=run.values)


def _main_output(result: object) -> Any:
    """The largest one, which both sides have even if one of them returns more."""
    arrays = [array for _, array in named_arrays(result) if framework_of(array) and is_float(array)]
    if not arrays:
        raise InputError("gradients need an output that holds floating-point numbers")
    return max(arrays, key=lambda array: np.prod(array.shape))


def _direction(padding: HostArray | None, shape: tuple[int, ...]) -> HostArray:
    """The gradient that is sent back: the same numbers on both sides, and exact in any dtype."""
    direction = np.random.default_rng(0).integers(-128, 129, shape) / 64
    if padding is not None and shape[:2] == padding.shape:
        direction[padding] = 0
    return direction


def _float_inputs(inputs: Inputs) -> dict[str, Any]:
    named = [*named_arrays(inputs.args), *named_arrays(inputs.kwargs)]
    return {f"input {name}": x for name, x in named if framework_of(x) and is_float(x)}


def _in_torch(subject: Subject, inputs: Inputs, tape: Tape, send: Direction) -> Gradients:
    import torch

    weights = {path: w.array for path, w in subject.weights().items() if w.trainable}
    leaves = _float_inputs(inputs) | {
        path: x
        for path, x in weights.items()
        if framework_of(x) == "torch" and x.is_leaf and not x.is_inference()
    }
    frozen = [leaf for leaf in leaves.values() if not leaf.requires_grad]
    try:
        for leaf in frozen:
            leaf.requires_grad_(True)
        with torch.enable_grad(), recording(subject, tape):
            output = _main_output(outermost(subject.model, *inputs.args, **inputs.kwargs))
            gradients: Sequence[torch.Tensor | None] = [None] * len(leaves)
            if output.requires_grad and leaves:
                with torch.utils._python_dispatch._disable_current_modes():
                    direction = from_numpy(send(output.shape), "torch").to(output)
                    tape.add_input(direction)
                gradients = outermost(
                    torch.autograd.grad, output, list(leaves.values()), direction, allow_unused=True
                )
    finally:
        for leaf in frozen:
            leaf.requires_grad_(False)
    return {
        path: torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
        for (path, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }


def _in_jax(subject: Subject, inputs: Inputs, tape: Tape, send: Direction) -> Gradients:
    """Tracing turns every weight into a constant of one program, wherever the model holds it."""
    import jax
    from jax._src import core

    def traced() -> jax.Array:
        model = subject.copy().model if subject.kind == "nnx" else subject.model
        return _main_output(model(*inputs.args, **inputs.kwargs))

    with jax.disable_jit():
        program = jax.make_jaxpr(traced)()
    arrays = {
        path: w.array for path, w in subject.weights().items() if w.trainable
    } | _float_inputs(inputs)
    found = {number: _source(constant, arrays) for number, constant in enumerate(program.consts)}
    sources = {number: source for number, source in found.items() if source}
    leaves = {path: jax.numpy.asarray(arrays[path]) for path, _ in sources.values()}

    def function(leaves: dict[str, jax.Array]) -> jax.Array:
        constants = list(program.consts)
        for number, (path, arrange) in sources.items():
            constants[number] = arrange(leaves[path]).astype(constants[number].dtype)
        return core.eval_jaxpr(program.jaxpr, constants)[0]

    output, pull_back = jax.vjp(function, leaves)
    direction = jax.numpy.asarray(send(output.shape).astype(output.dtype))
    tape.add_input(direction)
    with recording(subject, tape):
        (gradients,) = outermost(pull_back, direction)
    return dict(gradients)


def _source(constant: Any, arrays: dict[str, Any]) -> tuple[str, Callable[[Any], Any]] | None:
    """Which array a constant is, or is the transpose of."""
    for path, array in arrays.items():
        if array is constant:
            return path, lambda x: x
    if not hasattr(constant, "shape") or not is_float(constant):
        return None
    held = {path: array for path, array in arrays.items() if isinstance(array, np.ndarray)}
    for path, array in held.items():  # JAX converts a NumPy array that it is given
        for arrange in (lambda x: x, lambda x: x.T):
            is_alike = arrange(array).shape == constant.shape
            if is_alike and np.array_equal(arrange(array).astype(constant.dtype), constant):
                return path, arrange
    return None
