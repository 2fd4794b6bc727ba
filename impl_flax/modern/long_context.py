"""Stretching rotary positions over a longer context than a model was first trained on.

Linear scaling slows every pair down: Chen et al. (2023), "Extending Context Window of Large
Language Models via Positional Interpolation". Llama 3 and YaRN (Peng et al., 2023) slow down the
slow pairs alone, and blend those in between. LongRoPE (Ding et al., 2024) has a factor for each
pair, and another set of them for inputs that are longer than the original context.
"""

import math

import numpy as np
from jaxtyping import Float

from triptych_specs.config import TransformerConfig

Frequencies = Float[np.ndarray, " pairs"]


def stretch(
    frequencies: Frequencies, config: TransformerConfig, is_long: bool = False
) -> Frequencies:
    slow, fast = config.rotary_slow_turns, config.fast_turns
    match config.rotary_scaling:
        case "none":
            return frequencies
        case "linear":
            return frequencies / config.rotary_factor
        case "long":
            factors = config.rotary_long_factors if is_long else config.rotary_short_factors
            return frequencies / np.array(factors)
        case "llama3":  # blends by the turns that a pair makes over the original context
            turns = frequencies * config.original_len / math.tau
            slowed = ((fast - turns) / (fast - slow)).clip(0, 1)
        case "yarn":  # blends by the index of the pair
            pair, (first, last) = np.arange(len(frequencies)), yarn_pairs(config)
            slowed = ((pair - first) / (last - first or 0.001)).clip(0, 1)
    return frequencies * (1 - slowed + slowed / config.rotary_factor)


def yarn_pairs(config: TransformerConfig) -> tuple[float, float]:
    """The pairs that make the fast and the slow number of turns over the original context."""
    first, last = (
        config.d_rotary / 2 * math.log(config.original_len / (math.tau * turns), config.rotary_base)
        for turns in (config.fast_turns, config.rotary_slow_turns)
    )
    if config.rotary_truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, config.d_rotary - 1)


def magnitude(config: TransformerConfig) -> float:
    """A factor on Q and K. With it YaRN sharpens the softmax, which a longer context flattens."""
    factor = max(config.rotary_factor, 1) if config.rotary_scaling == "yarn" else 1
    return config.rotary_magnitude or 1 + 0.1 * math.log(factor)
