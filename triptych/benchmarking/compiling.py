"""Running a model under its framework's compiler, and training it in mixed precision."""

import os
from collections.abc import Callable, Iterable
from functools import partial

from triptych.benchmarking.contest import Returned, Seat
from triptych.verify.user_models.arrays import Array, framework_of, map_arrays, named_arrays
from triptych.verify.user_models.subjects import Model


def torch_compiled(
    function: Callable[..., Returned], seat: Seat, **options: bool
) -> Callable[..., Returned]:
    # Nothing that was compiled before may shorten the first call.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(seat.scratch / f"inductor-{os.getpid()}")
    import torch

    return torch.compile(function, options=dict(options))


def jitted(model: Callable[..., object]) -> Callable[..., object]:
    """The model under `jax.jit`, for arguments that are the same at every call.

    The weights become arguments too, wherever the model keeps them: XLA would copy captured arrays
    into its program, which costs time and memory.
    """
    import jax

    compiled: list[Callable[[], object]] = []

    def call(*args: object, **kwargs: object) -> object:
        if not compiled:
            arrays = [x for _, x in named_arrays((args, kwargs)) if framework_of(x)]
            traced = partial(_call_with, model, (args, kwargs))
            program, shapes = jax.make_jaxpr(traced, return_shape=True)(arrays)
            run = jax.jit(partial(jax.core.eval_jaxpr, program.jaxpr))
            weights, structure = jax.device_put(program.consts), jax.tree.structure(shapes)
            compiled.append(lambda: jax.tree.unflatten(structure, run(weights, *arrays)))
        return compiled[0]()

    return call


def _call_with(model: Callable[..., object], inputs: object, arrays: list[object]) -> object:
    args, kwargs = map_arrays(lambda _: arrays.pop(0), inputs)
    return model(*args, **kwargs)


def compile_training(layers: Iterable[Model], seat: Seat) -> None:
    for layer in layers:
        layer.forward = partial(_train_layer, layer, torch_compiled(layer.forward, seat))


def _train_layer(
    layer: Model, compiled: Callable[..., Returned], x: Array, *rest: object
) -> Returned:
    """The trainer's dropout counts its calls in Python, so the masks are drawn beforehand."""
    import torch

    dropout, ones = layer.dropout, x.new_ones(()).expand_as(x)
    masks = [dropout(ones) for _ in range(2 + hasattr(layer, "cross_attention"))]
    del layer.dropout
    layer.dropout = lambda h: h * masks.pop(0)
    # Checking the loss needs no compilation of its own.
    with torch.compiler.set_stance("default" if torch.is_grad_enabled() else "force_eager"):
        result = compiled(x, *rest)
    layer.dropout = dropout
    return result


def train_in_bfloat16(layers: Iterable[Model], impl: str, device: str) -> None:
    """The layers multiply in bfloat16. The weights, the output layer and Adam stay in float32."""
    for layer in layers:
        if impl == "torch":
            import torch

            layer.forward = torch.autocast(device, torch.bfloat16)(layer.forward)
        else:
            from flax import nnx

            layer.set_attributes(nnx.Linear, dtype="bfloat16")
