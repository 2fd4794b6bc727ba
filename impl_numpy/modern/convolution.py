"""A short convolution: each channel becomes a weighted sum of its own last few values.

It shows a recurrence the neighbouring tokens, which its state would keep only vaguely. Gu and Dao
(2023), "Mamba: Linear-Time Sequence Modeling with Selective State Spaces".
"""

import numpy as np
from jaxtyping import Bool, Float
from numpy import ndarray

from impl_numpy.primitives import Module, unset

Channels = Float[ndarray, "batch len channels"]
Recent = Float[ndarray, "batch earlier channels"]


class ShortConvolution(Module):
    """y_t = Σ_i weight_i * x_(t - taps + 1 + i), counting real tokens only."""

    def __init__(self, taps: int, channels: int) -> None:
        self.taps = taps
        self.weight = unset(taps, channels)

    def __call__(
        self, x: Channels, padding: Bool[ndarray, "batch len"], recent: Recent | None
    ) -> tuple[Channels, Recent]:
        """`recent` holds the inputs before these. The new ones are returned with the result."""
        (batch, length, channels), earlier = x.shape, self.taps - 1
        if recent is None:
            recent = np.zeros((batch, earlier, channels), x.dtype)
        # Sorted so that the padding comes first, where no real token reaches it.
        real = np.pad(~padding, ((0, 0), (earlier, 0)), constant_values=True)
        order = real.argsort(axis=1, stable=True)
        rows = np.arange(batch)[:, None]
        x = np.concatenate([recent, x], axis=1)[rows, order]
        y = self.weight[0] * x[:, :length]
        for tap in range(1, self.taps):
            y = y + self.weight[tap] * x[:, tap : tap + length]
        places = (order.argsort(axis=1)[:, earlier:] - earlier).clip(min=0)
        return y[rows, places], x[:, length:].copy()
