"""Running a model under its framework's compiler, and training it in mixed precision."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

from triptych.benchmarking.contest import Returned, Seat
from triptych.verify.user_models.arrays import framework_of, map_arrays, named_arrays

Layer = Any  # a module of either framework


def torch_compiled(
    function: Callable[..., Returned], seat: Seat, **options: bool
) -> Callable[..., Returned]:
    # Nothing that was compiled before may shorten the first call.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(seat.scratch / f"inductor-{os.getpid()}")
    import torch

    return torch.compile(function, options=dict(options))


def jitted(
    model: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> Callable[[], object]:
    """One call under `jax.jit`, compiled when it is first made.

    The weights become arguments too, wherever the model keeps them: XLA would copy captured arrays
    into its program, which costs time and memory.
    """
    import jax

    arrays = [x for _, x in named_arrays((args, kwargs)) if framework_of(x)]

    def call(*traced: jax.Array) -> object:
        rest = iter(traced)
        mine, named = map_arrays(lambda _: next(rest), (args, dict(kwargs)))
        return model(*mine, **named)

    @cache
    def compiled() -> Callable[[], object]:
        program, shapes = jax.make_jaxpr(call, return_shape=True)(*arrays)
        run = jax.jit(partial(jax.core.eval_jaxpr, program.jaxpr))
        weights, structure = jax.device_put(program.consts), jax.tree.structure(shapes)
        return lambda: jax.tree.unflatten(structure, run(weights, *arrays))

    return lambda: compiled()()


def compile_training(layers: Iterable[Layer], seat: Seat) -> None:
    for layer in layers:
        layer.forward = partial(_train_layer, layer, torch_compiled(layer.forward, seat))


def _train_layer(
    layer: Layer, compiled: Callable[..., Returned], x: Any, *rest: object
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


def train_in_bfloat16(layers: Iterable[Layer], impl: str, device: str) -> None:
    """The layers multiply in bfloat16. The weights, the output layer and Adam stay in float32."""
    for layer in layers:
        if impl == "torch":
            import torch

            layer.forward = torch.autocast(device, torch.bfloat16)(layer.forward)
        else:
            from flax import nnx

            layer.set_attributes(nnx.Linear, dtype="bfloat16")
