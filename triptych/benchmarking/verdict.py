"""A race's answer in words: which framework is fastest, how surely, and at what cost."""

from collections.abc import Iterator

from triptych.benchmarking.ratios import (
    FEWEST_ROUNDS,
    calls_to_catch_up,
    format_seconds,
    ratio,
)
from triptych.benchmarking.records import Entry, Race
from triptych.system.terminal import format_bytes


def rivals(race: Race) -> dict[str, Entry]:
    """Each framework's best in float32, fastest first. Of a lone framework, all its variants."""
    own = [x for x in race.entries if x.kind != "peer" and x.in_float32] or race.entries
    has_several = len({entry.side for entry in own}) > 1
    best: dict[str, Entry] = {}
    for entry in race.timed():
        if entry in own:
            best.setdefault(entry.side if has_several else _name(entry), entry)
    return best


def leader(race: Race) -> str | None:
    """The rival that is ahead of every other by more than the noise."""
    if len(best := rivals(race)) < 2:
        return None
    first, *others = best
    return first if all(ratio(best[x], best[first]).sign > 0 for x in others) else None


def verdict(race: Race) -> list[str]:
    """Sentences, and none where fewer than two contestants have a time."""
    best = rivals(race)
    if not best or len(race.timed()) < 2:
        return []
    first, *others = best.values()
    name, sentences = _name(first), []
    if others:
        answer = f"{name} is the fastest:" if leader(race) else f"Too close to call: {name} is"
        if not all(ratio(other, first).interval for other in others):
            answer = f"It takes {FEWEST_ROUNDS} rounds to tell a lead from noise: {name} is"
        sentences.append(f"{answer} {_leads(first, others)}.")
    rest = [x for x in race.timed() if x.kind == "peer" or not x.in_float32]
    if rest := [entry for entry in rest if entry not in best.values()]:
        sentences.append(f"{name} is {_leads(first, rest)}.")
    return [*sentences, *_costs(best), *_compiling(race), *_slow_start(first, others)]


def _name(entry: Entry) -> str:
    """A label's comma would end the clause that it stands in."""
    side, _, variant = entry.label.rpartition(", ")
    return f"{side} ({variant})" if side else variant


def _leads(first: Entry, others: list[Entry]) -> str:
    *most, last = (f"{ratio(other, first)} as fast as {_name(other)}" for other in others)
    return f"{', '.join(most)}, and {last}" if most else last


def _costs(best: dict[str, Entry]) -> Iterator[str]:
    for title, field, spell in (
        ("Peak memory", "peak_bytes", format_bytes),
        ("Time to the first result", "first_result_seconds", format_seconds),
    ):
        costs = sorted((getattr(x, field), name) for name, x in best.items() if getattr(x, field))
        if len(costs) > 1:
            yield f"{title}: {', '.join(f'{name} {spell(cost)}' for cost, name in costs)}."


def _compiling(race: Race) -> Iterator[str]:
    """Each compiled model against the same one without the compiler."""
    for compiled in race.timed("compiled"):
        plain = (x for kind in ("written", "tuned") for x in race.timed(kind))
        if eager := next((x for x in plain if x.side == compiled.side), None):
            sign = ratio(eager, compiled).sign
            outcome = "never pays" if sign else "gains nothing that can be told from noise"
            outcome = f"pays after {_calls(compiled, eager)}" if sign > 0 else outcome
            yield f"Compiling {_name(eager)} {outcome}."


def _slow_start(first: Entry, others: list[Entry]) -> Iterator[str]:
    beaten = [x for x in others if x.side != first.side and ratio(x, first).sign > 0]
    last = max(beaten, key=lambda other: calls_to_catch_up(first, other), default=None)
    if last and calls_to_catch_up(first, last) > 1:
        calls = _calls(first, last)
        yield f"With its start counted, {_name(first)} overtakes {_name(last)} after {calls}."


def _calls(faster: Entry, slower: Entry) -> str:
    """Two digits, since it is divided by a difference of noisy times."""
    calls = calls_to_catch_up(faster, slower)
    return f"about {float(f'{calls:.2g}'):,.0f} calls" if calls > 1 else "one call"
