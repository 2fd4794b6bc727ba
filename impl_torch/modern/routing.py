"""Routing: from the router's logits to each expert's share of a token.

A softmax and the best few: Jiang et al. (2024), "Mixtral of Experts". Sigmoid scores, a bias that
steers the choice but not the shares, and groups of experts, of which a token may use only a few:
DeepSeek-AI (2024), "DeepSeek-V3 Technical Report".
"""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from triptych_specs.config import TransformerConfig

PerExpert = Float[Tensor, "batch len experts"]


def best(scores: Float[Tensor, "*rows choices"], count: int) -> Bool[Tensor, "*rows choices"]:
    """Which are among the highest `count`. In a tie, the first wins."""
    return (-scores).argsort(dim=-1, stable=True).argsort(dim=-1) < count


class Routing(nn.Module):
    """share = scale * score / Σ chosen scores, for the experts with the best score + bias."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        # It gets no gradient: training is meant to nudge it towards experts that are idle.
        zeros = torch.zeros(config.num_experts)
        self.selection_bias = nn.Buffer(zeros) if config.selection_bias else None

    def forward(self, logits: PerExpert) -> PerExpert:
        config, scores = self.config, self.scores(logits)
        shares = scores * best(self.preferences(scores), config.experts_per_token)
        if config.renormalize_experts:  # sigmoids may all round to zero
            shares = shares / (shares.sum(dim=-1, keepdim=True) + 1e-20)
        return shares * config.expert_scale

    def scores(self, logits: PerExpert) -> PerExpert:
        if self.config.router_scores == "sigmoid":
            return torch.sigmoid(logits)
        return logits.softmax(dim=-1)

    def preferences(self, scores: PerExpert) -> PerExpert:
        """What the choice goes by. A group counts for the sum of its best two experts."""
        config, biased = self.config, scores.detach()
        if self.selection_bias is not None:
            biased = biased + self.selection_bias
        if config.groups_per_token == config.expert_groups:
            return biased
        groups = biased.reshape(*scores.shape[:2], config.expert_groups, -1)
        is_open = best((groups * best(groups, 2)).sum(dim=-1), config.groups_per_token)
        return torch.where(is_open[..., None], groups, -math.inf).reshape(scores.shape)
