"""The encoder's and the decoder's layer (section 3.1), and the parts besides attention."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from impl_torch.attention import MultiHeadAttention
from impl_torch.masks import Mask
from triptych_specs.config import TransformerConfig
from triptych_specs.tracing import Record, no_record

States = Float[Tensor, "batch len d_model"]
Memory = Float[Tensor, "batch src_len d_model"]
SourceMask = Bool[Tensor, "batch 1 1 src_len"]
CrossMask = Bool[Tensor, "batch 1 #len src_len"]  # that, or one with a row for each query

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class FeedForward(nn.Module):
    """FFN(x) = activation(x W_1 + b_1) W_2 + b_2, at each position alone (section 3.3)."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        d_model, d_ff, bias = config.d_model, config.d_ff, config.feed_forward_bias
        self.hidden = nn.Linear(d_model, d_ff, bias)
        self.activation = config.activation
        self.output = nn.Linear(d_ff, d_model, bias)

    def forward(self, x: States, record: Record = no_record) -> States:
        hidden = self.hidden(x)
        activation = ACTIVATIONS[self.activation](hidden)
        return record(self, self.output(activation), hidden=hidden, activation=activation)


class AddAndNorm(nn.LayerNorm):
    """The residual sum and the LayerNorm around a sublayer.

    The paper has LayerNorm(x + Sublayer(x)); `norm_first` makes it x + Sublayer(LayerNorm(x)).
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.d_model, config.layer_norm_eps)
        self.norm_first = config.norm_first
        self.dropout = nn.Dropout(config.dropout)

    def before(self, x: States, record: Record = no_record) -> States:
        """The sublayer's input."""
        return record(self, self(x)) if self.norm_first else x

    def after(self, x: States, sublayer_output: States, record: Record = no_record) -> States:
        """The next sublayer's `x`."""
        x = x + self.dropout(sublayer_output)
        return x if self.norm_first else record(self, self(x))


class EncoderLayer(nn.Module):
    """Self-attention, then feed-forward."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config)
        self.self_attention_norm = AddAndNorm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = AddAndNorm(config)

    def forward(self, x: States, src_mask: Mask, record: Record = no_record) -> States:
        h = self.self_attention_norm.before(x, record)
        h = self.self_attention(h, h, src_mask, record)
        x = self.self_attention_norm.after(x, h, record)

        h = self.feed_forward_norm.before(x, record)
        h = self.feed_forward(h, record)
        x = self.feed_forward_norm.after(x, h, record)
        return record(self, x)


class DecoderLayer(nn.Module):
    """Masked self-attention, attention to the encoder if there is one, then feed-forward."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config)
        self.self_attention_norm = AddAndNorm(config)
        if config.has_encoder:
            self.cross_attention = MultiHeadAttention(config)
            self.cross_attention_norm = AddAndNorm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = AddAndNorm(config)

    def forward(
        self,
        x: States,
        tgt_mask: Mask,
        memory: Memory | None,
        src_mask: CrossMask | None,
        record: Record = no_record,
    ) -> States:
        h = self.self_attention_norm.before(x, record)
        h = self.self_attention(h, h, tgt_mask, record)
        x = self.self_attention_norm.after(x, h, record)

        if memory is not None and src_mask is not None:
            h = self.cross_attention_norm.before(x, record)
            h = self.cross_attention(h, memory, src_mask, record)
            x = self.cross_attention_norm.after(x, h, record)

        h = self.feed_forward_norm.before(x, record)
        h = self.feed_forward(h, record)
        x = self.feed_forward_norm.after(x, h, record)
        return record(self, x)
