"""Which keys a query sees: padding, the future and the window."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from numpy import ndarray

from triptych.verify.check import sites
from triptych.verify.check.faults import attention
from triptych.verify.check.faults.fault import (
    COMMON,
    Change,
    Fault,
    Settings,
    Variant,
    at,
    everywhere,
    in_each_scope,
)
from triptych.verify.check.probes import likely_pad_ids
from triptych.verify.check.result import CauseId
from triptych.verify.check.sites import Scope, Site
from triptych_specs.config import TransformerConfig
from triptych_specs.layers import describe_layer

Scores = Float[ndarray, "batch heads queries keys"]
Hidden = Bool[ndarray, "#batch 1 #queries #keys"]

NOTHING_HIDDEN = np.zeros((1, 1, 1, 1), bool)
# What a mask that does not hide makes of a score.
LEAKS: dict[str, Callable[[ndarray], ndarray]] = {
    "adds 1": lambda scores: scores + 1,
    "subtracts 1": lambda scores: scores - 1,
    "zeroes": np.zeros_like,
}
_EFFECTS = {
    "adds 1": "adds the {} mask to the scores as 0 and 1, which favours the hidden keys",
    "subtracts 1": "adds the {} mask to the scores as 1 and 0, which hides nothing",
    "zeroes": "sets the scores under the {} mask to about 0, which hides nothing",
    "after softmax": "applies the {} mask after the softmax",
}
_EMPTY_ROWS = ("uniform", "uniform past", "unmasked", "unmasked past")
_MASKING: tuple[CauseId, ...] = (
    "cross-attention-source",
    "softmax-axis",
    "padding-mask",
    "future-mask",
)


def causal(config: TransformerConfig) -> list[Site]:
    return [site for site in sites.attentions(config) if site.key_stack == "decoder"]


def _on_source(config: TransformerConfig) -> list[Scope]:
    """The source's padding mask serves two kinds of attention."""
    return [tuple(site for site in sites.attentions(config) if site.key_stack == "encoder")]


def by_window(config: TransformerConfig) -> list[Scope]:
    """The layers with a window and those without; the even layers and the odd."""
    every = sites.self_attentions(config)
    kinds = ([_window(config, s) is None for s in every], [(s.layer or 0) % 2 for s in every])
    return [
        tuple(site for site, its in zip(every, kind, strict=True) if its == side)
        for kind in kinds
        for side in (0, 1)
    ]


def _window(config: TransformerConfig, site: Site) -> int | None:
    return describe_layer(config, site.stack, site.layer or 0).config.window


def _window_settings(_: Any, __: Any, windows: Mapping[Site, int | None]) -> Iterator[Settings]:
    window = next(filter(None, windows.values()), None)
    yield {"window": window}
    letters = {site.layer: "w" if size else "f" for site, size in windows.items()}
    pattern = "".join(letters.values())
    for period in range(1, len(pattern) + 1):
        yield {"window": window, "window_pattern": pattern[:period]}


def _reads_decoder(variant: Variant, site: Site, _: Any) -> bool:
    return variant.get((attention.KEYS, site)) == "decoder"


def _pad_ids(config: TransformerConfig) -> list[int | str]:
    ids = {i for stack in config.stacks for i in likely_pad_ids(config, stack)}
    ids |= {config.pad_id(stack) or 0 for stack in config.stacks}
    return [*["other"] * (len(config.stacks) == 2), *sorted(ids)]


def _effect(mask: str, cause: CauseId, where: Callable[[TransformerConfig], list[Site]]) -> Fault:
    return Fault(
        sites=where,
        default="hides",
        cause=cause,
        does={effect: does.format(mask) for effect, does in _EFFECTS.items()},
        fix="set hidden scores to -inf, or to the dtype's lowest value, before the softmax",
        more_scopes=_on_source,
    )


EMPTY_ROW = Fault(
    sites=sites.attentions,
    default="zero",
    cause="padding-mask",
    does=lambda *_: "has its own answer for a query that sees no key",
    fix="none needed",
    candidates=lambda _: _EMPTY_ROWS,
    more_scopes=_on_source,
    cost=COMMON,
    implied=lambda *_: True,
    implied_by=_MASKING,
)
PADDING = Fault(
    sites=sites.attentions,
    default="plain",
    cause="padding-mask",
    does={
        "none": "does not mask padding",
        "inverted": "inverts the padding mask: it hides the real tokens",
        "early": "shifts the padding mask one key to the left",
        "late": "shifts the padding mask one key to the right",
        "by length": "masks padding by length",
        "queries": "lays the padding mask along the queries, not the keys",
        "other stack": "uses the other stack's padding mask",
    },
    fix="hide exactly the keys whose id is the pad id",
    more_scopes=_on_source,
    implied=_reads_decoder,
    implied_by=_MASKING,
)
PAD_ID = Fault(
    sites=sites.attentions,
    default="own",
    cause="padding-mask",
    does=lambda _, pad_id: (
        f"""masks {"the other stack's pad id" if pad_id == "other" else f"id {pad_id}"} as """
        "padding, whatever the config's pad id"
    ),
    fix="mask src_pad_id in the source and tgt_pad_id in the target",
    candidates=_pad_ids,
    more_scopes=_on_source,
    implied=_reads_decoder,
    implied_by=_MASKING,
)
FUTURE = Fault(
    sites=sites.attentions,
    default=lambda _, site: "causal" if site.key_stack == "decoder" else "none",
    cause="future-mask",
    does={
        "none": "has no future mask",
        "causal": "applies a future mask",
        "peeks": "shifts the future mask, so that each query sees the next token",
        "hides self": "shifts the future mask, so that no query sees itself",
        "inverted": "inverts the future mask: each query sees only later tokens",
        "transposed": "transposes the future mask: each query sees itself and later tokens",
        "self only": "lets each query see only the key at its own position",
    },
    fix="hide key k from query q where k > q, in the decoder's self-attention and nowhere else",
    more_scopes=_on_source,
    implied=_reads_decoder,
    implied_by=_MASKING,
)
JOIN = Fault(
    sites=causal,
    default="either",
    cause="future-mask",
    does={"both": "hides a key only if both the future mask and the padding mask do"},
    fix="hide a key if either mask hides it",
    implied=lambda variant, site, how: how == "sum" or variant.get((FUTURE, site)) == "inverted",
    implied_by=_MASKING,
)
PADDING_EFFECT = _effect("padding", "padding-mask", sites.attentions)
FUTURE_EFFECT = _effect("future", "future-mask", causal)
WINDOW = Fault(
    sites=sites.self_attentions,
    default=_window,
    cause="window",
    does=lambda _, size: (
        f"has a sliding window of {size}: it sees keys fewer than {size} positions away"
        if size
        else "has no sliding window"
    ),
    fix=lambda config: (
        f"hide keys {config.window} or more positions away, in the layers that window_pattern "
        f"({config.window_pattern}) marks with w"
        if config.window
        else "let each query see the whole sequence"
    ),
    # Other sizes are measured.
    candidates=lambda c: [None, *([c.window, c.window + 1, c.window - 1] if c.window else [])],
    more_scopes=by_window,
    shows_late=True,
    field="window",
    settings=_window_settings,
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    together: list[dict[Fault, Any]] = []
    for effect in _EFFECTS:
        both = {PADDING_EFFECT: effect, FUTURE_EFFECT: effect}
        together += [both, both | {JOIN: "sum"}]
        yield from (everywhere(config, both | {JOIN: join}) for join in ("either", "sum"))
    together += [{PADDING: "none", FUTURE: future} for future in ("none", "self only")]
    together.append({PADDING: "none", attention.ACROSS_ROWS: True})
    emptying: list[dict[Fault, Any]] = [
        {PADDING: "inverted"},
        {PADDING: "queries"},
        {FUTURE: "inverted"},
        {FUTURE: "hides self"},
        {attention.SOFTMAX: "queries"},
        {attention.SOFTMAX: "heads"},
        {PADDING: "inverted", FUTURE: "inverted", JOIN: "both"},
    ]
    together += [values | {EMPTY_ROW: row} for row in ("zero", *_EMPTY_ROWS) for values in emptying]
    to_itself = {attention.KEYS: "decoder", attention.VALUES: "decoder"}
    for padding, future in product(("plain", "none", "other stack"), ("none", "causal")):
        together.append(to_itself | {PADDING: padding, FUTURE: future})
    together.append({attention.KEYS: "decoder", PADDING: "other stack"})
    yield from in_each_scope(config, together)
    if config.window:
        windowed, full = by_window(config)[:2]
        yield at(windowed, {WINDOW: None}) | at(full, {WINDOW: config.window})


def padding_mask(padding: Bool[ndarray, "batch len"], how: str) -> Hidden:
    if how == "queries":
        return padding[:, None, :, None]
    if how == "queries too":
        return padding[:, None, :, None] | padding[:, None, None, :]
    if how == "none":
        return NOTHING_HIDDEN
    if how == "inverted":
        padding = ~padding
    elif how == "by length":
        padding = np.sort(padding)
    elif how in ("early", "late"):
        before = np.concatenate([padding[:, 1:], padding[:, -1:]], axis=1)
        after = np.concatenate([padding[:, :1], padding[:, :-1]], axis=1)
        padding = before if how == "early" else after
    return padding[:, None, None, :]


@lru_cache(maxsize=64)
def future_mask(queries: int, keys: int, how: str) -> Hidden:
    ahead = (np.arange(keys) - np.arange(queries)[:, None])[None, None]
    compare, limit = {
        "causal": (np.greater, 0),
        "none": (np.greater, keys),
        "peeks": (np.greater, 1),
        "hides self": (np.greater, -1),
        "inverted": (np.less, 1),
        "transposed": (np.less, 0),
        "self only": (np.not_equal, 0),
    }[how]
    return compare(ahead, limit)


def softmax(scores: Scores, hidden: Hidden, future: Hidden, over: str, empty: str) -> Scores:
    """`empty` says what becomes of a query that sees no key, which ports settle in many ways."""
    if over == "none":
        return np.where(hidden, 0, scores)
    axis = {"keys": 3, "queries": 2, "heads": 1}[over]
    masked = np.where(hidden, -np.inf, scores)
    if empty not in ("zero", "nan"):
        fallback = scores if empty.startswith("unmasked") else np.zeros_like(scores)
        fallback = np.where(future, -np.inf, fallback) if empty.endswith("past") else fallback
        masked = np.where(np.isneginf(masked).all(axis, keepdims=True), fallback, masked)
    masked -= masked.max(axis, keepdims=True)
    weights = np.exp(masked, out=masked)
    weights /= weights.sum(axis, keepdims=True)
    return np.where(hidden, 0, weights) if empty == "zero" else weights
