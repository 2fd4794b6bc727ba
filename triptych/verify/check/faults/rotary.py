"""Rotary positions."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import Float
from numpy import ndarray

from impl_numpy.attention import PerKey
from impl_numpy.layers import States
from impl_numpy.modern import long_context
from impl_numpy.modern.grouped import GroupedAttention
from impl_numpy.modern.rotary import Heads, Rotary, Waves
from triptych.verify.check import sites
from triptych.verify.check.faults import masks
from triptych.verify.check.faults.attention import Positions
from triptych.verify.check.faults.fault import (
    Change,
    Fault,
    Settings,
    always,
    at,
    everywhere,
    one_of,
)
from triptych.verify.check.faults.place import Function, Override, Place
from triptych.verify.check.sites import Site
from triptych.verify.check.spelling import figure, named_values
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


class OtherRotary(Override, Rotary):
    path = "rotary"

    def __call__(self, x: Heads, positions: Positions) -> Heads:
        if "," not in self.place.get(ROTATION):
            return super().__call__(x, positions)
        # The angles are laid out for the other pairing, so a pair's two halves turn differently.
        lay_out = (
            partial(np.repeat, repeats=2, axis=-1) if self.halves else partial(np.tile, reps=2)
        )
        cos, sin = (self.split_pairs(lay_out(wave)) for wave in self.waves(positions, x.dtype))
        a, b = self.split_pairs(x[..., : self.width])
        turned = self.join_pairs(a * cos[0] - b * sin[0], a * sin[1] + b * cos[1])
        return np.concatenate([turned, x[..., self.width :]], axis=-1)

    def waves(self, positions: Positions, dtype: np.dtype) -> tuple[Waves, Waves]:
        cos, sin = (
            rounded(x, "cosines", self.place.get(ROUNDING)) for x in super().waves(positions, dtype)
        )
        return cos, -sin if self.place.get(BACKWARDS) else sin

    def angles(self, positions: Positions) -> Float[ndarray, "#batch len pairs"]:
        if (how := self.place.get(ROUNDING)) is None:
            return super().angles(positions)
        return rounded_angles(positions, super().angles(np.ones((1, 1), int))[0, 0], how)


class OtherRotated(Override, GroupedAttention):
    """It rotates some others of Q, K and V, or rotates where the reference gives no positions."""

    def prepare(
        self, x: States, norm: Function | None, positions: Positions | None, part: str = "query"
    ) -> PerKey:
        positions = np.arange(x.shape[1])[None] if positions is None else positions
        is_rotated = part in (self.place.get(ROTATED) or "query key")
        return super().prepare(x, norm, positions if is_rotated else None)

    def keys_and_values(self, source: States, positions: Positions | None) -> list[PerKey]:
        key = self.prepare(self.key(source), self.key_norm, positions, "key")
        return [key, self.prepare(self.value(source), None, positions, "value")]


def rounded(x: ndarray, what: str, how: Rounding | None) -> ndarray:
    if how is None or what not in how.what:
        return x
    return x.astype(np.float32).astype(HALF_PRECISIONS[how.dtype]).astype(x.dtype)


def rounded_angles(
    positions: Positions, frequencies: Float[ndarray, " pairs"], how: Rounding | None
) -> Float[ndarray, "#batch len pairs"]:
    angles = rounded(positions[..., None], "positions", how) * rounded(
        frequencies, "frequencies", how
    )
    return rounded(angles, "angles", how)


def _rebuild(place: Place, _: object) -> None:
    """The reference's own rotation, from a config that has the variant's numbers."""
    config, get = place.config, place.get
    if not (pairing := get(ROTATION)):
        return place.set("rotary", None)
    width = get(WIDTH) or config.d_shared_key
    fields = {f"rotary_{k}": x for k, x in (get(SCALING) or Scaling("none", 1.0))._asdict().items()}
    fields |= {
        "positions": "rotary_halves" if pairing.startswith("halves") else "rotary",
        "rotary_base": get(BASE) ** (width / config.d_model if get(EXPONENT) else 1),
        "rotary_magnitude": get(MAGNITUDE),
        "rotary_fraction": 1.0,
        "head_size": width,
    }
    place.set("rotary", Rotary(config.model_copy(update=fields)))
    OtherRotary.apply(place)
    if get(ROTATED) or place.site.role == "cross_attention":
        OtherRotated.apply(place)


def _scaling(config: TransformerConfig, _: object = None) -> Scaling | None:
    kind, factor = config.rotary_scaling, config.rotary_factor
    if kind in ("none", "linear"):
        return None if kind == "none" else Scaling(kind, factor)
    turns = config.rotary_slow_turns, config.fast_turns
    return Scaling(
        kind, factor, config.original_len, *turns, config.rotary_truncate or kind != "yarn"
    )


def _scalings(config: TransformerConfig) -> Iterator[Scaling | None]:
    """None, the config's own under each method, and those of published models."""
    yield None
    yield from (Scaling("linear", factor) for factor in (2.0, 4.0, 8.0, config.rotary_factor))
    lengths = dict.fromkeys([config.rotary_original_len or config.max_len, config.max_len])
    if config.rotary_scaling != "none":
        for (kind, fast), length in product(FAST_TURNS.items(), lengths):
            yield Scaling(kind, config.rotary_factor, length, 1.0, fast)
    yield from (Scaling("llama3", factor, 8192, 1.0, 4.0) for factor in (8.0, 32.0))
    for own in filter(
        None, (SCALING.default_at(config, site) for site in sites.self_attentions(config))
    ):
        yield from (own, own._replace(truncate=not own.truncate))


def _scaling_words(_: TransformerConfig, how: Scaling | None) -> str:
    if how is None:
        return "does not scale its rotary frequencies"
    method = {"linear": "linearly", "llama3": "as Llama 3 does", "yarn": "with YaRN"}.get(
        how.scaling, how.scaling
    )
    start = f", from a context of {how.original_len}" if how.original_len else ""
    exact = "" if how.truncate else ", with bounds that are not rounded"
    return f"scales its rotary frequencies {method}, by {figure(how.factor, 7)}{start}{exact}"


def _scaling_settings(
    config: TransformerConfig, how: Scaling | None, _: object
) -> Iterator[Settings]:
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


_Rotary = partial(
    Fault,
    sites=sites.attentions,
    apply=_rebuild,
    is_read=lambda altered, site: bool(altered.get(ROTATION, site)),
    cause="rotary",
)

ROTATION: Fault = Fault(
    sites=sites.attentions,
    default=lambda config, site: (
        _PAIRINGS.get(config.positions) if site.role == "self_attention" else None
    ),
    apply=_rebuild,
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
    settings=lambda _, __, pairings: [
        *({"positions": name} for name in named_values("positions")),
        *({"rotary_pattern": pattern} for pattern in masks.patterns(pairings, "nr")),
    ],
    deliberate=one_of(None, "neighbours", "halves"),
)
BASE = _Rotary(
    default=lambda config, _: config.rotary_base,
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
WIDTH = _Rotary(
    sites=sites.plain_attentions,
    default=lambda config, _: int(config.d_head * config.rotary_fraction) // 2 * 2,
    does=lambda config, width: f"rotates {width} of a head's {config.d_head} dimensions",
    fix=lambda config: f"rotate the first {int(config.d_head * config.rotary_fraction)}",
    candidates=lambda config: range(config.d_head // 2 * 2, 0, -max(2, config.d_head // 16 * 2)),
    field="rotary_fraction",
    settings=lambda config, width, _: [{"rotary_fraction": width / config.d_head}],
)
BACKWARDS = _Rotary(
    does={True: "rotates in the opposite direction"},
    fix="turn (a, b) into (a cos - b sin, a sin + b cos)",
    field="positions",
    deliberate=always,
)
SCALING = _Rotary(
    default=_scaling,
    does=_scaling_words,
    fix=lambda config: f"scale them as rotary_scaling={config.rotary_scaling} says",
    candidates=_scalings,
    more_scopes=masks.by_window,
    shows_late=True,
    field="rotary_scaling",
    settings=_scaling_settings,
    deliberate=always,
)
MAGNITUDE = _Rotary(
    default=lambda config, _: long_context.magnitude(config),
    does=lambda _, factor: (
        f"multiplies its rotated queries and keys by {figure(factor, 5)}"
        if factor != 1
        else "leaves out the factor that YaRN puts on rotated queries and keys"
    ),
    fix="multiply the cosines and sines by rotary_magnitude, which YaRN sets to 1 + 0.1 ln(factor)",
    candidates=lambda _: [1.0],
    field="rotary_magnitude",
)
ROTATED = _Rotary(
    sites=sites.plain_attentions,
    does={
        "query key value": "rotates its values too",
        "query": "rotates its queries, but not its keys",
        "key": "rotates its keys, but not its queries",
        "query value": "rotates its values in place of its keys",
    },
    fix="rotate queries and keys, and leave the values alone",
)
EXPONENT = _Rotary(
    does={True: "spaces its rotary frequencies by d_model, not by the width of a head"},
    fix="pair i turns by position / base^(2i / width), where width is what a head rotates",
)
ROUNDING = _Rotary(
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
    for width, backwards, base in product(_widths(config), (None, True), _bases(config)[:6]):
        for pairing in ("neighbours", "halves"):
            values = {ROTATION: pairing, WIDTH: width, BACKWARDS: backwards, BASE: base}
            yield at(
                sites.self_attentions(config), {k: x for k, x in values.items() if k.sites(config)}
            )
