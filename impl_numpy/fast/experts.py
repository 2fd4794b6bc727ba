"""Experts that no token has chosen are not called."""

from collections.abc import Sequence

import numpy as np

from impl_numpy.layers import States
from impl_numpy.modern.experts import mix_experts
from impl_numpy.modern.routing import PerExpert
from impl_numpy.primitives import Module


def mix_busy_experts(
    experts: Sequence[Module], x: States, shares: PerExpert, per_token: int
) -> States:
    busy = np.flatnonzero(shares.any(axis=(0, 1)))
    chosen = [experts[number] for number in busy.tolist()]
    return mix_experts(chosen, x, shares[..., busy], per_token)
