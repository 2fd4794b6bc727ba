"""The Transformer in Flax NNX. Read masks, attention, embeddings, layers, model, modern/."""

from impl_flax.fast import optimize
from impl_flax.masks import create_future_mask, create_masks, create_padding_mask
from impl_flax.model import Transformer, count_parameters

__all__ = [
    "Transformer",
    "count_parameters",
    "create_future_mask",
    "create_masks",
    "create_padding_mask",
    "optimize",
]
