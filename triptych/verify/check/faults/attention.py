"""Attention's heads, its scores and where its inputs come from."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from jaxtyping import Integer
from numpy import ndarray

from impl_numpy.attention import PerKey, PerQuery, Scores
from impl_numpy.cache import State
from impl_numpy.layers import States
from impl_numpy.masks import Mask
from impl_numpy.modern.caps import SoftCap
from impl_numpy.modern.grouped import GroupedAttention
from impl_numpy.modern.kernel import Kernel
from triptych.verify.check import sites
from triptych.verify.check.faults import masks
from triptych.verify.check.faults.fault import Change, Fault, Settings, Value, in_each_scope, one_of
from triptych.verify.check.faults.norms import bare_norm
from triptych.verify.check.faults.place import Function, Impossible, Override, Place
from triptych.verify.check.spelling import figure, named
from triptych_specs.config import TransformerConfig

Positions = Integer[ndarray, "#batch len"]

_HEADS_FIX = "reshape to (batch, len, heads, d_head), then swap axes 1 and 2; undo both to merge"
_SOURCES = {
    "decoder": "the decoder",
    "memory": "the encoder",
    "embedding": "the encoder's input",
    "unnormalised": "the encoder before its final norm",
    "same layer": "the encoder layer of the same number",
    "0": "the encoder's first layer",
}


class OtherInputs(Override, GroupedAttention):
    """Attention that reads other states, or reads them along the batch."""

    def __call__(
        self,
        x: States,
        source: States | None,
        mask: Mask,
        positions: Positions | None = None,
        cache: State | None = None,
    ) -> States:
        assert source is not None
        inputs = [x, source, source]
        if self.place.site.role == "cross_attention":
            inputs = [self.states(self.place.get(fault), x, source) for fault in SOURCES]
        if inputs[0].shape != x.shape:
            raise Impossible
        axes = (1, 0, 2) if self.place.get(ACROSS_ROWS) else (0, 1, 2)
        queries, keys, self.values = (states.transpose(axes) for states in inputs)
        if positions is not None and axes[0]:
            positions = np.arange(len(x))[None]
        if keys.shape != self.values.shape or len(keys) != len(queries):
            raise Impossible
        return super().__call__(queries, keys, mask, positions).transpose(axes)

    def keys_and_values(self, source: States, positions: Positions | None) -> list[PerKey]:
        key, value = super().keys_and_values(source, positions)
        return [
            key,
            value if self.values is source else super().keys_and_values(self.values, positions)[1],
        ]

    def states(self, name: str, x: States, memory: States) -> States:
        if name in ("decoder", "memory"):
            return x if name == "decoder" else memory
        depths = {"embedding": 0, "0": 1, "same layer": (self.place.site.layer or 0) + 1}
        return self.place.altered.encoded(depths.get(name))


class OtherKernel(Override, Kernel):
    """What happens to Q, K and V on their way into the equation, and to the result."""

    path = "kernel"

    def __call__(
        self, query: PerQuery, key: PerKey, value: PerKey, mask: Mask, *positions: Positions | None
    ) -> tuple[PerQuery, Scores]:
        get, group = self.place.get, query.shape[2] // key.shape[2]
        key, value = (
            np.tile(x, (1, 1, group, 1))
            if name in (get(GROUPING) or "")
            else x.repeat(group, axis=2)
            for name, x in (("key", key), ("value", value))
        )
        if get(KEYS_RESHAPED):
            batch, length, heads, d_head = key.shape
            key = key.swapaxes(1, 2).reshape(batch, heads, d_head, length).transpose(0, 3, 1, 2)
        if positions[0] is None and self.relative_bias is not None:  # in cross-attention
            self.window, positions = None, tuple(np.arange(x.shape[1])[None] for x in (query, key))
        self.scale = 1.0 if get(LATE_DIVISION) else self.scale
        results, weights = super().__call__(query, key, value, mask, *positions)
        return results / get(DIVISOR) if get(LATE_DIVISION) else results, weights


class LateNorm(Override, GroupedAttention):
    def prepare(self, x: States, norm: Function | None, positions: Positions | None) -> PerKey:
        heads = super().prepare(x, None, positions)
        return super().prepare(heads.reshape(x.shape), norm, None)


def _other_inputs(place: Place, _: object) -> None:
    OtherInputs.apply(place)
    masks.OtherMasks.apply(place)
    place.set("kernel.reads_decoder", place.get(KEYS) == "decoder")


def _heads(place: Place, count: int) -> None:
    place.set("d_head", place.config.d_model // count)
    place.set("kernel.scale", 1 / place.get(DIVISOR))


def _split(place: Place, how: str) -> None:
    """Rearranges each projection, so that the plain split gives the wrong one."""
    d_head = place.own().d_head

    def rearranged(x: States) -> States:
        shape = (
            (len(x), -1, x.shape[1], d_head)
            if how == "no transpose"
            else (*x.shape[:2], d_head, -1)
        )
        return x.reshape(shape).swapaxes(2, 1 if how == "no transpose" else 3).reshape(x.shape)

    for name in ("query", "key", "value"):
        place.after(name, rearranged)


def _merge(place: Place, how: str) -> None:
    d_head, axis = place.own().d_head, 1 if how == "no transpose" else 3
    place.before(
        "output", lambda x: x.reshape(*x.shape[:2], -1, d_head).swapaxes(2, axis).reshape(x.shape)
    )


def _cap(place: Place, _: object) -> None:
    cap, how = place.get(CAP), place.get(CAP_PLACE)
    if cap and how == "masked":
        masks.OtherMasks.apply(place)
        place.set("kernel.cap_after_mask", SoftCap(cap))
    if not cap or how == "masked":
        place.set("kernel.cap", None)
    elif how == "hard":
        place.set("kernel.cap", lambda scores: scores.clip(-cap, cap))
    else:
        place.set("kernel.cap", SoftCap(cap / place.get(DIVISOR) if how == "unscaled" else cap))


def _own_qk_norm(config: TransformerConfig, _: object) -> str:
    return "whole" if config.qk_norm_across_heads else "plain" if config.qk_norm else "none"


def _qk_norm(place: Place, how: str) -> None:
    config = place.config
    is_whole = how == "whole" or (how != "plain" and config.qk_norm_across_heads)
    place.set("norms_all_heads", is_whole)
    for name, heads in (("query_norm", config.num_heads), ("key_norm", config.kv_heads)):
        if place.site + f".{name}" in place.altered.idle:
            continue
        if not config.qk_norm:
            place.set(name, bare_norm(config))
            continue
        vectors = {k: x for k, x in vars(place.own(name)).items() if isinstance(x, ndarray)}
        for key, vector in vectors.items():
            by_head = np.resize(vector, (heads, config.d_head))
            place.set(f"{name}.{key}", by_head.ravel() if is_whole else by_head)
    if how == "late":
        LateNorm.apply(place)


def _divisor(config: TransformerConfig) -> float:
    width = config.d_head + (config.d_shared_key if config.d_latent else 0)
    return 1 / config.attention_scale if config.attention_scale else math.sqrt(width)


def _divisors(config: TransformerConfig) -> dict[float, str]:
    return {
        math.sqrt(config.num_heads): "sqrt(num_heads)",
        float(config.d_model): "d_model",
        float(config.d_head): "d_head",
        1 / math.sqrt(config.d_head): "1/sqrt(d_head)",
        math.sqrt(config.d_model): "sqrt(d_model)",
        1.0: "1",
        math.sqrt(config.d_head): "sqrt(d_head)",
    }


def _scale_settings(config: TransformerConfig, divisor: float, _: object) -> Iterator[Settings]:
    """The field could express the well-known slips too, but then they would pass as choices."""
    needs_none = config.positions == "relative" or config.qk_norm  # as in T5
    if divisor not in _divisors(config) or (divisor == 1 and needs_none):
        yield {"attention_scale": 1 / divisor}


def _head_counts(config: TransformerConfig) -> list[int]:
    counts = {1, 2, 4, 8, 12, 16, config.d_head, config.num_heads * 2} - {config.num_heads}
    is_plain = config.kv_heads == config.num_heads and not (config.head_size or config.qk_norm)
    return sorted(n for n in counts if is_plain and config.d_model % n == 0)


def _source(role: str, default: str) -> Fault:
    return Fault(
        sites=sites.cross_attentions,
        default=default,
        apply=_other_inputs,
        cause="cross-attention-source",
        does={name: f"takes {role} from {source}" for name, source in _SOURCES.items()},
        fix="take queries from the decoder, and keys and values from the encoder's final output",
        candidates=lambda _: ["memory"] if role == "queries" else _SOURCES,
        is_switch=True,
    )


HEADS = Fault(
    sites=sites.plain_attentions,
    default=lambda config, _: config.num_heads,
    apply=_heads,
    cause="head-split",
    does=lambda _, count: f"splits into {count} heads",
    fix=lambda config: f"use {config.num_heads}",
    candidates=_head_counts,
    field="num_heads",
)
DIVISOR = Fault(
    sites=sites.attentions,
    default=lambda config, _: _divisor(config),
    apply=lambda place, divisor: place.set("kernel.scale", 1 / divisor),
    cause="attention-scale",
    does=lambda config, divisor: (
        f"divides the attention scores by {named(divisor, _divisors(config))}"
        if divisor != 1
        else "does not scale the attention scores"
    ),
    fix=lambda config: (
        f"multiply them once by attention_scale = {figure(config.attention_scale, 4)}"
        if config.attention_scale
        else f"divide them once by sqrt(d_head{' + d_shared_key' * bool(config.d_latent)}) = "
        + figure(_divisor(config), 4)
    ),
    candidates=_divisors,
    fitted=True,
    field="attention_scale",
    settings=_scale_settings,
    implied=lambda variant, site, _: (HEADS, site) in variant,
    implied_by=("head-split",),
)
LATE_DIVISION = Fault(
    sites=sites.attentions,
    apply=OtherKernel.apply,
    cause="attention-scale",
    does={True: "divides by sqrt(d_head) after the softmax"},
    fix="divide the scores before the softmax",
)
CAP = Fault(
    sites=sites.attentions,
    default=lambda config, _: config.attention_cap,
    apply=_cap,
    cause="soft-cap",
    does=lambda _, cap: (
        f"caps the attention scores softly at {figure(cap, 7)}"
        if cap
        else "does not cap the attention scores"
    ),
    fix="apply c * tanh(scores / c) if, and only if, attention_cap is set to c",
    candidates=lambda config: [None, 50.0, 30.0, config.logit_cap],
    fitted=True,
    field="attention_cap",
)
CAP_PLACE = Fault(
    sites=sites.attentions,
    apply=_cap,
    is_read=lambda altered, site: bool(altered.get(CAP, site)),
    cause="soft-cap",
    does={
        "unscaled": "caps the attention scores before it scales them",
        "masked": "caps the attention scores after the mask, so that hidden keys show again",
        "hard": "clips the attention scores, where it should cap them softly",
    },
    fix="scale the scores, then apply c * tanh(scores / c), then mask",
)
QK_NORM = Fault(
    sites=sites.plain_attentions,
    default=_own_qk_norm,
    apply=_qk_norm,
    cause="qk-norm",
    does={
        "none": "does not normalise its queries and keys",
        "plain": "normalises each head's queries and keys",
        "late": "normalises its queries and keys after it rotates them",
        "whole": "normalises its queries and keys over all heads at once",
        "query": "normalises its queries, but not its keys",
        "key": "normalises its keys, but not its queries",
    },
    fix="if qk_norm is set, normalise each head's queries and keys, before any rotation",
    field="qk_norm",
    deliberate=one_of("plain", "late", "whole"),
    is_switch=True,
    settings=lambda *_: [
        {"qk_norm": x, "qk_norm_across_heads": y} for x in (True, False) for y in (False, x)
    ],
)
GROUPING = Fault(
    sites=lambda config: sites.attentions(config) if 1 < config.kv_heads < config.num_heads else [],
    apply=OtherKernel.apply,
    cause="grouped-queries",
    does={
        "key value": "tiles the key and value heads (0 1 0 1), where it should repeat them",
        "key": "tiles the key heads (0 1 0 1), but repeats the value heads",
        "value": "tiles the value heads (0 1 0 1), but repeats the key heads",
    },
    fix="repeat each head in place (0 0 1 1): repeat_interleave or np.repeat, not repeat or tile",
)
SPLIT = Fault(
    sites=sites.plain_attentions,
    apply=_split,
    cause="head-split",
    does={
        "no transpose": "splits heads by reshaping straight to (batch, heads, len, d_head)",
        "strided": "splits heads as (d_head, heads), so that they interleave",
    },
    fix=_HEADS_FIX,
)
MERGE = Fault(
    sites=sites.plain_attentions,
    apply=_merge,
    cause="head-split",
    does={
        "no transpose": "merges heads without first moving their axis back",
        "strided": "merges heads as (d_head, heads), so that they interleave",
    },
    fix=_HEADS_FIX,
)
KEYS_RESHAPED = Fault(
    sites=sites.attentions,
    apply=OtherKernel.apply,
    cause="head-split",
    does={True: "has its keys reshaped to (d_head, len), not transposed"},
    fix="swap the keys' last two axes with transpose: reshape and view keep the values' order",
)
ACROSS_ROWS = Fault(
    sites=sites.plain_attentions,
    apply=_other_inputs,
    cause="batch-mixing",
    does={True: "attends across the rows of a batch, not along the sequence"},
    fix="pass batch_first=True, or hand the layers (len, batch, d_model)",
)
QUERIES = _source("queries", "decoder")
KEYS = _source("keys", "memory")
VALUES = _source("values", "memory")
SOURCES = QUERIES, KEYS, VALUES


def combinations(config: TransformerConfig) -> Iterator[Change]:
    together: list[dict[Fault, Value]] = [
        *({HEADS: n, DIVISOR: math.sqrt(config.d_model // n)} for n in _head_counts(config)),
        *({SPLIT: how, MERGE: how} for how in ("no transpose", "strided")),
        {QUERIES: "memory", VALUES: "decoder"},
        *({KEYS: source, VALUES: source} for source in _SOURCES),
    ]
    to_itself = {KEYS: "decoder", VALUES: "decoder"}
    for padding, future in product((None, "none", "other stack"), ("none", "causal")):
        together.append(to_itself | {masks.PADDING: padding, masks.FUTURE: future})
    together.append({KEYS: "decoder", masks.PADDING: "other stack"})
    together.append({masks.PADDING: "none", ACROSS_ROWS: True})
    yield from in_each_scope(config, together)
