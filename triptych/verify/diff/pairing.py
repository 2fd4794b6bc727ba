"""Which of the port's outputs stands for which of the original's. No value is ever looked at."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from triptych.verify.recording.outputs import UNASKED
from triptych_specs.errors import InputError, did_you_mean, first_few

Shapes = Mapping[str, tuple[int, ...]]
# The outputs to compare: one name, several, or the original's names with the port's for each.
Choice = str | int | Sequence[str | int] | Mapping[str, str] | Mapping[int, int] | None


@dataclass
class Pairing:
    pairs: list[tuple[str, str]] = field(default_factory=list)
    # These have no partner, and so rule out agreement.
    only_original: list[str] = field(default_factory=list)
    only_port: list[str] = field(default_factory=list)
    is_ambiguous: bool = False  # whether some of those would fit, but more than one way


def pair_outputs(original: Shapes, port: Shapes, choice: Choice) -> Pairing:
    """A chosen name covers all that is nested under it, and only one side need have it."""
    pairing = Pairing()
    mine, theirs = (
        [name for name in side if name in other or UNASKED not in name.split(".")]
        for side, other in ((original, port), (port, original))
    )

    def add(names: list[str], others: list[str]) -> tuple[list[str], list[str]]:
        pairs = _pairs({x: original[x] for x in names}, {x: port[x] for x in others})
        pairing.pairs += pairs
        paired, taken = {name for name, _ in pairs}, {other for _, other in pairs}
        names, others = [x for x in names if x not in paired], [x for x in others if x not in taken]
        shapes = {unbatched(original[name]) for name in names}
        pairing.is_ambiguous |= any(unbatched(port[other]) in shapes for other in others)
        return names, others

    if choice is None:
        pairing.only_original, pairing.only_port = add(mine, theirs)
        return pairing
    chosen = _chosen(choice, original, port)
    for names, others in filter(all, chosen):
        names, others = add(names, others)
        pairing.only_original += names
        pairing.only_port += others
    mine = [x for x in mine if not any(x in names for names, _ in chosen)]
    theirs = [x for x in theirs if not any(x in others for _, others in chosen)]
    pairing.only_original += add([x for a, b in chosen if not b for x in a], theirs)[0]
    pairing.only_port += add(mine, [x for a, b in chosen if not a for x in b])[1]
    return pairing


def unbatched(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A port may do without the batch axis of a batch of one."""
    return unbatched(shape[1:]) if shape[:1] == (1,) else shape


def _chosen(choice: Choice, original: Shapes, port: Shapes) -> list[tuple[list[str], list[str]]]:
    names = [choice] if isinstance(choice, str | int) else choice
    if not isinstance(names, Sequence | Mapping) or not names:
        raise InputError(f"outputs must be a name, or a list or a dict of names, not {choice!r}")
    chosen = []
    for name, other in (
        names.items() if isinstance(names, Mapping) else zip(names, names, strict=True)
    ):
        found = _under(str(name), list(original)), _under(str(other), list(port))
        if not (any(found) if str(name) == str(other) else all(found)):
            unknown = str(other if found[0] else name)
            mine, theirs = (first_few(map(repr, side), 6) for side in (original, port))
            raise InputError(
                f"there is no output {unknown!r}{did_you_mean(unknown, [*original, *port])}: "
                f"the original returns {mine}, and the port {theirs}"
            )
        chosen.append(found)
    return chosen


def _under(stem: str, names: list[str]) -> list[str]:
    return [name for name in names if f"{name}.".startswith(f"{stem}.")]


def _pairs(
    original: dict[str, tuple[int, ...]], port: dict[str, tuple[int, ...]]
) -> list[tuple[str, str]]:
    """By name, then by a name that is part of one other, then by a shape that only two share.

    What is left pairs in order, if it is a sequence on one side. A dict's order says nothing,
    because JAX sorts it.
    """
    words = {name: frozenset(re.findall(r"[^\W\d_]+", name.lower())) for name in (*original, *port)}
    is_alike = original.keys() == port.keys()
    pairs = [(x, x) for x in original if x in port and (is_alike or words[x])]
    rules: list[Callable[[str, str], bool]] = [
        lambda a, b: bool(words[a] and words[b]) and (words[a] <= words[b] or words[b] <= words[a]),
        lambda a, b: unbatched(original[a]) == unbatched(port[b]),
    ]

    def left() -> tuple[list[str], list[str]]:
        paired, taken = {name for name, _ in pairs}, {other for _, other in pairs}
        return [x for x in original if x not in paired], [x for x in port if x not in taken]

    for fits in rules:
        names, others = left()
        options = [(name, other) for name in names for other in others if fits(name, other)]
        mine, theirs = Counter(a for a, _ in options), Counter(b for _, b in options)
        pairs += [(name, other) for name, other in options if mine[name] == theirs[other] == 1]
    names, others = left()
    is_sequence = [len({words[name] for name in side}) == 1 for side in (names, others)]
    if len(names) == len(others) and any(is_sequence):
        pairs += zip(names, others, strict=True)
    return pairs
