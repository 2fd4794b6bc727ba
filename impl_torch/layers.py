"""The encoder's and the decoder's layer (section 3.1), and the parts besides attention."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from jaxtyping import Bool, Float, Integer
from torch import Tensor, nn

from impl_torch.attention import MultiHeadAttention
from impl_torch.cache import NO_CACHE, LayerCache
from impl_torch.masks import Mask
from impl_torch.primitives import LayerNorm, Part
from triptych_specs.config import TransformerConfig

States = Float[Tensor, "batch len d_model"]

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
        self.activation = ACTIVATIONS[config.activation]
        self.output = nn.Linear(d_ff, d_model, bias)

    def forward(self, x: States) -> States:
        return self.output(self.activation(self.hidden(x)))


class EncoderLayer(nn.Module):
    """Self-attention, then feed-forward, each as LayerNorm(x + Sublayer(x)).

    With `norm_first`, each is x + Sublayer(LayerNorm(x)), which trains more steadily.
    """

    def __init__(
        self,
        config: TransformerConfig,
        attention: Part = MultiHeadAttention,
        feed_forward: Part = FeedForward,
        norm: Part = LayerNorm,
    ) -> None:
        super().__init__()
        self.norm_first = config.norm_first
        self.self_attention = attention(config)
        self.self_attention_norm = norm(config)
        self.feed_forward = feed_forward(config)
        self.feed_forward_norm = norm(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: States, mask: Mask, positions: Integer[Tensor, "#batch len"]) -> States:
        drop = self.dropout
        if self.norm_first:
            h = self.self_attention_norm(x)
            x = x + drop(self.self_attention(h, h, mask, positions))
            return x + drop(self.feed_forward(self.feed_forward_norm(x)))

        x = self.self_attention_norm(x + drop(self.self_attention(x, x, mask, positions)))
        return self.feed_forward_norm(x + drop(self.feed_forward(x)))


class DecoderLayer(nn.Module):
    """Masked self-attention, attention to the encoder if there is one, then feed-forward."""

    def __init__(
        self,
        config: TransformerConfig,
        attention: Part = MultiHeadAttention,
        feed_forward: Part = FeedForward,
        norm: Part = LayerNorm,
    ) -> None:
        super().__init__()
        self.norm_first = config.norm_first
        self.self_attention = attention(config)
        self.self_attention_norm = norm(config)
        if config.has_encoder:
            self.cross_attention = attention(config)
            self.cross_attention_norm = norm(config)
        self.feed_forward = feed_forward(config)
        self.feed_forward_norm = norm(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        x: States,
        mask: Mask,
        positions: Integer[Tensor, "#batch len"],
        memory: Float[Tensor, "batch src_len d_model"] | None,
        src_mask: Bool[Tensor, "batch 1 #len src_len"] | None,
        cache: LayerCache = NO_CACHE,
    ) -> States:
        drop, (own, cross) = self.dropout, cache
        if self.norm_first:
            h = self.self_attention_norm(x)
            x = x + drop(self.self_attention(h, h, mask, positions, own))
            if src_mask is not None:
                h = self.cross_attention_norm(x)
                x = x + drop(self.cross_attention(h, memory, src_mask, None, cross))
            return x + drop(self.feed_forward(self.feed_forward_norm(x)))

        x = self.self_attention_norm(x + drop(self.self_attention(x, x, mask, positions, own)))
        if src_mask is not None:
            h = self.cross_attention(x, memory, src_mask, None, cross)
            x = self.cross_attention_norm(x + drop(h))
        return self.feed_forward_norm(x + drop(self.feed_forward(x)))
