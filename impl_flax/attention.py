"""Multi-head attention (section 3.2)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Integer

from impl_flax.cache import State
from impl_flax.masks import Mask
from impl_flax.primitives import HIGHEST, Linear
from triptych_specs.config import TransformerConfig

Scores = Float[Array, "batch heads queries keys"]
PerQuery = Float[Array, "batch queries heads d_head"]
PerKey = Float[Array, "batch keys kv_heads d_head"]
PerValue = Float[Array, "batch keys kv_heads d_value"]
Results = Float[Array, "batch queries heads d_value"]
Softmax = Callable[[Scores, Mask], Scores]


def masked_softmax(scores: Scores, mask: Mask) -> Scores:
    """A softmax over the visible keys. A query that sees none gets weights of zero."""
    # Not -inf, which makes such a query NaN; not -1e9, which overflows float16.
    scores = jnp.where(mask, jnp.finfo(scores.dtype).min, scores)
    return jnp.where(mask, 0, jax.nn.softmax(scores, axis=-1))


def scaled_dot_product_attention(
    query: PerQuery, key: PerKey, value: PerValue, mask: Mask, softmax: Softmax = masked_softmax
) -> tuple[Results, Scores]:
    """Attention(Q, K, V) = softmax(Q K^T / sqrt(d_head)) V, and the softmax itself."""
    d_head = query.shape[-1]
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, precision=HIGHEST) / math.sqrt(d_head)
    weights = softmax(scores, mask)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value, precision=HIGHEST), weights


def split_heads(
    x: Float[Array, "batch len width"], d_head: int
) -> Float[Array, "batch len heads d_head"]:
    return x.reshape(*x.shape[:2], x.shape[2] // d_head, d_head)


class MultiHeadAttention(nnx.Module):
    """MultiHead(Q, K, V) = Concat(head_1, ..., head_h) W_O.

    One linear map serves all the heads: each head takes a contiguous slice of its output.
    """

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        d_model, bias = config.d_model, config.attention_bias
        self.d_head = config.d_head
        self.query = Linear(d_model, d_model, use_bias=bias, rngs=rngs)
        self.key = Linear(d_model, d_model, use_bias=bias, rngs=rngs)
        self.value = Linear(d_model, d_model, use_bias=bias, rngs=rngs)
        self.kernel = scaled_dot_product_attention  # the tuned path puts a faster one here
        self.output = Linear(d_model, d_model, use_bias=bias, rngs=rngs)

    def __call__(
        self,
        x: Float[Array, "batch queries d_model"],
        source: Float[Array, "batch new d_model"] | None,
        mask: Mask,
        positions: Integer[Array, "#batch queries"] | None = None,
        cache: State | None = None,
    ) -> Float[Array, "batch queries d_model"]:
        """Let `x` attend to `source`: to itself, or to the encoder's output.

        With a cache, `source` is only what is new, if anything. Later attentions use `positions`.
        """
        query = split_heads(self.query(x), self.d_head)
        new = [] if source is None else self.keys_and_values(source)
        key, value = new if cache is None else cache.extend(*new)
        heads, _ = self.kernel(query, key, value, mask)
        return self.output(heads.reshape(*x.shape[:2], -1))

    def keys_and_values(self, source: Float[Array, "batch keys d_model"]) -> list[PerKey]:
        return [split_heads(linear(source), self.d_head) for linear in (self.key, self.value)]
