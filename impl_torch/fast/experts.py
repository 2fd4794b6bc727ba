"""Experts that no token has chosen are not called."""

from torch import nn

from impl_torch.layers import States
from impl_torch.modern.experts import mix_experts
from impl_torch.modern.routing import PerExpert


def mix_busy_experts(
    experts: nn.ModuleList, x: States, shares: PerExpert, per_token: int
) -> States:
    busy = shares.flatten(0, 1).any(dim=0).nonzero()[:, 0]
    chosen = [experts[number] for number in busy.tolist()]
    return mix_experts(chosen, x, shares[..., busy], per_token)
