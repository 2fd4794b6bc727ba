"""Multi-head attention (section 3.2)."""

import math

import torch
from jaxtyping import Float, Integer
from torch import Tensor, nn

from impl_torch.masks import Mask
from triptych_specs.config import TransformerConfig

Scores = Float[Tensor, "batch heads queries keys"]
PerQuery = Float[Tensor, "batch queries heads d_head"]
PerKey = Float[Tensor, "batch keys kv_heads d_head"]


def masked_softmax(scores: Scores, mask: Mask) -> Scores:
    """A softmax over the visible keys. A query that sees none gets weights of zero."""
    # Not -inf, which makes such a query NaN; not -1e9, which overflows float16.
    scores = scores.masked_fill(mask, torch.finfo(scores.dtype).min)
    return scores.softmax(dim=-1).masked_fill(mask, 0)


def scaled_dot_product_attention(
    query: PerQuery, key: PerKey, value: PerKey, mask: Mask
) -> tuple[PerQuery, Scores]:
    """Attention(Q, K, V) = softmax(Q K^T / sqrt(d_head)) V, and the softmax itself."""
    d_head = query.shape[-1]
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(d_head)
    weights = masked_softmax(scores, mask)
    return torch.einsum("bhqk,bkhd->bqhd", weights, value), weights


class Kernel(nn.Module):
    """The equation above as a part, which modern.py, the cache and the tuned path can replace.

    In self-attention a kernel is also told the tokens' positions. The paper's has no use for them.
    """

    def forward(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask,
        query_positions: Integer[Tensor, "#batch queries"] | None,
        key_positions: Integer[Tensor, "#batch keys"] | None,
    ) -> tuple[PerQuery, Scores | None]:
        return scaled_dot_product_attention(query, key, value, mask)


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
        self.kernel = Kernel()
        self.output = nn.Linear(d_model, d_model, bias)

    def forward(
        self,
        x: Float[Tensor, "batch queries d_model"],
        source: Float[Tensor, "batch keys d_model"],
        mask: Mask,
        positions: Integer[Tensor, "#batch queries"] | None = None,
    ) -> Float[Tensor, "batch queries d_model"]:
        """Let `x` attend to `source`: to itself, with its positions, or to the encoder's output."""
        query, key, value = self.project(x, source, positions)
        heads, _ = self.kernel(query, key, value, mask, positions, positions)
        return self.output(heads.flatten(2))

    def project(
        self,
        x: Float[Tensor, "batch queries d_model"],
        source: Float[Tensor, "batch keys d_model"],
        positions: Integer[Tensor, "#batch queries"] | None,
    ) -> tuple[PerQuery, PerKey, PerKey]:
        """Q, K and V, split into heads. This is where modern.py rotates them by position."""
        query, key, value = self.query(x), self.key(source), self.value(source)
        return self.split_heads(query), self.split_heads(key), self.split_heads(value)

    def split_heads(
        self, x: Float[Tensor, "batch len width"]
    ) -> Float[Tensor, "batch len heads d_head"]:
        return x.reshape(*x.shape[:2], x.shape[2] // self.d_head, self.d_head)
