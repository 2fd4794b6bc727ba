"""From token ids to vectors (sections 3.4 and 3.5), and back to logits through the same table."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Integer

from impl_flax.primitives import HIGHEST, LayerNorm, Part, check_x64, exact_angles
from triptych_specs.config import Stack, TransformerConfig

Ids = Integer[Array, "#batch len"]
Vectors = Float[Array, "#batch len d_model"]


def count_positions(
    padding: Bool[Array, "batch 1 1 len"], config: TransformerConfig, given: Ids | None = None
) -> Ids:
    """Each token's position: 0, 1, 2 and so on, unless others were given."""
    if given is not None:
        return given.astype(int)
    if config.positions_skip_padding:
        return ((~padding[:, 0, 0]).cumsum(axis=1) - 1).clip(min=0)
    return jax.device_put(np.arange(padding.shape[-1])[None])  # jnp would compile for each length


def sinusoids(positions: Ids, config: TransformerConfig) -> Vectors:
    """PE(pos, 2i) = sin(pos / 10000^(2i / d_model)), and PE(pos, 2i + 1) is the cosine."""
    # In float64, because float32 angles are off by 4e-5 at position 512.
    two_i = np.arange(0, config.d_model, 2, dtype=np.float64)
    angles = exact_angles(positions, 1 / 10000 ** (two_i / config.d_model), config.max_len)
    axis = -2 if config.positions == "sinusoidal_halves" else -1
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=axis).reshape(*positions.shape, -1)


def look_up(table: Float[Array, "rows d_model"], ids: Ids) -> Vectors:
    """The table's rows. Compiled code cannot refuse a bad id, so such an id gives NaN."""
    # Calling nnx.Embed would read -1 as the last row, and round float64 weights to float32.
    ids = jnp.asarray(ids).astype(int)
    return table.at[ids].get(mode="fill", fill_value=math.nan, wrap_negative_indices=False)


class Embedding(nnx.Module):
    """A stack's input: scaled tokens, plus positions, plus segment types."""

    def __init__(
        self, config: TransformerConfig, stack: Stack, norm: Part = LayerNorm, *, rngs: nnx.Rngs
    ) -> None:
        d_model, rows = config.d_model, config.position_offset + config.max_len
        num_types = config.type_vocab_size if stack == "encoder" else 0
        self.config = config
        self.tokens = nnx.Embed(config.vocab_size(stack), d_model, rngs=rngs)
        self.positions = (
            nnx.Embed(rows, d_model, rngs=rngs) if config.positions == "learned" else None
        )
        self.types = nnx.Embed(num_types, d_model, rngs=rngs) if num_types else None
        self.norm = norm(config, rngs=rngs) if config.embedding_norm else None
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(self, ids: Ids, positions: Ids, types: Ids | None = None) -> Vectors:
        check_x64(self.tokens.embedding.dtype)
        x = look_up(self.tokens.embedding[...], ids)
        if self.config.scale_embeddings:
            x = x * math.sqrt(self.config.d_model)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale

        if self.config.positions.startswith("sinusoidal"):
            x = x + sinusoids(positions, self.config).astype(x.dtype)
        elif self.positions is not None:
            x = x + look_up(self.positions.embedding[self.config.position_offset :], positions)

        if self.types is not None:
            types = jnp.zeros_like(positions) if types is None else types
            x = x + look_up(self.types.embedding[...], types)
        if self.norm is not None:
            x = self.norm(x)
        return self.dropout(x)


class TiedOutput(nnx.Module):
    """An output layer whose matrix is the token table, transposed."""

    def __init__(self, tokens: nnx.Embed, bias: bool) -> None:
        self.tokens = tokens
        self.bias = nnx.Param(jnp.zeros(tokens.num_embeddings, jnp.float32)) if bias else None

    def __call__(self, x: Float[Array, "batch len d_model"]) -> Float[Array, "batch len vocab"]:
        logits = jnp.einsum("bld,vd->blv", x, self.tokens.embedding[...], precision=HIGHEST)
        return logits if self.bias is None else logits + self.bias[...]
