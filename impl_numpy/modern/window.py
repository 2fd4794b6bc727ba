"""A sliding window: a query sees only the keys that are near it, so a cache need keep no others.

Beltagy et al. (2020), "Longformer: The Long-Document Transformer".
"""

from jaxtyping import Bool, Integer
from numpy import ndarray

from impl_numpy.primitives import Module


class SlidingWindow(Module):
    """Hides the keys that are `size` or more positions away."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(
        self, distances: Integer[ndarray, "batch queries keys"]
    ) -> Bool[ndarray, "batch 1 queries keys"]:
        return (abs(distances) >= self.size)[:, None]
