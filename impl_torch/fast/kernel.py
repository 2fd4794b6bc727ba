"""A faster kernel, which never holds all of attention's scores."""

import torch
import torch.nn.functional as F
from jaxtyping import Integer
from torch import Tensor

from impl_torch.attention import Kernel, PerKey, PerQuery
from impl_torch.masks import Mask
from triptych_specs.config import TransformerConfig

Positions = Integer[Tensor, "#batch len"] | None

_SCORES_PER_BLOCK, _LEAST_QUERIES = 1 << 20, 32


class FastKernel(Kernel):
    """PyTorch's fused kernel. Scores that it cannot adjust go to the readable one, in blocks."""

    def __init__(self, readable: Kernel, config: TransformerConfig) -> None:
        super().__init__()
        self.readable = readable if config.adjusts_scores else None
        self.scale = config.attention_scale

    def forward(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerKey,
        mask: Mask | None,
        query_positions: Positions,
        key_positions: Positions,
        causal: bool = False,
    ) -> tuple[PerQuery, None]:
        """With `causal`, the future is hidden and there is no mask."""
        if self.readable is None:
            query, key, value = query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2)
            # Most steps of decoding hide nothing, and PyTorch would convert the mask each time.
            if mask is not None and query.shape[2] == 1 and mask.is_cpu and not mask.any():
                mask = None
            visible = None if mask is None else ~mask
            heads = F.scaled_dot_product_attention(
                query, key, value, visible, is_causal=causal, scale=self.scale, enable_gqa=True
            )
            return heads.swapaxes(1, 2), None

        (batch, queries, num_heads, _), keys, blocks = query.shape, key.shape[1], []
        step = max(_SCORES_PER_BLOCK // (batch * num_heads * keys), _LEAST_QUERIES)
        index = torch.arange(max(queries, keys), device=query.device)
        for block in (
            slice(start, min(start + step, queries)) for start in range(0, queries, step)
        ):
            hidden = ((index[:keys] > index[block, None]) & causal)[None, None]
            hidden = hidden if mask is None else mask.expand(-1, 1, queries, keys)[:, :, block]
            positions = None if query_positions is None else query_positions[:, block]
            heads, _ = self.readable(query[:, block], key, value, hidden, positions, key_positions)
            blocks.append(heads)
        return torch.cat(blocks, dim=1), None
