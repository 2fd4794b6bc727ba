"""What a norm computes."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from impl_numpy.modern.norms import make_norm
from impl_numpy.primitives import Module
from triptych.verify.check import sites
from triptych.verify.check.faults import tensors
from triptych.verify.check.faults.fault import Change, Fault, always, in_each_scope
from triptych.verify.check.faults.place import Override
from triptych.verify.check.spelling import figure
from triptych_specs.config import TransformerConfig
from triptych_specs.tracing import replaced

EPSILONS = (1e-6, 1e-5, 1e-12, 1e-3, 1e-4, 1e-7, 1e-8, 1e-9, 2.0**-23)
_REMARKS = {
    1e-6: ", Flax's default",
    1e-5: ", PyTorch's default",
    1e-3: ", Keras's default",
    2.0**-23: ", the default of nn.RMSNorm",
}


class OtherNorm(Override):
    eps: float
    weight: Float[ndarray, "..."]

    def __call__(self, x: Float[ndarray, "*rows width"]) -> Float[ndarray, "*rows width"]:
        variance, width = self.place.get(VARIANCE) or "", x.shape[-1]
        if self.place.get(KIND) == "layer":
            x = x - x.sum(axis=-1, keepdims=True) / width
        square = np.vecdot(x, x)[..., None] / (width - ("n-1" in variance))
        if "outside" in variance:
            x = x / (np.sqrt(square) + self.eps)
        else:
            x = x / (square + self.eps if variance == "no root" else np.sqrt(square + self.eps))
        bias = getattr(self, "bias", None)
        return x * self.weight if bias is None else x * self.weight + bias


def bare_norm(config: TransformerConfig) -> Module:
    """What a port can have where the config gives it no weights."""
    return replaced(make_norm(config), weight=np.ones(1, np.float32), bias=None)


def _epsilon(config: TransformerConfig, site: sites.Site) -> float:
    return (site.endswith("latent_norm") and config.latent_norm_eps) or config.layer_norm_eps


EPS = Fault(
    sites=sites.norms,
    default=_epsilon,
    apply=lambda place, eps: place.set("eps", eps),
    cause="layer-norm-eps",
    does=lambda _, eps: (
        f"gives its norms an epsilon of {figure(eps, 7)}"
        + (" (or any as small)" if eps < 1e-11 else _REMARKS.get(eps, ""))
    ),
    fix=lambda config: f"use {figure(config.layer_norm_eps, 7)}",
    candidates=lambda _: EPSILONS,
    fitted=True,
    field="layer_norm_eps",
    deliberate=lambda eps: eps <= 1e-3,
)
KIND = Fault(
    sites=sites.norms,
    default=lambda config, site: sites.norms(config).get(site, config.norm),
    apply=OtherNorm.apply,
    cause="norm-kind",
    does={
        "rms": "does not subtract the mean in its norms, which makes them RMSNorm",
        "layer": "subtracts the mean in its norms, which makes them LayerNorm",
    },
    fix="LayerNorm subtracts the mean; RMSNorm only divides by the root of the mean square",
    field="norm",
    settings=lambda *_: [{"norm": "rms"}, {"norm": "layer", "norm_bias": False}],
    deliberate=always,
)
GAIN_OFFSET = Fault(
    sites=sites.norms,
    default=0,
    apply=lambda place, offset: place.set("weight", place.own().weight + offset),
    is_read=lambda altered, site: bool(altered.get(tensors.SOURCE, site + ".weight")),
    cause="norm-kind",
    does={
        1: "multiplies by 1 + w in its norms, as Gemma does",
        -1: "multiplies by w - 1 in its norms",
    },
    fix="multiply by w: our weights hold the whole gain, Gemma's too",
    deliberate=lambda offset: offset == 1,
)
VARIANCE = Fault(
    sites=sites.norms,
    apply=OtherNorm.apply,
    cause="layer-norm-variance",
    does={
        "n-1": "divides its norms' variance by n-1, as torch.var and torch.std do by default",
        "outside": "adds its norms' epsilon outside the root",
        "n-1 outside": "divides its norms' variance by n-1 and adds epsilon outside the root",
        "no root": "divides by the variance in its norms, not by its root",
    },
    fix="divide by sqrt(variance + eps), with a variance that divides by n",
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    pairs = product(("n-1", "outside", "n-1 outside"), EPSILONS[:3])
    yield from in_each_scope(config, ({VARIANCE: how, EPS: eps} for how, eps in pairs))
