"""Which faster leaf stands in for which readable one. A part that has none runs as written."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from impl_numpy.attention import scaled_dot_product_attention
from impl_numpy.fast.delta import chunked_delta_rule
from impl_numpy.fast.experts import mix_busy_experts
from impl_numpy.fast.kernel import FastKernel
from impl_numpy.fast.linear import tune_linear_maps
from impl_numpy.fast.packing import InRows
from impl_numpy.fast.rotary import FastRotary
from impl_numpy.modern.delta import delta_rule
from impl_numpy.modern.experts import mix_experts
from impl_numpy.modern.kernel import Kernel
from triptych_specs.layers import Layer


def swap_leaves(modules: Iterable[Any], layers: Iterable[Layer]) -> None:
    """Tune a stack's layers in place."""
    rotaries = cache(FastRotary)  # layers that are alike share one
    for module, layer in zip(modules, layers, strict=True):
        tune_linear_maps(module, layer)
        for part in (getattr(module, sublayer.name) for sublayer in layer.sublayers):
            swap_kernel(part)
            if getattr(part, "rotary", None):
                part.rotary = rotaries(layer.config)
            if getattr(part, "kernel", None) is mix_experts:
                part.kernel = mix_busy_experts
        if layer.state.kind == "recurrent":
            module.self_attention = InRows(module.self_attention)


def swap_kernel(part: Any) -> None:
    """A mixer's kernel is what it does between its linear maps."""
    kernel = getattr(part, "kernel", None)
    if kernel is scaled_dot_product_attention:
        part.kernel = FastKernel()
    elif type(kernel) is Kernel:
        part.kernel = FastKernel(kernel)
    elif kernel is delta_rule:
        part.kernel = chunked_delta_rule
