"""One contestant's time over another's, and whether the difference is more than noise."""

import math
from dataclasses import dataclass

import numpy as np

from triptych.benchmarking.records import Entry

FEWEST_ROUNDS = 4  # with three each, even a clean sweep happens by chance one time in ten
_MOST_ROUNDS = 500  # that are looked at, since every pair of them is


@dataclass(frozen=True)
class Ratio:
    value: float
    interval: list[float] | None  # its two ends; None with too few rounds
    by_run: list[float]  # empty for a single run

    @property
    def sign(self) -> int:
        """1 if it is above 1 by more than the noise, -1 if it is as far below, and else 0."""
        low, high = self.interval or (1, 1)
        return (low > 1) - (high < 1)

    def cells(self, heading: str, has_interval: bool = True) -> dict[str, str]:
        ends = "{:.2f}-{:.2f}".format(*self.interval) if self.interval and has_interval else ""
        return {heading: f"{self.value:.2f}×", "interval": ends}

    def __str__(self) -> str:
        ends = " ({:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        return f"{self.value:.2f}×{ends}"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def median(entry: Entry) -> float:
    assert entry.median_seconds is not None
    return entry.median_seconds


def ratio(entry: Entry, base: Entry, drift: float = 1) -> Ratio:
    """How many times as long as `base` it takes. The interval is wider by the factor `drift`.

    It is Hodges and Lehmann's for 95%: the ratios that Mann and Whitney's rank test would not
    reject. It takes each turn's median, because the calls within a turn share their luck.
    """
    value = median(entry) / median(base)
    by_run = [own / other for own, other in zip(entry.run_seconds, base.run_seconds, strict=False)]
    turns = [x.round_seconds[:: len(x.round_seconds) // _MOST_ROUNDS + 1] for x in (entry, base)]
    n, m = map(len, turns)
    pairs = np.sort(np.divide.outer(*turns), axis=None)
    rank = int(n * m / 2 - 1.96 * math.sqrt(n * m * (n + m + 1) / 12))
    covered = by_run + ([float(pairs[rank - 1]), float(pairs[-rank])] if rank > 0 else [])
    if rank < 1 and len(by_run) < 3:
        return Ratio(value, None, by_run)
    return Ratio(value, [min(value, *covered) / drift, max(value, *covered) * drift], by_run)


def calls_to_catch_up(faster: Entry, slower: Entry) -> int:
    """The fewest calls, the first included, that `faster` finishes no later."""
    own, other = (x.first_result_seconds or x.first_call_seconds or 0 for x in (faster, slower))
    return 1 + math.ceil(max(own - other, 0) / (median(slower) - median(faster)))
