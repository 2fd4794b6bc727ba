"""The weights that a run starts from, the same in either framework."""

from triptych_specs.config import TransformerConfig
from triptych_specs.weights import Weights, init_weights


def initial_weights(config: TransformerConfig, seed: int, dtype: str, scale: float = 1) -> Weights:
    """The random matrices of `init_weights` times `scale`, with zero biases and neutral norms."""
    weights = init_weights(config, seed, dtype)
    for name, weight in weights.items():
        if weight.ndim > 1:
            weight *= scale
        elif not name.endswith("log_rate"):  # so that the heads forget at different rates
            weight[:] = "norm.weight" in name
    return weights
