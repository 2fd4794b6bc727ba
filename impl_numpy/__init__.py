"""The Transformer in plain NumPy. Read masks, attention, embeddings, layers, model, modern/."""

from impl_numpy.fast import optimize
from impl_numpy.masks import create_future_mask, create_masks, create_padding_mask
from impl_numpy.model import Transformer, count_parameters

__all__ = [
    "Transformer",
    "count_parameters",
    "create_future_mask",
    "create_masks",
    "create_padding_mask",
    "optimize",
]
