"""Today's attention: neighbouring query heads share a key head and a value head.

That shrinks the cache. Ainslie et al. (2023), "GQA: Training Generalized Multi-Query Transformer
Models from Multi-Head Checkpoints". A norm on Q and K keeps the scores from growing in training:
Dehghani et al. (2023), "Scaling Vision Transformers to 22 Billion Parameters". An output gate lets
a head stay silent: Qiu et al. (2025), "Gated Attention for Large Language Models".
"""

from collections.abc import Callable

import torch
from jaxtyping import Float, Integer
from torch import Tensor, nn

from impl_torch.attention import PerKey, split_heads
from impl_torch.cache import State
from impl_torch.masks import Mask
from impl_torch.modern.kernel import Kernel
from impl_torch.modern.norms import make_norm
from impl_torch.modern.rotary import Rotary
from triptych_specs.config import TransformerConfig


class GroupedAttention(nn.Module):
    """(Attention(rotate(norm(Q)), rotate(norm(K)), V) * sigmoid(x W_gate)) W_O."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        d_model, d_head, bias = config.d_model, config.d_head, config.attention_bias
        d_q, d_kv = config.num_heads * d_head, config.kv_heads * d_head
        self.d_head, self.norms_all_heads = d_head, config.qk_norm_across_heads
        self.query = nn.Linear(d_model, d_q, bias)
        self.key = nn.Linear(d_model, d_kv, bias)
        self.value = nn.Linear(d_model, d_kv, bias)
        self.gate = nn.Linear(d_model, d_q, bias) if config.attention_gate else None
        self.output = nn.Linear(d_q, d_model, bias=config.biases_attention_output)
        normed_q, normed_k = (d_q, d_kv) if self.norms_all_heads else (d_head, d_head)
        self.query_norm = make_norm(config, normed_q) if config.qk_norm else None
        self.key_norm = make_norm(config, normed_k) if config.qk_norm else None
        self.rotary = Rotary(config) if config.d_rotary else None
        self.kernel = Kernel(config, config.attention_scale)

    def forward(
        self,
        x: Float[Tensor, "batch queries d_model"],
        source: Float[Tensor, "batch new d_model"] | None,
        mask: Mask,
        positions: Integer[Tensor, "#batch queries"] | None = None,
        cache: State | None = None,
    ) -> Float[Tensor, "batch queries d_model"]:
        query = self.prepare(self.query(x), self.query_norm, positions)
        new = [] if source is None else self.keys_and_values(source, positions)
        key, value = new if cache is None else cache.extend(*new)
        mask, key_positions = (mask, positions) if cache is None else cache.columns(mask)
        heads, _ = self.kernel(query, key, value, mask, positions, key_positions)
        heads = heads.flatten(2)
        return self.output(heads if self.gate is None else heads * torch.sigmoid(self.gate(x)))

    def keys_and_values(
        self,
        source: Float[Tensor, "batch keys d_model"],
        positions: Integer[Tensor, "#batch keys"] | None,
    ) -> list[PerKey]:
        key = self.prepare(self.key(source), self.key_norm, positions)
        return [key, split_heads(self.value(source), self.d_head)]

    def prepare(
        self,
        x: Float[Tensor, "batch len width"],
        norm: Callable[[Tensor], Tensor] | None,
        positions: Integer[Tensor, "#batch len"] | None,
    ) -> Float[Tensor, "batch len heads d_head"]:
        """Q or K: split into heads, normalised and turned."""
        if norm is not None:
            x = norm(x if self.norms_all_heads else split_heads(x, self.d_head)).reshape(x.shape)
        heads = split_heads(x, self.d_head)
        return heads if self.rotary is None or positions is None else self.rotary(heads, positions)
