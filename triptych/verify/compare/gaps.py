"""Errors, token by token.

Real models have a few tokens whose values are thousands of times the others'. Against the whole
array's maximum, an error in any other token would not show.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from triptych.models.running.batches import Batch, Padding

_LEAST_SCALE = 0.1  # of the median token's: a ReLU may leave a token nothing but rounding


@dataclass(frozen=True)
class Gap:
    """For each real token, max|actual - reference| and max|reference|."""

    differences: Float[np.ndarray, " tokens"]
    scales: Float[np.ndarray, " tokens"]

    def __or__(self, other: "Gap") -> "Gap":
        """Over the values of both."""
        differences = np.maximum(self.differences, other.differences)
        return Gap(differences, np.maximum(self.scales, other.scales))

    @property
    def error(self) -> float:
        """The worst token's relative error. NaN or infinity on either side gives infinity."""
        if not np.isfinite([self.differences, self.scales]).all():
            return math.inf
        if not self.differences.any():
            return 0.0
        least = _LEAST_SCALE * np.quantile(self.scales, 0.5, method="lower") or self.scales.max()
        return (
            float((self.differences / np.maximum(self.scales, least)).max()) if least else math.inf
        )


def measure_gap(
    step: str,
    actual: Float[np.ndarray, "batch ..."] | None,
    reference: Float[np.ndarray, "batch ..."],
    padding: Padding,
) -> Gap:
    """A value that is missing, or has another shape, is infinitely far off."""
    if actual is None or actual.shape != reference.shape:
        actual = np.full(reference.shape, np.inf)
    if step.endswith(".weights"):  # (batch, heads, queries, keys)
        actual, reference = actual.swapaxes(1, 2), reference.swapaxes(1, 2)
    actual, reference = actual[~padding], reference[~padding]
    values = tuple(range(1, reference.ndim))
    with np.errstate(invalid="ignore"):
        return Gap(np.abs(actual - reference).max(values), np.abs(reference).max(values))


def padding_of(step: str, batch: Batch) -> Padding:
    """That of the tokens which a traced value belongs to."""
    on_source = step.startswith("encoder") or step.endswith(
        ("cross_attention.key", "cross_attention.value")
    )
    padding = batch.src_padding if on_source or batch.tgt_padding is None else batch.tgt_padding
    assert padding is not None
    return padding
