"""The gated delta rule: in place of all its keys and values, a head keeps one matrix S.

S maps keys to values. Each token lets it fade a little, and then corrects what it gives for that
token's key. Time is linear in the length, and the state does not grow.

Yang et al. (2024), "Gated Delta Networks: Improving Mamba2 with Delta Rule".
"""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Integer
from torch import Tensor, nn

from impl_torch.attention import split_heads
from impl_torch.cache import State
from impl_torch.layers import ACTIVATIONS, States
from impl_torch.masks import Mask
from impl_torch.modern.convolution import ShortConvolution
from impl_torch.modern.norms import RMSNorm
from triptych_specs.config import TransformerConfig

Keys = Float[Tensor, "batch len heads d_key"]
Values = Float[Tensor, "batch len heads d_value"]
PerHead = Float[Tensor, "batch len heads"]
Matrix = Float[Tensor, "batch heads d_key d_value"]


def delta_rule(
    query: Keys, key: Keys, value: Values, decay: PerHead, strength: PerHead, matrix: Matrix
) -> tuple[Values, Matrix]:
    """For each token: S ← exp(decay) S, then S ← S + strength k^T (v - k S). Its result is q S."""
    heads = []
    for t in range(query.shape[1]):
        q, k, v = (x[:, t, :, None] for x in (query, key, value))
        matrix = torch.exp(decay[:, t, :, None, None]) * matrix
        error = v - k @ matrix
        matrix = matrix + k.mT @ (strength[:, t, :, None, None] * error)
        heads.append((q @ matrix)[:, :, 0])
    return torch.stack(heads, dim=1), matrix


class GatedDeltaRule(nn.Module):
    """(norm(DeltaRule(Q, K, V)) * silu(x W_gate)) W_O, after a short convolution of Q, K and V."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        d_model = config.d_model
        self.heads, key_heads, self.d_key, self.d_value = config.delta_sizes
        keys, values = key_heads * self.d_key, self.heads * self.d_value
        self.splits = keys, 2 * keys
        self.query = nn.Linear(d_model, keys, bias=False)
        self.key = nn.Linear(d_model, keys, bias=False)
        self.value = nn.Linear(d_model, values, bias=False)
        self.convolution = ShortConvolution(config.delta_taps, 2 * keys + values)
        self.activation = ACTIVATIONS[config.activation]
        self.decay = nn.Linear(d_model, self.heads, bias=True)
        self.log_rate = nn.Parameter(torch.full((self.heads,), -3.0))
        self.strength = nn.Linear(d_model, self.heads, bias=False)
        self.kernel = delta_rule
        self.heads_norm = RMSNorm(self.d_value, config.layer_norm_eps)
        self.gate = nn.Linear(d_model, values, bias=False)
        self.output = nn.Linear(values, d_model, bias=False)

    def forward(
        self,
        x: States,
        source: States,
        mask: Mask,
        positions: Integer[Tensor, "#batch len"],
        cache: State | None = None,
    ) -> States:
        """It is called as attention is, but reads a row in order, as one sequence."""
        batch, length, _ = x.shape
        mask = mask if cache is None else cache.columns(mask)[0]
        # Padding is what is hidden even from itself.
        padding = torch.broadcast_to(mask[:, 0], (batch, length, length)).diagonal(0, 1, 2)
        recent, matrix = cache.arrays if cache is not None and cache.arrays else (None, None)
        if matrix is None:
            matrix = x.new_zeros(batch, self.heads, self.d_key, self.d_value)

        channels = torch.cat([self.query(x), self.key(x), self.value(x)], dim=-1)
        channels, recent = self.convolution(channels, padding, recent)
        query, key, value = torch.tensor_split(self.activation(channels), self.splits, dim=-1)
        query, key = self.unit_heads(query) / math.sqrt(self.d_key), self.unit_heads(key)
        value = split_heads(value, self.d_value)

        # Padding neither fades the matrix nor writes to it.
        real = ~padding[..., None]
        decay = -torch.exp(self.log_rate) * F.softplus(self.decay(x), threshold=40) * real
        strength = torch.sigmoid(self.strength(x)) * real
        heads, matrix = self.kernel(query, key, value, decay, strength, matrix)
        if cache is not None:
            cache.extend(recent, matrix)
        return self.output(self.heads_norm(heads).reshape(batch, length, -1) * F.silu(self.gate(x)))

    def unit_heads(self, x: Float[Tensor, "batch len width"]) -> Keys:
        """Q or K, in heads of length 1, which keeps S bounded. Neighbouring heads may share one."""
        x = split_heads(x, self.d_key)
        x = x / torch.sqrt((x * x).sum(dim=-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(self.heads // x.shape[2], dim=2)
