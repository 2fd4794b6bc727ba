"""Two runs side by side: what an upgrade or an edit changed, and whether that exceeds the noise."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType

from triptych.benchmarking.ratios import Ratio, format_seconds, ratio
from triptych.benchmarking.records import Entry, Race, Record, Run
from triptych.benchmarking.tables import Section, terminal
from triptych.system.display import Displayable

_LEAST_DRIFT = 1.05  # the rounds of one process say nothing of how another would have fared
_OUTCOMES = {1: "faster", -1: "slower", 0: "within noise"}


class Change(Record):
    workload: str
    outcome: str
    speed: Ratio | None  # how many times as fast it has become
    before: Entry
    after: Entry


class Changes(Displayable):
    """`changes` has one for each contestant and workload that both runs hold."""

    def __init__(self, before: Run, after: Run) -> None:
        self.changes: list[Change] = []
        notes: list[str] = []
        for race in after.workloads:
            if (earlier := _counterpart(race, before, after)) is None:
                notes.append(f"Only the later run has {race.title}.")
                continue
            self.changes += _changes(earlier, race)
            then, now = _facts(earlier, before), _facts(race, after)
            changed = [name for name in now if name in then and then[name] != now[name]]
            notes += [f"{name} was {then[name]}, and is {now[name]}." for name in changed]
        self.notes = list(dict.fromkeys(notes))
        counts = Counter(change.outcome for change in self.changes).most_common()
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts)
        self.verdict = f"Against the earlier run: {summary or 'no contestant did the same work'}."

    def to_dict(self) -> dict[str, object]:
        changes = [change.model_dump(mode="json") for change in self.changes]
        return {"verdict": self.verdict, "changes": changes, "notes": self.notes}

    def __rich__(self) -> RenderableType:
        parts = {x.workload: Section(x.workload) for x in self.changes}
        for x in self.changes:
            row = {"contestant": x.after.label, "before": _time(x.before), "after": _time(x.after)}
            row |= (x.speed.cells("speed") if x.speed else {}) | {"outcome": x.outcome}
            if x.before.peak_bytes and x.after.peak_bytes:
                row["peak memory"] = f"{x.after.peak_bytes / x.before.peak_bytes - 1:+.0%}"
            parts[x.workload].rows.append(row)
        return terminal([Section("", [self.verdict], notes=self.notes), *parts.values()])


def _counterpart(race: Race, before: Run, after: Run) -> Race | None:
    """One of the same title. A file may have been renamed, so two lone races belong together."""
    alike = [x for x in before.workloads if (x.name, x.point) == (race.name, race.point)]
    are_alone = len(alike) == len(before.workloads) == len(after.workloads) == 1
    return next((x for x in alike if x.title == race.title or are_alone), None)


def _changes(before: Race, after: Race) -> Iterator[Change]:
    pace = (before.pace_seconds or 0) / after.pace_seconds if after.pace_seconds else 0
    drift = _LEAST_DRIFT * (max(pace, 1 / pace) if pace else 1)
    earlier = {(entry.name, entry.length): entry for entry in before.entries}
    for new in after.entries:
        if old := earlier.get((new.name, new.length)):
            speed = ratio(old, new, drift) if old.seconds and new.seconds else None
            outcome = _OUTCOMES[speed.sign] if speed and speed.interval else "not judged"
            yield Change(workload=after.title, outcome=outcome, speed=speed, before=old, after=new)


def _facts(race: Race, run: Run) -> dict[str, object]:
    machine = race.machine or run.machine
    hardware = machine.model_dump(include={"cpu", "gpu", "threads", "device", "blas"})
    return {"workload": race.title, **hardware, **machine.versions, **(race.config or {})}


def _time(entry: Entry) -> str:
    return format_seconds(entry.median_seconds) if entry.median_seconds else entry.status
