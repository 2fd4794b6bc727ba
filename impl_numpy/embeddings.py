"""From token ids to vectors (sections 3.4 and 3.5), and back to logits through the same table."""

import math

import numpy as np
from jaxtyping import Bool, Float, Integer
from numpy import ndarray

from impl_numpy.primitives import LayerNorm, Module, Part, Table, loaded, unset
from triptych_specs.config import Stack, TransformerConfig

Ids = Integer[ndarray, "#batch len"]
Vectors = Float[ndarray, "#batch len d_model"]


def count_positions(
    padding: Bool[ndarray, "batch 1 1 len"], config: TransformerConfig, given: Ids | None = None
) -> Ids:
    """Each token's position: 0, 1, 2 and so on, unless others were given."""
    if given is not None:
        return np.asarray(given).astype(int)
    if config.positions_skip_padding:
        return ((~padding[:, 0, 0]).cumsum(axis=1) - 1).clip(min=0)
    return np.arange(padding.shape[-1])[None]


def sinusoids(positions: Ids, config: TransformerConfig) -> Vectors:
    """PE(pos, 2i) = sin(pos / 10000^(2i / d_model)), and PE(pos, 2i + 1) is the cosine."""
    # In float64, because float32 angles are off by 4e-5 at position 512.
    two_i = np.arange(0, config.d_model, 2, dtype=np.float64)
    angles = positions[..., None] / 10000 ** (two_i / config.d_model)
    axis = -2 if config.positions == "sinusoidal_halves" else -1
    return np.stack([np.sin(angles), np.cos(angles)], axis=axis).reshape(*positions.shape, -1)


def look_up(table: Float[ndarray, "rows d_model"], ids: Ids) -> Vectors:
    """The table's rows. NumPy would read -1 as the last, but the model has refused that id."""
    return loaded(table)[ids]


class Embedding(Module):
    """A stack's input: scaled tokens, plus positions, plus segment types."""

    def __init__(self, config: TransformerConfig, stack: Stack, norm: Part = LayerNorm) -> None:
        d_model, rows = config.d_model, config.position_offset + config.max_len
        num_types = config.type_vocab_size if stack == "encoder" else 0
        self.config = config
        self.tokens = Table(config.vocab_size(stack), d_model)
        self.positions = Table(rows, d_model) if config.positions == "learned" else None
        self.types = Table(num_types, d_model) if num_types else None
        self.norm = norm(config) if config.embedding_norm else None

    def __call__(self, ids: Ids, positions: Ids, types: Ids | None = None) -> Vectors:
        x = look_up(self.tokens.weight, ids)
        if self.config.scale_embeddings:
            x = x * math.sqrt(self.config.d_model)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale

        if self.config.positions.startswith("sinusoidal"):
            x = x + sinusoids(positions, self.config).astype(x.dtype)
        elif self.positions is not None:
            x = x + look_up(self.positions.weight[self.config.position_offset :], positions)

        if self.types is not None:
            types = np.zeros_like(positions) if types is None else types
            x = x + look_up(self.types.weight, types)
        return x if self.norm is None else self.norm(x)


class TiedOutput(Module):
    """An output layer whose matrix is the token table, transposed."""

    def __init__(self, tokens: Table, bias: bool) -> None:
        self.tokens = tokens
        self.bias = unset(len(tokens.weight)) if bias else None

    def __call__(self, x: Float[ndarray, "batch len d_model"]) -> Float[ndarray, "batch len vocab"]:
        logits = x @ self.tokens.weight.T
        return logits if self.bias is None else logits + self.bias
