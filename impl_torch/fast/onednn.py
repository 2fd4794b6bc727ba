"""oneDNN's linear map, which on many CPUs outruns the one behind `F.linear`.

PyTorch keeps these operators private, so callers ask `works` first and have a plain route too.
"""

from functools import cache

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_ACTIVATIONS = {
    None: ("none", ""),
    "relu": ("relu", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
}
_TYPICAL_ROWS, _MANY_ROWS = 32, 1024


def pack(weight: Float[Tensor, "d_out d_in"]) -> Float[Tensor, "d_out d_in"]:
    """The matrix in the layout that oneDNN would otherwise copy it into on every call."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def linear(
    x: Float[Tensor, "*rows d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None,
    activation: str | None = None,
) -> Float[Tensor, "*rows d_out"]:
    """activation(x W^T + b), without gradients. The matrix may be packed or not."""
    name, variant = _ACTIVATIONS[activation]
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, name, [], variant)


def is_quicker(x: Float[Tensor, "*rows d_in"]) -> bool:
    """With AVX2, `F.linear` has the better kernel, and many rows make up for unpacking a matrix."""
    if x.numel() < _MANY_ROWS * x.shape[-1] or x.dtype != torch.float32:
        return True
    return torch.backends.cpu.get_cpu_capability() != "AVX2"


@cache
def works(dtype: torch.dtype) -> bool:
    """Whether this PyTorch has the operators, and this CPU gets a small product right with them."""
    weight = torch.arange(-6, 6, device="cpu").reshape(4, 3).to(dtype)
    x, bias = weight[1:3], weight[:, 0].clone()
    try:
        product = linear(x, pack(weight), bias, "relu")
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(product, F.linear(x, weight, bias).relu())
