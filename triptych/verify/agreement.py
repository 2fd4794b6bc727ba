"""What it means for two results to agree: the tolerances, and the one error rule of every tool.

A value's error is its difference over its scale. Rounding is in proportion to the values that were
summed, so the scale is that of the value's token, which is a row along the last axis. A huge token,
a huge channel or a mask's fill value sets no scale but its own.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from jaxtyping import Bool, Float, Shaped


@dataclass(frozen=True)
class Tolerance:
    output: float
    intermediate: float
    gradient: float  # against the largest gradient of the model

    def at(self, step: str) -> float:
        return self.output if step == "output" else self.intermediate


TOLERANCES = {
    "float64": Tolerance(output=1e-11, intermediate=1e-11, gradient=1e-10),
    "float32": Tolerance(output=1e-5, intermediate=1e-4, gradient=1e-4),
}

_HUGE = 30  # times the token's median magnitude
_FILL = -9000  # masks fill with -1e4 or less, and may fill most of a token
# A token may hold nothing but rounding, as after a ReLU, and that is likely if it has few values.
# So its scale is at least a share of the median token's.
_FEW_VALUES, _LEAST_IF_FEW, _LEAST = 8, 0.1, 1e-3
_BY_CHANCE = 1e-3

Values = Shaped[np.ndarray, "..."]
Padding = Bool[np.ndarray, "batch length"]


def relative_error(actual: Values, reference: Values) -> float:
    """The worst value's error. Another shape gives infinity."""
    if actual.shape != reference.shape:
        return math.inf
    return float(errors_of(actual, reference).max(initial=0))


def errors_of(actual: Values, reference: Values) -> Float[np.ndarray, "..."]:
    """Each value's error. It is infinite for NaN, infinity, and whole numbers that differ."""
    with np.errstate(all="ignore"):
        errors = np.asarray(np.subtract(actual, reference, dtype=np.float64))
        np.divide(np.abs(errors, out=errors), scales_of(reference), out=errors, where=errors != 0)
        errors[np.isnan(errors)] = np.inf
        if are_whole(actual, reference):
            is_exact = np.maximum(_spacing(actual), _spacing(reference)) <= 1
            errors[is_exact & (actual != reference)] = np.inf
    return errors


def scales_of(reference: Values) -> Float[np.ndarray, "..."]:
    """The largest magnitude in each value's token that is not huge, or its own if that is more."""
    if not reference.size:
        return np.zeros(reference.shape)
    tokens = np.atleast_2d(reference).astype(np.float64)
    are_probabilities = tokens.min() >= 0 and tokens.max() <= 1  # of which none is huge
    tokens[~np.isfinite(tokens) | (tokens <= _FILL)] = 0
    np.abs(tokens, out=tokens).sort()
    counts = np.count_nonzero(tokens, axis=-1, keepdims=True)
    if not are_probabilities:
        medians = np.take_along_axis(tokens, -1 - counts // 2, axis=-1)  # of all but the zeros
        tokens[tokens > _HUGE * medians] = 0
    scales = tokens.max(axis=-1, keepdims=True)
    if scales.any():
        usual = np.quantile(scales[scales > 0], 0.5, method="lower")
        scales = np.maximum(scales, usual * np.where(counts < _FEW_VALUES, _LEAST_IF_FEW, _LEAST))
    np.abs(reference, out=tokens, dtype=np.float64)
    return np.maximum(tokens, scales, out=tokens).reshape(reference.shape)


def are_whole(*arrays: Values) -> bool:
    """Whether they hold ids, counts or flags, in any dtype.

    Large floats are all whole, so floats count only if they could hardly be whole by chance.
    """
    if any(x.dtype.kind in "biu" for x in arrays):
        return True
    if not all((x == np.rint(x)).all() for x in arrays):
        return False
    return math.prod(np.minimum(_spacing(x[x != 0]), 1).prod() for x in arrays) < _BY_CHANCE


def _spacing(array: Values) -> Float[np.ndarray, "..."]:
    """How far each value is from the next that its dtype can hold, or 0 for an integer."""
    if array.dtype.kind in "biu":
        return np.zeros(array.shape)
    _, exponents = np.frexp(array.astype(np.float64))
    return np.ldexp(float(ml_dtypes.finfo(array.dtype).eps), exponents - 1)


def step_error(
    step: str,
    actual: Float[np.ndarray, "batch ..."] | None,
    reference: Float[np.ndarray, "batch ..."],
    src_padding: Padding | None,
    tgt_padding: Padding | None,
) -> float:
    """The error of one traced value, over the tokens that are not padding."""
    if actual is None or actual.shape != reference.shape:
        return math.inf
    if reference.ndim == 2:  # the labels of whole texts
        return relative_error(actual, reference)
    if step.endswith(".weights"):  # (batch, heads, queries, keys)
        actual, reference = actual.swapaxes(1, 2), reference.swapaxes(1, 2)
    real = ~padding_of(step, src_padding, tgt_padding)
    tokens = int(real.sum()), math.prod(reference.shape[2:])
    return relative_error(actual[real].reshape(tokens), reference[real].reshape(tokens))


def padding_of(step: str, src_padding: Padding | None, tgt_padding: Padding | None) -> Padding:
    """That of the tokens which a traced value belongs to."""
    on_source = step.startswith("encoder") or step.endswith(
        ("cross_attention.key", "cross_attention.value")
    )
    padding = src_padding if on_source or tgt_padding is None else tgt_padding
    assert padding is not None
    return padding
