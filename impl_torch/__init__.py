"""The Transformer in PyTorch. Read masks, attention, embeddings, layers, model, modern/."""

from impl_torch.fast import optimize
from impl_torch.masks import create_future_mask, create_masks, create_padding_mask
from impl_torch.model import Transformer, count_parameters

__all__ = [
    "Transformer",
    "count_parameters",
    "create_future_mask",
    "create_masks",
    "create_padding_mask",
    "optimize",
]
