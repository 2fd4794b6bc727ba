"""A faster kernel, which never holds all of attention's scores."""

import torch
import torch.nn.functional as F
from jaxtyping import Integer
from torch import Tensor, nn

from impl_torch.attention import PerKey, PerQuery, PerValue, Results
from impl_torch.fast.packing import PackedMask
from impl_torch.masks import Mask
from impl_torch.modern.kernel import Kernel

Positions = Integer[Tensor, "#batch len"] | None

_SCORES_PER_BLOCK, _LEAST_QUERIES = 1 << 20, 32


class FastKernel(nn.Module):
    """PyTorch's fused kernel. A readable one that adds to the equation is run in blocks."""

    def __init__(self, readable: Kernel | None = None) -> None:
        """Without `readable`, it stands for the paper's `scaled_dot_product_attention`."""
        super().__init__()
        self.readable = readable if readable and any(readable.children()) else None
        self.scale = readable.scale if readable else None

    def forward(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerValue,
        mask: Mask | PackedMask,
        query_positions: Positions = None,
        key_positions: Positions = None,
    ) -> tuple[Results, None]:
        attend = self._fused if self.readable is None else self._in_blocks
        if not isinstance(mask, PackedMask):
            return attend(query, key, value, mask, False, query_positions, key_positions), None
        queries, keys, causal = mask
        positions = queries.to_aligned(query_positions), keys.to_aligned(key_positions)
        query, key, value = queries.to_aligned(query), keys.to_aligned(key), keys.to_aligned(value)
        hidden = None if causal or keys.is_full else keys.aligned_mask
        return queries.from_aligned(attend(query, key, value, hidden, causal, *positions)), None

    def _fused(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerValue,
        mask: Mask | None,
        causal: bool,
        *_: Positions,
    ) -> Results:
        """With `causal`, the future is hidden and there is no mask."""
        (batch, queries, num_heads, d_head), d_value = query.shape, value.shape[-1]
        if d_value < d_head:  # the fused kernel takes only equal widths
            wide = F.pad(value, (0, d_head - d_value))
            return self._fused(query, key, wide, mask, causal)[..., :d_value]
        key, value = key.swapaxes(1, 2), value.swapaxes(1, 2)
        if queries > 1 or causal:
            visible = None if mask is None else ~mask
            return F.scaled_dot_product_attention(
                query.swapaxes(1, 2),
                key,
                value,
                visible,
                is_causal=causal,
                scale=self.scale,
                enable_gqa=True,
            ).swapaxes(1, 2)
        # Most steps of decoding hide nothing, and PyTorch would convert the mask each time.
        visible = None if mask is None or (mask.is_cpu and not mask.any()) else ~mask
        # The query heads of a group become more queries for their one key head.
        grouped = query.reshape(batch, key.shape[1], -1, d_head)
        heads = F.scaled_dot_product_attention(grouped, key, value, visible, scale=self.scale)
        return heads.reshape(batch, 1, num_heads, d_value)

    def _in_blocks(
        self,
        query: PerQuery,
        key: PerKey,
        value: PerValue,
        mask: Mask | None,
        causal: bool,
        query_positions: Positions,
        key_positions: Positions,
    ) -> Results:
        assert self.readable is not None
        (batch, queries, num_heads, _), keys, blocks = query.shape, key.shape[1], []
        step = max(_SCORES_PER_BLOCK // (batch * num_heads * keys), _LEAST_QUERIES)
        index = torch.arange(max(queries, keys), device=query.device)
        for start in range(0, queries, step):
            block = slice(start, min(start + step, queries))
            hidden = ((index[:keys] > index[block, None]) & causal)[None, None]
            hidden = hidden if mask is None else mask.expand(-1, 1, queries, keys)[:, :, block]
            positions = None if query_positions is None else query_positions[:, block]
            heads, _ = self.readable(query[:, block], key, value, hidden, positions, key_positions)
            blocks.append(heads)
        return torch.cat(blocks, dim=1)
