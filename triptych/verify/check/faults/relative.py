"""Biases on the attention scores that depend on the distance from query to key."""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Integer
from numpy import ndarray

from triptych.verify.check import sites
from triptych.verify.check.faults.fault import Change, Fault, always, at
from triptych_specs.config import TransformerConfig

_FIX = (
    "after scaling, add the row of layer 0's table for the bucket of key minus query, in the "
    "self-attention of every layer; only the encoder's buckets tell the two directions apart"
)

BIAS = Fault(
    sites=lambda config: sites.attentions(config) if config.positions == "relative" else [],
    default=lambda _, site: "plain" if site.role == "self_attention" else "none",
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
    sites=sites.self_attentions,
    default=False,
    cause="relative-bias",
    does={True: "lowers each score in proportion to the distance (ALiBi)"},
    fix="add only the positions that the config names",
    field="positions",
    deliberate=always,
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    yield at([s for s in BIAS.sites(config) if s.layer], {BIAS: "none"})


def buckets(
    ahead: Integer[ndarray, "*axes"], two_way: bool, count: int, max_distance: int
) -> Integer[ndarray, "*axes"]:
    """Near distances get a row each, and farther ones share rows on a logarithmic scale."""
    count = count // 2 if two_way else count
    distance, exact = np.abs(ahead) if two_way else np.maximum(-ahead, 0), count // 2
    growth = np.log(np.maximum(distance, 1) / exact) / math.log(max_distance / exact)
    far = exact + np.floor(growth * (count - exact) + 1e-9).astype(int)
    bucket = np.where(distance < exact, distance, np.minimum(far, count - 1))
    return bucket + count * (two_way & (ahead > 0))


def alibi_slopes(heads: int) -> Float[ndarray, "heads"]:
    """Press et al. (2022): a geometric series for a power of two, then steps between those."""
    whole = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    return 2.0 ** (-8 * steps / whole)
