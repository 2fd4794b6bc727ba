"""Benchmark results, grouped for the page."""

import re
from collections import Counter

from triptych.benchmarking.records import Race, Run


def grouped(results: Run) -> dict[str, list[Race]]:
    """By what is measured."""
    titles = ("Generating", "A forward pass", "A training step", "Memory")
    groups = {title: [x for x in results.workloads if _group_of(x) == title] for title in titles}
    return {title: races for title, races in groups.items() if races}


def name_the_fastest(races: list[Race]) -> str:
    """One sentence for a group of several workloads. Each one's verdict says by how much."""
    wins = Counter(x.label for race in races if len(race.timed()) > 1 and (x := race.fastest()))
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
    return "A training step" if re.search(r", training\b", race.title) else "A forward pass"
