"""From token ids to vectors (sections 3.4 and 3.5), and back to logits through the same table."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Integer

from impl_flax.primitives import HIGHEST, LayerNorm
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.tracing import Record, no_record

Ids = Integer[Array | np.ndarray, "#batch len"]
Vectors = Float[Array, "#batch len d_model"]


def sinusoids(positions: Ids, config: TransformerConfig) -> Vectors:
    """PE(pos, 2i) = sin(pos / 10000^(2i / d_model)), and PE(pos, 2i + 1) is the cosine."""
    # In float64, because float32 angles are off by 4e-5 at position 512. JAX has no float64 by
    # default, so NumPy makes a table: under jit, of every position that might be asked for.
    known = not isinstance(positions, jax.core.Tracer)
    rows = int(np.asarray(positions).max()) + 1 if known else config.max_len
    two_i = np.arange(0, config.d_model, 2, dtype=np.float64)
    angles = np.arange(rows)[:, None] / 10000 ** (two_i / config.d_model)
    axis = -2 if config.positions == "sinusoidal_halves" else -1
    table = np.stack([np.sin(angles), np.cos(angles)], axis=axis).reshape(rows, -1)
    return look_up(jnp.asarray(table), positions)


def look_up(table: Float[Array, "rows d_model"], ids: Ids) -> Vectors:
    """The table's rows. Compiled code cannot refuse a bad id, so that gives NaN."""
    # Calling nnx.Embed would read -1 as the last row, and round float64 weights to float32.
    ids = jnp.asarray(ids).astype(int)
    return table.at[ids].get(mode="fill", fill_value=math.nan, wrap_negative_indices=False)


class Embedding(nnx.Module):
    """A stack's input: scaled tokens, plus positions, plus segment types."""

    def __init__(self, config: TransformerConfig, stack: Stack, *, rngs: nnx.Rngs) -> None:
        d_model, rows = config.d_model, config.position_offset + config.max_len
        num_types = config.type_vocab_size if stack == "encoder" else 0
        self.config = config
        self.tokens = nnx.Embed(config.vocab_size(stack), d_model, rngs=rngs)
        self.positions = (
            nnx.Embed(rows, d_model, rngs=rngs) if config.positions == "learned" else None
        )
        self.types = nnx.Embed(num_types, d_model, rngs=rngs) if num_types else None
        self.norm = LayerNorm(config, rngs=rngs) if config.embedding_norm else None
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(
        self,
        ids: Ids,
        positions: Ids | None = None,
        types: Ids | None = None,
        record: Record = no_record,
    ) -> Float[Array, "batch len d_model"]:
        x = look_up(self.tokens.embedding[...], ids)
        if self.config.scale_embeddings:
            x = x * math.sqrt(self.config.d_model)

        if positions is None:
            positions = np.arange(x.shape[1])[None]
        if self.positions is None:
            x = x + sinusoids(positions, self.config).astype(x.dtype)
        else:
            x = x + look_up(self.positions.embedding[self.config.position_offset :], positions)

        if self.types is not None:
            types = jnp.zeros_like(positions) if types is None else types
            x = x + look_up(self.types.embedding[...], types)
        if self.norm is not None:
            x = self.norm(x)
        return record(self, self.dropout(x))


class TiedOutput(nnx.Module):
    """An output layer whose matrix is the token table, transposed."""

    def __init__(self, tokens: nnx.Embed, bias: bool) -> None:
        self.tokens = tokens
        self.bias = nnx.Param(jnp.zeros(tokens.num_embeddings, jnp.float32)) if bias else None

    def __call__(self, x: Float[Array, "batch len d_model"]) -> Float[Array, "batch len vocab"]:
        logits = jnp.einsum("bld,vd->blv", x, self.tokens.embedding[...], precision=HIGHEST)
        return logits if self.bias is None else logits + self.bias[...]
