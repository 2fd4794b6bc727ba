"""Which faster leaf stands in for which readable one. A part that has none runs as written."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from impl_torch.attention import scaled_dot_product_attention
from impl_torch.fast.delta import chunked_delta_rule
from impl_torch.fast.experts import mix_busy_experts
from impl_torch.fast.kernel import FastKernel
from impl_torch.fast.linear import FastLinear, tune_linear_maps
from impl_torch.fast.norms import FastRMSNorm
from impl_torch.fast.packing import InRows
from impl_torch.fast.rotary import FastRotary
from impl_torch.modern.delta import delta_rule
from impl_torch.modern.experts import mix_experts
from impl_torch.modern.kernel import Kernel
from impl_torch.modern.norms import RMSNorm
from impl_torch.primitives import unchanged
from triptych_specs.layers import Layer


def swap_leaves(
    modules: Iterable[Any], layers: Iterable[Layer], dtype: str | None
) -> list[FastLinear]:
    """Tune a stack's layers in place, and return their new linear maps."""
    maps, rotaries = [], cache(FastRotary)  # layers that are alike share one
    for module, layer in zip(modules, layers, strict=True):
        maps += tune_linear_maps(module, layer, dtype)
        for path, norm in list(module.named_modules()):
            if type(norm) is RMSNorm:
                module.set_submodule(path, FastRMSNorm(norm))
        for part in (getattr(module, sublayer.name) for sublayer in layer.sublayers):
            swap_kernel(part)
            if getattr(part, "rotary", None):
                part.rotary = rotaries(layer.config)
            if getattr(part, "kernel", None) is mix_experts:
                part.kernel = mix_busy_experts
        if layer.state.kind == "recurrent":
            module.self_attention = InRows(module.self_attention)
        del module.dropout  # it does nothing here, but takes time to find that out
        module.dropout = unchanged
    return maps


def swap_kernel(part: Any) -> None:
    """These leaves have gradients, so training uses them too."""
    kernel = getattr(part, "kernel", None)
    if kernel is scaled_dot_product_attention:
        part.kernel = FastKernel()
    elif type(kernel) is Kernel:
        part.kernel = FastKernel(kernel)
    elif kernel is delta_rule:
        part.kernel = chunked_delta_rule
