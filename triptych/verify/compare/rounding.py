"""When float32 cannot decide: a router ties, or the model itself magnifies rounding."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Batch
from triptych.verify.agreement import TOLERANCES, padding_of
from triptych.verify.compare.result import ALIKE, Findings
from triptych_specs.config import TransformerConfig

# Both logits round, and the tuned path and the cache round in their own ways.
_ROUNDINGS = 4


def router_margins(
    config: TransformerConfig, trace: Mapping[str, HostArray], batch: Batch
) -> dict[str, float]:
    """By how little the last chosen expert beats the next, against the token's largest logit."""
    margins, chosen = {}, config.experts_per_token
    for step, logits in trace.items():
        if step.endswith(".router") and chosen < config.num_experts:
            logits = np.sort(logits[~padding_of(step, batch.src_padding, batch.tgt_padding)])
            scales = np.maximum(np.abs(logits).max(axis=-1), np.finfo(float).tiny)
            margins[step] = float(((logits[:, -chosen] - logits[:, -chosen - 1]) / scales).min())
    return margins


def first_tie(
    margins: Mapping[str, float], errors: Sequence[Mapping[str, float]], dtype: str
) -> str | None:
    """The first router whose margin is within its measured rounding, if all agree up to there."""
    for step in errors[0]:
        error = max(each[step] for each in errors)
        if error > TOLERANCES[dtype].at(step):
            break
        rounding = max(error, float(np.finfo(dtype).eps))
        if step in margins and margins[step] <= _ROUNDINGS * rounding:
            return step
    return None


def all_round_alike(findings: Findings) -> bool:
    """Whether each error that is out of tolerance has its like in all three.

    One of them is the reference's own code, so such an error is the dtype's and no fault's. The
    layer in which rounding first grows is a matter of chance, so an intermediate is held against
    all the intermediates, and an output against the outputs.
    """
    outcomes, tolerance = findings.implementations.values(), findings.tolerance

    def least_worst(is_output: bool) -> float:
        return min(
            max(error for _, step, error in outcome.measured() if (step == "output") == is_output)
            for outcome in outcomes
        )

    limits = {is_output: ALIKE * least_worst(is_output) for is_output in (False, True)}
    beyond = [(x, e) for o in outcomes for _, x, e in o.measured() if e > tolerance.at(x)]
    return bool(beyond) and all(
        math.isfinite(error) and error <= limits[step == "output"] for step, error in beyond
    )
