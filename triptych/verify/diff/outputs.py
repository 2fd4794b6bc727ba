"""Whether two sides agree: what of their outputs is compared, and the judgement on each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import Bool

from triptych.models.running.backends import HostArray
from triptych.system.terminal import Progress, quiet
from triptych.verify.diff.captures import Capture, Output
from triptych.verify.diff.judging import Judgement, is_random, judge
from triptych.verify.diff.pairing import Choice, Pairing, pair_outputs, unbatched
from triptych.verify.diff.patterns import grid_shape
from triptych.verify.diff.result import Pattern
from triptych.verify.recording.outputs import UNASKED
from triptych.verify.recording.rounding import HALVES, coarsest, epsilon
from triptych.verify.recording.values import widened
from triptych.verify.user_models.arrays import is_float
from triptych_specs.errors import first_few

Mask = Bool[np.ndarray, "batch len"]
Padding = int | Mask | None  # a pad id, or True at the tokens to leave out
Names = tuple[str, str]  # an output's, in the original and in the port

_ASSUMED_NOISE = 7  # times its epsilon, for the coarser side if its noise could not be measured


@dataclass(frozen=True)
class Request:
    outputs: Choice = None
    padding: Padding = None
    gradients: bool = False
    progress: Progress = quiet


@dataclass(frozen=True)
class Outcome:
    """The two captures with only what was compared of their outputs, and what came of that."""

    original: Capture
    port: Capture
    precision: str
    judged: dict[Names, Judgement]
    scope: str  # which tokens were compared, if not all
    randomness: list[Pattern]
    uncovered: list[Pattern]
    notes: list[str]

    @property
    def wrong(self) -> dict[Names, Judgement]:
        return {names: x for names, x in self.judged.items() if not x.agrees}

    @property
    def worst(self) -> tuple[Names, Judgement]:
        nothing = ("", ""), Judgement(self.precision)
        return max((self.wrong or self.judged).items(), key=lambda x: x[1].error, default=nothing)


def judge_outputs(
    original: Capture, port: Capture, choice: Choice, padding: Mask | None
) -> Outcome:
    # A cache holds keys for the padding too, in a layout of its own.
    mine, theirs = (
        {k: x.array.shape for k, x in side.outputs.items() if padding is None or UNASKED not in k}
        for side in (original, port)
    )
    pairing = pair_outputs(mine, theirs, choice)
    notes = list(_left_out(original, port, pairing))
    grids = {unbatched(grid_shape(x)) for side in (original, port) for x in side.inputs.values()}
    scope = "" if padding is None or not padding.any() else "outside the padding"
    kept: tuple[dict[str, Output], ...] = {}, {}
    for name, other in pairing.pairs:
        short, long = sorted((unbatched(mine[name]), unbatched(theirs[other])), key=np.prod)
        last = {unbatched((*long[:-2], *one, *long[-1:])) for one in ((), (1,))}
        is_last = short != long and short in last and long[:-1] in grids
        scope = "at the last position" if is_last else scope
        edit = partial(_compared_part, padding, long if is_last else None)
        kept[0][name] = edited(original.outputs[name], edit)
        kept[1][other] = edited(port.outputs[other], edit)
    original, port = replace(original, outputs=kept[0]), replace(port, outputs=kept[1])

    advice = "as when dropout is on, or state is kept from one call to the next"
    randomness = [
        Pattern("random", f"The {name} is random between calls, {advice}.")
        for name, side in (("original", original), ("port", port))
        if any(is_random(output, side.precision) for output in side.outputs.values())
    ]
    original, port = _with_fair_noise(original, port), _with_fair_noise(port, original)
    precision = coarsest((original.precision, port.precision))
    judged = {
        (a, b): judge(original.outputs[a], port.outputs[b], precision) for a, b in pairing.pairs
    }
    uncovered = list(_uncovered(pairing, [name for (name, _), x in judged.items() if x.is_vacuous]))
    judged = {names: x for names, x in judged.items() if not x.is_vacuous}
    if (masked := sum(x.masked for x in judged.values())) and not scope:
        notes.append(f"Both sides mask the same {masked:,} values, whose fill was not compared.")
    if count := sum(x.excused - x.jumps for x in judged.values()):
        notes.append(f"Rounding alone was seen to move {count:,} token(s) as far as they differ.")
    return Outcome(original, port, precision, judged, scope, randomness, uncovered, notes)


def edited(output: Output, edit: Callable[[HostArray], HostArray]) -> Output:
    return replace(output, array=edit(output.array), rerounded=tuple(map(edit, output.rerounded)))


def _compared_part(padding: Mask | None, full: tuple[int, ...] | None, x: HostArray) -> HostArray:
    """Only the last position if `full` is the shape with all. Padding gets a mask's fill."""
    if full:
        x = x.reshape(math.prod(full[:-2]), -1, full[-1])[:, -1:]
        padding = None if padding is None else padding[:, -1:]
    if padding is not None:
        where = padding if x.shape[:2] == padding.shape else padding.squeeze()
        if x.shape[: where.ndim] == where.shape:
            x = x.copy()
            x[where] = -np.inf if is_float(x) else 0
    return x


def _with_fair_noise(side: Capture, other: Capture) -> Capture:
    """Noise that is no honest rounding would hide the difference that it is.

    That is the noise of a random side, or of a step in half precision that one side alone takes.
    A coarser side that could not be measured cannot borrow the noise of the other.
    """

    def is_noisy(side: Capture) -> bool:
        is_stray = side.precision not in HALVES and any(v.dtype in HALVES for v in side.values)
        return is_stray or any(is_random(x, side.precision) for x in side.outputs.values())

    if is_noisy(side) and not is_noisy(other):
        usual = max((value.noise for value in other.values), default=0)
        values = [replace(value, noise=min(value.noise, usual)) for value in side.values]
        outputs = {name: replace(x, rerounded=()) for name, x in side.outputs.items()}
        return replace(side, values=values, outputs=outputs)
    gain, outputs = 1 + _ASSUMED_NOISE * epsilon(side.precision), dict(side.outputs)
    for name, x in outputs.items() if epsilon(side.precision) > epsilon(other.precision) else ():
        if is_float(x.array) and not x.rerounded:
            outputs[name] = replace(x, rerounded=(gain * widened(x.array),))
    return replace(side, outputs=outputs)


def _uncovered(pairing: Pairing, empty: list[str]) -> Iterator[Pattern]:
    """What was returned and could not be compared, so that "agree" cannot be said."""
    sides = ("original", pairing.only_original), ("port", pairing.only_port)
    alone = " and ".join(f"the {side}'s {_listed(names)}" for side, names in sides if names)
    if alone and pairing.is_ambiguous:
        advice = "Say which is which with outputs={original's: port's}, or --outputs A=B."
        yield Pattern("ambiguous", f"Names and shapes do not tell how to pair {alone}. {advice}")
    elif alone:
        example = next((name or other for name, other in pairing.pairs), "NAME")
        advice = f"To compare less, choose with outputs={example!r}, or --outputs {example}."
        yield Pattern("unpaired", f"The other side returns nothing for {alone}. {advice}")
    if empty or not (alone or pairing.pairs):
        yield Pattern("empty", f"Every value of the {_listed(empty)} is masked, or there is none.")


def _listed(names: list[str]) -> str:
    return f"output {first_few(map(repr, names))}" if any(names) else "output"


def _left_out(original: Capture, port: Capture, pairing: Pairing) -> Iterator[str]:
    sides = ("original", original, pairing.only_original), ("port", port, pairing.only_port)
    for number, (name, side, unpaired) in enumerate(sides):
        covered = {*unpaired, *(pair[number] for pair in pairing.pairs)}
        if stems := {x.partition(".")[0]: None for x in side.outputs if x not in covered}:
            yield f"Left out of the comparison: the {name}'s {first_few(stems)}."
        if side.unrecorded:
            yield f"The {name} was judged by its outputs alone, because {side.unrecorded}."
