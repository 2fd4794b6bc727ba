"""Multi-head attention (section 3.2)."""

import math

import numpy as np
from jaxtyping import Float, Integer
from numpy import ndarray

from impl_numpy.masks import Mask
from impl_numpy.primitives import Linear, Module
from triptych_specs.config import TransformerConfig

Scores = Float[ndarray, "batch heads queries keys"]
PerQuery = Float[ndarray, "batch queries heads d_head"]
PerKey = Float[ndarray, "batch keys kv_heads d_head"]


def masked_softmax(scores: Scores, mask: Mask) -> Scores:
    """A softmax over the visible keys. A query that sees none gets weights of zero."""
    # Not -inf, which makes such a query NaN; not -1e9, which overflows float16.
    scores = np.where(mask, np.finfo(scores.dtype).min, scores)
    exp = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.where(mask, 0, exp / exp.sum(axis=-1, keepdims=True))


def scaled_dot_product_attention(
    query: PerQuery, key: PerKey, value: PerKey, mask: Mask
) -> tuple[PerQuery, Scores]:
    """Attention(Q, K, V) = softmax(Q K^T / sqrt(d_head)) V, and the softmax itself."""
    d_head = query.shape[-1]  # math.sqrt below, because np.sqrt would turn float32 into float64
    scores = np.einsum("bqhd,bkhd->bhqk", query, key, optimize=True) / math.sqrt(d_head)
    weights = masked_softmax(scores, mask)
    return np.einsum("bhqk,bkhd->bqhd", weights, value, optimize=True), weights


class Kernel(Module):
    """The equation above as a part, which modern.py, the cache and the tuned path can replace.

    In self-attention a kernel is also told the tokens' positions. The paper's has no use for them.
    """

    def __call__(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Integer[ndarray, "#batch queries"] | None,
        key_positions: Integer[ndarray, "#batch keys"] | None,
    ) -> tuple[PerQuery, Scores | None]:
        return scaled_dot_product_attention(query, key, value, mask)


class MultiHeadAttention(Module):
    """MultiHead(Q, K, V) = Concat(head_1, ..., head_h) W_O.

    One linear map serves all the heads: each head takes a contiguous slice of its output.
    """

    def __init__(self, config: TransformerConfig) -> None:
        d_model, bias = config.d_model, config.attention_bias
        self.d_head = config.d_head
        self.query = Linear(d_model, d_model, bias)
        self.key = Linear(d_model, d_model, bias)
        self.value = Linear(d_model, d_model, bias)
        self.kernel = Kernel()
        self.output = Linear(d_model, d_model, bias)

    def __call__(
        self,
        x: Float[ndarray, "batch queries d_model"],
        source: Float[ndarray, "batch keys d_model"],
        mask: Mask,
        positions: Integer[ndarray, "#batch queries"] | None = None,
    ) -> Float[ndarray, "batch queries d_model"]:
        """Let `x` attend to `source`: to itself, with its positions, or to the encoder's output."""
        query, key, value = self.project(x, source, positions)
        heads, _ = self.kernel(query, key, value, mask, positions, positions)
        return self.output(heads.reshape(*x.shape[:2], -1))

    def project(
        self,
        x: Float[ndarray, "batch queries d_model"],
        source: Float[ndarray, "batch keys d_model"],
        positions: Integer[ndarray, "#batch queries"] | None,
    ) -> tuple[PerQuery, PerKey, PerKey]:
        """Q, K and V, split into heads. This is where modern.py rotates them by position."""
        query, key, value = self.query(x), self.key(source), self.value(source)
        return self.split_heads(query), self.split_heads(key), self.split_heads(value)

    def split_heads(
        self, x: Float[ndarray, "batch len width"]
    ) -> Float[ndarray, "batch len heads d_head"]:
        return x.reshape(*x.shape[:2], x.shape[2] // self.d_head, self.d_head)
