"""Capturing a model's intermediate values from outside, so that its code need not mention them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from triptych_specs.parts import replaced

Array = Any  # of any framework

_SUBLAYERS = ("self_attention", "cross_attention", "feed_forward")
# Under each kind of module, the parts whose results are kept if it has them.
_TRACED_PARTS = {
    "model": ("encoder", "decoder"),
    "encoder": ("embedding",),
    "decoder": ("embedding",),
    "layer": tuple(name + end for name in _SUBLAYERS for end in ("", "_norm", "_output_norm")),
    "self_attention": ("kernel",),
    "cross_attention": ("kernel",),
    "feed_forward": ("gate", "hidden", "activation", "router"),
}


def trace_call(model: Any, *arguments: Any, **keywords: Any) -> dict[str, Array]:
    """Call a model, and return its parts' results under their paths, in the order computed."""
    values: dict[str, Array] = {}
    output = _watched(model, "model", "", values)(*arguments, **keywords)
    return values | {"output": output}


def _watched(module: Any, kind: str, path: str, values: dict[str, Array]) -> Callable[..., Any]:
    """A copy of the module, whose traced parts put their results into `values`."""

    def watch(part: Any, kind: str, name: str) -> Callable[..., Any]:
        if kind == "kernel":
            return partial(_call_kernel, part, path, values)
        return partial(_call, _watched(part, kind, f"{path}{name}.", values), path + name, values)

    names = [name for name in _TRACED_PARTS.get(kind, ()) if getattr(module, name, None)]
    parts: dict[str, Any] = {name: watch(getattr(module, name), name, name) for name in names}
    if kind in ("encoder", "decoder"):
        parts["layers"] = [watch(x, "layer", f"layers.{n}") for n, x in enumerate(module.layers)]
    return replaced(module, **parts) if parts else module


def _call(module: Any, path: str, values: dict[str, Array], *arguments: Any) -> Array:
    values[path] = result = module(*arguments)
    return result


def _call_kernel(kernel: Any, path: str, values: dict[str, Array], *arguments: Any) -> Array:
    """What goes into attention's kernel and what comes out are named as parts of the attention."""
    heads, weights = kernel(*arguments)
    query, key, value = arguments[:3]
    joined = heads.reshape(*heads.shape[:2], -1)
    named = {"query": query, "key": key, "value": value, "weights": weights, "heads": joined}
    values |= {path + name: array for name, array in named.items()}
    return heads, weights
