"""The encoder's and the decoder's layer (section 3.1), and the parts besides attention."""

from collections.abc import Callable

from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Integer

from impl_flax.attention import MultiHeadAttention
from impl_flax.cache import NO_CACHE, LayerCache
from impl_flax.masks import Mask
from impl_flax.primitives import LayerNorm, Linear, Part, gelu, gelu_tanh, relu, silu
from triptych_specs.config import TransformerConfig

States = Float[Array, "batch len d_model"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
}


class FeedForward(nnx.Module):
    """FFN(x) = activation(x W_1 + b_1) W_2 + b_2, at each position alone (section 3.3)."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        d_model, d_ff, bias = config.d_model, config.d_ff, config.feed_forward_bias
        self.hidden = Linear(d_model, d_ff, use_bias=bias, rngs=rngs)
        self.activation = ACTIVATIONS[config.activation]
        self.output = Linear(d_ff, d_model, use_bias=bias, rngs=rngs)

    def __call__(self, x: States) -> States:
        return self.output(self.activation(self.hidden(x)))


class EncoderLayer(nnx.Module):
    """Self-attention, then feed-forward, each as LayerNorm(x + Sublayer(x)).

    With `norm_first`, each is x + Sublayer(LayerNorm(x)), which trains more steadily.
    """

    def __init__(
        self,
        config: TransformerConfig,
        attention: Part = MultiHeadAttention,
        feed_forward: Part = FeedForward,
        norm: Part = LayerNorm,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.norm_first = config.norm_first
        self.self_attention = attention(config, rngs=rngs)
        self.self_attention_norm = norm(config, rngs=rngs)
        self.feed_forward = feed_forward(config, rngs=rngs)
        self.feed_forward_norm = norm(config, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(self, x: States, mask: Mask, positions: Integer[Array, "#batch len"]) -> States:
        drop = self.dropout
        if self.norm_first:
            h = self.self_attention_norm(x)
            x = x + drop(self.self_attention(h, h, mask, positions))
            return x + drop(self.feed_forward(self.feed_forward_norm(x)))

        x = self.self_attention_norm(x + drop(self.self_attention(x, x, mask, positions)))
        return self.feed_forward_norm(x + drop(self.feed_forward(x)))


class DecoderLayer(nnx.Module):
    """Masked self-attention, attention to the encoder if there is one, then feed-forward."""

    def __init__(
        self,
        config: TransformerConfig,
        attention: Part = MultiHeadAttention,
        feed_forward: Part = FeedForward,
        norm: Part = LayerNorm,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.norm_first = config.norm_first
        self.self_attention = attention(config, rngs=rngs)
        self.self_attention_norm = norm(config, rngs=rngs)
        if config.has_encoder:
            self.cross_attention = attention(config, rngs=rngs)
            self.cross_attention_norm = norm(config, rngs=rngs)
        self.feed_forward = feed_forward(config, rngs=rngs)
        self.feed_forward_norm = norm(config, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(
        self,
        x: States,
        mask: Mask,
        positions: Integer[Array, "#batch len"],
        memory: Float[Array, "batch src_len d_model"] | None,
        src_mask: Bool[Array, "batch 1 #len src_len"] | None,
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
