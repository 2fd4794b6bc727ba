"""The two ends of a model: tokens and positions in, logits out."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from impl_numpy.embeddings import Embedding, Ids, count_positions
from impl_numpy.layers import States
from impl_numpy.masks import Mask
from impl_numpy.primitives import Table
from triptych.verify.check import sites
from triptych.verify.check.faults import norms, tensors
from triptych.verify.check.faults.fault import (
    RARE,
    Change,
    Fault,
    Settings,
    Value,
    always,
    everywhere,
    in_each_scope,
    one_of,
)
from triptych.verify.check.faults.place import Override, Place
from triptych.verify.check.faults.rotary import Rounding, rounded, rounded_angles, roundings
from triptych.verify.check.spelling import figure, named
from triptych_specs.config import TransformerConfig
from triptych_specs.tracing import replaced

if TYPE_CHECKING:
    from triptych.verify.check.altered import Altered

_ANGLES_FIX = "columns 2i and 2i+1 hold the sine and cosine of pos / 10000^(2i / d_model)"
_LAYOUTS = ("sinusoidal", "sinusoidal_halves", "cosine", "cosine_halves")
_WRONG_BASES = {1e2: " (or half the exponent)", 1e8: " (or twice the exponent)", 1e-4: ""}


class OtherCounting(Override):
    """A stack that numbers its positions the other way."""

    def __call__(self, ids: Ids, mask: Mask, _: Ids, *rest: object) -> States:
        altered, site = self.place.altered, self.place.site
        skips = altered.get(COUNTING, site + ".embedding") == "real tokens"
        config = altered.config.model_copy(update={"positions_skip_padding": skips})
        positions = count_positions(altered.probe.padding(site.stack)[:, None, None], config)
        return super().__call__(ids, mask, positions, *rest)  # type: ignore[misc]


class CountingRows(Override, Embedding):
    def __call__(self, ids: Ids, positions: Ids, types: Ids | None = None) -> States:
        return super().__call__(ids, np.indices(ids.shape)[0], types)


def _count(place: Place, how: str) -> None:
    OtherCounting.apply(place.at(place.site.stack))
    if how == "rows":
        _tabulate(place, how)
        CountingRows.apply(place)


def _tabulate(place: Place, _: object) -> None:
    """Gives the embedding the variant's positions as a learned table."""
    altered, get, site = place.altered, place.get, place.site
    if (layout := get(POSITIONS)) == "none":
        place.configure("", positions="none")
        return place.set("positions", None)
    span = get(OFFSET), get(OFFSET) + max(altered.probe.ids[site.stack].shape)
    if layout == "learned":
        table = tensors.tensor(altered, site + ".positions.weight")
        table = table.take(np.arange(*span), axis=0, mode="clip") * get(POSITION_SCALE)
    else:
        table = sinusoids(
            span, place.config.d_model, layout, get(BASE), get(EXPONENT), get(ROUNDING)
        )
    table = table * (get(TOKEN_SCALE) if get(SCALED_POSITIONS) else 1)
    place.configure("", positions="learned", position_offset=0)
    place.set("positions", replaced(Table(0, 0), weight=table.astype(altered.dtype)))


def _token_scale(config: TransformerConfig, _: object = None) -> float:
    return config.embedding_scale * (math.sqrt(config.d_model) if config.scale_embeddings else 1)


def _adjust_logits(place: Place, _: object) -> None:
    place.at("").configure("", logit_scale=place.get(LOGIT_SCALE), logit_cap=place.get(LOGIT_CAP))


def _unscale_bias(place: Place, _: object) -> None:
    if (bias := place.own().bias) is not None:
        place.set("bias", bias / place.get(LOGIT_SCALE))


def _has_positions(altered: "Altered", site: sites.Site) -> bool:
    return altered.get(POSITIONS, site) != "none"


def _scales(config: TransformerConfig) -> dict[float, str]:
    d = config.d_model
    return {
        math.sqrt(config.d_head): "sqrt(d_head)",
        float(d): "d_model",
        1 / math.sqrt(d): "1/sqrt(d_model)",
        math.sqrt(d): "sqrt(d_model)",
        1.0: "1",
    }


def _scaling(what: str, config: TransformerConfig, factor: float) -> str:
    if factor == 1:
        return f"does not scale the {what}"
    return f"multiplies the {what} by {named(factor, _scales(config))}"


def _layouts(config: TransformerConfig) -> tuple[str, ...]:
    return () if config.d_model % 2 else _LAYOUTS


def _first_position(config: TransformerConfig) -> int:
    return config.position_offset if config.positions == "learned" else 0


def _offset_settings(config: TransformerConfig, offset: int, _: object) -> list[Settings]:
    rows = config.max_len + config.position_offset
    return [{"position_offset": offset, "max_len": rows - offset}]


_Positions = partial(Fault, sites=sites.embeddings, apply=_tabulate, cause="positions")
_Sinusoids = partial(
    _Positions,
    is_read=lambda altered, site: altered.get(POSITIONS, site) in _LAYOUTS,
    field="positions",
)

TOKEN_SCALE = Fault(
    sites=sites.embeddings,
    default=_token_scale,
    apply=lambda place, factor: place.configure("", scale_embeddings=False, embedding_scale=factor),
    cause="embedding-scale",
    does=lambda config, factor: _scaling("token embeddings", config, factor),
    fix=lambda config: (
        "leave them unscaled"
        if _token_scale(config) == 1
        else f"multiply them by {named(_token_scale(config), _scales(config))}"
    ),
    candidates=_scales,
    fitted=True,
    field="scale_embeddings",
    deliberate=one_of(1.0),
)
POSITION_SCALE = Fault(
    sites=lambda config: sites.embeddings(config) if config.positions == "learned" else [],
    default=1.0,
    apply=_tabulate,
    is_read=lambda altered, site: altered.get(POSITIONS, site) == "learned",
    cause="embedding-scale",
    does=lambda config, factor: _scaling("learned positions", config, factor),
    fix="add them as they are, after any scaling of the tokens",
    candidates=_scales,
    fitted=True,
    field="scale_embeddings",
    deliberate=always,
)
SCALED_POSITIONS = Fault(
    sites=lambda config: sites.embeddings(config) if config.positions != "learned" else [],
    apply=_tabulate,
    is_read=_has_positions,
    cause="embedding-scale",
    does={True: "scales the positions along with the tokens"},
    fix="scale the tokens first, then add the positions",
)
POSITIONS: Fault = _Positions(
    default=lambda config, _: (
        config.positions if config.positions in ("learned", *_LAYOUTS) else "none"
    ),
    does={
        "none": "adds no positions to its embeddings",
        "sinusoidal": "adds sinusoids that alternate sine and cosine",
        "sinusoidal_halves": "adds sinusoids with all the sines before all the cosines",
        "cosine": "adds sinusoids that alternate cosine and sine",
        "cosine_halves": "adds sinusoids with all the cosines before all the sines",
    },
    fix=lambda config: f"use the positions that the config names: {config.positions}",
    candidates=lambda config: [*_layouts(config), "none"],
    field="positions",
    deliberate=one_of(*_LAYOUTS),
    is_switch=True,
)
BASE = _Sinusoids(
    default=1e4,
    does=lambda _, base: f"has a sinusoid base of {figure(base, 7)}{_WRONG_BASES.get(base, '')}",
    fix=_ANGLES_FIX,
    candidates=lambda _: [1e2, 1e3, 1e5, 1e8, 1e-4],
    fitted=True,
    shows_late=True,
    deliberate=lambda base: 1e2 < base < 1e8 and base % 100 == 0,
)
EXPONENT = _Sinusoids(
    does={
        "by column": "gives each cosine another frequency than its sine",
        "endpoint": "spaces the frequencies by d_model/2 - 1, as fairseq does",
    },
    fix=_ANGLES_FIX,
    deliberate=one_of("endpoint"),
)
OFFSET = _Positions(
    default=lambda config, _: _first_position(config),
    is_read=_has_positions,
    does=lambda _, first: f"numbers positions from {first}",
    fix=lambda config: f"start at {_first_position(config)}",
    candidates=lambda config: sorted({-1, 0, 1, 2, config.position_offset + 1}),
    field="position_offset",
    settings=_offset_settings,
    deliberate=lambda first: first > 0,
)
COUNTING = _Positions(
    default=lambda config, _: "real tokens" if config.positions_skip_padding else "columns",
    apply=_count,
    does={
        "real tokens": "skips padding when it numbers positions",
        "columns": "counts padding when it numbers positions",
        # Last, because it acts on added positions alone, and otherwise ties with "columns".
        "rows": "numbers positions along the batch axis",
    },
    fix=lambda config: (
        "number the real tokens of each row 0, 1, 2, ..."
        if config.positions_skip_padding
        else "number the columns of a (batch, len) input 0, 1, 2, ..."
    ),
    field="positions_skip_padding",
    deliberate=one_of("real tokens"),
)
ROUNDING = _Sinusoids(
    does=lambda _, how: f"rounds the {how[0]} of its sinusoids to {how[1]}",
    fix="compute positions and angles in float32, and keep their table so",
    candidates=lambda _: roundings(),
    shows_late=True,
    deliberate=lambda how: how[0] == "cosines and sines",  # its error does not grow
)
SEGMENT = Fault(
    sites=lambda config: sites.embeddings(config)[
        : config.has_encoder and config.type_vocab_size > 0
    ],
    default=0,
    apply=lambda place, row: place.set("types.weight", place.own("types").weight[row:]),
    cause="segments",
    does=lambda _, row: f"gives its first segment the id {row}",
    fix="with no segment ids, add row 0 of the table",
    candidates=lambda config: range(1, min(config.type_vocab_size, 3)),
    deliberate=always,
)
LOGIT_SCALE = Fault(
    sites=sites.output,
    default=lambda config, _: config.logit_scale,
    apply=_adjust_logits,
    cause="logit-scale",
    does=lambda config, factor: _scaling("logits", config, factor),
    fix=lambda config: f"multiply them by logit_scale = {figure(config.logit_scale, 4)}",
    candidates=lambda config: [math.sqrt(config.d_model), 1 / math.sqrt(config.d_model), 1.0],
    fitted=True,
    cost=RARE,  # without a last norm, it mimics the embedding's scale
    field="logit_scale",
)
UNSCALED_BIAS = Fault(
    sites=sites.output,
    apply=_unscale_bias,
    cause="logit-scale",
    does={True: "scales the logits before it adds their bias"},
    fix="add the bias, then scale",
    field="logit_scale",
    deliberate=always,
)
LOGIT_CAP = Fault(
    sites=sites.output,
    default=lambda config, _: config.logit_cap,
    apply=_adjust_logits,
    cause="soft-cap",
    does=lambda _, cap: (
        f"caps the logits softly at {figure(cap, 7)}" if cap else "does not cap the logits"
    ),
    fix="apply c * tanh(logits / c) if, and only if, logit_cap is set to c",
    candidates=lambda config: [None, config.logit_cap],  # any other is measured
    field="logit_cap",
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    together: list[dict[Fault, Value]] = [
        {COUNTING: "real tokens", OFFSET: offset, EXPONENT: exponent}
        for exponent, offset in product((None, "endpoint"), (1, 2))
    ]
    together.append({EXPONENT: "by column", BASE: 1e8})
    together += [{POSITIONS: layout, EXPONENT: "endpoint"} for layout in _layouts(config)]
    yield from in_each_scope(config, together)
    # Before a norm, a scale and an epsilon look alike, so the usual pairs go before any fit.
    for scale, eps in product((1.0, math.sqrt(config.d_model)), norms.EPSILONS):
        yield everywhere(config, {TOKEN_SCALE: scale, norms.EPS: eps})
    for scale in LOGIT_SCALE.values(config):
        yield everywhere(config, {LOGIT_SCALE: scale, UNSCALED_BIAS: True})


@lru_cache(maxsize=64)
def sinusoids(
    span: tuple[int, int],
    width: int,
    layout: str,
    base: float,
    exponent: str | None,
    rounding: Rounding | None,
) -> Float[np.ndarray, "len d_model"]:
    even = np.arange(0, width - 1, 2.0)
    powers = {
        None: (even / width, even / width),
        "by column": (even / width, (even + 1) / width),
        "endpoint": (even / max(width - 2, 1),) * 2,
    }[exponent]
    sine, cosine = (
        rounded(wave(rounded_angles(np.arange(*span), base**-power, rounding)), "cosines", rounding)
        for wave, power in zip((np.sin, np.cos), powers, strict=True)
    )
    pair = [cosine, sine] if layout.startswith("cosine") else [sine, cosine]
    return np.stack(pair, axis=-2 if layout.endswith("halves") else -1).reshape(len(sine), -1)
