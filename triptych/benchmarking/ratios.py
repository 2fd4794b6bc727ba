"""One contestant's time over another's, and whether the difference is more than noise."""

import math
from dataclasses import dataclass

from triptych.benchmarking.records import Entry

# With three rounds each, even a clean sweep happens by chance one time in ten.
FEWEST_ROUNDS = 4
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Ratio:
    value: float
    by_run: list[float]  # empty for a single run

    def __str__(self) -> str:
        spread = f" ({min(self.by_run):.2f} to {max(self.by_run):.2f})" if self.by_run else ""
        return f"{self.value:.2f}×{spread}"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def median(entry: Entry) -> float:
    assert entry.median_seconds is not None
    return entry.median_seconds


def ratio(entry: Entry, base: Entry) -> Ratio:
    """How many times as long as `base` it takes. A run is only ever compared with itself."""
    runs = zip(entry.run_seconds, base.run_seconds, strict=False)
    return Ratio(median(entry) / median(base), [own / other for own, other in runs])


def exceeds_noise(faster: Entry, slower: Entry) -> bool | None:
    """Whether it led in every run or, within one run, by a rank test. None with too few rounds.

    The test takes each turn's median, because the calls within a turn share their luck.
    """
    if by_run := ratio(slower, faster).by_run:
        return min(by_run) > 1
    if min(len(faster.round_seconds), len(slower.round_seconds)) < FEWEST_ROUNDS:
        return None
    from scipy.stats import mannwhitneyu

    # Halved, because either of the two might have come out ahead.
    test = mannwhitneyu(faster.round_seconds, slower.round_seconds, alternative="less")
    return bool(test.pvalue < _SIGNIFICANCE / 2)


def calls_to_catch_up(faster: Entry, slower: Entry) -> int | None:
    """The fewest calls, the first included, that `faster` finishes no later. None for never."""
    gain = median(slower) - median(faster)
    if gain <= 0:
        return None
    handicap = (faster.first_call_seconds or 0) - (slower.first_call_seconds or 0)
    return 1 + math.ceil(max(handicap, 0) / gain)
