"""A short convolution: each channel becomes a weighted sum of its own last few values.

It shows a recurrence the neighbouring tokens, which its state would keep only vaguely. Gu and Dao
(2023), "Mamba: Linear-Time Sequence Modeling with Selective State Spaces".
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

Channels = Float[Tensor, "batch len channels"]
Recent = Float[Tensor, "batch earlier channels"]


class ShortConvolution(nn.Module):
    """y_t = Σ_i weight_i * x_(t - taps + 1 + i), counting real tokens only."""

    def __init__(self, taps: int, channels: int) -> None:
        super().__init__()
        self.taps = taps
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(taps, channels), std=taps**-0.5))

    def forward(
        self, x: Channels, padding: Bool[Tensor, "batch len"], recent: Recent | None
    ) -> tuple[Channels, Recent]:
        """`recent` holds the inputs before these. The new ones are returned with the result."""
        (batch, length, channels), earlier = x.shape, self.taps - 1
        if recent is None:
            recent = x.new_zeros(batch, earlier, channels)
        # Sorted so that the padding comes first, where no real token reaches it.
        real = F.pad(~padding, (earlier, 0), value=True)
        order = real.argsort(dim=1, stable=True)
        rows = torch.arange(batch, device=x.device)[:, None]
        x = torch.cat([recent, x], dim=1)[rows, order]
        y = self.weight[0] * x[:, :length]
        for tap in range(1, self.taps):
            y = y + self.weight[tap] * x[:, tap : tap + length]
        places = (order.argsort(dim=1)[:, earlier:] - earlier).clamp(min=0)
        return y[rows, places], x[:, length:].clone()
