"""Dropout masks that are the same in both frameworks and on any number of processes."""

import numpy as np
from jaxtyping import Float, Integer

from triptych_specs.config import TransformerConfig
from triptych_specs.layers import sublayers
from triptych_specs.training import PackedBatch

NOISE_PERIOD = 1_048_573  # a prime, so that the noise never repeats in step with a row


def dropout_noise(rate: float, seed: int, size: int) -> Float[np.ndarray, "noise"]:
    """Factors of 0 and 1 / (1 - rate), enough to take `size` of them from any offset.

    Each dropout mask is a slice of this. That costs no random numbers in the step, and gives both
    frameworks, and any number of processes, the same masks.
    """
    kept = np.random.default_rng([seed, 1]).random(NOISE_PERIOD) >= rate
    return np.resize(kept / (1 - rate), NOISE_PERIOD + size)


def dropout_offsets(
    config: TransformerConfig, seed: int, step: int
) -> Integer[np.ndarray, " sites"]:
    """Where each mask of one step starts in the noise, in the order in which they are applied."""
    sites = sum(1 + config.num_layers(s) * len(sublayers(config, s)) for s in config.stacks)
    return np.random.default_rng([seed, 2, step]).integers(NOISE_PERIOD, size=sites)


def mask_size(config: TransformerConfig, batch: PackedBatch) -> int:
    """The size of the largest dropout mask that a batch needs."""
    return config.d_model * max(rows.ids.size for rows in (batch.src, batch.tgt) if rows)
