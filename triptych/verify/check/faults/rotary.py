"""Rotary positions."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import Float, Integer
from numpy import ndarray

from triptych.verify.check import sites
from triptych.verify.check.faults import masks
from triptych.verify.check.faults.fault import (
    Change,
    Fault,
    Settings,
    always,
    at,
    everywhere,
    one_of,
)
from triptych.verify.check.sites import Site
from triptych.verify.check.spelling import figure
from triptych_specs.config import FAST_TURNS, TransformerConfig

HALF_PRECISIONS = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
_PAIRINGS = {"rotary": "neighbours", "rotary_halves": "halves"}


class Rounding(NamedTuple):
    what: str
    dtype: str  # one of HALF_PRECISIONS


class Scaling(NamedTuple):
    """The config's `rotary_*` fields of these names."""

    scaling: str
    factor: float
    original_len: int | None = None
    slow_turns: float = 1.0
    fast_turns: float | None = None
    truncate: bool = True

    @property
    def magnitude(self) -> float:
        return 1 + 0.1 * math.log(max(self.factor, 1)) if self.scaling == "yarn" else 1.0


def _has_own_base(config: TransformerConfig, site: Site) -> bool:
    windowed = site.role == "self_attention" and masks.WINDOW.default_at(config, site)
    return bool(windowed and config.window_rotary_base)


def _scaling(config: TransformerConfig, site: Site) -> Scaling | None:
    kind = config.rotary_scaling
    if kind == "none" or _has_own_base(config, site):
        return None
    if kind == "linear":
        return Scaling(kind, config.rotary_factor)
    return Scaling(
        kind,
        config.rotary_factor,
        config.rotary_original_len or config.max_len,
        config.rotary_slow_turns,
        config.rotary_fast_turns or FAST_TURNS[kind],
        config.rotary_truncate or kind != "yarn",
    )


def _magnitude(config: TransformerConfig, site: Site) -> float:
    scaling = _scaling(config, site)
    own = None if _has_own_base(config, site) else config.rotary_magnitude
    return own or (scaling.magnitude if scaling else 1.0)


def _scalings(config: TransformerConfig) -> Iterator[Scaling | None]:
    """None, the config's own under each method, and those of published models."""
    yield None
    yield from (Scaling("linear", factor) for factor in (2.0, 4.0, 8.0, config.rotary_factor))
    lengths = dict.fromkeys([config.rotary_original_len or config.max_len, config.max_len])
    if config.rotary_scaling != "none":
        for (kind, fast), length in product(FAST_TURNS.items(), lengths):
            yield Scaling(kind, config.rotary_factor, length, 1.0, fast)
    yield from (Scaling("llama3", factor, 8192, 1.0, 4.0) for factor in (8.0, 32.0))
    for own in filter(None, (_scaling(config, site) for site in sites.self_attentions(config))):
        yield from (own, own._replace(truncate=not own.truncate))


def _scaling_words(_: TransformerConfig, how: Scaling | None) -> str:
    if how is None:
        return "does not scale its rotary frequencies"
    method = {"linear": "linearly", "llama3": "as Llama 3 does", "yarn": "with YaRN"}[how.scaling]
    start = f", from a context of {how.original_len}" if how.original_len else ""
    exact = "" if how.truncate else ", with bounds that are not rounded"
    return f"scales its rotary frequencies {method}, by {figure(how.factor, 7)}{start}{exact}"


def _scaling_settings(config: TransformerConfig, how: Scaling | None, _: Any) -> Iterator[Settings]:
    if how is None:
        yield {"rotary_scaling": "none"}
        return
    usual = Scaling("none", 1.0, fast_turns=FAST_TURNS.get(how.scaling))
    fields = {f"rotary_{name}": value for name, value in how._asdict().items()}
    unusual = {k: v for (k, v), u in zip(fields.items(), usual, strict=True) if v and v != u}
    for settings in (unusual, fields):
        yield from (settings, settings | {"window_rotary_base": config.rotary_base})


def _base_settings(
    config: TransformerConfig, base: float, bases: Mapping[Site, float]
) -> Iterator[Settings]:
    yield from ({"rotary_base": base}, {"window_rotary_base": base})
    for full, windowed in product(dict.fromkeys(bases.values()), repeat=2):
        yield {"rotary_base": full, "window_rotary_base": windowed}


def _bases(config: TransformerConfig) -> list[float]:
    own = [config.rotary_base, config.window_rotary_base or config.rotary_base]
    slips = [config.rotary_base**0.5, config.rotary_base**2]
    return list(dict.fromkeys([*own, 1e4, 1e5, 5e5, 1e6, 1e3, 5e4, *slips]))


def roundings(*more: str) -> list[Rounding]:
    rounded = ("positions", "angles", "cosines and sines", *more)
    return [Rounding(what, dtype) for what in rounded for dtype in HALF_PRECISIONS]


def _widths(config: TransformerConfig) -> list[int]:
    return [w for part in (1, 2, 4) if (w := config.d_head // part) and w % 2 == 0]


ROTATION = Fault(
    sites=sites.attentions,
    default=lambda config, site: (
        _PAIRINGS.get(config.positions) if site.role == "self_attention" else None
    ),
    cause="rotary",
    does={
        None: "does not rotate its queries and keys",
        "neighbours": "has rotary positions that pair neighbouring dimensions",
        "halves": "has rotary positions that pair a head's first half with its second",
        "neighbours, angles by halves": (
            "pairs neighbouring dimensions, but lays its rotary angles out in two halves"
        ),
        "halves, angles by neighbours": (
            "pairs a head's two halves, but lays its rotary angles out for neighbours"
        ),
    },
    fix=lambda config: {
        "rotary": "in self-attention, turn dimensions 2i and 2i+1 of each head by angle i",
        "rotary_halves": "in self-attention, turn dimensions i and i + width/2 by angle i",
    }.get(config.positions, "use one pairing for values and angles, if it is meant to rotate"),
    more_scopes=masks.by_window,
    field="positions",
    deliberate=one_of(None, "neighbours", "halves"),
)
BASE = Fault(
    sites=sites.attentions,
    default=lambda config, site: (
        config.window_rotary_base if _has_own_base(config, site) else config.rotary_base
    ),
    cause="rotary",
    does=lambda _, base: f"has a rotary base of {figure(base, 7)}",
    fix=lambda config: (
        f"pair i turns by position / base^(2i / width), with base {figure(config.rotary_base, 7)}"
        + (f", or {figure(own, 7)} under a window" if (own := config.window_rotary_base) else "")
    ),
    candidates=_bases,
    more_scopes=masks.by_window,
    fitted=True,
    shows_late=True,
    field="rotary_base",
    settings=_base_settings,
)
WIDTH = Fault(
    sites=sites.attentions,
    default=lambda config, _: int(config.d_head * config.rotary_fraction) // 2 * 2,
    cause="rotary",
    does=lambda config, width: f"rotates {width} of a head's {config.d_head} dimensions",
    fix=lambda config: f"rotate the first {int(config.d_head * config.rotary_fraction)}",
    candidates=lambda config: range(config.d_head // 2 * 2, 0, -max(2, config.d_head // 16 * 2)),
    field="rotary_fraction",
    settings=lambda config, width, _: [{"rotary_fraction": width / config.d_head}],
)
DIRECTION = Fault(
    sites=sites.attentions,
    default=1,
    cause="rotary",
    does={-1: "rotates in the opposite direction"},
    fix="turn (a, b) into (a cos - b sin, a sin + b cos)",
    field="positions",
    deliberate=always,
)
SCALING = Fault(
    sites=sites.attentions,
    default=_scaling,
    cause="rotary",
    does=_scaling_words,
    fix=lambda config: f"scale them as rotary_scaling={config.rotary_scaling} says",
    candidates=_scalings,
    more_scopes=masks.by_window,
    shows_late=True,
    field="rotary_scaling",
    settings=_scaling_settings,
    deliberate=always,
)
MAGNITUDE = Fault(
    sites=sites.attentions,
    default=_magnitude,
    cause="rotary",
    does=lambda _, factor: (
        f"multiplies its rotated queries and keys by {figure(factor, 5)}"
        if factor != 1
        else "leaves out the factor that YaRN puts on rotated queries and keys"
    ),
    fix="multiply the cosines and sines by rotary_magnitude, which YaRN sets to 1 + 0.1 ln(factor)",
    candidates=lambda _: [1.0],
    field="rotary_magnitude",
)
ROTATED = Fault(
    sites=sites.attentions,
    default="query key",
    cause="rotary",
    does={
        "query key value": "rotates its values too",
        "query": "rotates its queries, but not its keys",
        "key": "rotates its keys, but not its queries",
        "query value": "rotates its values in place of its keys",
    },
    fix="rotate queries and keys, and leave the values alone",
)
EXPONENT = Fault(
    sites=sites.attentions,
    default="plain",
    cause="rotary",
    does={"d_model": "spaces its rotary frequencies by d_model, not by the width of a head"},
    fix="pair i turns by position / base^(2i / width), where width is what a head rotates",
)
ROUNDING = Fault(
    sites=sites.attentions,
    default=None,
    cause="rotary",
    does=lambda _, how: f"rounds its rotary {how[0]} to {how[1]}",
    fix="compute positions, frequencies and angles in float32, and keep their tables so",
    candidates=lambda _: roundings("frequencies", "positions and angles"),
    shows_late=True,
    field="positions",
    deliberate=lambda how: how[0] == "cosines and sines",  # its error does not grow
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    """Only for a model that rotates already: whether it does is settled first, on its own."""
    yield everywhere(config, {SCALING: None, MAGNITUDE: 1.0})
    for scope in masks.by_window(config):
        for base, scaling in product(_bases(config)[:6], (None, Scaling("linear", 8.0))):
            yield at(scope, {BASE: base, SCALING: scaling})
    for width, direction, base in product(_widths(config), (1, -1), _bases(config)[:6]):
        for pairing in ("neighbours", "halves"):
            values = {ROTATION: pairing, WIDTH: width, DIRECTION: direction, BASE: base}
            yield at(sites.self_attentions(config), values)


def frequencies(width: int, base: float, how: Scaling | None) -> Float[ndarray, "pairs"]:
    pairs = np.arange(width // 2)
    plain = base ** (-2 * pairs / width)
    if how is None:
        return plain
    kept: Any = 0.0
    if how.original_len and how.fast_turns and how.scaling == "llama3":
        turns = plain * how.original_len / math.tau
        kept = np.clip((turns - how.slow_turns) / (how.fast_turns - how.slow_turns), 0, 1)
    elif how.original_len and how.fast_turns:
        # YaRN's ramp runs over the pairs, between the two that make so many turns.
        first, last = (
            width * np.log(how.original_len / (turns * math.tau)) / (2 * np.log(base))
            for turns in (how.fast_turns, how.slow_turns)
        )
        first, last = (np.floor(first), np.ceil(last)) if how.truncate else (first, last)
        first, last = max(first, 0), min(last, width - 1)
        kept = 1 - np.clip((pairs - first) / ((last - first) or 1e-3), 0, 1)
    return plain * (kept + (1 - kept) / how.factor)


def waves(
    positions: Integer[ndarray, "#batch len"],
    frequencies: Float[ndarray, "pairs"],
    rounding: tuple[str, str] | None,
) -> tuple[Float[ndarray, "#batch len pairs"], Float[ndarray, "#batch len pairs"]]:
    """The cosines and the sines."""

    def rounded(name: str, x: ndarray) -> ndarray:
        if rounding is None or name not in rounding[0]:
            return x
        return x.astype(np.float32).astype(HALF_PRECISIONS[rounding[1]]).astype(np.float64)

    angles = rounded("positions", positions)[..., None] * rounded("frequencies", frequencies)
    angles = rounded("angles", angles)
    return rounded("cosines", np.cos(angles)), rounded("cosines", np.sin(angles))


def rotate(
    x: Float[ndarray, "batch heads len d_head"],
    cos: Float[ndarray, "#batch len pairs"],
    sin: Float[ndarray, "#batch len pairs"],
    pairing: str,
) -> Float[ndarray, "batch heads len d_head"]:
    pairs = cos.shape[-1]
    dimensions = np.arange(2 * pairs)
    if pairing.startswith("halves"):
        partner, is_second = (dimensions + pairs) % (2 * pairs), dimensions >= pairs
    else:
        partner, is_second = dimensions ^ 1, dimensions % 2 == 1
    angle = dimensions % pairs if pairing.endswith("halves") else dimensions // 2
    cos, sin = cos[:, None, :, angle], sin[:, None, :, angle] * np.where(is_second, 1, -1)
    turned = x.copy()
    turned[..., dimensions] = x[..., dimensions] * cos + x[..., partner] * sin
    return turned
