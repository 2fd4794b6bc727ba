"""A balancing loss. Without one, the experts that a router favours learn most, and win yet more.

Fedus et al. (2021), "Switch Transformers".
"""

import jax
from jax import Array
from jaxtyping import Bool, Float

from impl_flax.modern.routing import PerExpert, best

Real = Bool[Array, "batch len"]
Choices = Float[Array, " experts"]


def count_choices(logits: PerExpert, real: Real, per_token: int) -> Choices:
    """How many real tokens have each expert among their best."""
    return (best(logits, per_token) & real[..., None]).sum(axis=(0, 1)).astype(logits.dtype)


def balancing_loss(
    logits: PerExpert, real: Real, choices: Choices, per_token: int
) -> Float[Array, ""]:
    """experts * Σ_e load_e * mean probability_e, which is `per_token` if the loads are even.

    The choices are counted over all the layers and tokens of a batch, and have no gradient. For
    the logits of some of them, this is their share of the loss.
    """
    tokens = choices.sum() / per_token
    probabilities = (jax.nn.softmax(logits) * real[..., None]).sum(axis=(0, 1)) / tokens
    return len(choices) * (choices / tokens * probabilities).sum()
