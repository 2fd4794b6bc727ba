"""Results as one figure, with a panel for each workload."""

from typing import TYPE_CHECKING

from triptych.benchmarking.bars import bars_of, longest_usual
from triptych.benchmarking.records import Race, Run
from triptych.system.terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = {"written": "#56B4E9", "tuned": "#0072B2", "bfloat16": "#CC79A7", "peer": "#999999"}
_LINE_COLOURS = ("#D55E00", "#009E73", "#0072B2", "#999999", "#CC79A7", "#E69F00")


def plot_results(results: Run) -> "Figure":
    """A matplotlib figure, made without pyplot, so that it needs no display."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = [_height(race) for race in results.workloads] or [1]
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(8, sum(heights)), layout="constrained")
        panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, race in zip(panels, results.workloads, strict=False):
            axes.set_title(printable(race.title), loc="left", fontweight="bold", fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
            (_lines if race.measure == "memory by length" else _bars)(axes, race)
    return figure


def _height(race: Race) -> float:
    return 3 if race.measure == "memory by length" else 0.9 + 0.24 * len(race.entries)


def _bars(axes: "Axes", race: Race) -> None:
    bars, is_time = bars_of(race), race.measure == "time"
    unit = 1 if is_time else 1e9
    limit = 1.3 * longest_usual(bars) / unit
    for row, bar in enumerate(bars):
        end = min(bar.value / unit, 0.85 * limit)
        is_cut = end < bar.value / unit
        axes.barh(row, end, 0.7, color=_COLOURS[bar.kind], hatch="//" if is_cut else None)
        if bar.quartiles and not is_cut:
            axes.hlines(row, bar.quartiles[0], bar.quartiles[1], color="black", linewidth=1)
            end = min(bar.quartiles[1], limit)
        axes.annotate(bar.figure, (end, row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(bars)), [printable(bar.label) for bar in bars])
    axes.set(xlim=(0, limit), ylim=(max(len(bars), 1) - 0.4, -0.6))
    axes.set_xlabel("seconds per call: median and quartiles" if is_time else "peak memory, GB")


def _lines(axes: "Axes", race: Race) -> None:
    lines: dict[str, list[tuple[int, float]]] = {}
    for entry in race.entries:
        if entry.length and entry.call_bytes is not None:
            lines.setdefault(entry.label, []).append((entry.length, entry.call_bytes / 1e6))
    axes.set_prop_cycle(color=_LINE_COLOURS)
    drawn = [axes.plot(*zip(*points, strict=True), marker="o")[0] for points in lines.values()]
    axes.legend(drawn, list(map(printable, lines)), frameon=False)
    axes.set(xlabel="length", ylabel="memory that a call adds, MB", xlim=0, ylim=0)
