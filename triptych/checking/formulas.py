"""The formulas that ports use, right and wrong, each under the name of its knob's value."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from jaxtyping import Bool, Float
from numpy import ndarray
from scipy.special import expit

from impl_numpy.layers import ACTIVATIONS as CONFIG_ACTIVATIONS

States = Float[ndarray, "batch len d_model"]
Heads = Float[ndarray, "batch heads len d_head"]
Scores = Float[ndarray, "batch heads queries keys"]
Hidden = Bool[ndarray, "#batch 1 #queries #keys"]

ACTIVATIONS: dict[str, Callable[[ndarray], ndarray]] = {
    **CONFIG_ACTIVATIONS,
    "none": lambda x: x,
    "quick_gelu": lambda x: x * expit(1.702 * x),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "squared_relu": lambda x: np.maximum(x, 0) ** 2,
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "tanh": np.tanh,
    "sigmoid": expit,
}

# What a mask that does not hide makes of a score.
LEAKS: dict[str, Callable[[ndarray], ndarray]] = {
    "adds 1": lambda scores: scores + 1,
    "subtracts 1": lambda scores: scores - 1,
    "zeroes": np.zeros_like,
}


def normalise(x: States, formula: str, eps: float) -> States:
    width = x.shape[-1]
    if formula != "uncentred":
        x = x - np.add.reduce(x, axis=-1, keepdims=True) / width
    variance = np.vecdot(x, x)[..., None] / (width - ("n-1" in formula))
    if "outside" in formula:
        return x / (np.sqrt(variance) + eps)
    return x / (variance + eps if formula == "no root" else np.sqrt(variance + eps))


@lru_cache(maxsize=256)
def sinusoids(
    span: tuple[int, int], width: int, layout: str, base: float, exponent: str
) -> Float[ndarray, "len d_model"]:
    positions = np.arange(*span)
    even = np.arange(0, width - 1, 2.0)
    powers = {
        "paired": (even / width, even / width),
        "by column": (even / width, (even + 1) / width),
        "endpoint": (even / max(width - 2, 1),) * 2,
    }[exponent]
    sine, cosine = (
        wave(positions[..., None] / base**power)
        for wave, power in zip((np.sin, np.cos), powers, strict=True)
    )
    waves = [cosine, sine] if layout.startswith("cosine") else [sine, cosine]
    axis = -2 if layout.endswith("halves") else -1
    return np.stack(waves, axis=axis).reshape(*positions.shape, -1)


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


def padding_mask(padding: Bool[ndarray, "batch len"], how: str) -> Hidden:
    if how == "queries":
        return padding[:, None, :, None]
    if how == "queries too":
        return padding[:, None, :, None] | padding[:, None, None, :]
    if how == "none":
        return np.zeros((1, 1, 1, 1), bool)
    if how == "inverted":
        padding = ~padding
    elif how == "by length":
        padding = np.sort(padding)
    elif how in ("early", "late"):
        before = np.concatenate([padding[:, 1:], padding[:, -1:]], axis=1)
        after = np.concatenate([padding[:, :1], padding[:, :-1]], axis=1)
        padding = before if how == "early" else after
    return padding[:, None, None, :]


@lru_cache(maxsize=256)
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
    exp = np.exp(masked - masked.max(axis, keepdims=True))
    weights = exp / exp.sum(axis, keepdims=True)
    return np.where(hidden, 0, weights) if empty == "zero" else weights
