"""A relative bias: a learned number for each head and distance, added to the score.

Raffel et al. (2020), "Exploring the Limits of Transfer Learning with a Unified Text-to-Text
Transformer" (T5).
"""

import math

import torch
from jaxtyping import Float, Integer
from torch import Tensor, nn

from triptych_specs.config import Stack, TransformerConfig


class RelativeBias(nn.Module):
    """Short distances have a bucket each, and longer ones share buckets of growing width.

    An encoder keeps half of the buckets for the keys that come after the query.
    """

    def __init__(self, config: TransformerConfig, stack: Stack) -> None:
        super().__init__()
        self.looks_ahead = stack == "encoder"
        self.buckets = config.relative_buckets // (2 if self.looks_ahead else 1)
        self.max_distance = config.relative_max_distance
        self.weight = nn.Parameter(torch.zeros(config.relative_buckets, config.num_heads))

    def forward(
        self, distances: Integer[Tensor, "batch queries keys"]
    ) -> Float[Tensor, "batch heads queries keys"]:
        """`distances` is the query's position less the key's."""
        behind = distances.abs() if self.looks_ahead else distances.clamp(min=0)
        starts = torch.tensor(self.bucket_starts(), device=distances.device)
        bucket = torch.searchsorted(starts, behind, side="right")
        if self.looks_ahead:
            bucket = bucket + self.buckets * (distances < 0)
        return self.weight[bucket].permute(0, 3, 1, 2)

    def bucket_starts(self) -> list[int]:
        """The least distance of each bucket after the first."""
        exact = self.buckets // 2
        wide, ratio = self.buckets - exact, self.max_distance / exact
        # Rounded first, so that a start of 16.000000000000004 is 16.
        starts = [math.ceil(round(exact * ratio ** (n / wide), 6)) for n in range(wide)]
        return [*range(1, exact), *starts]
