"""Results as sections of sentences and tables, the same for a terminal and for Markdown."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rich.console import Group, RenderableType
from rich.text import Text

from triptych.benchmarking.ratios import format_seconds, median, ratio
from triptych.benchmarking.records import Entry, Machine, Race, Run
from triptych.benchmarking.sweeps import crossovers, grouped, spell, title_of
from triptych.benchmarking.verdict import leader, rivals, verdict
from triptych.system.terminal import format_bytes, printable, table

Rows = list[dict[str, str]]

_LONGEST_NAME = 30  # that stays on one line, at the cost of the figures beside it


@dataclass(frozen=True)
class Section:
    title: str
    answer: list[str] = field(default_factory=list)
    rows: Rows = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def sections(run: Run, whole: bool = False) -> Iterator[Section]:
    for races in grouped(run):
        yield from sections_of(races, run.machine, whole)
    made = f"Run on {run.date[:10]}" + (f" with {run.command}" if run.command else "")
    yield Section("The machine", notes=[*describe_machine(run.machine), made])


def sections_of(races: list[Race], machine: Machine, whole: bool = False) -> Iterator[Section]:
    """Of a race, or of a sweep, whose races follow if `whole` or if something went wrong."""
    is_sweep = len(races) > 1 and races[0].measure == "time"
    if is_sweep:
        yield _sweep(races)
    for race in races:
        absences = [x for x in race.entries if x.status != "ok"]
        if whole or absences or not is_sweep:
            answer = [*race.agreement, *verdict(race), *map(_absence, absences)]
            own = race.machine or machine
            yield Section(race.title, answer, _rows(race, own), [*_notes(race, own)])


def describe_machine(machine: Machine) -> list[str]:
    processor = machine.cpu + (f" and {machine.gpu}" if machine.gpu else "")
    rates = [f"{name} {rate / 1e9:.0f}" for name, rate in machine.matmul_flops_per_second.items()]
    memory = machine.read_bytes_per_second
    return [
        f"{processor}, {machine.threads} of {machine.cores} cores, "
        f"{format_bytes(machine.memory_bytes)}, {machine.system}, device {machine.device}",
        ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
        f"NumPy's BLAS: {machine.blas}",
        *([f"Matrix products in float32, GFLOP/s: {', '.join(rates)}"] if rates else []),
        *([f"Reading from memory: {memory / 1e9:.0f} GB/s"] if memory else []),
    ]


def terminal(parts: Iterable[Section]) -> RenderableType:
    blocks: list[RenderableType] = []
    for part in parts:
        blocks += [Text(""), Text(printable(part.title), style="bold")] * bool(part.title)
        blocks += [Text(printable(line)) for line in part.answer]
        if rows := _filled(part.rows):
            figures = table(*(printable(name).replace(" ", "\n") for name in rows[0]))
            figures.columns[0].no_wrap = max(len(row[0]) for row in rows) <= _LONGEST_NAME
            for row in rows[1:]:
                figures.add_row(*map(printable, row))
            blocks += [Text("")] * bool(part.answer) + [figures]
        blocks += [Text(printable(line), style="dim") for line in part.notes]
    return Group(*blocks)


def markdown(parts: Iterable[Section]) -> str:
    blocks = []
    for part in parts:
        lines = [" | ".join(map(_escape, row)) for row in _filled(part.rows)]
        lines[1:1] = ["---" + " | --:" * (len(_filled(part.rows)[0]) - 1)] if lines else []
        blocks += [f"### {_escape(part.title)}" * bool(part.title), *map(_escape, part.answer)]
        blocks.append("\n".join(f"| {line} |" for line in lines))
        blocks.append("\n".join(f"- {_escape(line)}" for line in part.notes))
    return "\n\n".join(filter(None, blocks))


def _filled(rows: Rows) -> list[list[str]]:
    """The headings, and then the cells. A column that nobody fills is left out."""
    names = [
        x for x in dict.fromkeys(x for row in rows for x in row) if any(r.get(x) for r in rows)
    ]
    return [names, *([row.get(name, "") for name in names] for row in rows)] if names else []


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", printable(text))


def _sweep(races: list[Race]) -> Section:
    """Each rival's best time at each size."""
    rows = []
    for race in races:
        best = rivals(race)
        first, second, *_ = *best.values(), None, None
        lead = ratio(second, first) if first and second else None
        ahead = leader(race) or ("too close" if lead and lead.interval else "")
        times = {name: format_seconds(median(entry)) for name, entry in best.items()}
        rows.append(
            {
                "size": spell(race.point),
                "fastest": ahead,
                **(lead.cells("by") if lead else {}),
                **times,
            }
        )
    wins = Counter(filter(None, map(leader, races))).most_common()
    wrong = [spell(race.point) for race in races if any(x.status == "wrong" for x in race.entries)]
    answer = [f"An output is wrong at {'; '.join(wrong)}."] if wrong else []
    answer += [f"{name} is the fastest at {n} of {len(races)} sizes." for name, n in wins]
    answer += [*map(str, crossovers(races))] or ["No ranking flips by more than the noise."]
    return Section(title_of(races), answer, rows)


def _rows(race: Race, machine: Machine) -> Rows:
    """Best first."""
    entries = race.timed() or [entry for entry in race.entries if entry.status == "ok"]
    if race.measure == "peak memory":
        entries.sort(key=lambda entry: entry.peak_bytes or 0)
    return [{"contestant": x.label, **_cells(race, x, machine), **_agreement(x)} for x in entries]


def _cells(race: Race, entry: Entry, machine: Machine) -> dict[str, str]:
    def size(count: int | None) -> str:
        return "" if count is None else format_bytes(count)

    first = format_seconds(entry.first_call_seconds) if entry.first_call_seconds else ""
    costs = {"first call": first, "peak memory": size(entry.peak_bytes)}
    if not entry.seconds:
        memory = {"imports": size(entry.import_bytes), "call adds": size(entry.call_bytes)}
        return {"length": str(entry.length or ""), **costs, **memory}
    seconds, fastest = median(entry), race.fastest() or entry
    arithmetic, reading = _limits(race, machine)
    limit = max(arithmetic, reading * (1 - entry.share_in_16_bits / 2))  # the two can overlap
    return {
        "median": format_seconds(seconds),
        **ratio(entry, fastest).cells("ratio", has_interval=entry is not fastest),
        "tokens/s": f"{race.tokens / seconds:,.0f}" if race.tokens else "",
        **costs,
        "of limit": f"{limit / seconds:.0%}" if limit and entry.in_float32 else "",
    }


def _limits(race: Race, machine: Machine) -> tuple[float, float]:
    """The least seconds for a call's arithmetic and for reading its weights, or 0 if unknown."""
    products, memory = machine.best_rate, machine.read_bytes_per_second
    if not (products and memory and race.useful_flops and race.measure == "time"):
        return 0, 0
    return race.useful_flops / products, 4 * (race.weights_read or 0) / memory


def _agreement(entry: Entry) -> dict[str, str]:
    if entry.equal_tokens is not None:
        # Rounded down, so that 100% means all of them.
        return {"equal tokens": f"{math.floor(round(100 * entry.equal_tokens, 6))}%"}
    return {"error": "" if entry.error is None else f"{entry.error:.0e}" if entry.error else "0"}


def _absence(entry: Entry) -> str:
    where = f" at length {entry.length}" if entry.length else ""
    return f"{entry.label}{where}: {entry.status} ({entry.detail})"


def _notes(race: Race, machine: Machine) -> Iterator[str]:
    scope = "" if all(entry.in_float32 for entry in race.entries) else " in float32"
    if any(entry.equal_tokens is not None for entry in race.entries):
        yield f"Tokens are compared with tuned NumPy's in float64; all must be equal{scope}."
    elif any(entry.error is not None for entry in race.entries):
        yield f"Error: {race.error_measure}; at most {race.tolerance:g}{scope}."
    if race.runs > 1:
        yield f"Times are medians over {race.runs} runs."
    if race.machine:
        yield f"From a run on {race.date[:10]}: {describe_machine(machine)[1]}."
    arithmetic, reading = _limits(race, machine)
    if arithmetic:
        also = f", or {format_seconds(reading)} of reading the weights in float32" * bool(reading)
        yield f"Limit: {format_seconds(arithmetic)} of arithmetic{also}."
    for entry in race.entries:
        if share := entry.share_in_16_bits:
            kept = f"kept {share:.0%} of its matrices' elements in 16 bits, which they fit"
            yield f"{entry.label} {kept}, and multiplied in float32."
        if parts := ", ".join(f"{name} {x:.0%}" for name, x in entry.profile.items()):
            yield f"Profile of {entry.label}: {parts}."
