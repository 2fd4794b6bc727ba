"""From two captures to the answer, one stage after another."""

import math
from collections.abc import Iterator
from dataclasses import replace

from triptych.verify.diff.captures import Capture
from triptych.verify.diff.describing import describe
from triptych.verify.diff.gradients import compare_gradients
from triptych.verify.diff.judging import Judgement, is_random, judge
from triptych.verify.diff.lines.divergence import Divergence, arises_in_one_step, find_divergence
from triptych.verify.diff.pairing import Choice, Pairing, pair_outputs
from triptych.verify.diff.result import Difference, Pattern, located
from triptych.verify.diff.weights.pairs import Weights, pair_weights
from triptych.verify.diff.weights.suspects import Suspects, weight_notes
from triptych.verify.recording.rounding import HALVES, coarsest
from triptych_specs.errors import first_few

Judgements = dict[tuple[str, str], Judgement]  # by the original's name and the port's


def compare_captures(
    original: Capture, port: Capture, choice: Choice, gradients: bool
) -> Difference:
    shapes = (
        {name: x.array.shape for name, x in side.outputs.items()} for side in (original, port)
    )
    pairing = pair_outputs(next(shapes), next(shapes), choice)
    notes = list(_left_out(original, port, pairing))
    original = _with_outputs(original, [name for name, _ in pairing.pairs])
    port = _with_outputs(port, [name for _, name in pairing.pairs])
    randomness = list(_randomness(original, port))
    original, port = _without_false_noise(original, port), _without_false_noise(port, original)

    precision = coarsest((original.precision, port.precision))
    judged = {
        (a, b): judge(original.outputs[a], port.outputs[b], precision) for a, b in pairing.pairs
    }
    empty = [name for (name, _), x in judged.items() if x.is_vacuous]
    judged = {names: x for names, x in judged.items() if not x.is_vacuous}
    uncovered = list(_uncovered(pairing, empty))
    wrong = {names: x for names, x in judged.items() if not x.agrees}

    mine, theirs = Weights(original.weights), Weights(port.weights)
    pairs = pair_weights(mine, theirs)
    divergence = _divergence(original, port, wrong)
    copied = {pair.port for pair in pairs if pair.relation != "recomputed"}
    is_slight = all(x.error <= x.leeway for x in wrong.values())
    if is_slight and not (divergence and arises_in_one_step(divergence, copied)):
        wrong, divergence = {}, None

    names, worst = max(
        (wrong or judged).items(),
        key=lambda item: item[1].error,
        default=(("", ""), Judgement(precision)),
    )
    agree = not (wrong or randomness or uncovered)
    patterns = randomness or (describe(original, port, names, worst, divergence) if wrong else [])
    weights = weight_notes(mine, theirs, pairs)
    if divergence and not randomness:
        suspects = Suspects(mine, theirs, pairs, divergence)
        weights, divergence = suspects.marked_in(weights), suspects.moved_back()

    backward = None
    if gradients and agree:
        backward, divergence = compare_gradients(original, port, pairs, names, worst)
    elif gradients:
        notes.append("The gradients were not compared, because the outputs do not agree.")
    if wrong and _looks_like_a_transformer(original) and _looks_like_a_transformer(port):
        notes.append(
            "Both look like Transformers, so `check` or `check_module` may name the cause."
        )

    is_gradual = not wrong and not worst.agrees and math.isfinite(worst.error)
    last, first = located(divergence)
    return Difference(
        ok=backward.ok if backward else agree,
        error=worst.error,
        tolerance=worst.error if is_gradual else worst.tolerance,
        precision=precision,
        output=names[0] if len(judged) > 1 else "",
        outputs_agree=agree,
        gradual=is_gradual,
        last=last,
        first=first,
        patterns=(*patterns, *uncovered),
        weights=tuple(weights),
        gradients=backward,
        notes=(*_excused(judged), *notes),
    )


def _with_outputs(side: Capture, names: list[str]) -> Capture:
    return replace(side, outputs={name: side.outputs[name] for name in names})


def _randomness(original: Capture, port: Capture) -> Iterator[Pattern]:
    for name, side in (("original", original), ("port", port)):
        if any(is_random(output, side.precision) for output in side.outputs.values()):
            advice = "as when dropout is on, or state is kept from one call to the next"
            yield Pattern("random", f"The {name} is random between calls, {advice}.")


def _without_false_noise(side: Capture, other: Capture) -> Capture:
    """Noise that is no honest rounding would hide the difference that it is.

    That is the noise of a random side, or of a step in half precision that one side alone takes.
    """

    def is_noisy(side: Capture) -> bool:
        is_stray = side.precision not in HALVES and any(v.dtype in HALVES for v in side.values)
        return is_stray or any(is_random(x, side.precision) for x in side.outputs.values())

    if not is_noisy(side) or is_noisy(other):
        return side
    usual = max((value.noise for value in other.values), default=0)
    return replace(
        side,
        values=[replace(value, noise=min(value.noise, usual)) for value in side.values],
        outputs={name: replace(output, rerounded=()) for name, output in side.outputs.items()},
    )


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


def _divergence(original: Capture, port: Capture, wrong: Judgements) -> Divergence | None:
    ends = [(original.outputs[name].end, port.outputs[other].end) for name, other in wrong]
    worst = max(wrong.values(), key=lambda x: x.overall_error, default=None)
    return worst and find_divergence(
        original.values, port.values, ends, worst.precision, worst.overall_error
    )


def _left_out(original: Capture, port: Capture, pairing: Pairing) -> Iterator[str]:
    sides = ("original", original, pairing.only_original), ("port", port, pairing.only_port)
    for number, (name, side, unpaired) in enumerate(sides):
        covered = {*unpaired, *(pair[number] for pair in pairing.pairs)}
        if stems := {x.partition(".")[0]: None for x in side.outputs if x not in covered}:
            yield f"Left out of the comparison: the {name}'s {first_few(stems)}."
        if side.unrecorded:
            yield f"The {name} was judged by its outputs alone, because {side.unrecorded}."


def _excused(judged: Judgements) -> Iterator[str]:
    for (name, _), x in judged.items():
        if x.excused:
            yield (
                f"In the {_listed([name])}, {x.excused:,} of {x.errors.size:,} "
                f"{'values' if x.is_whole else 'tokens'} are set aside, because rounding alone was "
                "seen to move them as far, as it does on a near tie."
            )
    if masked := sum(x.masked for x in judged.values()):
        yield f"Both sides mask the same {masked:,} values, whose fill was not compared."


def _looks_like_a_transformer(side: Capture) -> bool:
    """It takes ids, has a softmax, and multiplies two matrices that both depend on its input."""
    values = [value for value in side.values if value.varies]
    products = (v for v in values if v.kind == "product" and v.operation != "addmm")
    return (
        any(array.dtype.kind in "iu" for array in side.inputs.values())
        and any("softmax" in value.operation or value.operation == "exp" for value in values)
        and any(all(side.values[i].varies for i in product.parents) for product in products)
    )
