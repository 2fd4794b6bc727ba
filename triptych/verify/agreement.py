"""What it means for two results to agree."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float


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


def relative_error(actual: Float[np.ndarray, "..."], reference: Float[np.ndarray, "..."]) -> float:
    """max|actual - reference| / max|reference|. NaN, infinity or another shape give infinity."""
    if actual.shape != reference.shape:
        return math.inf
    if not (np.isfinite(actual).all() and np.isfinite(reference).all()):
        return math.inf
    difference = float(np.abs(np.subtract(actual, reference, dtype=np.float64)).max(initial=0))
    scale = float(np.abs(reference).max(initial=0))
    return difference / scale if scale else (math.inf if difference else 0.0)


def step_error(
    step: str,
    actual: Float[np.ndarray, "batch ..."],
    reference: Float[np.ndarray, "batch ..."],
    src_padding: Bool[np.ndarray, "batch src_len"] | None,
    tgt_padding: Bool[np.ndarray, "batch tgt_len"] | None,
) -> float:
    """The relative error of one traced value, over the positions that are not padding."""
    if actual.shape != reference.shape:
        return math.inf
    on_source = step.startswith("encoder") or step.endswith(
        ("cross_attention.key", "cross_attention.value")
    )
    padding = src_padding if on_source or tgt_padding is None else tgt_padding
    assert padding is not None
    if step.endswith(".weights"):  # (batch, heads, queries, keys)
        actual, reference = actual.swapaxes(1, 2), reference.swapaxes(1, 2)
    return relative_error(actual[~padding], reference[~padding])
