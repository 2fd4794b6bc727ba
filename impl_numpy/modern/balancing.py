"""A balancing loss. Without one, the experts that a router favours learn most, and win yet more.

Fedus et al. (2021), "Switch Transformers".
"""

from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.special import softmax

from impl_numpy.modern.routing import PerExpert, best

Real = Bool[ndarray, "batch len"]
Choices = Float[ndarray, " experts"]


def count_choices(logits: PerExpert, real: Real, per_token: int) -> Choices:
    """How many real tokens have each expert among their best."""
    return (best(logits, per_token) & real[..., None]).sum(axis=(0, 1)).astype(logits.dtype)


def balancing_loss(logits: PerExpert, real: Real, choices: Choices, per_token: int) -> float:
    """experts * Σ_e load_e * mean probability_e, which is `per_token` if the loads are even.

    The choices are counted over all the layers and tokens of a batch, and have no gradient. For
    the logits of some of them, this is their share of the loss.
    """
    tokens = choices.sum() / per_token
    probabilities = (softmax(logits, axis=-1) * real[..., None]).sum(axis=(0, 1)) / tokens
    return float(len(choices) * (choices / tokens * probabilities).sum())
