"""Benchmark results as bars and charts for the page."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from triptych.benchmarking import load_results
from triptych.benchmarking.bars import Bar, bars_of, longest_usual
from triptych.benchmarking.records import Race
from triptych.benchmarking.tables import describe_machine, terminal_race
from triptych.benchmarking.verdict import verdict
from triptych.page.charts import Chart, Series, linear_chart, numbered_style
from triptych.system.display import to_html

_GROUPS = ("Generating", "A forward pass", "A training step", "Memory")


@dataclass(frozen=True)
class Panel:
    race: Race
    verdict: str  # empty without two times to compare
    bars: list[Bar]
    percent: float  # of the track, for each second or byte
    chart: Chart | None
    tables: Markup


@dataclass(frozen=True)
class Speed:
    date: str
    command: str
    machine: list[str]
    groups: dict[str, list[Panel]]  # by what is measured


def read_speed(path: Path) -> Speed:
    results = load_results(path)
    groups: dict[str, list[Panel]] = {title: [] for title in _GROUPS}
    for race in results.workloads:
        by_length = race.measure == "memory by length"
        bars, chart = ([], _memory_chart(race)) if by_length else (bars_of(race), None)
        tables = Markup(to_html(terminal_race(race, results.machine)))
        groups[_group_of(race)].append(
            Panel(race, verdict(race), bars, 95 / longest_usual(bars), chart, tables)
        )
    groups = {title: panels for title, panels in groups.items() if panels}
    return Speed(results.date[:10], results.command, describe_machine(results.machine), groups)


def name_the_fastest(panels: list[Panel]) -> str:
    """One sentence for a group of several workloads. Each panel says by how much."""
    wins = Counter(x.label for panel in panels if panel.verdict and (x := panel.race.fastest()))
    if wins.total() < 2:
        return ""
    (first, most), *others = wins.most_common()
    rest = "".join(f"; {label} in {count}" for label, count in others)
    return f"{first} has the lowest time in {most} of {wins.total()} workloads{rest}."


def _group_of(race: Race) -> str:
    """Results do not record their kind of work, but the titles that `bench` gives them say it."""
    if race.measure != "time":
        return "Memory"
    if re.search(r"\bnew tokens?\b", race.title):
        return "Generating"
    return "A training step" if re.search(r"\btraining\b", race.title) else "A forward pass"


def _memory_chart(race: Race) -> Chart:
    entries = [entry for entry in race.entries if entry.length and entry.call_bytes is not None]
    entries.sort(key=lambda entry: (entry.label, entry.length))
    series: list[Series] = []
    for label, group in itertools.groupby(entries, lambda entry: entry.label):
        points = [(float(entry.length or 0), (entry.call_bytes or 0) / 1e6) for entry in group]
        notes = [f"{label} at {x:,.0f}: {y:,.0f} MB" for x, y in points]
        series.append(Series(label, numbered_style(len(series)), points, notes))
    return linear_chart("length in tokens", "MB that a call adds", series)
