"""One side's values as a graph, and which of them the other side confirms.

A value is confirmed if it, or anything computed from it, has a twin: there are many ways to reach
a right result.
"""

from collections import defaultdict

from triptych.verify.diff.lines.parts import Parts
from triptych.verify.diff.lines.twins import Twins
from triptych.verify.recording.rounding import HALVES, epsilon
from triptych.verify.recording.values import Value, ancestors

_LOOKAHEAD = 48  # how many of a value's descendants are sought in parts or with a factor
_SLIGHT = 2e-4


class Graph:
    """One side's values, held against the other's. `ends` are its outputs that differ."""

    def __init__(self, twins: Twins, reverse: Twins, ends: list[int]) -> None:
        self.twins, self.parts, self._reverse = twins, Parts(twins), reverse
        self.values, self.ends = twins.mine, ends
        self.live = sorted(i for i in ancestors(self.values, ends) if self.values[i].varies)
        self.confirmed: set[int] = set()
        self._children: dict[int, list[int]] = defaultdict(list)
        vouched: set[int] = set()  # those that a twin follows from by more than a choice
        for index in reversed(self.live):
            if self.is_near_miss(index):
                self.confirmed.discard(index)
            elif index not in self.confirmed and twins.has_twin(index):
                self.confirmed.add(index)
            is_choice = not epsilon(self.values[index].dtype)
            if (
                not is_choice
                and index in self.confirmed
                and (index in vouched or twins.has_twin(index))
            ):
                vouched.update(self.parents(index))
            for parent in self.parents(index):
                self._children[parent][:0] = [] if is_choice else [index]
                # Wrong scores often pick the right expert, so a choice confirms no product.
                if index in self.confirmed and (
                    parent in vouched or self.values[parent].kind != "product"
                ):
                    self.confirmed.add(parent)

    @property
    def unconfirmed(self) -> list[int]:
        return [i for i in self.live if i not in self.confirmed and self.values[i].is_telling]

    def is_near_miss(self, index: int) -> bool:
        """Whether it all but has a twin, and misses by enough to account for the outputs.

        A small difference can drown in a later sum, whose twin then confirms nothing.
        """
        error = self.twins.error
        if error > 0.01 or self.twins.precision in HALVES or not self.is_close(index):
            return False
        match = self.twins.nearest(index)
        if match is None or match.distance < max(1.5 * match.tolerance, error / 20):
            return False
        # A fused operation's steps include some that a port may do without.
        is_slight = match.distance < _SLIGHT and self.values[index].operation != "step"
        return is_slight or not self._reverse.has_twin(match.index)

    def is_close(self, index: int) -> bool:
        """Whether one of their values is nearer than another draw of such numbers would be."""
        match, size = self.twins.nearest(index), self.values[index].size
        return match is not None and match.distance < min(0.05 / size**0.5, size / 4000)

    def is_nearly_a_part(self, index: int) -> bool:
        if self.twins.error > 1e-3 or self.twins.has_twin(index) or self.is_part(index):
            return False
        return any(self.parts.find(index, loosely) is not None for loosely in (3e-5, _SLIGHT))

    def is_part(self, index: int) -> bool:
        return self.parts.find(index) is not None

    def has_counterpart(self, index: int) -> bool:
        return self.twins.has_twin(index) or bool(self.twins.scaled(index)) or self.is_part(index)

    def is_suspect(self, index: int) -> bool:
        """Whether nothing accounts for it, not even a difference of style."""
        value = self.values[index]
        is_judged = value.is_telling or (value.sketch is not None and value.sketch.broken > 0)
        if not is_judged or value.kind == "source" or index in self.confirmed:
            return False
        if self.only_rearranges(index) or value.operation in ("topk", "top_k"):
            return False
        if self.is_near_miss(index) or self.is_nearly_a_part(index):
            return True
        if self.has_counterpart(index):
            return False
        # In half precision, unrelated values pass for scaled twins too easily.
        later = [] if self.twins.precision in HALVES else self.descendants(index)
        return not any(map(self.has_counterpart, later))

    def only_rearranges(self, index: int) -> bool:
        """A lookup does more, and so may a slice, if it is the wrong part of a packed value."""
        value = self.values[index]
        sources = (self.values[parent] for parent in value.parents)
        if value.kind != "layout" or any(map(_is_table, sources)):
            return False
        wholes = (i for i in self.parents(index) if self.values[i].size > value.size)
        return all(i not in self.confirmed or self.has_counterpart(i) for i in wholes)

    def last_agreeing(self, index: int) -> tuple[int, int] | None:
        """The latest value that it is made from which the other side has too, and theirs."""
        for earlier in sorted(ancestors(self.values, [index]) - {index}, reverse=True)[:200]:
            value = self.values[earlier]
            if value.varies and value.operation != "step" and self.producer(earlier) == earlier:
                theirs = self.parts.twin_or_part(earlier)
                if theirs is not None:
                    return earlier, theirs
        return None

    def producer(self, index: int) -> int:
        """The value whose elements this one merely rearranges."""
        sketch, parents = self.values[index].sketch, self.parents(index)
        is_same = sketch and len(parents) == 1 and self.values[parents[0]].sketch is sketch
        is_input = is_same and self.values[parents[0]].operation == "input"
        return self.producer(parents[0]) if is_same and not is_input else index

    def parents(self, index: int) -> list[int]:
        return [parent for parent in self.values[index].parents if self.values[parent].varies]

    def operands(self, index: int) -> list[int]:
        """The computed values that it is made from, looking through changes of layout."""
        found: set[int] = set()
        waiting = self.parents(index)
        for earlier in waiting:
            value = self.values[earlier]
            if self.only_rearranges(earlier) and len(waiting) < 64:
                waiting += self.parents(earlier)
            elif value.is_telling and value.operation != "step":
                found.add(earlier)
        return sorted(found)

    def descendants(self, index: int) -> list[int]:
        """The nearest values that are computed from it, up to and including any near miss."""
        found = {index: None}
        waiting = [index]
        for earlier in waiting:
            if len(found) < _LOOKAHEAD and (earlier == index or not self.is_near_miss(earlier)):
                waiting += [child for child in self._children[earlier] if child not in found]
                found |= dict.fromkeys(self._children[earlier])
        return [i for i in waiting[1:] if self.values[i].kind not in ("layout", "choice", "source")]


def _is_table(value: Value) -> bool:
    return bool(value.weight) or (not value.varies and value.is_telling)
