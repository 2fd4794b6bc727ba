"""From token ids to vectors (sections 3.4 and 3.5), and back to logits through the same table."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Integer
from torch import Tensor, nn

from impl_torch.primitives import LayerNorm, Part
from triptych_specs.config import Stack, TransformerConfig

Ids = Integer[Tensor, "#batch len"]
Vectors = Float[Tensor, "#batch len d_model"]


def count_positions(
    padding: Bool[Tensor, "batch 1 1 len"], config: TransformerConfig, given: Ids | None = None
) -> Ids:
    """Each token's position: 0, 1, 2 and so on, unless others were given."""
    if given is not None:
        return torch.as_tensor(given).to(torch.long, copy=True)  # a tuned model keeps them
    if config.positions_skip_padding:
        return ((~padding[:, 0, 0]).cumsum(dim=1) - 1).clamp(min=0)
    return torch.arange(padding.shape[-1], device=padding.device)[None]


def sinusoids(positions: Ids, config: TransformerConfig) -> Vectors:
    """PE(pos, 2i) = sin(pos / 10000^(2i / d_model)), and PE(pos, 2i + 1) is the cosine."""
    # In float64, because float32 angles are off by 4e-5 at position 512.
    two_i = torch.arange(0, config.d_model, 2, dtype=torch.float64, device=positions.device)
    angles = positions[..., None] / 10000 ** (two_i / config.d_model)
    axis = -2 if config.positions == "sinusoidal_halves" else -1
    return torch.stack([angles.sin(), angles.cos()], dim=axis).flatten(-2)


def look_up(table: Float[Tensor, "rows d_model"], ids: Ids) -> Vectors:
    """The table's rows. Compiled code cannot refuse a bad id, so such an id gives NaN."""
    ids = torch.as_tensor(ids).long()
    outside = (ids < 0) | (ids >= len(table))
    return F.embedding(ids.masked_fill(outside, 0), table).masked_fill(outside[..., None], math.nan)


class Embedding(nn.Module):
    """A stack's input: scaled tokens, plus positions, plus segment types."""

    def __init__(self, config: TransformerConfig, stack: Stack, norm: Part = LayerNorm) -> None:
        super().__init__()
        d_model, rows = config.d_model, config.position_offset + config.max_len
        num_types = config.type_vocab_size if stack == "encoder" else 0
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size(stack), d_model)
        self.positions = nn.Embedding(rows, d_model) if config.positions == "learned" else None
        self.types = nn.Embedding(num_types, d_model) if num_types else None
        self.norm = norm(config) if config.embedding_norm else None
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, ids: Ids, positions: Ids, types: Ids | None = None) -> Vectors:
        x = look_up(self.tokens.weight, ids)
        if self.config.scale_embeddings:
            x = x * math.sqrt(self.config.d_model)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale

        if self.config.positions.startswith("sinusoidal"):
            x = x + sinusoids(positions, self.config).to(x.dtype)
        elif self.positions is not None:
            x = x + look_up(self.positions.weight[self.config.position_offset :], positions)

        if self.types is not None:
            types = torch.zeros_like(positions) if types is None else types
            x = x + look_up(self.types.weight, types)
        if self.norm is not None:
            x = self.norm(x)
        return self.dropout(x)


class TiedOutput(nn.Module):
    """An output layer whose matrix is the token table, transposed."""

    def __init__(self, tokens: nn.Embedding, bias: bool) -> None:
        super().__init__()
        self.tokens = tokens
        self.bias = nn.Parameter(torch.zeros(tokens.num_embeddings)) if bias else None

    def forward(self, x: Float[Tensor, "batch len d_model"]) -> Float[Tensor, "batch len vocab"]:
        logits = x @ self.tokens.weight.T
        return logits if self.bias is None else logits + self.bias
