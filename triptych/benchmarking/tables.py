"""Results as tables: the same cells for a terminal and for Markdown."""

import re

from rich.console import Group, RenderableType
from rich.text import Text

from triptych.benchmarking.records import Entry, Machine, Race, Run
from triptych.output.terminal import format_bytes, heading, printable, table


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def describe_machine(machine: Machine) -> list[str]:
    processor = machine.cpu + (f" and {machine.gpu}" if machine.gpu else "")
    rates = [f"{name} {rate / 1e9:.0f}" for name, rate in machine.matmul_flops_per_second.items()]
    return [
        f"{processor}, {machine.threads} of {machine.cores} cores, "
        f"{format_bytes(machine.memory_bytes)}, {machine.system}, device {machine.device}",
        ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        f"NumPy's BLAS: {machine.blas}",
        f"Matrix products in float32, GFLOP/s: {', '.join(rates) or 'not measured'}",
    ]


def terminal(results: Run) -> RenderableType:
    machine = [Text(printable(line)) for line in describe_machine(results.machine)]
    return Group(*machine, *(terminal_race(race, results.machine) for race in results.workloads))


def terminal_race(race: Race, machine: Machine) -> RenderableType:
    parts: list[RenderableType] = [heading(printable(race.title))]
    if rows := _rows(race, machine):
        figures = table(*rows[0])
        figures.columns[0].no_wrap = True
        for row in rows:
            figures.add_row(*map(printable, row.values()))
        parts.append(figures)
    parts += [Text(printable(line), style="yellow") for line in _absences(race)]
    parts += [Text(printable(line), style="dim") for line in _notes(race, machine)]
    return Group(*parts)


def markdown(results: Run) -> str:
    run = f"Run on {results.date[:10]}" + (f" with {results.command}" if results.command else "")
    blocks = [_bullets([run, *describe_machine(results.machine)])]
    for race in results.workloads:
        blocks.append(f"### {_escape(race.name)}: {_escape(race.title)}")
        if rows := _rows(race, results.machine):
            blocks.append(_markdown_table(rows, left=1))
        blocks.append(_bullets(_absences(race) + _notes(race, results.machine)))
    return "\n\n".join(filter(None, blocks))


def _rows(race: Race, machine: Machine) -> list[dict[str, str]]:
    entries = [entry for entry in race.entries if entry.status == "ok"]
    return [
        {"contestant": entry.label, **_cells(race, entry, machine), "error": _error(entry)}
        for entry in entries
    ]


def _cells(race: Race, entry: Entry, machine: Machine) -> dict[str, str]:
    first = _time(entry.first_call_seconds)
    peak = _size(entry.peak_bytes)
    if race.measure == "peak memory":
        return {"peak memory": peak, "imports": _size(entry.import_bytes), "first call": first}
    if race.measure == "memory by length":
        added = _size(entry.call_bytes)
        return {"length": str(entry.length), "call adds": added, "peak": peak, "first call": first}
    rate, quartiles, median = race.rate(entry), entry.quartile_seconds, entry.median_seconds
    share = machine.share(rate)
    return {
        "median": _time(median),
        "IQR": f"{(quartiles[1] - quartiles[0]) / median:.0%}" if quartiles and median else "",
        "first call": first,
        "peak memory": peak,
        "GFLOP/s": "" if rate is None else f"{rate / 1e9:.{0 if rate >= 1e10 else 2}f}",
        **({"tokens/s": f"{entry.per_second(race.tokens) or 0:,.0f}"} if race.tokens else {}),
        "share": "" if share is None else f"{share:.0%}",
    }


def _time(seconds: float | None) -> str:
    return "" if seconds is None else format_seconds(seconds)


def _size(count: int | None) -> str:
    return "" if count is None else format_bytes(count)


def _error(entry: Entry) -> str:
    return "" if entry.error is None else f"{entry.error:.0e}" if entry.error else "0"


def _absences(race: Race) -> list[str]:
    return [
        f"{entry.label}{f' at {entry.length}' * bool(entry.length)}: "
        f"{entry.status} ({entry.detail})"
        for entry in race.entries
        if entry.status != "ok"
    ]


def _notes(race: Race, machine: Machine) -> list[str]:
    notes = [_error_note(race)]
    peers = race.timed("peer")
    if peers and (share := machine.share(race.rate(peers[0]))):
        notes.append(
            f"Ceiling: the useful FLOPs alone, at the best matrix-product rate, would be "
            f"{1 / share:.2f}× the fastest peer."
        )
    for entry in race.entries:
        if entry.profile:
            shares = ", ".join(f"{name} {share:.0%}" for name, share in entry.profile.items())
            notes.append(f"Profile of {entry.label}: {shares}.")
    return notes


def _error_note(race: Race) -> str:
    exempt = any(entry.kind == "bfloat16" for entry in race.entries)
    limit = f"at most {race.tolerance:g}" + ", except in bfloat16" * exempt
    return f"Error: {race.error_measure}; {limit}."


def _markdown_table(rows: list[dict[str, str]], left: int) -> str:
    rules = ["---" if column < left else "--:" for column in range(len(rows[0]))]
    lines = [list(rows[0]), rules, *([_escape(cell) for cell in row.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_escape(line)}" for line in lines)


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", printable(text))
