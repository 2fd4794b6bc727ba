"""A balancing loss. Without one, the experts that a router favours learn most, and win yet more.

Fedus et al. (2021), "Switch Transformers".
"""

from jaxtyping import Bool, Float
from torch import Tensor

from impl_torch.modern.routing import PerExpert, best

Real = Bool[Tensor, "batch len"]
Choices = Float[Tensor, " experts"]


def count_choices(logits: PerExpert, real: Real, per_token: int) -> Choices:
    """How many real tokens have each expert among their best."""
    return (best(logits, per_token) & real[..., None]).sum(dim=(0, 1)).to(logits.dtype)


def balancing_loss(
    logits: PerExpert, real: Real, choices: Choices, per_token: int
) -> Float[Tensor, ""]:
    """experts * Σ_e load_e * mean probability_e, which is `per_token` if the loads are even.

    The choices are counted over all the layers and tokens of a batch, and have no gradient. For
    the logits of some of them, this is their share of the loss.
    """
    tokens = choices.sum() / per_token
    probabilities = (logits.softmax(dim=-1) * real[..., None]).sum(dim=(0, 1)) / tokens
    return len(choices) * (choices / tokens * probabilities).sum()
