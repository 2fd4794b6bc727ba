"""Biases on the attention scores that depend on the distance from query to key."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from impl_numpy.attention import Scores
from impl_numpy.modern.kernel import Distances
from impl_numpy.modern.relative import RelativeBias
from triptych.verify.check import sites
from triptych.verify.check.faults import attention, tensors
from triptych.verify.check.faults.fault import Change, Fault, always, at
from triptych.verify.check.faults.place import Place
from triptych.verify.check.probes import is_blank
from triptych_specs.config import TransformerConfig
from triptych_specs.tracing import replaced

if TYPE_CHECKING:
    from triptych.verify.check.altered import Altered

_FIX = (
    "after scaling, add the row of layer 0's table for the bucket of key minus query, in the "
    "self-attention of every layer; only the encoder's buckets tell the two directions apart"
)


def _bias(place: Place, how: str) -> None:
    """Each attention looks its bias up in the one table of its stack."""
    config, altered, name = place.config, place.altered, sites.relative_table(place.site.stack)
    is_encoder = (place.site.stack == "encoder") != (how == "other buckets")
    bias = replaced(
        RelativeBias(config, "encoder" if is_encoder else "decoder"),
        weight=altered.loadable(name, tensors.tensor(altered, name)),
        max_distance=place.get(MAX_DISTANCE),
    )
    sign, shift = -1 if how == "mirrored" else 1, {"one more": -1, "one less": 1}.get(how, 0)
    divisor = place.get(attention.DIVISOR) if how == "unscaled" else 1
    place.set(
        "kernel.relative_bias",
        None if how == "none" else lambda x: bias(sign * x + shift) / divisor,
    )
    attention.OtherKernel.apply(place)


def _alibi(place: Place, _: object) -> None:
    own, slopes = place.own("kernel").relative_bias, alibi_slopes(place.get(attention.HEADS))

    def bias(distances: Distances) -> Scores:
        penalty = (slopes[:, None, None] * np.abs(distances[:, None])).astype(place.altered.dtype)
        return -penalty if own is None else own(distances) - penalty

    place.set("kernel.relative_bias", bias)


def _is_biased(altered: "Altered", site: sites.Site) -> bool:
    table = tensors.tensor(altered, sites.relative_table(site.stack))
    return altered.get(BIAS, site) != "none" and not is_blank(table)


BIAS = Fault(
    sites=lambda config: sites.attentions(config) if config.positions == "relative" else [],
    default=lambda _, site: "plain" if site.role == "self_attention" else "none",
    apply=_bias,
    cause="relative-bias",
    does={
        "none": "adds no relative bias",
        "plain": "adds the relative bias",
        "mirrored": "looks the relative bias up by query minus key, not key minus query",
        "one more": "looks the relative bias up one position too far to the right",
        "one less": "looks the relative bias up one position too far to the left",
        "other buckets": "mixes up the encoder's two-way buckets and the decoder's one-way ones",
        "unscaled": "adds the relative bias before it scales the scores",
    },
    fix=_FIX,
    field="positions",
)
MAX_DISTANCE = Fault(
    sites=BIAS.sites,
    default=lambda config, _: config.relative_max_distance,
    apply=lambda place, _: _bias(place, place.get(BIAS)),
    is_read=_is_biased,
    cause="relative-bias",
    does=lambda _, distance: f"spreads the relative bias over distances up to {distance}",
    fix=lambda config: f"use {config.relative_max_distance}",
    candidates=lambda config: [
        distance
        for distance in (*(2**n for n in range(3, 11)), config.max_len)
        if distance > config.relative_buckets / 2
    ],
    shows_late=True,
    field="relative_max_distance",
)
ALIBI = Fault(
    sites=lambda config: [s for s in sites.plain_attentions(config) if s.role == "self_attention"],
    apply=_alibi,
    cause="relative-bias",
    does={True: "lowers each score in proportion to the distance (ALiBi)"},
    fix="add only the positions that the config names",
    field="positions",
    deliberate=always,
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    yield at([s for s in BIAS.sites(config) if s.layer], {BIAS: "none"})


def alibi_slopes(heads: int) -> Float[ndarray, "heads"]:
    """Press et al. (2022): a geometric series for a power of two, then steps between those."""
    whole = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    return 2.0 ** (-8 * steps / whole)
