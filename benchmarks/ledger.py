"""The results of a command so far, which are on disk after every race."""

from pathlib import Path

from benchmarks import WORKLOADS
from triptych.benchmarking.merging import merged, pooled, require_same_machine
from triptych.benchmarking.records import Race
from triptych.benchmarking.results import Results, keep_earlier
from triptych.system.atomic import replace_file
from triptych.system.terminal import to_json


class Ledger:
    def __init__(self, folder: Path, empty: Results, stored: Results | None = None) -> None:
        """`empty` has this command's machine. The workloads of `stored` stay unless run again."""
        self._folder, self._empty = folder, empty
        self._runs: dict[str, list[Race]] = {}
        self._stored: list[Race] = []
        if stored is not None:
            require_same_machine(stored.machine, empty.machine)
            self._stored = [_made_by(race, stored.command) for race in stored.workloads]

    def add(self, race: Race) -> Race:
        """Give the workload's runs so far as one race. It writes no plot, which is slow."""
        if not self._runs:
            keep_earlier(self._folder)
        runs = self._runs.setdefault(race.name, [])
        runs.append(_made_by(race, self._empty.command))
        text = to_json(self.everything().to_dict(), 1)
        replace_file(self._folder / "bench.json", f"{text}\n".encode())
        return pooled(runs)

    def measured(self) -> Results:
        """What this command has run."""
        return self._empty.model_copy(update={"workloads": [*map(pooled, self._runs.values())]})

    def everything(self) -> Results:
        races = merged(self._stored, self.measured().workloads)
        order = {name: place for place, name in enumerate(WORKLOADS)}
        races.sort(key=lambda race: order.get(race.name, len(order)))
        command = "; ".join(dict.fromkeys(race.command for race in races))
        return self._empty.model_copy(update={"workloads": races, "command": command})


def _made_by(race: Race, command: str) -> Race:
    return race.model_copy(update={"command": race.command or command})
