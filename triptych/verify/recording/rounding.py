"""Measuring how far rounding can move a model's values, by rounding them differently."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

import ml_dtypes
import numpy as np

from triptych.models.running.backends import HostArray
from triptych.verify.recording.values import Value, widened

HALVES = ("bfloat16", "float16")
_ODD = 0x9E3779B9  # multiplying by it scatters bits


@cache
def epsilon(dtype: str) -> float:
    """The gap between 1 and the next number; 0 for whole numbers."""
    is_inexact = "float" in dtype or "complex" in dtype
    return float(ml_dtypes.finfo(np.dtype(dtype)).eps) if is_inexact else 0.0


def coarsest(dtypes: Iterable[str]) -> str:
    return max(dtypes, key=epsilon, default="float32")


def allowed_epsilon(dtype: str, precision: str) -> float:
    """One half-precision step in a float32 model is a difference, and gets no allowance."""
    return min(epsilon(dtype), max(epsilon(precision), epsilon("float32")))


def working_precision(values: list[Value], outputs: Iterable[str], stored: dict[str, str]) -> str:
    """The dtype that a model openly works in: that of its outputs or of most of its products.

    `stored` gives each weight's dtype, which counts even if the weight is widened for use.
    """
    products = [value for value in values if value.kind == "product" and value.varies]
    weighted = [p for p in products if any(values[index].weight for index in p.parents)]
    votes = Counter(
        coarsest(
            dtype
            for operand in (values[index] for index in product.parents)
            for dtype in (operand.dtype, stored.get(operand.weight or "", operand.dtype))
        )
        for product in weighted or products
    )
    usual = [dtype for dtype, _ in votes.most_common(1)]
    return coarsest(dtype for dtype in (*outputs, *usual) if epsilon(dtype))


def jittered(array: HostArray, size: float, seed: int, terms: int = 1) -> HostArray:
    """The array with relative errors of up to `size`, or with those of a sum of `terms` terms.

    Each error is a function of the element, and whole numbers get none, so that code which
    tests for equality or computes an index takes the same path.
    """
    wide = np.atleast_1d(widened(array))
    bits = wide.astype(np.float32, copy=False).view(np.uint32) ^ np.uint32(seed * _ODD % 2**32)
    bits *= np.uint32(_ODD)
    bits ^= bits >> 15
    bits *= np.uint32(_ODD)
    with np.errstate(all="ignore"):
        moved = np.abs(wide)
        # A sum's error follows its terms, even where they cancel. The median stands for them,
        # because a mean would spread one token's huge activations over all the others.
        if terms > 1:
            moved += np.quantile(moved, 0.5, method="lower")
        moved *= size / 2**31 * max(1, terms**0.5 / 8)
        moved *= bits.view(np.int32).astype(wide.dtype)
        moved += wide
        moved = moved.astype(array.dtype, copy=False).reshape(array.shape)
        is_exact = (wide == np.rint(wide)).reshape(array.shape)
        np.copyto(moved, array, where=is_exact | ~np.isfinite(moved))
    return moved
