"""Results as plots: throughput beside memory, in one colour for each framework."""

import itertools
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from triptych.benchmarking.records import Entry, Race, Run
from triptych.benchmarking.sweeps import crossovers, grouped, lines_along, title_of
from triptych.system.plotting import new_figure
from triptych.system.terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Measure = tuple[str, Callable[[Race, Entry], float | None]]  # an axis's label, and the value

COLOURS = {"torch": "#e2622b", "flax": "#8f66e8", "numpy": "#1b9db3"}  # on light and on dark
_OTHERS = {"jax": COLOURS["flax"], "mlx": "#009E73", "original": "#0072B2", "port": "#E69F00"}
_DASHES = {"written": "--", "compiled": "-.", "bfloat16": ":"}
_PEAK: Measure = "peak memory, MB", lambda _, x: x.peak_bytes and x.peak_bytes / 1e6
_BESIDE_PEAK: dict[str, Measure] = {
    "peak memory": ("first call, seconds", lambda _, x: x.first_call_seconds),
    "memory by length": ("a call adds, MB", lambda _, x: x.call_bytes and x.call_bytes / 1e6),
}


def plot_results(results: Run) -> "Figure":
    """A matplotlib figure with two panels for each workload, or for each line of a sweep."""
    rows = [row for races in grouped(results) for row in rows_of(races)]
    heights = [*map(height_of, rows)] or [1]
    with new_figure(9, sum(heights) + 0.3) as figure:
        panels = figure.subplots(len(heights), 2, squeeze=False, height_ratios=heights)
        figure.set_layout_engine("constrained", h_pad=0.1)
        for pair, races in zip(panels, rows, strict=False):
            title = textwrap.fill(printable(title_of(races)), 80)
            pair[0].set_title(title, loc="left", fontweight="bold", fontsize=10)
            draw_row(pair, races)
        _add_legend(figure, [x for races in rows if not _is_line(races) for x in races[0].entries])
    return figure


def rows_of(races: list[Race]) -> list[list[Race]]:
    """A sweep is drawn along the size that it varies most."""
    return lines_along(_axis(races), races) if len(races) > 1 else [races]


def height_of(races: list[Race]) -> float:
    return 3 if _is_line(races) else 0.9 + 0.24 * len(races[0].entries)


def draw_row(pair: Sequence["Axes"], races: list[Race]) -> None:
    first = _BESIDE_PEAK.get(races[0].measure, (races[0].throughput_unit, Race.throughput))
    for axes, measure in zip(pair, (first, _PEAK), strict=True):
        (_draw_lines if _is_line(races) else _draw_bars)(axes, races, measure)
    if _is_line(races):
        lines = {str(line.get_label()): line for axes in pair for line in axes.lines}
        pair[1].legend(lines.values(), lines, loc="center left", bbox_to_anchor=(1, 0.5))
    else:
        pair[1].tick_params(labelleft=False)


def _add_legend(figure: "Figure", bars: list[Entry]) -> None:
    """For the bars. Lines have a legend of their own."""
    from matplotlib.patches import Patch

    sides = {"peers" if x.kind == "peer" else printable(x.side): _colour(x) for x in bars}
    patches = [Patch(color=colour) for colour in sides.values()]
    figure.legend(patches, sides, loc="outside upper right", ncols=len(sides) or 1)


def _draw_bars(axes: "Axes", races: list[Race], measure: Measure) -> None:
    """Fastest first. One in less precision is pale, and one that has no figure gives the reason."""
    (race,), (label, value_of) = races, measure
    entries = sorted(race.entries, key=lambda x: (x.status != "ok", x.median_seconds or 0))
    values = [value_of(race, entry) or 0 for entry in entries]
    colours = [(_colour(entry), 1 if entry.in_float32 else 0.45) for entry in entries]
    texts = [
        (f"{value:,.0f}" if value >= 100 else f"{value:.3g}")
        if value
        else ""
        if entry.status == "ok"
        else entry.status
        for entry, value in zip(entries, values, strict=True)
    ]
    axes.bar_label(axes.barh(range(len(entries)), values, 0.7, color=colours), texts, padding=3)
    axes.set_yticks(range(len(entries)), [printable(entry.label) for entry in entries])
    axes.set(xlim=(0, 1.2 * max(values, default=0) or 1), xlabel=printable(label))
    axes.invert_yaxis()


def _draw_lines(axes: "Axes", races: list[Race], measure: Measure) -> None:
    axis, (label, value_of) = _axis(races), measure
    lines: dict[str, list[tuple[int, float]]] = {}
    styles = {}
    for race, entry in ((x, entry) for x in races for entry in x.entries):
        if (size := race.point.get(axis, entry.length)) and (value := value_of(race, entry)):
            lines.setdefault(entry.label, []).append((size, value))
            styles[entry.label] = _colour(entry), _DASHES.get(entry.kind, "-")
    for (name, points), marker in zip(lines.items(), itertools.cycle("osD^v"), strict=False):
        colour, dashes = styles[name]
        sizes, values = zip(*sorted(points), strict=True)
        axes.plot(sizes, values, marker + dashes, color=colour, label=printable(name))
    flips = {(*x.between,) for x in crossovers(races) if measure is not _PEAK}
    for between in flips:
        axes.axvspan(*between, color="grey", alpha=0.12, linewidth=0)
    ticks = sorted({size for points in lines.values() for size, _ in points})
    axes.set_xscale("log" if races[0].measure == "time" and ticks else "linear")
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    across = printable(axis) + " (shaded where the ranking flips)" * bool(flips)
    axes.set(xlabel=across, ylabel=printable(label), ylim=(0, 1.05 * axes.get_ylim()[1]))


def _is_line(races: list[Race]) -> bool:
    return len(races) > 1 or races[0].measure == "memory by length"


def _axis(races: list[Race]) -> str:
    return max(races[0].point, key=lambda x: len({r.point[x] for r in races}), default="length")


def _colour(entry: Entry) -> str:
    return (COLOURS | _OTHERS).get(entry.name.partition("-")[0], "#999999")
