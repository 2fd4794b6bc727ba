"""A mixture of experts: many feed-forward networks, of which each token goes through a few.

Shazeer et al. (2017), "Outrageously Large Neural Networks". A shared expert, which every token goes
through: Dai et al. (2024), "DeepSeekMoE".
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from flax import nnx

from impl_flax.layers import States
from impl_flax.modern.gated import make_network
from impl_flax.modern.routing import PerExpert, Routing
from impl_flax.primitives import Linear, into_blocks
from triptych_specs.config import TransformerConfig


def mix_experts(
    experts: Iterable[nnx.Module], x: States, shares: PerExpert, per_token: int
) -> States:
    """Σ share_e FFN_e(x). An expert reads only the tokens of which it has a share."""
    # A compiled shape cannot depend on the router. So the tokens are sorted into blocks of one
    # size, each for one expert, and it is the blocks' owners that vary.
    count, (shares, chosen) = shares.shape[-1], jax.lax.top_k(shares, per_token)
    blocks, owners, places = into_blocks(x, chosen, count)
    owned = jax.tree.map(lambda *weights: jnp.stack(weights)[owners], *experts)
    results = jax.vmap(lambda expert, block: expert(block[None])[0])(owned, blocks)
    return (shares[..., None] * results.reshape(-1, x.shape[-1])[places]).sum(axis=-2)


class MixtureOfExperts(nnx.Module):
    """y = Σ share_e(x) FFN_e(x) + sigmoid(x w_gate) FFN_shared(x)."""

    def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs) -> None:
        d_model, count, d_shared = config.d_model, config.num_experts, config.d_shared_expert
        self.per_token = config.experts_per_token
        self.router = Linear(d_model, count, use_bias=config.router_bias, rngs=rngs)
        self.routing = Routing(config)
        narrow = config.replace(d_ff=config.d_expert or config.d_ff)
        self.experts = nnx.List([make_network(narrow, rngs=rngs) for _ in range(count)])
        self.kernel: Callable[..., States] = mix_experts
        self.shared = make_network(config.replace(d_ff=d_shared), rngs=rngs) if d_shared else None
        self.shared_gate = (
            Linear(d_model, 1, use_bias=False, rngs=rngs) if config.shared_expert_gate else None
        )

    def __call__(self, x: States) -> States:
        y = self.kernel(self.experts, x, self.routing(self.router(x)), self.per_token)
        if self.shared is None:
            return y
        shared = self.shared(x)
        if self.shared_gate is not None:
            shared = jax.nn.sigmoid(self.shared_gate(x)) * shared
        return y + shared
