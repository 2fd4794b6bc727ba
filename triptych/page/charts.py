"""Line charts as positions in percent. The page draws them, so they follow its size and theme."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from triptych.models.running.backends import LABELS
from triptych.page.evidence import format_error, format_limit
from triptych.verify.compare import Comparison

_MOST_TICKS = 16
_STYLES = 6  # the colours in figures.css


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def place(self, value: float) -> float:
        """In percent of the axis. What lies beyond an end is drawn on that end."""
        low, high, value = self.low, self.high, min(max(value, self.low), self.high)
        if self.is_log:
            low, high, value = map(math.log, (low, high, value))
        return round(100 * (value - low) / (high - low), 2)


@dataclass(frozen=True)
class Series:
    label: str
    style: str  # a CSS class
    points: list[tuple[float, float]]
    notes: list[str] = field(default_factory=list)  # one for each point, which then gets a dot


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: list[Series]
    bands: dict[str, tuple[float, float]] = field(default_factory=dict)  # named stretches of x


def numbered_style(index: int) -> str:
    return f"series-{index % _STYLES}"


def linear_chart(x_title: str, y_title: str, series: list[Series]) -> Chart:
    points = [point for line in series for point in line.points]
    x, y = ([point[axis] for point in points] for axis in (0, 1))
    return Chart(_linear_axis(x_title, x), _linear_axis(y_title, y), series)


def _linear_axis(title: str, values: Sequence[float]) -> Axis:
    """From zero to the first round number above the values."""
    most = max([*values, 1])
    unit = 10 ** math.floor(math.log10(most / 5))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * 5 >= most)
    ticks = [n * step for n in range(math.ceil(most / step) + 1)]
    return Axis(title, 0, ticks[-1], {tick: f"{tick:,.10g}" for tick in ticks})


def depth_chart(comparison: Comparison) -> Chart:
    """The largest error in each embedding and layer, and at the output."""
    depths: dict[str, list[str]] = {}
    for step in comparison.implementations["numpy"].errors:
        if step not in comparison.config.stacks or comparison.config.final_norm:
            depths.setdefault(".".join(step.split(".")[:3]), []).append(step)
    series = []
    for impl, outcome in comparison.implementations.items():
        worst = {name: max(outcome.errors[x] for x in steps) for name, steps in depths.items()}
        notes = [f"{LABELS[impl]}, {name}: {format_error(x)}" for name, x in worst.items()]
        series.append(Series(LABELS[impl], impl, list(enumerate(worst.values())), notes))
    limits = [comparison.tolerance.at(name) for name in depths]
    steps = [(index + side, limit) for index, limit in enumerate(limits) for side in (-0.5, 0.5)]
    series.append(Series("tolerance", "limit", steps))

    bands: dict[str, tuple[float, float]] = {}
    for stack in comparison.config.stacks:
        inside = [index for index, name in enumerate(depths) if name.startswith(stack)]
        bands[stack] = (inside[0] - 0.5, inside[-1] + 0.5)
    every = math.ceil(len(depths) / _MOST_TICKS)
    ticks: dict[float, str] = {
        index: _short_name(name)
        for index, name in enumerate(depths)
        if (len(depths) - 1 - index) % every == 0
    }
    norm = "final norm (n), " if comparison.config.final_norm else ""
    x = Axis(f"embedding (e), layer, {norm}output", -0.5, len(depths) - 0.5, ticks)
    return Chart(x, _error_axis([y for line in series for _, y in line.points]), series, bands)


def _short_name(name: str) -> str:
    short = {"embedding": "e", "output": "out", "encoder": "n", "decoder": "n"}
    last = name.rpartition(".")[2]
    return short.get(last, last)


def _error_axis(errors: list[float]) -> Axis:
    """Whole decades. A log scale has no place for zero or infinity, so each gets an end."""
    powers = [math.log10(error) for error in errors if 0 < error < math.inf]
    low = math.floor(min(powers)) - (0 in errors)
    high = math.floor(max(powers)) + 1 + (math.inf in errors)
    every = math.ceil((high - low) / 8)
    ticks = {10.0**n: format_limit(10.0**n) for n in range(low, high + 1, every)}
    if 0 in errors:
        ticks[10.0**low] = "0"
    if math.inf in errors:
        ticks[10.0**high] = "∞"
    return Axis("relative error", 10.0**low, 10.0**high, ticks, is_log=True)
