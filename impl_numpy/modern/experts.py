"""A mixture of experts: many feed-forward networks, of which each token goes through a few.

Shazeer et al. (2017), "Outrageously Large Neural Networks". A shared expert, which every token goes
through: Dai et al. (2024), "DeepSeekMoE".
"""

from collections.abc import Callable, Iterable

import numpy as np

from impl_numpy.layers import States
from impl_numpy.modern.gated import make_network
from impl_numpy.modern.routing import PerExpert, Routing
from impl_numpy.primitives import Linear, Module, sigmoid
from triptych_specs.config import TransformerConfig


def mix_experts(experts: Iterable[Module], x: States, shares: PerExpert, per_token: int) -> States:
    """Σ share_e FFN_e(x). An expert reads only the tokens of which it has a share."""
    y = np.zeros_like(x)
    for expert, share in zip(experts, np.unstack(shares, axis=-1), strict=True):
        chosen = share != 0
        y[chosen] += share[chosen, None] * expert(x[chosen][None])[0]
    return y


class MixtureOfExperts(Module):
    """y = Σ share_e(x) FFN_e(x) + sigmoid(x w_gate) FFN_shared(x)."""

    def __init__(self, config: TransformerConfig) -> None:
        d_model, count, d_shared = config.d_model, config.num_experts, config.d_shared_expert
        self.per_token = config.experts_per_token
        self.router = Linear(d_model, count, bias=config.router_bias)
        self.routing = Routing(config)
        narrow = config.replace(d_ff=config.d_expert or config.d_ff)
        self.experts = [make_network(narrow) for _ in range(count)]
        self.kernel: Callable[..., States] = mix_experts
        self.shared = make_network(config.replace(d_ff=d_shared)) if d_shared else None
        self.shared_gate = Linear(d_model, 1, bias=False) if config.shared_expert_gate else None

    def __call__(self, x: States) -> States:
        y = self.kernel(self.experts, x, self.routing(self.router(x)), self.per_token)
        if self.shared is None:
            return y
        shared = self.shared(x)
        if self.shared_gate is not None:
            shared = sigmoid(self.shared_gate(x)) * shared
        return y + shared
