"""Gated feed-forward networks, in which a second hidden layer decides what the first lets through.

Shazeer (2020), "GLU Variants Improve Transformer". The clamped form: OpenAI (2025), "gpt-oss-120b
& gpt-oss-20b Model Card".
"""

import math

import torch
from jaxtyping import Float
from torch import Tensor, nn

from impl_torch.layers import ACTIVATIONS, FeedForward, States
from triptych_specs.config import TransformerConfig


class GatedFeedForward(nn.Module):
    """FFN(x) = (activation(x W_gate) * x W_1) W_2. With SiLU this is SwiGLU."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        d_model, d_ff, bias = config.d_model, config.d_ff, config.feed_forward_bias
        self.gate = nn.Linear(d_model, d_ff, bias)
        self.activation = ACTIVATIONS[config.activation]
        self.hidden = nn.Linear(d_model, d_ff, bias)
        self.output = nn.Linear(d_ff, d_model, bias)

    def forward(self, x: States) -> States:
        return self.output(self.activation(self.gate(x)) * self.hidden(x))


class ClampedFeedForward(nn.Module):
    """FFN(x) = (g * sigmoid(sharpness * g) * (h + 1)) W_2, with the gate g and h both clamped."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        d_model, d_ff, bias = config.d_model, config.d_ff, config.feed_forward_bias
        self.limit, self.sharpness = config.gate_limit or math.inf, config.gate_sharpness
        self.gate = nn.Linear(d_model, d_ff, bias)
        self.hidden = nn.Linear(d_model, d_ff, bias)
        self.output = nn.Linear(d_ff, d_model, bias)

    def forward(self, x: States) -> States:
        gate = self.activation(self.gate(x))
        return self.output(gate * (self.hidden(x).clamp(-self.limit, self.limit) + 1))

    def activation(self, gate: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.sharpness * gate)


def make_network(config: TransformerConfig) -> nn.Module:
    if not config.gated_feed_forward:
        return FeedForward(config)
    return (ClampedFeedForward if config.gate_limit else GatedFeedForward)(config)
