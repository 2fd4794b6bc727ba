"""From two captures to the answer."""

from collections.abc import Iterator
from dataclasses import replace

from triptych.verify.diff.audit import audit, with_suspects
from triptych.verify.diff.captures import Capture
from triptych.verify.diff.describing import describe
from triptych.verify.diff.gradients import compare_gradients
from triptych.verify.diff.outputs import OutputPair, is_random, pair_outputs
from triptych.verify.diff.parting import Parting, find_parting
from triptych.verify.diff.patterns import Pattern
from triptych.verify.diff.result import Difference, Location, Locations
from triptych.verify.diff.suspects import Suspects
from triptych.verify.diff.weight_pairs import WeightPair, Weights, pair_weights
from triptych.verify.recording.rounding import HALVES
from triptych.verify.recording.values import ancestors
from triptych_specs.errors import first_few


def compare_captures(original: Capture, port: Capture, gradients: bool = False) -> Difference:
    randomness = list(_randomness(original, port))
    original, port = _calmed(original, port), _calmed(port, original)
    outputs = pair_outputs(original, port)
    mine, theirs = Weights(original.weights), Weights(port.weights)
    pairs = pair_weights(mine, theirs)
    wrong = [pair for pair in outputs if not pair.agrees]
    parting = _parting(original, port, wrong)
    if all(pair.is_slight for pair in wrong) and not (parting and _is_sudden(parting, pairs)):
        wrong, parting = [], None
    worst = max(wrong or outputs, key=lambda pair: pair.error)
    agree = not wrong and not randomness
    result = Difference(
        ok=agree,
        error=worst.error,
        tolerance=worst.tolerance if wrong else worst.leeway,
        precision=worst.precision,
        output=worst.original if len(outputs) > 1 else "",
        outputs_agree=agree,
        patterns=tuple(randomness or (describe(original, port, worst, parting) if wrong else ())),
        weights=tuple(audit(mine, theirs, pairs)),
        notes=tuple(_notes(original, port, outputs, agree, gradients)),
    )
    if parting and not randomness:
        suspects, notes = Suspects(mine, theirs, pairs, parting), list(result.weights)
        result = replace(result, weights=tuple(with_suspects(notes, list(suspects.among(notes)))))
        parting = suspects.moved_back()
    if gradients and agree:
        backward, parting = compare_gradients(original, port, pairs, worst)
        result = replace(result, ok=backward.ok, gradients=backward)
    last, first = located(parting) if parting else (None, None)
    return replace(result, last=last, first=first)


def located(parting: Parting) -> tuple[Locations | None, Locations]:
    """The last values that agree, and the first that do not."""

    def both(mine: int, theirs: int) -> Locations:
        values = parting.original.values[mine], parting.port.values[theirs]
        return Locations(*map(Location.of, values))

    last = parting.port.last_agreeing(parting.first_port)
    return both(*last[::-1]) if last else None, both(parting.first_original, parting.first_port)


def _parting(original: Capture, port: Capture, wrong: list[OutputPair]) -> Parting | None:
    ends = [(original.outputs[pair.original].end, port.outputs[pair.port].end) for pair in wrong]
    known = [(mine, theirs) for mine, theirs in ends if mine is not None and theirs is not None]
    if not known:
        return None
    error = max(pair.typical_error for pair in wrong)
    return find_parting(original.values, port.values, known, wrong[0].precision, error)


def _is_sudden(parting: Parting, pairs: list[WeightPair]) -> bool:
    """Whether a slight error arises in one step, as rounding does not: that builds up.

    The exception is a table that each side computed beforehand, whose rounding was not measured.
    """
    side, index = parting.port, parting.first_port
    if side.twins.precision in HALVES:
        return False
    if not side.is_nearly_a_part(index) and not parting.factor:
        # The first may be nearest to the wrong value, such as theirs before its epsilon is added.
        close = list(filter(side.is_close, [index, *side.descendants(index)]))[:3]
        misses = [
            match.distance
            for i in close
            if (match := side.twins.nearest(i)) and (i == close[0] or match.distance <= 1e-4)
            if match.distance >= (1.5 if i == index else 3) * match.tolerance
        ]
        if not misses:
            return False
        if misses[0] > 1e-4:
            return True
    values, copied = side.values, {pair.port for pair in pairs if pair.relation != "recomputed"}
    fixed = ancestors(values, [i for i in values[index].parents if not values[i].varies])
    tables = (values[i] for i in fixed if values[i].kind == "source")
    return all(v.weight in copied for v in tables if v.is_telling or (v.weight and not v.sketch))


def _calmed(side: Capture, other: Capture) -> Capture:
    """Without the noise that is no honest rounding, and would hide the difference that it is.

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
        outputs={
            name: replace(output, typical_noise=0, largest_noise=0)
            for name, output in side.outputs.items()
        },
    )


def _randomness(original: Capture, port: Capture) -> Iterator[Pattern]:
    for name, side in (("original", original), ("port", port)):
        if any(is_random(output, side.precision) for output in side.outputs.values()):
            advice = "as when dropout is on, or state is kept from one call to the next"
            yield Pattern("random", f"The {name} is random between calls, {advice}.")


def _notes(
    original: Capture, port: Capture, pairs: list[OutputPair], agree: bool, gradients: bool
) -> Iterator[str]:
    for name, side in (("original", original), ("port", port)):
        paired = {getattr(pair, name) for pair in pairs}
        if alone := [output for output in side.outputs if output not in paired]:
            yield f"Not compared, because only the {name} returns them: {first_few(alone)}."
        if side.unrecorded:
            yield f"The {name} was judged by its outputs alone, because {side.unrecorded}."
    if gradients and not agree:
        yield "The gradients were not compared, because the outputs already differ."
    if not agree and _looks_like_a_transformer(original) and _looks_like_a_transformer(port):
        yield "Both look like Transformers, so `check` or `check_module` may name the cause."


def _looks_like_a_transformer(side: Capture) -> bool:
    """It takes ids, has a softmax, and multiplies two matrices that both depend on its input."""
    values = [value for value in side.values if value.varies]
    products = (v for v in values if v.kind == "product" and v.operation != "addmm")
    return (
        any(array.dtype.kind in "iu" for array in side.inputs.values())
        and any("softmax" in value.operation or value.operation == "exp" for value in values)
        and any(all(side.values[i].varies for i in product.parents) for product in products)
    )
