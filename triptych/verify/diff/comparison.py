"""From two sides and their inputs to the answer, one stage after another."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from triptych.verify.diff.backward import require_gradients
from triptych.verify.diff.captures import Capture
from triptych.verify.diff.capturing import make_capture, require_memory_to_start
from triptych.verify.diff.describing import describe
from triptych.verify.diff.dumps import Dump
from triptych.verify.diff.gradients import compare_gradients
from triptych.verify.diff.lines.depth import error_by_depth
from triptych.verify.diff.lines.divergence import arises_in_one_step, find_divergence
from triptych.verify.diff.lines.twins import Twins
from triptych.verify.diff.outputs import Mask, Outcome, Request, judge_outputs
from triptych.verify.diff.padding import padding_of
from triptych.verify.diff.result import Difference, Trial, located
from triptych.verify.diff.sides import NAMES, Side
from triptych.verify.diff.ties import with_ties_flipped
from triptych.verify.diff.weights.pairs import Weights, pair_weights
from triptych.verify.diff.weights.suspects import Suspects, weight_notes
from triptych.verify.recording.runs import Inputs
from triptych.verify.recording.values import ancestors
from triptych.verify.user_models.crashes import Crash
from triptych.verify.user_models.subjects import Subject
from triptych_specs.errors import InputError


def compare(sides: Sequence[Side], inputs: Sequence[Inputs], request: Request) -> Difference:
    padding = padding_of(request.padding, sides, inputs[0])
    captures = _captures(sides, inputs, padding, request)
    request.progress("Pairing their values")
    with np.errstate(all="ignore"):
        dump = Dump(*captures) if any(side.is_dump for side in captures) else None
        if dump:
            captures[dump.side] = dump.with_outputs(request.outputs)
        live = 0 if isinstance(sides[0], Subject) else 1

        def judged(capture: Capture) -> Outcome:
            original, port = (captures[0], capture) if live else (capture, captures[1])
            return judge_outputs(original, port, request.outputs, padding)

        outcome, flips = judged(captures[live]), 0
        if outcome.wrong and isinstance(subject := sides[live], Subject) and not request.gradients:
            with suppress(Crash):  # their code may not take another choice
                outcome, flips = with_ties_flipped(subject, inputs[live], captures[live], judged)
        result = _explained(outcome, request.gradients)
        result = dump.located_in(result) if dump else result
    given = ", ".join(f"{x.dtype} {x.shape}" for x in inputs[0].arrays().values())
    trial = Trial("given", given, "held" if result.ok else "failed", result.error)
    return replace(result, near_ties=result.near_ties + flips, trials=(trial,))


def _captures(
    sides: Sequence[Side], inputs: Sequence[Inputs], padding: Mask | None, request: Request
) -> list[Capture]:
    for side, given, name in zip(sides, inputs, NAMES, strict=True):
        if isinstance(side, Capture) and side.is_dump and not given.arrays():
            raise InputError(f"{name} holds no one tensor of ids: give the inputs that it ran on")
    if request.gradients:
        require_gradients(zip((side.framework for side in sides), NAMES, strict=True))
    live = [(side, x) for side, x in zip(sides, inputs, strict=True) if isinstance(side, Subject)]
    require_memory_to_start(live, request.gradients)
    # A stored side has sent a gradient back from its padding too.
    options = request.gradients, request.progress, padding if len(live) == 2 else None
    return [
        side if isinstance(side, Capture) else make_capture(side, given, name, *options)
        for side, given, name in zip(sides, inputs, NAMES, strict=True)
    ]


def _explained(outcome: Outcome, gradients: bool) -> Difference:
    original, port, precision = outcome.original, outcome.port, outcome.precision
    wrong, (names, worst), notes = outcome.wrong, outcome.worst, outcome.notes
    mine, theirs = Weights(original.weights), Weights(port.weights)
    pairs = pair_weights(mine, theirs)
    ends = [(original.outputs[name].end, port.outputs[other].end) for name, other in wrong]
    error = max((x.overall_error for x in wrong.values()), default=0)
    divergence = find_divergence(original.values, port.values, ends, precision, error)
    if all(x.error <= x.leeway for x in wrong.values()):
        copied = {pair.port for pair in pairs if pair.relation != "recomputed"}
        # What differs at the padding would pass for such a step.
        is_one_step = divergence and arises_in_one_step(divergence, copied)
        if not is_one_step or "padding" in outcome.scope:
            wrong, divergence = {}, None

    agree = not (wrong or outcome.randomness or outcome.uncovered)
    patterns = outcome.randomness
    if wrong and not patterns:
        patterns = describe(original, port, names, worst, divergence)
    weights = [] if original.is_dump or port.is_dump else weight_notes(mine, theirs, pairs)
    if divergence and not outcome.randomness:
        suspects = Suspects(mine, theirs, pairs, divergence)
        weights, divergence = suspects.marked_in(weights), suspects.moved_back()

    backward = None
    if gradients and agree:
        backward, divergence = compare_gradients(original, port, pairs, names, worst)
    elif gradients:
        notes.append("The gradients were not compared, because the outputs do not agree.")

    is_gradual = not wrong and not worst.agrees and math.isfinite(worst.error)
    last, first = located(divergence)
    live = ancestors(original.values, original.ends)
    return Difference(
        ok=backward.ok if backward else agree,
        error=worst.error,
        tolerance=worst.error if is_gradual else worst.tolerance,
        precision=precision,
        output=names[0] if len(outcome.judged) > 1 else "",
        outputs_agree=agree,
        gradual=is_gradual,
        scope=outcome.scope,
        near_ties=sum(x.jumps for x in outcome.judged.values()),
        last=last,
        first=first,
        patterns=(*patterns, *outcome.uncovered),
        weights=tuple(weights),
        gradients=backward,
        depth=error_by_depth(Twins(original.values, port.values, precision, 0), sorted(live)),
        notes=tuple(notes),
    )
