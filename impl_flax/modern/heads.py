"""Task heads: logits for the labels of a whole text or of each token, or for the ends of a span.

Devlin et al. (2018), "BERT: Pre-training of Deep Bidirectional Transformers for Language
Understanding".
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float

from impl_flax.layers import ACTIVATIONS, States
from impl_flax.primitives import Linear
from triptych_specs.config import TransformerConfig


class TaskHead(nnx.Module):
    """logits = x W + b. For a whole text, x is one token's state, or activation(x W_p + b_p)."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        d_model, self.config = config.d_model, config
        has_pooler = config.task_head == "sequence" and config.pooler != "none"
        self.pooler = Linear(d_model, d_model, use_bias=True, rngs=rngs) if has_pooler else None
        self.labels = Linear(d_model, config.num_labels, use_bias=config.output_bias, rngs=rngs)

    def __call__(
        self, states: States, padding: Bool[Array, "batch 1 1 len"]
    ) -> Float[Array, "batch len labels"] | Float[Array, "batch labels"]:
        if self.config.task_head != "sequence":
            return self.labels(states)
        # An encoder's first token stands for the text. In a decoder, only the last has seen it all.
        seen = (~padding[:, 0, 0]).cumsum(axis=1)
        token = (seen if self.config.has_decoder else seen.clip(max=1)).argmax(axis=1)
        x = states[jnp.arange(len(states)), token]
        if self.pooler is not None:
            activation = jnp.tanh if self.config.pooler == "tanh" else ACTIVATIONS["relu"]
            x = activation(self.pooler(x))
        return self.labels(x)
