"""The feed-forward layer: its activation, its gate, and the routing to its experts."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.special import erf, expit, softmax

from triptych.verify.check import sites
from triptych.verify.check.faults.fault import Change, Fault, everywhere, one_of
from triptych.verify.check.sites import Site
from triptych_specs.config import TransformerConfig
from triptych_specs.layers import describe_layer

ACTIVATIONS: dict[str, Callable[[ndarray], ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
    "silu": lambda x: x * expit(x),
    "none": lambda x: x,
    "quick_gelu": lambda x: x * expit(1.702 * x),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "squared_relu": lambda x: np.maximum(x, 0) ** 2,
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "tanh": np.tanh,
    "sigmoid": expit,
}
_NAMES = {"gelu": "the exact (erf) GELU", "gelu_tanh": "the tanh GELU", "none": "nothing"}

# Each is a function of the activation, x W_gate and x W_hidden.
GATES: dict[str, Callable[[Callable[[ndarray], ndarray], ndarray, ndarray], ndarray]] = {
    "plain": lambda f, gate, up: f(gate) * up,
    "swapped": lambda f, gate, up: f(up) * gate,
    "none": lambda f, gate, up: f(up),
    "gate alone": lambda f, gate, up: f(gate),
    "product first": lambda f, gate, up: f(gate * up),
    "both": lambda f, gate, up: f(gate) * f(up),
    "sum": lambda f, gate, up: f(gate) + up,
}


def routers(config: TransformerConfig) -> list[Site]:
    return [
        site
        for site in sites.feed_forwards(config)
        if describe_layer(config, site.stack, site.layer or 0).config.num_experts
    ]


ACTIVATION = Fault(
    sites=sites.feed_forwards,
    default=lambda config, _: config.activation,
    cause="activation",
    does=lambda _, name: f"uses {_NAMES.get(name, name)} as its activation",
    fix=lambda config: f"use {_NAMES.get(config.activation, config.activation)}",
    candidates=lambda _: ACTIVATIONS,
    field="activation",
    deliberate=lambda name: name != "none",
)
ACTIVATED_OUTPUT = Fault(
    sites=sites.feed_forwards,
    default=False,
    cause="activation",
    does={True: "applies the activation after the second feed-forward map too"},
    fix="apply the activation once, between the two maps",
)
GATE = Fault(
    sites=lambda config: sites.feed_forwards(config) if config.gated_feed_forward else [],
    default="plain",
    cause="gate",
    does={
        "swapped": "swaps the gate and the up projection: it activates the wrong one",
        "none": "has no gate",
        "gate alone": "does not multiply the activated gate by the up projection",
        "product first": "applies the activation to the product of gate and up projection",
        "both": "activates the up projection as well as the gate",
        "sum": "adds the up projection to the gate, where it should multiply",
    },
    fix="compute activation(x W_gate) * (x W_hidden)",
    field="gated_feed_forward",
)
TOP_K = Fault(
    sites=routers,
    default=lambda config, _: config.experts_per_token,
    cause="routing",
    does=lambda config, k: f"sends each token to {k} of its {config.num_experts} experts",
    fix=lambda config: f"take the best {config.experts_per_token}",
    candidates=lambda config: dict.fromkeys(
        [*range(1, 9), config.num_experts][: config.num_experts]
    ),
    field="experts_per_token",
)
SHARES = Fault(
    sites=routers,
    default=lambda config, _: "renormalised" if config.renormalize_experts else "softmax",
    cause="routing",
    does={
        "renormalised": "rescales the chosen experts' shares to sum to 1",
        "softmax": "does not rescale the chosen experts' shares to sum to 1",
        "sigmoid": "weights its experts by a sigmoid of the router's scores",
        "renormalised sigmoid": "weights its experts by sigmoids that are rescaled to sum to 1",
        "softmax twice": "takes a second softmax, of the chosen experts' shares",
        "scores": "weights its experts by the router's raw scores",
        "sum": "adds up the chosen experts without their shares",
        "mean": "averages the chosen experts without their shares",
    },
    fix="take one softmax over all experts, and rescale the chosen if renormalize_experts is set",
    field="renormalize_experts",
    deliberate=one_of("sigmoid", "renormalised sigmoid"),
)
ROUTE = Fault(
    sites=routers,
    default="plain",
    cause="routing",
    does={
        "worst": "picks the experts with the lowest scores",
        "weights inputs": "applies each expert's share to its input, not to its result",
        "raw": "gives the router the states from before the norm",
    },
    fix="route on the experts' own input, pick the highest scores, and weight the results",
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    for gate, activation in product(("swapped", "none"), list(ACTIVATIONS)[:4]):
        yield everywhere(config, {GATE: gate, ACTIVATION: activation} if GATE.sites(config) else {})
    for k, how in product(TOP_K.values(config), ("renormalised", "softmax")):
        yield everywhere(config, {TOP_K: k, SHARES: how})


def shares(
    scores: Float[ndarray, "*tokens experts"], chosen: ndarray, how: str
) -> Float[ndarray, "*tokens experts"]:
    """What each expert's result counts for, or 0."""
    if how in ("sum", "mean"):
        weights = np.ones_like(scores)
    elif how == "scores":
        weights = scores
    else:
        weights = expit(scores) if how.endswith("sigmoid") else softmax(scores, axis=-1)
    weights = (np.exp(weights) if how == "softmax twice" else weights) * chosen
    if how.startswith(("renormalised", "mean", "softmax twice")):
        return weights / weights.sum(axis=-1, keepdims=True)
    return weights
