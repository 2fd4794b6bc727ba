"""The gated delta rule: in place of all its keys and values, a head keeps one matrix S.

S maps keys to values. Each token lets it fade a little, and then corrects what it gives for that
token's key. Time is linear in the length, and the state does not grow.

Yang et al. (2024), "Gated Delta Networks: Improving Mamba2 with Delta Rule".
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Integer

from impl_flax.attention import split_heads
from impl_flax.cache import State
from impl_flax.layers import ACTIVATIONS, States
from impl_flax.masks import Mask
from impl_flax.modern.convolution import ShortConvolution
from impl_flax.modern.norms import RMSNorm
from impl_flax.primitives import HIGHEST, Linear, silu
from triptych_specs.config import TransformerConfig

Keys = Float[Array, "batch len heads d_key"]
Values = Float[Array, "batch len heads d_value"]
PerHead = Float[Array, "batch len heads"]
Matrix = Float[Array, "batch heads d_key d_value"]


def delta_rule(
    query: Keys, key: Keys, value: Values, decay: PerHead, strength: PerHead, matrix: Matrix
) -> tuple[Values, Matrix]:
    """For each token: S ← exp(decay) S, then S ← S + strength k^T (v - k S). Its result is q S."""
    matmul = partial(jnp.matmul, precision=HIGHEST)

    def read_token(matrix: Matrix, t: Array) -> tuple[Matrix, Array]:
        q, k, v = (x[:, t, :, None] for x in (query, key, value))
        matrix = jnp.exp(decay[:, t, :, None, None]) * matrix
        error = v - matmul(k, matrix)
        matrix = matrix + matmul(k.mT, strength[:, t, :, None, None] * error)
        return matrix, matmul(q, matrix)[:, :, 0]

    matrix, heads = jax.lax.scan(read_token, matrix, jnp.arange(query.shape[1]))
    return heads.swapaxes(0, 1), matrix


class GatedDeltaRule(nnx.Module):
    """(norm(DeltaRule(Q, K, V)) * silu(x W_gate)) W_O, after a short convolution of Q, K and V."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        d_model = config.d_model
        self.heads, key_heads, self.d_key, self.d_value = config.delta_sizes
        keys, values = key_heads * self.d_key, self.heads * self.d_value
        self.splits = keys, 2 * keys
        self.query = Linear(d_model, keys, use_bias=False, rngs=rngs)
        self.key = Linear(d_model, keys, use_bias=False, rngs=rngs)
        self.value = Linear(d_model, values, use_bias=False, rngs=rngs)
        self.convolution = ShortConvolution(config.delta_taps, 2 * keys + values, rngs=rngs)
        self.activation = ACTIVATIONS[config.activation]
        self.decay = Linear(d_model, self.heads, use_bias=True, rngs=rngs)
        self.log_rate = nnx.Param(jnp.full(self.heads, -3.0, jnp.float32))
        self.strength = Linear(d_model, self.heads, use_bias=False, rngs=rngs)
        self.kernel = delta_rule
        self.heads_norm = RMSNorm(self.d_value, config.layer_norm_eps)
        self.gate = Linear(d_model, values, use_bias=False, rngs=rngs)
        self.output = Linear(values, d_model, use_bias=False, rngs=rngs)

    def __call__(
        self,
        x: States,
        source: States,
        mask: Mask,
        positions: Integer[Array, "#batch len"],
        cache: State | None = None,
    ) -> States:
        """It is called as attention is, but reads a row in order, as one sequence."""
        batch, length, _ = x.shape
        mask = mask if cache is None else cache.columns(mask)[0]
        # Padding is what is hidden even from itself.
        padding = jnp.broadcast_to(mask[:, 0], (batch, length, length)).diagonal(0, 1, 2)
        recent, matrix = cache.arrays if cache is not None and cache.arrays else (None, None)
        if matrix is None:
            matrix = jnp.zeros((batch, self.heads, self.d_key, self.d_value), x.dtype)

        channels = jnp.concatenate([self.query(x), self.key(x), self.value(x)], axis=-1)
        channels, recent = self.convolution(channels, padding, recent)
        query, key, value = jnp.split(self.activation(channels), self.splits, axis=-1)
        query, key = self.unit_heads(query) / math.sqrt(self.d_key), self.unit_heads(key)
        value = split_heads(value, self.d_value)

        # Padding neither fades the matrix nor writes to it.
        real = ~padding[..., None]
        decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(self.decay(x)) * real
        strength = jax.nn.sigmoid(self.strength(x)) * real
        heads, matrix = self.kernel(query, key, value, decay, strength, matrix)
        if cache is not None:
            cache.extend(recent, matrix)
        return self.output(self.heads_norm(heads).reshape(batch, length, -1) * silu(self.gate(x)))

    def unit_heads(self, x: Float[Array, "batch len width"]) -> Keys:
        """Q or K, in heads of length 1, which keeps S bounded. Neighbouring heads may share one."""
        x = split_heads(x, self.d_key)
        x = x / jnp.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
        return x.repeat(self.heads // x.shape[2], axis=2)
