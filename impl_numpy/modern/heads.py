"""Task heads: logits for the labels of a whole text or of each token, or for the ends of a span.

Devlin et al. (2018), "BERT: Pre-training of Deep Bidirectional Transformers for Language
Understanding".
"""

import numpy as np
from jaxtyping import Bool, Float
from numpy import ndarray

from impl_numpy.layers import ACTIVATIONS, States
from impl_numpy.primitives import Linear, Module
from triptych_specs.config import TransformerConfig


class TaskHead(Module):
    """logits = x W + b. For a whole text, x is one token's state, or activation(x W_p + b_p)."""

    def __init__(self, config: TransformerConfig) -> None:
        d_model, self.config = config.d_model, config
        has_pooler = config.task_head == "sequence" and config.pooler != "none"
        self.pooler = Linear(d_model, d_model, bias=True) if has_pooler else None
        self.labels = Linear(d_model, config.num_labels, bias=config.output_bias)

    def __call__(
        self, states: States, padding: Bool[ndarray, "batch 1 1 len"]
    ) -> Float[ndarray, "batch len labels"] | Float[ndarray, "batch labels"]:
        if self.config.task_head != "sequence":
            return self.labels(states)
        # An encoder's first token stands for the text. In a decoder, only the last has seen it all.
        seen = (~padding[:, 0, 0]).cumsum(axis=1)
        token = (seen if self.config.has_decoder else seen.clip(max=1)).argmax(axis=1)
        x = states[np.arange(len(states)), token]
        if self.pooler is not None:
            activation = np.tanh if self.config.pooler == "tanh" else ACTIVATIONS["relu"]
            x = activation(self.pooler(x))
        return self.labels(x)
