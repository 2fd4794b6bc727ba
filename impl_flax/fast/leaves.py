"""Which faster leaf stands in for which readable one. A part that has none runs as written."""

from collections.abc import Iterable
from typing import Any

from flax import nnx

from impl_flax.attention import scaled_dot_product_attention
from impl_flax.fast.delta import chunked_delta_rule
from impl_flax.fast.experts import mix_busy_experts, stack_experts
from impl_flax.fast.kernel import FastKernel
from impl_flax.fast.linear import tune_linear_maps
from impl_flax.fast.packing import InRows
from impl_flax.modern.delta import delta_rule
from impl_flax.modern.experts import mix_experts
from impl_flax.modern.kernel import Kernel
from triptych_specs.layers import Layer


def swap_leaves(modules: Iterable[Any], layers: Iterable[Layer], dtype: str | None) -> None:
    """Tune a stack's layers in place."""
    for module, layer in zip(modules, layers, strict=True):
        tune_linear_maps(module, layer, dtype)
        for part in (getattr(module, sublayer.name) for sublayer in layer.sublayers):
            swap_kernel(part)
            if getattr(part, "kernel", None) is mix_experts:
                part.experts, part.kernel = stack_experts(part.experts), mix_busy_experts
        if layer.state.kind == "recurrent":
            module.self_attention = InRows(module.self_attention)


def swap_kernel(part: Any) -> None:
    """These leaves have gradients."""
    kernel = getattr(part, "kernel", None)
    if kernel is scaled_dot_product_attention:
        part.kernel = nnx.data(FastKernel())
    elif type(kernel) is Kernel:
        part.kernel = FastKernel(kernel)
    elif kernel is delta_rule:
        part.kernel = chunked_delta_rule
