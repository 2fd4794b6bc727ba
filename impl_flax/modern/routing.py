"""Routing: from the router's logits to each expert's share of a token.

A softmax and the best few: Jiang et al. (2024), "Mixtral of Experts". Sigmoid scores, a bias that
steers the choice but not the shares, and groups of experts, of which a token may use only a few:
DeepSeek-AI (2024), "DeepSeek-V3 Technical Report".
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float

from triptych_specs.config import TransformerConfig

PerExpert = Float[Array, "batch len experts"]


def best(scores: Float[Array, "*rows choices"], count: int) -> Bool[Array, "*rows choices"]:
    """Which are among the highest `count`. In a tie, the first wins."""
    return (-scores).argsort(axis=-1, stable=True).argsort(axis=-1) < count


class Routing(nnx.Module):
    """share = scale * score / Σ chosen scores, for the experts with the best score + bias."""

    def __init__(self, config: TransformerConfig) -> None:
        self.config = config
        # It gets no gradient: training is meant to nudge it towards experts that are idle.
        zeros = jnp.zeros(config.num_experts, jnp.float32)
        self.selection_bias = nnx.Variable(zeros) if config.selection_bias else None

    def __call__(self, logits: PerExpert) -> PerExpert:
        config, scores = self.config, self.scores(logits)
        shares = scores * best(self.preferences(scores), config.experts_per_token)
        if config.renormalize_experts:  # sigmoids may all round to zero
            shares = shares / (shares.sum(axis=-1, keepdims=True) + 1e-20)
        return shares * config.expert_scale

    def scores(self, logits: PerExpert) -> PerExpert:
        if self.config.router_scores == "sigmoid":
            return jax.nn.sigmoid(logits)
        return jax.nn.softmax(logits, axis=-1)

    def preferences(self, scores: PerExpert) -> PerExpert:
        """What the choice goes by. A group counts for the sum of its best two experts."""
        config, biased = self.config, scores
        if self.selection_bias is not None:
            biased = biased + self.selection_bias[...]
        if config.groups_per_token == config.expert_groups:
            return biased
        groups = biased.reshape(*scores.shape[:2], config.expert_groups, -1)
        is_open = best((groups * best(groups, 2)).sum(axis=-1), config.groups_per_token)
        return jnp.where(is_open[..., None], groups, -math.inf).reshape(scores.shape)
