"""The weights that a run starts from, the same in either framework."""

import numpy as np

from triptych_specs.config import TransformerConfig
from triptych_specs.weights import Weights, init_weights


def initial_weights(config: TransformerConfig, seed: int, dtype: str, scale: float = 1) -> Weights:
    """The random matrices of `init_weights` times `scale`, with zero biases and neutral norms."""
    return {
        name: weight * scale if weight.ndim > 1 else np.full_like(weight, "norm.weight" in name)
        for name, weight in init_weights(config, seed, dtype).items()
    }
