"""Results as tables: the same cells for a terminal and for Markdown."""

import math
import re

from rich.console import Group, RenderableType
from rich.text import Text

from triptych.benchmarking.limits import Limit, limit_of
from triptych.benchmarking.ratios import format_seconds, median, ratio
from triptych.benchmarking.records import Entry, Machine, Race, Run
from triptych.benchmarking.verdict import verdict
from triptych.models.running.backends import IMPLEMENTATIONS, LABELS
from triptych.system.terminal import format_bytes, heading, printable, table

Rows = list[dict[str, str]]

_SPEEDUPS = "How many times as fast the tuned models are"


def describe_machine(machine: Machine) -> list[str]:
    processor = machine.cpu + (f" and {machine.gpu}" if machine.gpu else "")
    rates = [f"{name} {rate / 1e9:.0f}" for name, rate in machine.matmul_flops_per_second.items()]
    memory = machine.read_bytes_per_second
    return [
        f"{processor}, {machine.threads} of {machine.cores} cores, "
        f"{format_bytes(machine.memory_bytes)}, {machine.system}, device {machine.device}",
        ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        f"NumPy's BLAS: {machine.blas}",
        f"Matrix products in float32, GFLOP/s: {', '.join(rates) or 'not measured'}",
        *([f"Reading from memory: {memory / 1e9:.0f} GB/s"] if memory else []),
    ]


def terminal(results: Run) -> RenderableType:
    machine = [Text(printable(line)) for line in describe_machine(results.machine)]
    return Group(*machine, *(terminal_race(race, results.machine) for race in results.workloads))


def terminal_race(race: Race, machine: Machine) -> RenderableType:
    parts: list[RenderableType] = [heading(printable(race.title))]
    if rows := _rows(race, machine):
        parts.append(_terminal_table(rows, left=1))
    parts += [Text(printable(line), style="yellow") for line in _absences(race)]
    parts += [Text(printable(line), style="dim") for line in _notes(race, machine)]
    if answer := verdict(race):
        parts.append(Text(printable(answer), style="bold"))
    return Group(*parts)


def terminal_speedups(results: Run) -> RenderableType:
    rows = _speedups(results)
    return Group(heading(_SPEEDUPS), _terminal_table(rows, left=2)) if rows else Group()


def markdown(results: Run) -> str:
    """After several runs, one table holds all the ratios, and the others leave them out."""
    run = f"Run on {results.date[:10]}" + (f" with {results.command}" if results.command else "")
    blocks = [_bullets([run, *describe_machine(results.machine)])]
    speedups = _speedups(results) if any(race.runs > 1 for race in results.workloads) else []
    if speedups:
        blocks += [f"### {_SPEEDUPS}", _markdown_table(speedups, left=2)]
    for race in results.workloads:
        blocks.append(f"### {_escape(race.name)}: {_escape(race.title)}")
        if rows := _rows(race, results.machine, with_ratios=not speedups):
            blocks.append(_markdown_table(rows, left=1))
        blocks.append(_bullets(_absences(race) + _notes(race, results.machine)))
        blocks.append("" if speedups else _escape(verdict(race)))
    return "\n\n".join(filter(None, blocks))


def _speedups(results: Run) -> Rows:
    """Each tuned model against every peer, and against itself as written."""
    rows = []
    for race in results.workloads:
        timed = {entry.name: entry for entry in race.timed()}
        rivals = {peer.label: [peer.name] * len(IMPLEMENTATIONS) for peer in race.timed("peer")}
        rivals["itself, as written"] = [f"{impl}-written" for impl in IMPLEMENTATIONS]
        for label, names in rivals.items():
            cells = {}
            for impl, name in zip(IMPLEMENTATIONS, names, strict=True):
                rival, tuned = timed.get(name), timed.get(f"{impl}-tuned")
                cells[LABELS[impl]] = str(ratio(rival, tuned)) if rival and tuned else ""
            if any(cells.values()):
                rows.append({"workload": race.name, "against": label, **cells})
    return rows


def _rows(race: Race, machine: Machine, with_ratios: bool = True) -> Rows:
    """Best first. A column that nobody fills is left out."""
    entries = [entry for entry in race.entries if entry.status == "ok"]
    if race.measure == "time":
        entries = race.timed()
    elif race.measure == "peak memory":
        entries.sort(key=lambda entry: entry.peak_bytes or 0)
    rows = [
        {"contestant": x.label, **_cells(race, x, machine, with_ratios), **_agreement(x)}
        for x in entries
    ]
    return [
        {key: cell for key, cell in row.items() if any(x.get(key) for x in rows)} for row in rows
    ]


def _cells(race: Race, entry: Entry, machine: Machine, with_ratios: bool) -> dict[str, str]:
    first = _time(entry.first_call_seconds)
    peak = _size(entry.peak_bytes)
    if race.measure == "peak memory":
        return {"peak memory": peak, "imports": _size(entry.import_bytes), "first call": first}
    if race.measure == "memory by length":
        added = _size(entry.call_bytes)
        return {"length": str(entry.length), "call adds": added, "peak": peak, "first call": first}
    quartiles, seconds = entry.quartile_seconds, median(entry)
    fastest, limit = race.fastest(), limit_of(race, machine)
    return {
        "median": _time(seconds),
        "ratio": str(ratio(entry, fastest)) if fastest and with_ratios else "",
        "IQR": f"{(quartiles[1] - quartiles[0]) / seconds:.0%}" if quartiles else "",
        "first call": first,
        "peak memory": peak,
        "tokens/s": f"{race.tokens / seconds:,.0f}" if race.tokens else "",
        "of limit": _share_of(limit, entry),
    }


def _share_of(limit: Limit | None, entry: Entry) -> str:
    if limit is None or not entry.in_float32:
        return ""
    return f"{limit.seconds(entry.share_in_16_bits) / median(entry):.0%}"


def _time(seconds: float | None) -> str:
    return "" if seconds is None else format_seconds(seconds)


def _size(count: int | None) -> str:
    return "" if count is None else format_bytes(count)


def _agreement(entry: Entry) -> dict[str, str]:
    if entry.equal_tokens is not None:
        # Rounded down, so that 100% means all of them.
        return {"equal tokens": f"{math.floor(round(100 * entry.equal_tokens, 6))}%"}
    return {"error": "" if entry.error is None else f"{entry.error:.0e}" if entry.error else "0"}


def _absences(race: Race) -> list[str]:
    return [
        f"{entry.label}{f' at {entry.length}' * bool(entry.length)}: "
        f"{entry.status} ({entry.detail})"
        for entry in race.entries
        if entry.status != "ok"
    ]


def _notes(race: Race, machine: Machine) -> list[str]:
    notes = [_agreement_note(race)]
    if race.runs > 1:
        notes.append(f"Times are medians over {race.runs} runs.")
    shares = {x.label: x.share_in_16_bits for x in race.entries if x.share_in_16_bits}
    notes += [
        f"{label} kept {share:.0%} of its matrices' elements in 16 bits, which they fit, and "
        "multiplied in float32."
        for label, share in shares.items()
    ]
    if limit := limit_of(race, machine):
        notes.append(_limit_note(limit))
    for entry in race.entries:
        if entry.profile:
            parts = ", ".join(f"{name} {share:.0%}" for name, share in entry.profile.items())
            notes.append(f"Profile of {entry.label}: {parts}.")
    return notes


def _agreement_note(race: Race) -> str:
    scope = "" if all(entry.in_float32 for entry in race.entries) else " in float32"
    if any(entry.equal_tokens is not None for entry in race.entries):
        return f"Tokens are compared with tuned NumPy's in float64; all must be equal{scope}."
    return f"Error: {race.error_measure}; at most {race.tolerance:g}{scope}."


def _limit_note(limit: Limit) -> str:
    arithmetic = f"{format_seconds(limit.arithmetic)} of arithmetic"
    if limit.reading is None:
        return f"Limit: {arithmetic}."
    return (
        f"Limit: the slower of {arithmetic} and {format_seconds(limit.reading)} of reading the "
        "weights in float32, or half of that in 16 bits."
    )


def _terminal_table(rows: Rows, left: int) -> RenderableType:
    figures = table(*rows[0], left=left)
    figures.columns[0].no_wrap = True
    for row in rows:
        figures.add_row(*map(printable, row.values()))
    return figures


def _markdown_table(rows: Rows, left: int) -> str:
    rules = ["---" if column < left else "--:" for column in range(len(rows[0]))]
    lines = [list(rows[0]), rules, *([_escape(cell) for cell in row.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_escape(line)}" for line in lines)


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", printable(text))
