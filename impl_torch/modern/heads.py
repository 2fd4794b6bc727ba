"""Task heads: logits for the labels of a whole text or of each token, or for the ends of a span.

Devlin et al. (2018), "BERT: Pre-training of Deep Bidirectional Transformers for Language
Understanding".
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from impl_torch.layers import ACTIVATIONS, States
from triptych_specs.config import TransformerConfig


class TaskHead(nn.Module):
    """logits = x W + b. For a whole text, x is one token's state, or activation(x W_p + b_p)."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        d_model, self.config = config.d_model, config
        has_pooler = config.task_head == "sequence" and config.pooler != "none"
        self.pooler = nn.Linear(d_model, d_model, bias=True) if has_pooler else None
        self.labels = nn.Linear(d_model, config.num_labels, bias=config.output_bias)

    def forward(
        self, states: States, padding: Bool[Tensor, "batch 1 1 len"]
    ) -> Float[Tensor, "batch len labels"] | Float[Tensor, "batch labels"]:
        if self.config.task_head != "sequence":
            return self.labels(states)
        # An encoder's first token stands for the text. In a decoder, only the last has seen it all.
        seen = (~padding[:, 0, 0]).cumsum(dim=1)
        token = (seen if self.config.has_decoder else seen.clamp(max=1)).argmax(dim=1)
        x = states[torch.arange(len(states)), token]
        if self.pooler is not None:
            activation = torch.tanh if self.config.pooler == "tanh" else ACTIVATIONS["relu"]
            x = activation(self.pooler(x))
        return self.labels(x)
