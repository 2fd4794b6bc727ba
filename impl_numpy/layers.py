"""The encoder's and the decoder's layer (section 3.1), and the parts besides attention."""

from collections.abc import Callable

from jaxtyping import Bool, Float, Integer
from numpy import ndarray

from impl_numpy.attention import MultiHeadAttention
from impl_numpy.cache import NO_CACHE, LayerCache
from impl_numpy.masks import Mask
from impl_numpy.primitives import LayerNorm, Linear, Module, Part, gelu, gelu_tanh, relu, silu
from triptych_specs.config import TransformerConfig

States = Float[ndarray, "batch len d_model"]

ACTIVATIONS: dict[str, Callable[[ndarray], ndarray]] = {
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
}


class FeedForward(Module):
    """FFN(x) = activation(x W_1 + b_1) W_2 + b_2, at each position alone (section 3.3)."""

    def __init__(self, config: TransformerConfig) -> None:
        d_model, d_ff, bias = config.d_model, config.d_ff, config.feed_forward_bias
        self.hidden = Linear(d_model, d_ff, bias)
        self.activation = ACTIVATIONS[config.activation]
        self.output = Linear(d_ff, d_model, bias)

    def __call__(self, x: States) -> States:
        return self.output(self.activation(self.hidden(x)))


class EncoderLayer(Module):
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
        self.norm_first = config.norm_first
        self.self_attention = attention(config)
        self.self_attention_norm = norm(config)
        self.feed_forward = feed_forward(config)
        self.feed_forward_norm = norm(config)

    def __call__(self, x: States, mask: Mask, positions: Integer[ndarray, "#batch len"]) -> States:
        if self.norm_first:
            h = self.self_attention_norm(x)
            x = x + self.self_attention(h, h, mask, positions)
            return x + self.feed_forward(self.feed_forward_norm(x))

        x = self.self_attention_norm(x + self.self_attention(x, x, mask, positions))
        return self.feed_forward_norm(x + self.feed_forward(x))


class DecoderLayer(Module):
    """Masked self-attention, attention to the encoder if there is one, then feed-forward."""

    def __init__(
        self,
        config: TransformerConfig,
        attention: Part = MultiHeadAttention,
        feed_forward: Part = FeedForward,
        norm: Part = LayerNorm,
    ) -> None:
        self.norm_first = config.norm_first
        self.self_attention = attention(config)
        self.self_attention_norm = norm(config)
        if config.has_encoder:
            self.cross_attention = attention(config)
            self.cross_attention_norm = norm(config)
        self.feed_forward = feed_forward(config)
        self.feed_forward_norm = norm(config)

    def __call__(
        self,
        x: States,
        mask: Mask,
        positions: Integer[ndarray, "#batch len"],
        memory: Float[ndarray, "batch src_len d_model"] | None,
        src_mask: Bool[ndarray, "batch 1 #len src_len"] | None,
        cache: LayerCache = NO_CACHE,
    ) -> States:
        own, cross = cache
        if self.norm_first:
            h = self.self_attention_norm(x)
            x = x + self.self_attention(h, h, mask, positions, own)
            if src_mask is not None:
                h = self.cross_attention_norm(x)
                x = x + self.cross_attention(h, memory, src_mask, None, cross)
            return x + self.feed_forward(self.feed_forward_norm(x))

        x = self.self_attention_norm(x + self.self_attention(x, x, mask, positions, own))
        if src_mask is not None:
            h = self.cross_attention(x, memory, src_mask, None, cross)
            x = self.cross_attention_norm(x + h)
        return self.feed_forward_norm(x + self.feed_forward(x))
