"""Setting the three versions of a definition level with each other, line by line."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from triptych.models.running.backends import IMPLEMENTATIONS
from triptych.page.cutting import Scope, own_lines, without_dead_branches
from triptych.page.excerpts import Excerpt, Line, find_aliases, find_excerpt

# Words that differ only because each library has its own name for the same thing.
_SAME_THING = [
    ("Tensor", "Array", "ndarray"),
    ("torch", "jnp", "np"),
    ("nn", "nnx"),
    ("forward", "__call__"),
]
_COMMON_WORD = {word: words[0] for words in _SAME_THING for word in words}
_LEAST_LIKENESS = 0.25  # below this, two lines are not versions of each other

Slot = tuple[int, int]  # after how many of the first version's lines, and how far after


@dataclass(frozen=True)
class Row:
    lines: dict[str, Line | None]  # by implementation; None where it has no such line

    def stands_out(self, impl: str) -> bool:
        """Whether it has a line here that no other version has, names aside."""
        words = {name: _words(line) if line else [] for name, line in self.lines.items()}
        own = words.pop(impl)
        return bool(own and words) and own not in words.values()


@dataclass(frozen=True)
class Aligned:
    excerpts: dict[str, Excerpt]  # by implementation, of those that have the definition
    rows: list[Row]


def align(
    definition: str | Mapping[str, str], only: str = "", scopes: Sequence[Scope] = ()
) -> Aligned:
    """`definition` is the name that all three have, or one for each implementation that has it.

    What runs in none of the `scopes` is left out, and so is what does not match `only`.
    """
    if isinstance(definition, str):
        definition = dict.fromkeys(IMPLEMENTATIONS, definition)
    excerpts = {}
    for impl, name in definition.items():
        excerpt = find_excerpt(impl, name)
        source = without_dead_branches(excerpt.source, scopes) if scopes else excerpt.source
        excerpts[impl] = replace(excerpt, source=own_lines(source, only) if only else source)
    versions = {impl: excerpt.lines() for impl, excerpt in excerpts.items()}
    first = next(iter(versions.values()))
    placed = {impl: _place(lines, first) for impl, lines in versions.items()}
    slots = sorted({slot for lines in placed.values() for slot in lines})
    rows = [Row({impl: lines.get(slot) for impl, lines in placed.items()}) for slot in slots]
    return Aligned(excerpts, rows)


def aliases_in(definitions: list[Aligned]) -> dict[str, list[Line]]:
    """For each implementation, the lines that define the short names in its code."""
    lines = {}
    for impl in IMPLEMENTATIONS:
        excerpts = [x.excerpts[impl] for x in definitions if impl in x.excerpts]
        lines[impl] = [line for alias in find_aliases(impl, excerpts) for line in alias.lines()]
    return lines


def _place(lines: list[Line], first: list[Line]) -> dict[Slot, Line]:
    """Put each line beside its match in `first`, or else just after the last one matched."""
    matches = _match([*map(_words, lines)], [*map(_words, first)])
    placed, slot = {}, (0, 0)
    for index, line in enumerate(lines):
        next_match = min((j for i, j in matches.items() if i >= index), default=len(first))
        if index in matches:
            slot = (next_match + 1, 0)
        elif slot[0] < next_match:  # beside a line that has no match either
            slot = (slot[0] + 1, 0)
        else:
            slot = (slot[0], slot[1] + 1)
        placed[slot] = line
    return placed


def _match(left: list[list[str]], right: list[list[str]]) -> dict[int, int]:
    """The pairs of lines, in order, whose likenesses have the largest sum."""
    best: list[tuple[float, dict[int, int]]] = [(0, {})] * (len(right) + 1)
    for i, a in enumerate(left):
        above, best = best, [best[0]]
        for j, b in enumerate(right):
            likeness = _likeness(a, b)
            options = [above[j + 1], best[j]]
            if likeness >= _LEAST_LIKENESS:
                options.append((above[j][0] + likeness, above[j][1] | {i: j}))
            best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


def _likeness(a: list[str], b: list[str]) -> float:
    """The share of words in common, and more for blank lines or the starts of one function."""
    start_alike = a[:2] == b[:2] and a[:1] in ([], ["def"])
    return len({*a} & {*b}) / max(len({*a, *b}), 1) + start_alike


def _words(line: Line) -> list[str]:
    return [_COMMON_WORD.get(word, word) for word in re.findall(r"\w+|\S", line.text)]
