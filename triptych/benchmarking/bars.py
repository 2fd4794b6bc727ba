"""A race as bars, for the plot and for the report's page."""

from dataclasses import dataclass

from triptych.benchmarking.ratios import format_seconds
from triptych.benchmarking.records import Race
from triptych.system.terminal import format_bytes


@dataclass(frozen=True)
class Bar:
    label: str
    kind: str
    figure: str  # or why there is none
    value: float = 0  # seconds or bytes
    quartiles: tuple[float, ...] = ()


def bars_of(race: Race) -> list[Bar]:
    """Best first, and then the entries that have no figure."""
    is_time, bars = race.measure == "time", []
    for entry in race.entries:
        value = entry.median_seconds if is_time else entry.peak_bytes
        kind = "written" if entry.kind == "compiled" else entry.kind  # as is Flax under `jit`
        if entry.status != "ok" or not value:
            bars.append(Bar(entry.label, kind, entry.status))
        elif is_time:
            quartiles = entry.quartile_seconds or ()
            bars.append(Bar(entry.label, kind, format_seconds(value), value, quartiles))
        else:
            bars.append(Bar(entry.label, kind, format_bytes(value), value))
    return sorted(bars, key=lambda bar: (not bar.value, bar.value))


def longest_usual(bars: list[Bar]) -> float:
    """What to scale to. Without hardware for it, bfloat16 is so slow that the rest would vanish."""
    usual = [bar for bar in bars if bar.value and bar.kind != "bfloat16"] or bars
    return max((bar.value for bar in usual), default=0) or 1
