"""When float32 cannot decide: a router ties, or the model itself magnifies rounding."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from impl_numpy.modern.routing import PerExpert, Routing
from impl_numpy.primitives import Module
from triptych.models.running.backends import HostArray
from triptych.models.running.batches import Batch
from triptych.models.running.interface import Model
from triptych.verify.agreement import TOLERANCES, padding_of
from triptych.verify.compare.result import ALIKE, Comparison

# Both logits round, and the tuned path and the cache round in their own ways.
_ROUNDINGS = 4


def router_margins(model: Model, trace: Mapping[str, HostArray], batch: Batch) -> dict[str, float]:
    """For each of a NumPy model's routers, the least change of logits that alters its choice."""
    modules, margins = dict(cast(Module, model).named_modules()), {}
    for step, logits in trace.items():
        if step.endswith(".router"):
            real = logits[~padding_of(step, batch.src_padding, batch.tgt_padding)][None]
            routing = modules[step.removesuffix("router") + "routing"]
            margins[step] = _margin(cast(Routing, routing), real)
    return margins


def _margin(routing: Routing, logits: PerExpert) -> float:
    """As a share of the token's largest logit, rounded up to a power of 2."""
    chosen, scale = routing(logits) != 0, np.abs(logits).max(axis=-1, keepdims=True)
    in_chosen_groups = np.isfinite(routing.preferences(routing.scores(logits)))

    def alters(share: float) -> bool:
        """When the winners lose half of it and the others gain half, among experts or groups."""
        moved = (logits + share * scale * (0.5 - won) for won in (chosen, in_chosen_groups))
        return any(not np.array_equal(routing(x) != 0, chosen) for x in moved)

    shares = [2.0**power for power in range(-60, 0)]
    return [*shares, math.inf][bisect.bisect(shares, False, key=alters)]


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


def all_round_alike(comparison: Comparison) -> bool:
    """Whether each error that is out of tolerance has its like in all three.

    One of them is the reference's own code, so such an error is the dtype's and no fault's. The
    layer in which rounding first grows is a matter of chance, so an intermediate is held against
    all the intermediates, and an output against the outputs.
    """
    outcomes, tolerance = comparison.implementations.values(), comparison.tolerance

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
