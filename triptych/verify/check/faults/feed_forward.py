"""The feed-forward layer: its activation and its gate."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from numpy import ndarray
from scipy.special import expit

from impl_numpy import layers
from impl_numpy.layers import States
from impl_numpy.modern.gated import GatedFeedForward
from triptych.verify.check import sites
from triptych.verify.check.faults.fault import Change, Fault, Value, everywhere
from triptych.verify.check.faults.place import Function, Override, Place
from triptych.verify.check.sites import Site
from triptych_specs.config import TransformerConfig

ACTIVATIONS: dict[str, Function] = {
    **layers.ACTIVATIONS,
    "none": lambda x: x,
    "quick_gelu": lambda x: x * expit(1.702 * x),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "relu6": lambda x: x.clip(0, 6),
    "squared_relu": lambda x: np.maximum(x, 0) ** 2,
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "tanh": np.tanh,
    "sigmoid": expit,
}
_NAMES = {"gelu": "the exact (erf) GELU", "gelu_tanh": "the tanh GELU", "none": "nothing"}

# Each is a function of the activation, x W_gate and x W_hidden.
GATES: dict[str, Callable[[Function, ndarray, ndarray], ndarray]] = {
    "swapped": lambda f, gate, up: f(up) * gate,
    "none": lambda f, gate, up: f(up),
    "gate alone": lambda f, gate, up: f(gate),
    "product first": lambda f, gate, up: f(gate * up),
    "both": lambda f, gate, up: f(gate) * f(up),
    "sum": lambda f, gate, up: f(gate) + up,
}


class OtherGate(Override, GatedFeedForward):
    join: Callable[[Function, ndarray, ndarray], ndarray]

    def __call__(self, x: States) -> States:
        return self.output(self.join(self.activation, self.gate(x), self.hidden(x)))


def _unclamped(config: TransformerConfig) -> list[Site]:
    return [] if config.gate_limit else sites.feed_forwards(config)


def _in_each_network(apply: Callable[[Place, Value], None]) -> Callable[[Place, Value], None]:
    """A mixture's experts all come from one line of code."""

    def in_each(place: Place, value: Value) -> None:
        inner = [f".experts.{index}" for index in range(place.config.num_experts)]
        for path in inner + [".shared"] * bool(inner and place.config.d_shared_expert) or [""]:
            apply(place.at(place.site + path), value)

    return in_each


def _gate(place: Place, how: str) -> None:
    OtherGate.apply(place)
    place.set("join", GATES[how])


ACTIVATION = Fault(
    sites=_unclamped,
    default=lambda config, _: config.activation,
    apply=_in_each_network(lambda place, name: place.set("activation", ACTIVATIONS[name])),
    cause="activation",
    does=lambda _, name: f"uses {_NAMES.get(name, name)} as its activation",
    fix=lambda config: f"use {_NAMES.get(config.activation, config.activation)}",
    candidates=lambda _: ACTIVATIONS,
    field="activation",
    deliberate=lambda name: name != "none",
)
ACTIVATED_OUTPUT = Fault(
    sites=_unclamped,
    apply=_in_each_network(lambda place, _: place.after("output", place.own().activation)),
    cause="activation",
    does={True: "applies the activation after the second feed-forward map too"},
    fix="apply the activation once, between the two maps",
)
GATE = Fault(
    sites=lambda config: _unclamped(config) if config.gated_feed_forward else [],
    apply=_in_each_network(_gate),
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
CLAMP = Fault(
    sites=lambda config: sites.feed_forwards(config) if config.gate_limit else [],
    apply=_in_each_network(lambda place, _: place.set("limit", np.inf)),
    cause="gate",
    does={True: "does not clamp its gate and its up projection"},
    fix="clamp the gate from above at gate_limit, and the up projection on both sides",
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    for gate, activation in product(("swapped", "none"), layers.ACTIVATIONS):
        yield everywhere(config, {GATE: gate, ACTIVATION: activation} if GATE.sites(config) else {})
