"""Gated feed-forward networks, in which a second hidden layer decides what the first lets through.

Shazeer (2020), "GLU Variants Improve Transformer". The clamped form: OpenAI (2025), "gpt-oss-120b
& gpt-oss-20b Model Card".
"""

import math

import jax
from flax import nnx
from jax import Array
from jaxtyping import Float

from impl_flax.layers import ACTIVATIONS, FeedForward, States
from impl_flax.primitives import Linear
from triptych_specs.config import TransformerConfig


class GatedFeedForward(nnx.Module):
    """FFN(x) = (activation(x W_gate) * x W_1) W_2. With SiLU this is SwiGLU."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        d_model, d_ff, bias = config.d_model, config.d_ff, config.feed_forward_bias
        self.gate = Linear(d_model, d_ff, use_bias=bias, rngs=rngs)
        self.activation = ACTIVATIONS[config.activation]
        self.hidden = Linear(d_model, d_ff, use_bias=bias, rngs=rngs)
        self.output = Linear(d_ff, d_model, use_bias=bias, rngs=rngs)

    def __call__(self, x: States) -> States:
        return self.output(self.activation(self.gate(x)) * self.hidden(x))


class ClampedFeedForward(nnx.Module):
    """FFN(x) = (g * sigmoid(sharpness * g) * (h + 1)) W_2, with the gate g and h both clamped."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        d_model, d_ff, bias = config.d_model, config.d_ff, config.feed_forward_bias
        self.limit, self.sharpness = config.gate_limit or math.inf, config.gate_sharpness
        self.gate = Linear(d_model, d_ff, use_bias=bias, rngs=rngs)
        self.hidden = Linear(d_model, d_ff, use_bias=bias, rngs=rngs)
        self.output = Linear(d_ff, d_model, use_bias=bias, rngs=rngs)

    def __call__(self, x: States) -> States:
        gate = self.activation(self.gate(x))
        return self.output(gate * (self.hidden(x).clip(-self.limit, self.limit) + 1))

    def activation(self, gate: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        gate = gate.clip(max=self.limit)
        return gate * jax.nn.sigmoid(self.sharpness * gate)


def make_network(config: TransformerConfig, *, rngs: nnx.Rngs) -> nnx.Module:
    if not config.gated_feed_forward:
        return FeedForward(config, rngs=rngs)
    return (ClampedFeedForward if config.gate_limit else GatedFeedForward)(config, rngs=rngs)
