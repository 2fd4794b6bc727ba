"""Routers whose choice of experts is so close that rounding makes it."""

from collections.abc import Mapping, Sequence

import numpy as np

from triptych.comparing.gaps import padding_of
from triptych.running.agreement import TOLERANCES
from triptych.running.backends import HostArray
from triptych.running.batches import Batch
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
            logits = np.sort(logits[~padding_of(step, batch)])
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
        if step in margins and margins[step] <= _ROUNDINGS * max(error, np.finfo(dtype).eps):
            return step
    return None
