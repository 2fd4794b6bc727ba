"""Benchmark results as bars and charts for the page."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from triptych.benchmarking import load_results
from triptych.benchmarking.results import Entry, Race
from triptych.benchmarking.tables import describe_machine, format_seconds, terminal_race
from triptych.display import to_html
from triptych.reporting.charts import Chart, Series, linear_chart, numbered_style
from triptych.terminal import format_bytes


@dataclass(frozen=True)
class Bar:
    label: str
    kind: str
    figure: str
    length: float  # in percent; over 100 is cut off
    quartiles: tuple[float, ...] = ()


@dataclass(frozen=True)
class Panel:
    race: Race
    bars: list[Bar]
    chart: Chart | None
    tables: Markup


@dataclass(frozen=True)
class Speed:
    date: str
    command: str
    machine: list[str]
    panels: list[Panel]


def read_speed(path: Path) -> Speed:
    results = load_results(path)
    panels = []
    for race in results.workloads:
        by_length = race.measure == "memory by length"
        bars, chart = ([], _memory_chart(race)) if by_length else (_bars(race), None)
        tables = Markup(to_html(terminal_race(race, results.machine)))
        panels.append(Panel(race, bars, chart, tables))
    return Speed(results.date[:10], results.command, describe_machine(results.machine), panels)


def _bars(race: Race) -> list[Bar]:
    """Best first, and then the entries that have no figure, with the reason."""
    is_time = race.measure == "time"
    write = format_seconds if is_time else format_bytes
    measured: list[tuple[float, Entry]] = []
    missing = []
    for entry in race.entries:
        value = entry.median_seconds if is_time else entry.peak_bytes
        if entry.status == "ok" and value:
            measured.append((value, entry))
        else:
            missing.append(Bar(entry.label, entry.kind, entry.status, 0))
    measured.sort(key=lambda pair: pair[0])
    # Hardware without bfloat16 units is so slow in it that the other bars would vanish.
    usual = [pair for pair in measured if pair[1].kind != "bfloat16"] or measured
    bars = []
    for value, entry in measured:
        scale = 95 / usual[-1][0]
        quartiles = tuple(min(x * scale, 100) for x in entry.quartile_seconds or () if is_time)
        bars.append(Bar(entry.label, entry.kind, write(value), value * scale, quartiles))
    return bars + missing


def _memory_chart(race: Race) -> Chart:
    entries = [entry for entry in race.entries if entry.length and entry.call_bytes is not None]
    entries.sort(key=lambda entry: (entry.label, entry.length))
    series: list[Series] = []
    for label, group in itertools.groupby(entries, lambda entry: entry.label):
        points = [(float(entry.length or 0), (entry.call_bytes or 0) / 1e6) for entry in group]
        notes = [f"{label} at {x:,.0f}: {y:,.0f} MB" for x, y in points]
        series.append(Series(label, numbered_style(len(series)), points, notes))
    return linear_chart("length in tokens", "MB that a call adds", series)
