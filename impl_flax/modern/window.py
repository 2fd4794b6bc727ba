"""A sliding window: a query sees only the keys that are near it, so a cache need keep no others.

Beltagy et al. (2020), "Longformer: The Long-Document Transformer".
"""

from flax import nnx
from jax import Array
from jaxtyping import Bool, Integer


class SlidingWindow(nnx.Module):
    """Hides the keys that are `size` or more positions away."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(
        self, distances: Integer[Array, "batch queries keys"]
    ) -> Bool[Array, "batch 1 queries keys"]:
        return (abs(distances) >= self.size)[:, None]
