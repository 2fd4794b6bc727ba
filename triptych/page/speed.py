"""Benchmark results, grouped for the page."""

import re
from collections import Counter

from triptych.benchmarking import sweeps
from triptych.benchmarking.records import Race, Run
from triptych.benchmarking.verdict import leader, rivals


def grouped(results: Run) -> dict[str, list[list[Race]]]:
    """Each lone race and each sweep, by what is measured."""
    titles, cards = (
        ("Generating", "A forward pass", "A training step", "Memory"),
        sweeps.grouped(results),
    )
    groups = {title: [x for x in cards if _group_of(x[0]) == title] for title in titles}
    return {title: cards for title, cards in groups.items() if cards}


def name_the_fastest(cards: list[list[Race]]) -> str:
    """One sentence for a group of several workloads. Each one's verdict says by how much."""
    races = [race for card in cards for race in card if len(rivals(race)) > 1]
    wins = Counter(map(leader, races)).most_common()
    parts = [f"{f'{x} is the fastest' if x else 'it is too close to call'} in {n}" for x, n in wins]
    return f"Of {len(races)} workloads, {'; '.join(parts)}." if len(cards) > 1 and races else ""


def _group_of(race: Race) -> str:
    """Results do not record their kind of work, but the titles that `bench` gives them say it."""
    if race.measure != "time":
        return "Memory"
    if re.search(r"\bnew tokens?\b", race.title):
        return "Generating"
    return "A training step" if re.search(r", training\b", race.title) else "A forward pass"
