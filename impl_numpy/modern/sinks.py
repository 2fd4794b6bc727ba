"""Attention sinks: a head may attend to nothing, because its weights need not sum to 1.

Xiao et al. (2023), "Efficient Streaming Language Models with Attention Sinks", in the form of
OpenAI (2025), "gpt-oss-120b & gpt-oss-20b Model Card".
"""

import numpy as np

from impl_numpy.attention import Scores, masked_softmax
from impl_numpy.masks import Mask
from impl_numpy.primitives import Module, unset


class Sinks(Module):
    """weight_k = exp(score_k) / (exp(sink) + Σ exp(score)), with a learned sink for each head."""

    def __init__(self, num_heads: int) -> None:
        self.weight = unset(num_heads)

    def __call__(self, scores: Scores, mask: Mask) -> Scores:
        """The sink is one more key, which is never hidden and has no value."""
        sinks = np.broadcast_to(self.weight[:, None, None], (*scores.shape[:3], 1))
        mask = np.concatenate([mask, np.zeros_like(mask[..., :1])], axis=-1)
        return masked_softmax(np.concatenate([scores, sinks], axis=-1), mask)[..., :-1]
