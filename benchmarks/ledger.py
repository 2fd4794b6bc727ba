"""The results of a command so far, which are on disk after every race."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.workloads import BENCHMARKS
from triptych.benchmarking.ratios import median
from triptych.benchmarking.records import Entry, Race
from triptych.benchmarking.results import Results, keep_earlier
from triptych.system.atomic import replace_file
from triptych.system.terminal import to_json
from triptych_specs.errors import InputError


class Ledger:
    def __init__(self, folder: Path, empty: Results, stored: Results | None = None) -> None:
        """`empty` has this command's machine. The workloads of `stored` stay unless run again."""
        self._folder, self._empty = folder, empty
        self._runs: dict[tuple[str, str], list[Race]] = {}
        self._stored = [] if stored is None else _kept(stored, empty)

    def add(self, race: Race) -> Race:
        """Give the workload's runs so far as one race. It writes no plot, which is slow."""
        if not self._runs:
            keep_earlier(self._folder)
        runs = self._runs.setdefault((race.name, race.title), [])
        runs.append(race.model_copy(update={"command": self._empty.command}))
        text = to_json(self.everything().to_dict(), 1)
        replace_file(self._folder / "bench.json", f"{text}\n".encode())
        return pooled(runs)

    def measured(self) -> Results:
        """What this command has run."""
        return self._empty.model_copy(update={"workloads": [*map(pooled, self._runs.values())]})

    def everything(self) -> Results:
        """A new race takes its namesakes' place, unless nobody in it got as far as an output."""
        new = self.measured().workloads
        renewed = {x.name for x in new if any(e.status in ("ok", "wrong") for e in x.entries)}
        races = [race for race in self._stored if race.name not in renewed]
        races += [race for race in new if race.name not in {x.name for x in races}]
        order = {name: place for place, name in enumerate(BENCHMARKS)}
        races.sort(key=lambda race: order.get(race.name, len(order)))
        command = "; ".join(dict.fromkeys(race.command for race in races))
        return self._empty.model_copy(update={"workloads": races, "command": command})


def pooled(runs: Sequence[Race]) -> Race:
    """Several runs as one race. The first call, the memory and the profile are the first run's."""
    if len(runs) == 1:
        return runs[0]
    entries = [_pooled(each) for each in zip(*(run.entries for run in runs), strict=True)]
    return runs[0].model_copy(update={"entries": entries, "runs": len(runs)})


def _pooled(runs: Sequence[Entry]) -> Entry:
    # One bad run spoils all, and a wrong output is the worst of faults.
    if faults := [entry for entry in runs if entry.status != "ok"]:
        return min(faults, key=lambda entry: entry.status != "wrong")
    times = {
        "seconds": [x for entry in runs for x in entry.seconds],
        "round_seconds": [x for entry in runs for x in entry.round_seconds],
        "run_seconds": [median(entry) for entry in runs],
    }
    return runs[0].model_copy(update=times)


def _kept(stored: Results, new: Results) -> list[Race]:
    """Each race takes along its own run's command, date, versions and limits."""
    for fact in ("cpu", "threads", "device", "gpu"):
        if (then := getattr(stored.machine, fact)) != (now := getattr(new.machine, fact)):
            raise InputError(
                f"cannot merge: the stored results have {fact} {then}, and this run has {now}. "
                "To start afresh, delete their bench.json, bench.md and bench.svg"
            )
    facts = "command", "date", "machine"
    return [
        race.model_copy(update={x: getattr(race, x) or getattr(stored, x) for x in facts})
        for race in stored.workloads
    ]
