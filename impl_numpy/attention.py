"""Multi-head attention (section 3.2)."""

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Integer
from numpy import ndarray

from impl_numpy.cache import State
from impl_numpy.masks import Mask
from impl_numpy.primitives import Linear, Module
from triptych_specs.config import TransformerConfig

Scores = Float[ndarray, "batch heads queries keys"]
PerQuery = Float[ndarray, "batch queries heads d_head"]
PerKey = Float[ndarray, "batch keys kv_heads d_head"]
PerValue = Float[ndarray, "batch keys kv_heads d_value"]
Results = Float[ndarray, "batch queries heads d_value"]
Softmax = Callable[[Scores, Mask], Scores]


def masked_softmax(scores: Scores, mask: Mask) -> Scores:
    """A softmax over the visible keys. A query that sees none gets weights of zero."""
    # Not -inf, which makes such a query NaN; not -1e9, which overflows float16.
    scores = np.where(mask, np.finfo(scores.dtype).min, scores)
    exp = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.where(mask, 0, exp / exp.sum(axis=-1, keepdims=True))


def scaled_dot_product_attention(
    query: PerQuery, key: PerKey, value: PerValue, mask: Mask, softmax: Softmax = masked_softmax
) -> tuple[Results, Scores]:
    """Attention(Q, K, V) = softmax(Q K^T / sqrt(d_head)) V, and the softmax itself."""
    d_head = query.shape[-1]  # math.sqrt below, because np.sqrt would turn float32 into float64
    scores = np.einsum("bqhd,bkhd->bhqk", query, key, optimize=True) / math.sqrt(d_head)
    weights = softmax(scores, mask)
    return np.einsum("bhqk,bkhd->bqhd", weights, value, optimize=True), weights


def split_heads(
    x: Float[ndarray, "batch len width"], d_head: int
) -> Float[ndarray, "batch len heads d_head"]:
    return x.reshape(*x.shape[:2], x.shape[2] // d_head, d_head)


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
        self.kernel = scaled_dot_product_attention  # the tuned path puts a faster one here
        self.output = Linear(d_model, d_model, bias)

    def __call__(
        self,
        x: Float[ndarray, "batch queries d_model"],
        source: Float[ndarray, "batch new d_model"] | None,
        mask: Mask,
        positions: Integer[ndarray, "#batch queries"] | None = None,
        cache: State | None = None,
    ) -> Float[ndarray, "batch queries d_model"]:
        """Let `x` attend to `source`: to itself, or to the encoder's output.

        With a cache, `source` is only what is new, if anything. Later attentions use `positions`.
        """
        query = split_heads(self.query(x), self.d_head)
        new = [] if source is None else self.keys_and_values(source)
        key, value = new if cache is None else cache.extend(*new)
        heads, _ = self.kernel(query, key, value, mask)
        return self.output(heads.reshape(*x.shape[:2], -1))

    def keys_and_values(self, source: Float[ndarray, "batch keys d_model"]) -> list[PerKey]:
        return [split_heads(linear(source), self.d_head) for linear in (self.key, self.value)]
