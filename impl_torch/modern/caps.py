"""Soft caps, which keep attention's scores and the logits from growing without bound.

Gemma Team (2024), "Gemma 2: Improving Open Language Models at a Practical Size".
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from triptych_specs.config import TransformerConfig


class SoftCap(nn.Module):
    """cap * tanh(x / cap) is x while that is small, and never exceeds the cap."""

    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return self.cap * torch.tanh(x / self.cap)


def adjust_logits(
    logits: Float[Tensor, "*rows vocab"], config: TransformerConfig
) -> Float[Tensor, "*rows vocab"]:
    """T5 and Granite scale their logits, and Gemma 2 caps them."""
    if config.logit_scale != 1:
        logits = logits * config.logit_scale
    return SoftCap(config.logit_cap)(logits) if config.logit_cap else logits
