"""The gated delta rule: in place of all its keys and values, a head keeps one matrix S.

S maps keys to values. Each token lets it fade a little, and then corrects what it gives for that
token's key. Time is linear in the length, and the state does not grow.

Yang et al. (2024), "Gated Delta Networks: Improving Mamba2 with Delta Rule".
"""

import math

import numpy as np
from jaxtyping import Float, Integer
from numpy import ndarray

from impl_numpy.attention import split_heads
from impl_numpy.cache import State
from impl_numpy.layers import ACTIVATIONS, States
from impl_numpy.masks import Mask
from impl_numpy.modern.convolution import ShortConvolution
from impl_numpy.modern.norms import RMSNorm
from impl_numpy.primitives import (
    Linear,
    Module,
    sigmoid,
    silu,
    softplus,
    unset,
)
from triptych_specs.config import TransformerConfig

Keys = Float[ndarray, "batch len heads d_key"]
Values = Float[ndarray, "batch len heads d_value"]
PerHead = Float[ndarray, "batch len heads"]
Matrix = Float[ndarray, "batch heads d_key d_value"]


def delta_rule(
    query: Keys, key: Keys, value: Values, decay: PerHead, strength: PerHead, matrix: Matrix
) -> tuple[Values, Matrix]:
    """For each token: S ← exp(decay) S, then S ← S + strength k^T (v - k S). Its result is q S."""
    heads = []
    for t in range(query.shape[1]):
        q, k, v = (x[:, t, :, None] for x in (query, key, value))
        matrix = np.exp(decay[:, t, :, None, None]) * matrix
        error = v - k @ matrix
        matrix = matrix + k.mT @ (strength[:, t, :, None, None] * error)
        heads.append((q @ matrix)[:, :, 0])
    return np.stack(heads, axis=1), matrix


class GatedDeltaRule(Module):
    """(norm(DeltaRule(Q, K, V)) * silu(x W_gate)) W_O, after a short convolution of Q, K and V."""

    def __init__(self, config: TransformerConfig) -> None:
        d_model = config.d_model
        self.heads, key_heads, self.d_key, self.d_value = config.delta_sizes
        keys, values = key_heads * self.d_key, self.heads * self.d_value
        self.splits = keys, 2 * keys
        self.query = Linear(d_model, keys, bias=False)
        self.key = Linear(d_model, keys, bias=False)
        self.value = Linear(d_model, values, bias=False)
        self.convolution = ShortConvolution(config.delta_taps, 2 * keys + values)
        self.activation = ACTIVATIONS[config.activation]
        self.decay = Linear(d_model, self.heads, bias=True)
        self.log_rate = unset(self.heads)
        self.strength = Linear(d_model, self.heads, bias=False)
        self.kernel = delta_rule
        self.heads_norm = RMSNorm(self.d_value, config.layer_norm_eps)
        self.gate = Linear(d_model, values, bias=False)
        self.output = Linear(values, d_model, bias=False)

    def __call__(
        self,
        x: States,
        source: States,
        mask: Mask,
        positions: Integer[ndarray, "#batch len"],
        cache: State | None = None,
    ) -> States:
        """It is called as attention is, but reads a row in order, as one sequence."""
        batch, length, _ = x.shape
        mask = mask if cache is None else cache.columns(mask)[0]
        # Padding is what is hidden even from itself.
        padding = np.broadcast_to(mask[:, 0], (batch, length, length)).diagonal(0, 1, 2)
        recent, matrix = cache.arrays if cache is not None and cache.arrays else (None, None)
        if matrix is None:
            matrix = np.zeros((batch, self.heads, self.d_key, self.d_value), x.dtype)

        channels = np.concatenate([self.query(x), self.key(x), self.value(x)], axis=-1)
        channels, recent = self.convolution(channels, padding, recent)
        query, key, value = np.split(self.activation(channels), self.splits, axis=-1)
        query, key = self.unit_heads(query) / math.sqrt(self.d_key), self.unit_heads(key)
        value = split_heads(value, self.d_value)

        # Padding neither fades the matrix nor writes to it.
        real = ~padding[..., None]
        decay = -np.exp(self.log_rate) * softplus(self.decay(x)) * real
        strength = sigmoid(self.strength(x)) * real
        heads, matrix = self.kernel(query, key, value, decay, strength, matrix)
        if cache is not None:
            cache.extend(recent, matrix)
        return self.output(self.heads_norm(heads).reshape(batch, length, -1) * silu(self.gate(x)))

    def unit_heads(self, x: Float[ndarray, "batch len width"]) -> Keys:
        """Q or K, in heads of length 1, which keeps S bounded. Neighbouring heads may share one."""
        x = split_heads(x, self.d_key)
        x = x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
        return x.repeat(self.heads // x.shape[2], axis=2)
