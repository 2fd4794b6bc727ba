"""A relative bias: a learned number for each head and distance, added to the score.

Raffel et al. (2020), "Exploring the Limits of Transfer Learning with a Unified Text-to-Text
Transformer" (T5).
"""

import math

import numpy as np
from jaxtyping import Float, Integer
from numpy import ndarray

from impl_numpy.primitives import Module, unset
from triptych_specs.config import Stack, TransformerConfig


class RelativeBias(Module):
    """Short distances have a bucket each, and longer ones share buckets of growing width.

    An encoder keeps half of the buckets for the keys that come after the query.
    """

    def __init__(self, config: TransformerConfig, stack: Stack) -> None:
        self.looks_ahead = stack == "encoder"
        self.buckets = config.relative_buckets // (2 if self.looks_ahead else 1)
        self.max_distance = config.relative_max_distance
        self.weight = unset(config.relative_buckets, config.num_heads)

    def __call__(
        self, distances: Integer[ndarray, "batch queries keys"]
    ) -> Float[ndarray, "batch heads queries keys"]:
        """`distances` is the query's position less the key's."""
        behind = np.abs(distances) if self.looks_ahead else distances.clip(min=0)
        bucket = np.searchsorted(self.bucket_starts(), behind, side="right")
        if self.looks_ahead:
            bucket = bucket + self.buckets * (distances < 0)
        return self.weight[bucket].transpose(0, 3, 1, 2)

    def bucket_starts(self) -> list[int]:
        """The least distance of each bucket after the first."""
        exact = self.buckets // 2
        wide, ratio = self.buckets - exact, self.max_distance / exact
        # Rounded first, so that a start of 16.000000000000004 is 16.
        starts = [math.ceil(round(exact * ratio ** (n / wide), 6)) for n in range(wide)]
        return [*range(1, exact), *starts]
