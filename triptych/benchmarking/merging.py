"""Several runs of a workload as one race, and new races among stored ones."""

from collections.abc import Sequence

from triptych.benchmarking.ratios import median
from triptych.benchmarking.records import Entry, Machine, Race
from triptych_specs.errors import InputError


def pooled(runs: Sequence[Race]) -> Race:
    """The first call, the memory and the profile are those of the first run."""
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


def merged(stored: Sequence[Race], new: Sequence[Race]) -> list[Race]:
    """A new race takes its namesake's place, unless nobody in it got as far as an output."""
    races = {race.name: race for race in stored}
    for race in new:
        if race.name not in races or any(x.status in ("ok", "wrong") for x in race.entries):
            races[race.name] = race
    return list(races.values())


def require_same_machine(stored: Machine, new: Machine) -> None:
    for fact in ("cpu", "threads", "device", "gpu"):
        if (then := getattr(stored, fact)) != (now := getattr(new, fact)):
            raise InputError(
                f"cannot merge: the stored results have {fact} {then}, and this run has {now}. "
                "To start afresh, delete their bench.json, bench.md and bench.svg"
            )
