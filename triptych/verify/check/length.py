"""One long row, on which windows, scaled frequencies and rounded positions first show."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from triptych.system.terminal import Progress
from triptych.verify.check import estimates, sites
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.faults.fault import Variant
from triptych.verify.check.probes import Probe, Sizes
from triptych.verify.check.search import Search

LONGEST = 1100  # tokens, so that a window of 1,024 shows
SHORTEST = 300  # that a large model is cut down to: bfloat16 counts exactly up to 256
MOST_NUMBERS = 3e7  # in the logits, or in one attention's scores
# Correct ports take their angles in float32, whose error grows with the position.
TOLERANCE_PER_TOKEN = 1e-6


def long_rows(comparison: Comparison) -> Iterator[Probe]:
    """The longest row that fits the config and the memory, then shorter ones until one runs."""
    config, probes = comparison.config, comparison.probes
    fitting = min(
        MOST_NUMBERS / max(config.vocab_size("decoder"), 1),
        (MOST_NUMBERS / config.num_heads) ** 0.5,
    )
    length = min(config.max_len, LONGEST, max(int(fitting), SHORTEST))
    while length > probes.medium.length:
        yield (
            row := replace(
                probes.ordinary,
                label=f"a row of {length:,} tokens",
                ids=probes.tokens("none", Sizes(1, length, length)),
                tolerance=length * TOLERANCE_PER_TOKEN,
                optional=True,
                long=True,
            )
        )
        length = 0 if comparison.usable(row) else 2 ** (length - 1).bit_length() // 2


def first_wrong_position(comparison: Comparison, variant: Variant, row: Probe) -> int:
    errors = comparison.errors(variant, row)
    return int(np.argmax(~(errors <= comparison.tolerance(row))))


class LongSearch(Search):
    """A search among the few faults that can be wrong while every short probe matches."""

    def __init__(self, comparison: Comparison, progress: Progress, row: Probe) -> None:
        measured = list(estimates.windows(comparison, row))
        super().__init__(comparison, progress)
        late = [c for c in self.changes if all(fault.shows_late for fault, _ in c)]
        self.changes, self.row, self._long = [*measured, *late], row, [row]
        if not measured:  # a part alone costs less to run, and is explained on its own
            self._long[:0] = filter(comparison.usable, self._parts())

    def probes(self, variant: Variant) -> list[Probe]:
        return [*self.comparison.whole(variant), *self._long]

    def _parts(self) -> list[Probe]:
        probes, stack = self.comparison.probes, self.config.stacks[-1]
        last_two = [s for s in sites.self_attentions(self.config) if s.stack == stack][:-3:-1]
        parts = [probes.only("the embedding alone", (), (f"{stack}.embedding",))]
        parts += [
            probes.only(f"{s} alone", (s, sites.relative_table(stack)), (s,)) for s in last_two
        ]
        row = replace(self.row, whole=False)
        return [
            replace(row, label=f"{row.label}, with {x.label}", weights=x.weights, focus=x.focus)
            for x in parts
        ]

    def decisive(self, variant: Variant) -> list[Probe]:
        return self.probes(variant)
