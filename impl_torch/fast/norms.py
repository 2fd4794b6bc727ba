"""RMSNorm in four operations. In a step of decoding, their number counts and not their size."""

import math

import torch
from jaxtyping import Float
from torch import Tensor, nn

from impl_torch.modern.norms import RMSNorm


class FastRMSNorm(nn.Module):
    """sqrt(mean(x²) + eps) = hypot(|x|, sqrt(width * eps)) / sqrt(width)."""

    def __init__(self, norm: RMSNorm) -> None:
        super().__init__()
        width = len(norm.weight)
        self.gain = norm.weight * math.sqrt(width)
        self.floor = norm.weight.new_tensor(math.sqrt(width * norm.eps))

    def forward(self, x: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows width"]:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return (x * self.gain).div_(length.hypot_(self.floor))
