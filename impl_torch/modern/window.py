"""A sliding window: a query sees only the keys that are near it, so a cache need keep no others.

Beltagy et al. (2020), "Longformer: The Long-Document Transformer".
"""

from jaxtyping import Bool, Integer
from torch import Tensor, nn


class SlidingWindow(nn.Module):
    """Hides the keys that are `size` or more positions away."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(
        self, distances: Integer[Tensor, "batch queries keys"]
    ) -> Bool[Tensor, "batch 1 queries keys"]:
        return (abs(distances) >= self.size)[:, None]
