"""Attention's heads, its scores and where its inputs come from."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from triptych.verify.check import sites
from triptych.verify.check.faults.fault import Change, Fault, Settings, in_each_scope, one_of
from triptych.verify.check.spelling import figure, named
from triptych_specs.config import TransformerConfig

States = Float[ndarray, "batch len width"]
Heads = Float[ndarray, "batch heads len d_head"]

_HEADS_FIX = "reshape to (batch, len, heads, d_head), then swap axes 1 and 2; undo both to merge"
_SOURCES = {
    "decoder": "the decoder",
    "memory": "the encoder",
    "embedding": "the encoder's input",
    "unnormalised": "the encoder before its final norm",
    "same layer": "the encoder layer of the same number",
    "0": "the encoder's first layer",
}


def _divisor(config: TransformerConfig) -> float:
    return 1 / config.attention_scale if config.attention_scale else math.sqrt(config.d_head)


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


def _scale_settings(config: TransformerConfig, divisor: float, _: Any) -> Iterator[Settings]:
    """The field could express the well-known slips too, but then they would pass as choices."""
    yield {"attention_scale": None}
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
        cause="cross-attention-source",
        does={name: f"takes {role} from {source}" for name, source in _SOURCES.items()},
        fix="take queries from the decoder, and keys and values from the encoder's final output",
        candidates=lambda _: ["memory"] if role == "queries" else _SOURCES,
    )


HEADS = Fault(
    sites=sites.attentions,
    default=lambda config, _: config.num_heads,
    cause="head-split",
    does=lambda _, count: f"splits into {count} heads",
    fix=lambda config: f"use {config.num_heads}",
    candidates=_head_counts,
    field="num_heads",
)
DIVISOR = Fault(
    sites=sites.attentions,
    default=lambda config, _: _divisor(config),
    cause="attention-scale",
    does=lambda config, divisor: (
        f"divides the attention scores by {named(divisor, _divisors(config))}"
        if divisor != 1
        else "does not scale the attention scores"
    ),
    fix=lambda config: (
        f"multiply them once by attention_scale = {figure(config.attention_scale, 4)}"
        if config.attention_scale
        else f"divide them once by sqrt(d_head) = {math.sqrt(config.d_head):.4g}"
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
    default=False,
    cause="attention-scale",
    does={True: "divides by sqrt(d_head) after the softmax"},
    fix="divide the scores before the softmax",
)
CAP = Fault(
    sites=sites.attentions,
    default=lambda config, _: config.attention_cap,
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
    default="plain",
    cause="soft-cap",
    does={
        "unscaled": "caps the attention scores before it scales them",
        "masked": "caps the attention scores after the mask, so that hidden keys show again",
        "hard": "clips the attention scores, where it should cap them softly",
    },
    fix="scale the scores, then apply c * tanh(scores / c), then mask",
)
QK_NORM = Fault(
    sites=sites.attentions,
    default=lambda config, _: "plain" if config.qk_norm else "none",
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
)
GROUPING = Fault(
    sites=lambda config: sites.attentions(config) if 1 < config.kv_heads < config.num_heads else [],
    default="",
    cause="grouped-queries",
    does={
        "key value": "tiles the key and value heads (0 1 0 1), where it should repeat them",
        "key": "tiles the key heads (0 1 0 1), but repeats the value heads",
        "value": "tiles the value heads (0 1 0 1), but repeats the key heads",
    },
    fix="repeat each head in place (0 0 1 1): repeat_interleave or np.repeat, not repeat or tile",
)
SPLIT = Fault(
    sites=sites.attentions,
    default="plain",
    cause="head-split",
    does={
        "no transpose": "splits heads by reshaping straight to (batch, heads, len, d_head)",
        "strided": "splits heads as (d_head, heads), so that they interleave",
    },
    fix=_HEADS_FIX,
)
MERGE = Fault(
    sites=sites.attentions,
    default="plain",
    cause="head-split",
    does={
        "no transpose": "merges heads without first moving their axis back",
        "strided": "merges heads as (d_head, heads), so that they interleave",
    },
    fix=_HEADS_FIX,
)
KEYS_RESHAPED = Fault(
    sites=sites.attentions,
    default=False,
    cause="head-split",
    does={True: "has its keys reshaped to (d_head, len), not transposed"},
    fix="swap the keys' last two axes with transpose: reshape and view keep the values' order",
)
SOFTMAX = Fault(
    sites=sites.attentions,
    default="keys",
    cause="softmax-axis",
    does={
        "queries": "takes the softmax over the queries",
        "heads": "takes the softmax over the heads",
        "none": "takes no softmax of the scores",
    },
    fix="take the softmax over the keys, the last axis of the scores",
)
ACROSS_ROWS = Fault(
    sites=sites.attentions,
    default=False,
    cause="batch-mixing",
    does={True: "attends across the rows of a batch, not along the sequence"},
    fix="pass batch_first=True, or hand the layers (len, batch, d_model)",
)
QUERIES = _source("queries", "decoder")
KEYS = _source("keys", "memory")
VALUES = _source("values", "memory")


def combinations(config: TransformerConfig) -> Iterator[Change]:
    together: list[dict[Fault, Any]] = [
        *({HEADS: n, DIVISOR: math.sqrt(config.d_model // n)} for n in _head_counts(config)),
        *({SPLIT: how, MERGE: how} for how in ("no transpose", "strided")),
        {QUERIES: "memory", VALUES: "decoder"},
        *({KEYS: source, VALUES: source} for source in _SOURCES),
    ]
    yield from in_each_scope(config, together)


def split_heads(x: States, heads: int, how: str) -> Heads:
    batch, length, _ = x.shape
    if how == "no transpose":
        return x.reshape(batch, heads, length, -1)
    if how == "strided":
        return x.reshape(batch, length, -1, heads).transpose(0, 3, 1, 2)
    return x.reshape(batch, length, heads, -1).transpose(0, 2, 1, 3)


def merge_heads(x: Heads, how: str) -> States:
    axes = {"no transpose": (0, 1, 2, 3), "strided": (0, 2, 3, 1), "plain": (0, 2, 1, 3)}[how]
    return x.transpose(axes).reshape(x.shape[0], x.shape[2], -1)


def capped(x: Float[ndarray, "..."], cap: float, hard: bool = False) -> Float[ndarray, "..."]:
    return np.clip(x, -cap, cap) if hard else cap * np.tanh(x / cap)
