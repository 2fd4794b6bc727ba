"""Which keys a query sees: padding, the future and the window."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial

import numpy as np
from jaxtyping import Bool
from numpy import ndarray

from impl_numpy.attention import Scores, masked_softmax
from impl_numpy.modern.kernel import Distances, Kernel
from impl_numpy.modern.window import SlidingWindow
from triptych.verify.check import sites
from triptych.verify.check.faults.fault import (
    COMMON,
    Change,
    Fault,
    Settings,
    Value,
    Variant,
    at,
    everywhere,
    in_each_scope,
)
from triptych.verify.check.faults.place import Function, Impossible, Override
from triptych.verify.check.probes import likely_pad_ids
from triptych.verify.check.result import CauseId
from triptych.verify.check.sites import Scope, Site
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.tracing import replaced

Hidden = Bool[ndarray, "#batch 1 #queries #keys"]

NOTHING_HIDDEN = np.zeros((1, 1, 1, 1), bool)
# What a mask that does not hide makes of a score.
LEAKS: dict[str, Function] = {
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
_OTHER: dict[Stack, Stack] = {"encoder": "decoder", "decoder": "encoder"}
_EMPTY_ROWS = ("uniform", "uniform past", "unmasked", "unmasked past")
_MASKING: tuple[CauseId, ...] = (
    "cross-attention-source",
    "softmax-axis",
    "padding-mask",
    "future-mask",
)


class OtherMasks(Override, Kernel):
    """A kernel that makes its masks from the ids, and has its own way to apply them."""

    path = "kernel"
    reads_decoder = False  # though it is a cross-attention's
    cap_after_mask: Function | None = None

    def softmax(self, distances: Distances | None, scores: Scores, mask: Hidden) -> Scores:
        # Sinks stand where the softmax does: after the cap, the bias and the window.
        return Kernel.softmax(replaced(self, sinks=self.masked), distances, scores, NOTHING_HIDDEN)

    def masked(self, scores: Scores, hidden: Hidden) -> Scores:
        get, dropped = self.place.get, NOTHING_HIDDEN
        padding, future = self.padding(), future_mask(*scores.shape[2:], get(FUTURE))
        if np.broadcast_shapes(padding.shape, scores.shape) != scores.shape:
            raise Impossible
        if get(JOIN) == "both":
            padding = future = padding & future
        applied = [(padding, get(PADDING_EFFECT)), (future, get(FUTURE_EFFECT))]
        if applied[0][1] == applied[1][1] and get(JOIN) != "sum":
            applied = [(padding | future, applied[0][1])]
        for mask, effect in applied:
            if effect is None:
                hidden = hidden | mask
            elif effect == "after softmax":
                dropped = dropped | mask
            else:
                scores = np.where(mask, LEAKS[effect](scores), scores)
        if self.cap_after_mask:
            scores, hidden = self.cap_after_mask(np.where(hidden, -np.inf, scores)), NOTHING_HIDDEN
        return self.weights(scores, np.broadcast_to(hidden, scores.shape), future) * ~dropped

    def weights(self, scores: Scores, hidden: Hidden, future: Hidden) -> Scores:
        over, if_empty = self.place.get(SOFTMAX), self.place.get(EMPTY_ROW)
        if over == "none":
            return np.where(hidden, 0, scores)
        axis = {None: 3, "queries": 2, "heads": 1}[over]
        if if_empty:  # ports settle a query that sees no key in many ways
            is_empty = hidden.all(axis, keepdims=True)
            if not if_empty.startswith("unmasked"):
                scores = np.where(is_empty, np.nan if if_empty == "nan" else 0, scores)
            hidden = np.where(is_empty, future & if_empty.endswith("past"), hidden)
        softmax = self.sinks or masked_softmax
        return softmax(scores.swapaxes(axis, 3), hidden.swapaxes(axis, 3)).swapaxes(axis, 3)

    def padding(self) -> Hidden:
        probe, how, pad_id = (
            self.place.altered.probe,
            self.place.get(PADDING),
            self.place.get(PAD_ID),
        )
        stack = "decoder" if self.reads_decoder else self.place.site.key_stack
        stack = _OTHER[stack] if how == "other stack" else stack
        if stack not in probe.ids:
            raise Impossible
        if isinstance(pad_id, str):
            pad_id = probe.config.pad_id(stack if pad_id == "own" else _OTHER[stack])
        return padding_mask(probe.ids[stack] == pad_id, how)


def causal(config: TransformerConfig) -> list[Site]:
    return [site for site in sites.attentions(config) if site.key_stack == "decoder"]


def _on_source(config: TransformerConfig) -> list[Scope]:
    """The source's padding mask serves two kinds of attention."""
    return [tuple(site for site in sites.attentions(config) if site.key_stack == "encoder")]


def by_window(config: TransformerConfig) -> list[Scope]:
    """The layers with a window and those without; the even layers and the odd."""
    every = sites.self_attentions(config)
    is_full = [sites.config_at(config, site).window is None for site in every]
    kinds = (is_full, [(site.layer or 0) % 2 for site in every])
    return [
        tuple(site for site, its in zip(every, kind, strict=True) if its == side)
        for kind in kinds
        for side in (0, 1)
    ]


def _window_settings(
    _: object, __: object, windows: Mapping[Site, int | None]
) -> Iterator[Settings]:
    window = next(filter(None, windows.values()), None)
    yield {"window": window}
    for pattern in patterns(windows, "fw"):
        yield {"window": window, "window_pattern": pattern}


def patterns(values: Mapping[Site, object], letters: str) -> list[str]:
    """The periods that a pattern could have, with a letter for layers without a value and with."""
    has = {site.layer: bool(x) for site, x in values.items() if site.role == "self_attention"}
    layers = range(max(filter(None, has), default=0) + 1)
    pattern = "".join(letters[has.get(layer, True)] for layer in layers)
    return [pattern[: period + 1] for period in range(len(pattern))]


def _reads_decoder(variant: Variant, site: Site, _: object) -> bool:
    return any(x == "decoder" and place == site for (_, place), x in variant.items())


def _pad_ids(config: TransformerConfig) -> list[int | str]:
    ids = {i for stack in config.stacks for i in likely_pad_ids(config, stack)}
    ids |= {config.pad_id(stack) or 0 for stack in config.stacks}
    return [*["other"] * (len(config.stacks) == 2), *sorted(ids)]


def _effect(mask: str, cause: CauseId, where: Callable[[TransformerConfig], list[Site]]) -> Fault:
    return Fault(
        sites=where,
        apply=OtherMasks.apply,
        cause=cause,
        does={effect: does.format(mask) for effect, does in _EFFECTS.items()},
        fix="set hidden scores to -inf, or to the dtype's lowest value, before the softmax",
        more_scopes=_on_source,
    )


_Mask = partial(
    Fault,
    sites=sites.attentions,
    apply=OtherMasks.apply,
    more_scopes=_on_source,
    implied_by=_MASKING,
)

SOFTMAX = Fault(
    sites=sites.attentions,
    apply=OtherMasks.apply,
    cause="softmax-axis",
    does={
        "queries": "takes the softmax over the queries",
        "heads": "takes the softmax over the heads",
        "none": "takes no softmax of the scores",
    },
    fix="take the softmax over the keys, the last axis of the scores",
)
EMPTY_ROW = _Mask(
    cause="padding-mask",
    does=lambda *_: "has its own answer for a query that sees no key",
    fix="none needed",
    candidates=lambda _: _EMPTY_ROWS,
    cost=COMMON,
    implied=lambda *_: True,
)
PADDING = _Mask(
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
    implied=_reads_decoder,
)
PAD_ID = _Mask(
    default="own",
    cause="padding-mask",
    does=lambda _, pad_id: (
        f"""masks {"the other stack's pad id" if pad_id == "other" else f"id {pad_id}"} as """
        "padding, whatever the config's pad id"
    ),
    fix="mask src_pad_id in the source and tgt_pad_id in the target",
    candidates=_pad_ids,
    implied=_reads_decoder,
)
FUTURE = _Mask(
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
    implied=_reads_decoder,
)
JOIN = _Mask(
    sites=causal,
    cause="future-mask",
    does={"both": "hides a key only if both the future mask and the padding mask do"},
    fix="hide a key if either mask hides it",
    implied=lambda variant, site, how: how == "sum" or variant.get((FUTURE, site)) == "inverted",
)
PADDING_EFFECT = _effect("padding", "padding-mask", sites.attentions)
FUTURE_EFFECT = _effect("future", "future-mask", causal)
WINDOW = Fault(
    sites=sites.self_attentions,
    default=lambda config, _: config.window,
    apply=lambda place, size: place.set("kernel.window", SlidingWindow(size) if size else None),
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
    together: list[dict[Fault, Value]] = []
    for effect in _EFFECTS:
        both = {PADDING_EFFECT: effect, FUTURE_EFFECT: effect}
        together += [both, both | {JOIN: "sum"}]
        yield from (everywhere(config, both | {JOIN: join}) for join in (None, "sum"))
    together += [{PADDING: "none", FUTURE: future} for future in ("none", "self only")]
    emptying: list[dict[Fault, Value]] = [
        {PADDING: "inverted"},
        {PADDING: "queries"},
        {FUTURE: "inverted"},
        {FUTURE: "hides self"},
        {SOFTMAX: "queries"},
        {SOFTMAX: "heads"},
        {PADDING: "inverted", FUTURE: "inverted", JOIN: "both"},
    ]
    together += [values | {EMPTY_ROW: row} for row in (None, *_EMPTY_ROWS) for values in emptying]
    yield from in_each_scope(config, together)
    if config.window:
        windowed, full = by_window(config)[:2]
        yield at(windowed, {WINDOW: None}) | at(full, {WINDOW: config.window})


def padding_mask(padding: Bool[ndarray, "batch len"], how: str | None) -> Hidden:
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
