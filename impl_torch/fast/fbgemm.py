"""FBGEMM's linear map, which reads 16-bit weights and multiplies in float32.

Decoding waits for its weights to come from memory, and most checkpoints hold 16-bit numbers.
Keeping those in 16 bits halves the wait and changes no result. PyTorch keeps these operators
private, so callers ask `works` first and have a plain route too.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_LARGEST_CHANGE = 1e-9  # of a weight, against the largest of its matrix
_VALUES_PER_BLOCK = 1 << 18


def exact_scale(matrices: Sequence[Float[Tensor, "_d_out d_in"]]) -> float | None:
    """A power of two at which all of these survive rounding to float16, or None if they do not.

    bfloat16 has fewer digits than float16 and a wider range, so its small numbers need scaling up.
    """
    largest = [max(-low.item(), high.item()) for low, high in map(torch.aminmax, matrices)]
    for scale in (1.0, 2.0 ** (15 - math.frexp(max(largest))[1])):
        blocks = (
            (block, limit)
            for matrix, limit in zip(matrices, largest, strict=True)
            for block in matrix.flatten().split(_VALUES_PER_BLOCK)
        )
        if all(_change(block, scale) <= _LARGEST_CHANGE * limit for block, limit in blocks):
            return scale
    return None


def pack(weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None) -> Any:
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)


def unpack(packed: Any) -> tuple[Float[Tensor, "d_out d_in"], Float[Tensor, " d_out"] | None]:
    return torch.ops.quantized.linear_unpack_fp16(packed)


def linear(x: Float[Tensor, "*rows d_in"], packed: Any) -> Float[Tensor, "*rows d_out"]:
    # Both `_op` and this context skip questions to the packed matrix that outlast a small product.
    with torch._C.DisableTorchFunction():
        return torch.ops.quantized.linear_dynamic_fp16.default._op(x, packed)


@cache
def works() -> bool:
    """Whether this PyTorch has the operators, and they keep float32's digits on this CPU."""
    weight = torch.arange(-6.0, 6, dtype=torch.float32, device="cpu").reshape(4, 3)
    x, bias = weight[1:3] + 2**-14, weight[:, 0].clone()
    try:
        packed = pack(weight, bias)
        product, (returned, _) = linear(x, packed), unpack(packed)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(product, F.linear(x, weight, bias)) and torch.equal(returned, weight)


def _change(values: Float[Tensor, " size"], scale: float) -> float:
    return ((values * scale).half().float() / scale - values).abs().max().item()
