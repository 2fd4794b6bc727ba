"""Capturing a model's intermediate values from outside, so that its code need not mention them.

A copy of the model is called, whose parts note their results. It shares the model's weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import Layer, describe_layers
from triptych_specs.parts.description import Call, Part

Array = Any  # of any framework
Module = TypeVar("Module")
Note = Callable[[str, Array], None]  # is told each traced value, under its name


def trace_call(model: Any, *arguments: Array, **keywords: Array) -> dict[str, Array]:
    """Call a model, and return its parts' results under their paths, in the order computed."""
    values: dict[str, Array] = {}
    output = watched(model, values.__setitem__)(*arguments, **keywords)
    return values | {"output": output}


def watched(model: Any, note: Note) -> Any:
    """A copy of the model that passes each traced value to `note`."""
    config: TransformerConfig = model.config
    stacks = {
        name: _watched_stack(getattr(model, name), config, name, note) for name in config.stacks
    }
    return replaced(model, **{name: _noting(x, name, note) for name, x in stacks.items()})


def replaced(module: Module, /, **parts: object) -> Module:
    """A copy to call, with other parts under these names. It shares the rest, weights included."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **parts)
    return copy


def module_at(module: Any, path: str) -> Any:
    """The part that a dotted path leads to, such as `decoder.layers.0`."""
    for step in path.split("."):
        module = module[int(step)] if step.isdigit() else getattr(module, step)
    return module


def _watched_stack(stack: Any, config: TransformerConfig, name: Stack, note: Note) -> Any:
    layers = []
    for index, (module, layer) in enumerate(
        zip(stack.layers, describe_layers(config, name), strict=True)
    ):
        path = f"{name}.layers.{index}"
        layers.append(_noting(_watched_layer(module, layer, path, note), path, note))
    embedding = _noting(stack.embedding, f"{name}.embedding", note)
    return replaced(stack, embedding=embedding, layers=layers)


def _watched_layer(module: Any, layer: Layer, path: str, note: Note) -> Any:
    parts: dict[str, Any] = {}
    for part in layer.sublayers:
        before, after = layer.norms_around(part)
        parts |= {norm.name: getattr(module, norm.name) for norm in before + after}
        parts[part.name] = _watched_part(getattr(module, part.name), part, path, note)
    return replaced(
        module, **{name: _noting(x, f"{path}.{name}", note) for name, x in parts.items()}
    )


def _watched_part(module: Any, part: Part, layer_path: str, note: Note) -> Any:
    path, of_kernel = f"{layer_path}.{part.name}", (*part.kernel_arguments, *part.kernel_results)
    steps = part.steps(Call(rows=1, queries=1, keys=1))[:-1]

    def kernel(*arguments: Array) -> Array:
        results = module.kernel(*arguments)
        values = dict(zip(part.kernel_arguments, arguments, strict=False))
        values |= zip(part.kernel_results, results, strict=False)
        for step in steps:
            if (value := values.get(step.name)) is not None:  # heads are traced side by side
                is_flat = len(step.output) < value.ndim
                note(
                    f"{path}.{step.name}", value.reshape(*value.shape[:2], -1) if is_flat else value
                )
        return results

    names = [step.name for step in steps if step.name not in of_kernel]
    inner = {name: _noting(getattr(module, name), f"{path}.{name}", note) for name in names}
    return replaced(module, **inner, **({"kernel": kernel} if of_kernel else {}))


def _noting(module: Callable[..., Array], path: str, note: Note) -> Callable[..., Array]:
    return partial(_call, module, path, note)


def _call(module: Callable[..., Array], path: str, note: Note, *arguments: Array) -> Array:
    note(path, result := module(*arguments))
    return result
