"""Multi-head attention (section 3.2)."""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float, Integer
from torch import Tensor, nn

from impl_torch.cache import State
from impl_torch.masks import Mask
from triptych_specs.config import TransformerConfig

Scores = Float[Tensor, "batch heads queries keys"]
PerQuery = Float[Tensor, "batch queries heads d_head"]
PerKey = Float[Tensor, "batch keys kv_heads d_head"]
PerValue = Float[Tensor, "batch keys kv_heads d_value"]
Results = Float[Tensor, "batch queries heads d_value"]
Softmax = Callable[[Scores, Mask], Scores]


def masked_softmax(scores: Scores, mask: Mask) -> Scores:
    """A softmax over the visible keys. A query that sees none gets weights of zero."""
    # Not -inf, which makes such a query NaN; not -1e9, which overflows float16.
    scores = scores.masked_fill(mask, torch.finfo(scores.dtype).min)
    return scores.softmax(dim=-1).masked_fill(mask, 0)


def scaled_dot_product_attention(
    query: PerQuery, key: PerKey, value: PerValue, mask: Mask, softmax: Softmax = masked_softmax
) -> tuple[Results, Scores]:
    """Attention(Q, K, V) = softmax(Q K^T / sqrt(d_head)) V, and the softmax itself."""
    d_head = query.shape[-1]
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(d_head)
    weights = softmax(scores, mask)
    return torch.einsum("bhqk,bkhd->bqhd", weights, value), weights


def split_heads(
    x: Float[Tensor, "batch len width"], d_head: int
) -> Float[Tensor, "batch len heads d_head"]:
    return x.reshape(*x.shape[:2], x.shape[2] // d_head, d_head)


class MultiHeadAttention(nn.Module):
    """MultiHead(Q, K, V) = Concat(head_1, ..., head_h) W_O.

    One linear map serves all the heads: each head takes a contiguous slice of its output.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        d_model, bias = config.d_model, config.attention_bias
        self.d_head = config.d_head
        self.query = nn.Linear(d_model, d_model, bias)
        self.key = nn.Linear(d_model, d_model, bias)
        self.value = nn.Linear(d_model, d_model, bias)
        self.kernel = scaled_dot_product_attention  # the tuned path puts a faster one here
        self.output = nn.Linear(d_model, d_model, bias)

    def forward(
        self,
        x: Float[Tensor, "batch queries d_model"],
        source: Float[Tensor, "batch new d_model"] | None,
        mask: Mask,
        positions: Integer[Tensor, "#batch queries"] | None = None,
        cache: State | None = None,
    ) -> Float[Tensor, "batch queries d_model"]:
        """Let `x` attend to `source`: to itself, or to the encoder's output.

        With a cache, `source` is only what is new, if anything. Later attentions use `positions`.
        """
        query = split_heads(self.query(x), self.d_head)
        new = [] if source is None else self.keys_and_values(source)
        key, value = new if cache is None else cache.extend(*new)
        heads, _ = self.kernel(query, key, value, mask)
        return self.output(heads.flatten(2))

    def keys_and_values(self, source: Float[Tensor, "batch keys d_model"]) -> list[PerKey]:
        return [split_heads(linear(source), self.d_head) for linear in (self.key, self.value)]
