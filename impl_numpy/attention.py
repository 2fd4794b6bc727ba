"""Multi-head attention (section 3.2)."""

import math

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from impl_numpy.masks import Mask
from impl_numpy.primitives import Linear, Module
from triptych_specs.config import TransformerConfig
from triptych_specs.tracing import Record, no_record

Scores = Float[ndarray, "batch heads queries keys"]
PerQuery = Float[ndarray, "batch queries heads d_head"]
PerKey = Float[ndarray, "batch keys heads d_head"]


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


class MultiHeadAttention(Module):
    """MultiHead(Q, K, V) = Concat(head_1, ..., head_h) W_O.

    One linear map serves all the heads: each head takes a contiguous slice of its output.
    """

    def __init__(self, config: TransformerConfig) -> None:
        d_model, bias = config.d_model, config.attention_bias
        self.num_heads = config.num_heads
        self.query = Linear(d_model, d_model, bias)
        self.key = Linear(d_model, d_model, bias)
        self.value = Linear(d_model, d_model, bias)
        self.output = Linear(d_model, d_model, bias)

    def __call__(
        self,
        x: Float[ndarray, "batch queries d_model"],
        source: Float[ndarray, "batch keys d_model"],
        mask: Mask,
        record: Record = no_record,
    ) -> Float[ndarray, "batch queries d_model"]:
        """Let `x` attend to `source`: itself, or the encoder's output."""
        key, value = self.project(source)
        return self.attend(x, key, value, mask, record)

    def project(self, source: Float[ndarray, "batch keys d_model"]) -> tuple[PerKey, PerKey]:
        """The keys and values, which do not depend on who asks."""
        return self.split_heads(self.key(source)), self.split_heads(self.value(source))

    def attend(
        self,
        x: Float[ndarray, "batch queries d_model"],
        key: PerKey,
        value: PerKey,
        mask: Mask,
        record: Record = no_record,
    ) -> Float[ndarray, "batch queries d_model"]:
        query = self.split_heads(self.query(x))
        heads, weights = scaled_dot_product_attention(query, key, value, mask)
        heads = heads.reshape(x.shape)
        y = self.output(heads)
        return record(self, y, query=query, key=key, value=value, weights=weights, heads=heads)

    def split_heads(
        self, x: Float[ndarray, "batch len d_model"]
    ) -> Float[ndarray, "batch len heads d_head"]:
        return x.reshape(*x.shape[:2], self.num_heads, -1)
