"""The encoder's and the decoder's layer (section 3.1), and the parts besides attention."""

from collections.abc import Callable
from functools import partial

import jax
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float

from impl_flax.attention import MultiHeadAttention
from impl_flax.masks import Mask
from impl_flax.primitives import LayerNorm, Linear
from triptych_specs.config import TransformerConfig
from triptych_specs.tracing import Record, no_record

States = Float[Array, "batch len d_model"]
Memory = Float[Array, "batch src_len d_model"]
SourceMask = Bool[Array, "batch 1 1 src_len"]
CrossMask = Bool[Array, "batch 1 #len src_len"]  # that, or one with a row for each query

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),  # JAX defaults to the tanh approximation
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


class FeedForward(nnx.Module):
    """FFN(x) = activation(x W_1 + b_1) W_2 + b_2, at each position alone (section 3.3)."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        d_model, d_ff, bias = config.d_model, config.d_ff, config.feed_forward_bias
        self.hidden = Linear(d_model, d_ff, use_bias=bias, rngs=rngs)
        self.activation = config.activation
        self.output = Linear(d_ff, d_model, use_bias=bias, rngs=rngs)

    def __call__(self, x: States, record: Record = no_record) -> States:
        hidden = self.hidden(x)
        activation = ACTIVATIONS[self.activation](hidden)
        return record(self, self.output(activation), hidden=hidden, activation=activation)


class AddAndNorm(LayerNorm):
    """The residual sum and the LayerNorm around a sublayer.

    The paper has LayerNorm(x + Sublayer(x)); `norm_first` makes it x + Sublayer(LayerNorm(x)).
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.norm_first = config.norm_first
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def before(self, x: States, record: Record = no_record) -> States:
        """The sublayer's input."""
        return record(self, self(x)) if self.norm_first else x

    def after(self, x: States, sublayer_output: States, record: Record = no_record) -> States:
        """The next sublayer's `x`."""
        x = x + self.dropout(sublayer_output)
        return x if self.norm_first else record(self, self(x))


class EncoderLayer(nnx.Module):
    """Self-attention, then feed-forward."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.self_attention = MultiHeadAttention(config, rngs=rngs)
        self.self_attention_norm = AddAndNorm(config, rngs=rngs)
        self.feed_forward = FeedForward(config, rngs=rngs)
        self.feed_forward_norm = AddAndNorm(config, rngs=rngs)

    def __call__(self, x: States, src_mask: Mask, record: Record = no_record) -> States:
        h = self.self_attention_norm.before(x, record)
        h = self.self_attention(h, h, src_mask, record)
        x = self.self_attention_norm.after(x, h, record)

        h = self.feed_forward_norm.before(x, record)
        h = self.feed_forward(h, record)
        x = self.feed_forward_norm.after(x, h, record)
        return record(self, x)


class DecoderLayer(nnx.Module):
    """Masked self-attention, attention to the encoder if there is one, then feed-forward."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        self.self_attention = MultiHeadAttention(config, rngs=rngs)
        self.self_attention_norm = AddAndNorm(config, rngs=rngs)
        if config.has_encoder:
            self.cross_attention = MultiHeadAttention(config, rngs=rngs)
            self.cross_attention_norm = AddAndNorm(config, rngs=rngs)
        self.feed_forward = FeedForward(config, rngs=rngs)
        self.feed_forward_norm = AddAndNorm(config, rngs=rngs)

    def __call__(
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
