"""Results as one figure, with a panel for each workload."""

from typing import TYPE_CHECKING

from triptych.benchmarking.results import Entry, Race, Results
from triptych.benchmarking.tables import format_seconds
from triptych.terminal import format_bytes, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = {"written": "#56B4E9", "tuned": "#0072B2", "bfloat16": "#CC79A7", "peer": "#999999"}
_LINE_COLOURS = ("#D55E00", "#009E73", "#0072B2", "#999999", "#CC79A7", "#E69F00")


def plot_results(results: Results) -> "Figure":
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
    is_time = race.measure == "time"

    def value(entry: Entry) -> float:
        if entry.status != "ok":
            return 0
        return (entry.median_seconds or 0) if is_time else (entry.peak_bytes or 0) / 1e9

    entries = sorted(race.entries, key=lambda entry: (not value(entry), value(entry)))
    # One very slow bfloat16 bar would flatten all the others, so it is cut off.
    usual = [value(entry) for entry in entries if entry.kind != "bfloat16"]
    limit = 1.3 * (max(usual, default=0) or max(map(value, entries), default=0) or 1)
    for row, entry in enumerate(entries):
        end = min(value(entry), 0.85 * limit)
        is_cut = end < value(entry)
        axes.barh(row, end, 0.7, color=_COLOURS[entry.kind], hatch="//" if is_cut else None)
        if is_time and entry.quartile_seconds and not is_cut:
            axes.hlines(row, *entry.quartile_seconds, color="black", linewidth=1)
            end = min(entry.quartile_seconds[1], limit)
        figure = format_seconds(value(entry)) if is_time else format_bytes(value(entry) * 1e9)
        text = figure if value(entry) else entry.status
        axes.annotate(text, (end, row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(entries)), [printable(entry.label) for entry in entries])
    axes.set(xlim=(0, limit), ylim=(max(len(entries), 1) - 0.4, -0.6))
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
