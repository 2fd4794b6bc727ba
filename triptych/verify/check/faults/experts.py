"""The routing of tokens to experts."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from impl_numpy.layers import States
from impl_numpy.modern.routing import PerExpert, Routing
from impl_numpy.primitives import Module
from triptych.verify.check import sites
from triptych.verify.check.faults import wiring
from triptych.verify.check.faults.fault import Change, Fault, everywhere
from triptych.verify.check.faults.place import Override, Place
from triptych_specs.config import TransformerConfig

_USUAL_SHARES = {
    "renormalised": {"router_scores": "softmax", "renormalize_experts": True},
    "softmax": {"router_scores": "softmax", "renormalize_experts": False},
    "sigmoid": {"router_scores": "sigmoid", "renormalize_experts": False},
    "renormalised sigmoid": {"router_scores": "sigmoid", "renormalize_experts": True},
}


class OtherRouting(Override, Routing):
    path = "routing"

    def __call__(self, logits: PerExpert) -> PerExpert:
        shares, how = super().__call__(logits), self.place.get(SHARES)
        if how in _USUAL_SHARES:
            return shares
        others = {"softmax twice": np.exp(self.scores(logits)), "scores": logits}
        shares = others.get(how, np.ones_like(logits)) * (shares != 0)
        return (
            shares / shares.sum(-1, keepdims=True) if how in ("mean", "softmax twice") else shares
        )

    def preferences(self, scores: PerExpert) -> PerExpert:
        return super().preferences(-scores if self.place.get(ROUTE) == "worst" else scores)


class NotingTies(Override, Routing):
    """No fault: it notes the tokens for which rounding could choose other experts."""

    path = "routing"

    def __call__(self, logits: PerExpert) -> PerExpert:
        altered, shares = self.place.altered, super().__call__(logits)
        rounding = altered.probe.tolerance * np.abs(logits).max(axis=-1, keepdims=True) + 1e-6
        for nudge in np.cos(np.arange(logits.shape[-1]) * 2.4) * np.array([[1], [-1]]):
            other = super().__call__(logits + rounding * nudge)
            altered.undecided |= ((other != 0) != (shares != 0)).any(axis=-1)
        return shares


def _own_shares(config: TransformerConfig, _: object) -> str:
    own = {"router_scores": config.router_scores, "renormalize_experts": config.renormalize_experts}
    return next(how for how, fields in _USUAL_SHARES.items() if fields == own)


def _share(place: Place, how: str) -> None:
    place.configure("routing", **_USUAL_SHARES.get(how, {}))
    OtherRouting.apply(place)


def _weighting_inputs(experts: Sequence[Module], x: States, shares: PerExpert, _: int) -> States:
    weighted = zip(experts, np.unstack(shares[..., None], axis=-2), strict=True)
    return np.sum([expert(share * x) * (share != 0) for expert, share in weighted], axis=0)


def _route(place: Place, how: str) -> None:
    if how == "raw":
        wiring.rewire(place)
        place.before("router", lambda _: place.altered.inputs[place.site])
    elif how == "weights inputs":
        place.set("kernel", _weighting_inputs)
    else:
        OtherRouting.apply(place)


TOP_K = Fault(
    sites=sites.routers,
    default=lambda config, _: config.experts_per_token,
    apply=lambda place, k: place.configure("routing", experts_per_token=k),
    cause="routing",
    does=lambda config, k: f"sends each token to {k} of its {config.num_experts} experts",
    fix=lambda config: f"take the best {config.experts_per_token}",
    candidates=lambda config: dict.fromkeys(
        [*range(1, 9), config.num_experts][: config.num_experts]
    ),
    field="experts_per_token",
)
SHARES = Fault(
    sites=sites.routers,
    default=_own_shares,
    apply=_share,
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
    fix="score all the experts once, and rescale the chosen if renormalize_experts is set",
    field="renormalize_experts",
    settings=lambda *_: _USUAL_SHARES.values(),
)
ROUTE = Fault(
    sites=sites.routers,
    apply=_route,
    cause="routing",
    does={
        "worst": "picks the experts with the lowest scores",
        "weights inputs": "applies each expert's share to its input, not to its result",
        "raw": "gives the router the states from before the norm",
    },
    fix="route on the experts' own input, pick the highest scores, and weight the results",
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    for k, how in product(TOP_K.values(config), ("renormalised", "softmax")):
        yield everywhere(config, {TOP_K: k, SHARES: how})
