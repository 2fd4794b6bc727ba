"""A mixture of experts: many feed-forward networks, of which each token goes through a few.

Shazeer et al. (2017), "Outrageously Large Neural Networks". A shared expert, which every token goes
through: Dai et al. (2024), "DeepSeekMoE".
"""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from impl_torch.layers import States
from impl_torch.modern.gated import make_network
from impl_torch.modern.routing import PerExpert, Routing
from triptych_specs.config import TransformerConfig


def mix_experts(
    experts: Iterable[nn.Module], x: States, shares: PerExpert, per_token: int
) -> States:
    """Σ share_e FFN_e(x). An expert reads only the tokens of which it has a share."""
    y = torch.zeros_like(x)
    for expert, share in zip(experts, shares.unbind(dim=-1), strict=True):
        chosen = share != 0
        y[chosen] += share[chosen, None] * expert(x[chosen][None])[0]
    return y


class MixtureOfExperts(nn.Module):
    """y = Σ share_e(x) FFN_e(x) + sigmoid(x w_gate) FFN_shared(x)."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        d_model, count, d_shared = config.d_model, config.num_experts, config.d_shared_expert
        self.per_token = config.experts_per_token
        self.router = nn.Linear(d_model, count, bias=config.router_bias)
        self.routing = Routing(config)
        narrow = config.replace(d_ff=config.d_expert or config.d_ff)
        self.experts = nn.ModuleList(make_network(narrow) for _ in range(count))
        self.kernel: Callable[..., States] = mix_experts
        self.shared = make_network(config.replace(d_ff=d_shared)) if d_shared else None
        self.shared_gate = nn.Linear(d_model, 1, bias=False) if config.shared_expert_gate else None

    def forward(self, x: States) -> States:
        y = self.kernel(self.experts, x, self.routing(self.router(x)), self.per_token)
        if self.shared is None:
            return y
        shared = self.shared(x)
        if self.shared_gate is not None:
            shared = torch.sigmoid(self.shared_gate(x)) * shared
        return y + shared
