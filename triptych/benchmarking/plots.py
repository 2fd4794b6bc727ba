"""Results as plots: one figure with a panel for each workload, or one panel for the page."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from triptych.benchmarking.ratios import format_seconds
from triptych.benchmarking.records import Race, Run
from triptych.system.terminal import format_bytes, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
LINE_COLOURS = ("#D55E00", "#009E73", "#0072B2", "#999999", "#CC79A7", "#E69F00")
_BAR_COLOURS = {
    "written": "#56B4E9",
    "compiled": "#56B4E9",  # as is Flax as written, which runs under `jit`
    "tuned": "#0072B2",
    "bfloat16": "#CC79A7",
    "peer": "#999999",
}


@contextmanager
def new_figure(width: float, height: float) -> Iterator["Figure"]:
    """In inches. It is made without pyplot, so that it needs no display."""
    from matplotlib import cycler, style
    from matplotlib.figure import Figure

    ours = {
        "axes.prop_cycle": cycler(color=LINE_COLOURS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "font.size": 9,
        "legend.frameon": False,
        "svg.fonttype": "none",
        "text.parse_math": False,  # a user's dollar signs stay text
    }
    with style.context(["default", ours]):
        yield Figure(figsize=(width, height), layout="constrained")


def plot_results(results: Run) -> "Figure":
    """A matplotlib figure with a panel for each workload."""
    heights = [height_of(race) for race in results.workloads] or [1]
    with new_figure(8, sum(heights)) as figure:
        panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, race in zip(panels, results.workloads, strict=False):
            axes.set_title(printable(race.title), loc="left", fontweight="bold", fontsize=10)
            draw_race(axes, race)
    return figure


def height_of(race: Race) -> float:
    return 3 if race.measure == "memory by length" else 0.9 + 0.24 * len(race.entries)


def draw_race(axes: "Axes", race: Race) -> None:
    (_draw_lines if race.measure == "memory by length" else _draw_bars)(axes, race)


def _draw_bars(axes: "Axes", race: Race) -> None:
    """Best first, and then the entries that have no figure, with the reason."""
    is_time = race.measure == "time"
    unit, spell = (1, format_seconds) if is_time else (1e9, format_bytes)
    bars = [
        (entry, (entry.status == "ok") * (value or 0) / unit)
        for entry in race.entries
        for value in [entry.median_seconds if is_time else entry.peak_bytes]
    ]
    bars.sort(key=lambda bar: (not bar[1], bar[1]))
    # Without hardware for it, bfloat16 is so slow that the other bars would vanish beside it.
    usual = [value for entry, value in bars if value and entry.kind != "bfloat16"]
    limit = 1.3 * (max(usual or [value for _, value in bars], default=0) or 1)
    for row, (entry, value) in enumerate(bars):
        end = min(value, 0.85 * limit)
        is_cut = end < value
        axes.barh(row, end, 0.7, color=_BAR_COLOURS[entry.kind], hatch="//" if is_cut else None)
        if is_time and entry.quartile_seconds and not is_cut:
            axes.hlines(row, *entry.quartile_seconds, color="black", linewidth=1)
            end = min(entry.quartile_seconds[1], limit)
        figure = spell(value * unit) if value else entry.status
        axes.annotate(figure, (end, row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(bars)), [printable(entry.label) for entry, _ in bars])
    axes.set(xlim=(0, limit), ylim=(max(len(bars), 1) - 0.4, -0.6))
    axes.set_xlabel("seconds per call: median and quartiles" if is_time else "peak memory, GB")


def _draw_lines(axes: "Axes", race: Race) -> None:
    lines: dict[str, list[tuple[int, float]]] = {}
    for entry in race.entries:
        if entry.length and entry.call_bytes is not None:
            lines.setdefault(entry.label, []).append((entry.length, entry.call_bytes / 1e6))
    drawn = [axes.plot(*zip(*sorted(x), strict=True), marker="o")[0] for x in lines.values()]
    axes.legend(drawn, list(map(printable, lines)))
    axes.set(xlabel="length", ylabel="memory that a call adds, MB", xlim=0, ylim=0)
