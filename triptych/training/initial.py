"""The weights that a run starts from, the same in either framework."""

from triptych_specs.config import TransformerConfig
from triptych_specs.shapes import stored_weights
from triptych_specs.weights import Weights, init_weights


def initial_weights(config: TransformerConfig, seed: int, dtype: str, scale: float = 1) -> Weights:
    """The random matrices of `init_weights` times `scale`, with zero biases and neutral norms."""
    weights = init_weights(config, seed, dtype)
    for name, stored in stored_weights(config).items():
        if len(stored.shape) > 1:
            weights[name] *= scale
        elif stored.std is None:
            weights[name][:] = stored.mean
    return weights
