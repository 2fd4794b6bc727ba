"""Attention sinks: a head may attend to nothing, because its weights need not sum to 1.

Xiao et al. (2023), "Efficient Streaming Language Models with Attention Sinks", in the form of
OpenAI (2025), "gpt-oss-120b & gpt-oss-20b Model Card".
"""

import torch
from torch import nn

from impl_torch.attention import Scores, masked_softmax
from impl_torch.masks import Mask


class Sinks(nn.Module):
    """weight_k = exp(score_k) / (exp(sink) + Σ exp(score)), with a learned sink for each head."""

    def __init__(self, num_heads: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(num_heads))

    def forward(self, scores: Scores, mask: Mask) -> Scores:
        """The sink is one more key, which is never hidden and has no value."""
        sinks = torch.broadcast_to(self.weight[:, None, None], (*scores.shape[:3], 1))
        mask = torch.cat([mask, torch.zeros_like(mask[..., :1])], dim=-1)
        return masked_softmax(torch.cat([scores, sinks], dim=-1), mask)[..., :-1]
