"""Multi-head attention (section 3.2)."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Integer

from impl_flax.masks import Mask
from impl_flax.primitives import HIGHEST, Linear
from triptych_specs.config import TransformerConfig

Scores = Float[Array, "batch heads queries keys"]
PerQuery = Float[Array, "batch queries heads d_head"]
PerKey = Float[Array, "batch keys kv_heads d_head"]


def masked_softmax(scores: Scores, mask: Mask) -> Scores:
    """A softmax over the visible keys. A query that sees none gets weights of zero."""
    # Not -inf, which makes such a query NaN; not -1e9, which overflows float16.
    scores = jnp.where(mask, jnp.finfo(scores.dtype).min, scores)
    return jnp.where(mask, 0, jax.nn.softmax(scores, axis=-1))


def scaled_dot_product_attention(
    query: PerQuery, key: PerKey, value: PerKey, mask: Mask
) -> tuple[PerQuery, Scores]:
    """Attention(Q, K, V) = softmax(Q K^T / sqrt(d_head)) V, and the softmax itself."""
    d_head = query.shape[-1]
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, precision=HIGHEST) / math.sqrt(d_head)
    weights = masked_softmax(scores, mask)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value, precision=HIGHEST), weights


class Kernel(nnx.Module):
    """The equation above as a part, which modern.py, the cache and the tuned path can replace.

    In self-attention a kernel is also told the tokens' positions. The paper's has no use for them.
    """

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Integer[Array, "#batch queries"] | None,
        key_positions: Integer[Array, "#batch keys"] | None,
    ) -> tuple[PerQuery, Scores | None]:
        return scaled_dot_product_attention(query, key, value, mask)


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
        self.kernel = Kernel()
        self.output = Linear(d_model, d_model, use_bias=bias, rngs=rngs)

    def __call__(
        self,
        x: Float[Array, "batch queries d_model"],
        source: Float[Array, "batch keys d_model"],
        mask: Mask,
        positions: Integer[Array, "#batch queries"] | None = None,
    ) -> Float[Array, "batch queries d_model"]:
        """Let `x` attend to `source`: to itself, with its positions, or to the encoder's output."""
        query, key, value = self.project(x, source, positions)
        heads, _ = self.kernel(query, key, value, mask, positions, positions)
        return self.output(heads.reshape(*x.shape[:2], -1))

    def project(
        self,
        x: Float[Array, "batch queries d_model"],
        source: Float[Array, "batch keys d_model"],
        positions: Integer[Array, "#batch queries"] | None,
    ) -> tuple[PerQuery, PerKey, PerKey]:
        """Q, K and V, split into heads. This is where modern.py rotates them by position."""
        query, key, value = self.query(x), self.key(source), self.value(source)
        return self.split_heads(query), self.split_heads(key), self.split_heads(value)

    def split_heads(
        self, x: Float[Array, "batch len width"]
    ) -> Float[Array, "batch len heads d_head"]:
        return x.reshape(*x.shape[:2], x.shape[2] // self.d_head, self.d_head)
