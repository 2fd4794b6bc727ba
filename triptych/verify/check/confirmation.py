"""Telling a cause from a guess, while some other difference is still unexplained.

An unknown fault can mimic a known one on a probe that is too simple to tell them apart: with
neutral norms, a gain of 1 + w looks like doubled logits.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from triptych.verify.check.comparison import Comparison
from triptych.verify.check.faults.fault import Variant
from triptych.verify.check.probes import Probe
from triptych.verify.check.search import Search


class Confirmation:
    def __init__(
        self, search: Search, variant: Variant, matched: Sequence[Probe], failed: Sequence[Probe]
    ) -> None:
        self.search, self.comparison = search, search.comparison
        self.variant, self.matched = variant, matched
        self.open_parts = {probe.focus[0] for probe in failed if not probe.whole}

    def doubt(self, rest: Variant) -> str | None:
        """Why what the variant has beyond `rest` is only a guess, or None if it is confirmed."""
        places = {site for (_, site), _ in self.variant.items() ^ rest.items()}
        witnesses = [
            probe
            for probe in self.matched
            if probe.focus[0] not in self.open_parts
            and any(site.startswith(probe.focus) for site in places)
            and not self.comparison.matches(rest, probe)
        ]
        if not witnesses:
            return "it lies in a part that still differs in some other way"
        twin = self._twins.get((witnesses[-1].label, witnesses[-1].whole))
        if (
            not twin
            or not self._redrawn.usable(twin)
            or not self._redrawn.confirms(self.variant, twin)
        ):
            return "it does not hold with other random weights"
        causes = _causes_between(self.variant, rest)
        # Thousands of rivals are tried, and the simplest witness refutes nearly all of them.
        tests = [*witnesses, *self.matched]
        for rival in self.search.alternatives(rest, witnesses[-1]):
            is_other = causes.isdisjoint(_causes_between(rival, rest))
            if is_other and all(self.comparison.matches(rival, probe) for probe in tests):
                return "another cause fits the same probes"
        return None

    @cached_property
    def _redrawn(self) -> Comparison:
        old = self.comparison
        fresh = replace(old.probes, seed=old.probes.seed + 1)
        return Comparison(old.port, fresh, old.softmax, old.noise)

    @cached_property
    def _twins(self) -> dict[tuple[str, bool], Probe]:
        """The same probes, on other weights and tokens. A label may serve a part and the whole."""
        probes = self._redrawn.probes
        every = [*probes.isolating(self.variant), *probes.whole(self.variant, other_pad_ids=True)]
        return {(probe.label, probe.whole): probe for probe in (*every, probes.faint_gains)}


def _causes_between(one: Variant, other: Variant) -> set[str]:
    return {fault.cause for (fault, _), _ in one.items() ^ other.items()}
