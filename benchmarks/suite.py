"""`python -m benchmarks`: run the workloads, print each one's table, and save all."""

import argparse
import importlib
import itertools
import math
import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from benchmarks import MEMORY, TIMES, WORKLOADS, document
from benchmarks.ledger import Ledger
from benchmarks.sentences import MODEL_WRITTEN, Sentences, read_sentences
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant, choose, parse_only
from triptych.benchmarking.machine import start_results
from triptych.benchmarking.records import Entry, Race
from triptych.benchmarking.results import Results, load_results, make_folder
from triptych.benchmarking.tables import describe_machine, terminal_race, terminal_speedups
from triptych.system import terminal
from triptych_specs.errors import InputError, did_you_mean, require_at_least

Start = Callable[[list[Contestant]], Race]

ROUNDS, QUICK_ROUNDS, PUBLISHED_RUNS = 4, 1, 3
ENOUGH_SECONDS = 1.5  # of timed calls, after which a contestant sits out the other rounds


@dataclass(frozen=True)
class Options:
    quick: bool = False  # smaller sizes
    sentences: Sentences = MODEL_WRITTEN


def main(*workloads: str, arguments: list[str] | None = None) -> NoReturn:
    """Exit with 1 if an output was wrong and 2 on bad input."""
    given = _parser().parse_args([*workloads, *(sys.argv[1:] if arguments is None else arguments)])
    try:
        results = _run(_settled(given))
    except InputError as error:
        print(f"error: {terminal.printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    sys.exit(0 if results.ok else 1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/benchmarks.md.")
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"default: {', '.join(TIMES)}; also {', '.join(MEMORY)}",
    )
    add("--quick", action="store_true", help="small sizes and few contestants")
    add("--only", action="append", metavar="NAMES", help="such as torch-tuned,peer")
    add("--threads", type=int, help="cores to use (default: all)")
    add("--device", default="cpu", help="cpu or cuda")
    add("--rounds", type=int, help=f"turns for everybody (default: {ROUNDS}, fewer for the slow)")
    add("--runs", type=int, help="how often to run everything, in new processes (default: 1)")
    add("--profile", action="store_true", help="add profiles, and the machine's limits")
    add("--data", type=Path, metavar="FOLDER", help="sentences from NAME.en[.gz] and NAME.de[.gz]")
    add("--out", type=Path, metavar="FOLDER", help="default: results")
    add("--merge", action="store_true", help="keep the folder's other workloads")
    add(
        "--publish",
        action="store_true",
        help=f"{PUBLISHED_RUNS} runs, merged into benchmarks/results and docs/benchmarks.md",
    )
    return parser


def _settled(given: argparse.Namespace) -> argparse.Namespace:
    """With the defaults that depend on other options."""
    require_at_least(1, runs=given.runs)
    given.command = _command(given)
    if given.publish:
        if given.quick or given.only or given.out:
            raise InputError("--publish takes no --quick, --only or --out")
        given.out, given.merge, given.profile = document.RESULTS, True, True
    given.runs = given.runs or (PUBLISHED_RUNS if given.publish else 1)
    return given


def _run(given: argparse.Namespace) -> Results:
    scripts = {name: _script(name) for name in given.workloads or TIMES}
    only = parse_only(given.only, [x for script in scripts.values() for x in script.CONTESTANTS])
    chosen = {name: _chosen(name, script, only, given.quick) for name, script in scripts.items()}
    options = Options(given.quick, read_sentences(given.data) if given.data else MODEL_WRITTEN)
    arena, folder = _arena(given), make_folder(given.out or "results")
    stored = load_results(folder) if given.merge and (folder / "bench.json").exists() else None
    output, start = terminal.console(), time.monotonic()

    with arena:
        with terminal.progress() as arena.progress:
            everyone = [one for contestants in chosen.values() for one in contestants]
            empty = start_results(arena, everyone, given.command)
        ledger = Ledger(folder, empty, stored)
        output.print("\n".join(describe_machine(empty.machine)))
        prepared: dict[str, Start] = {}
        try:
            # Every workload has its first run before any has its second, to spread them in time.
            for run, name in itertools.product(range(given.runs), scripts):
                if not chosen[name] or (run and name in MEMORY):
                    continue
                arena.profile = given.profile and not run
                with terminal.progress() as arena.progress:
                    if not run:
                        arena.progress(f"{name}: preparing the weights and the reference")
                        prepared[name] = _prepare(name, scripts[name], arena, options)
                    race = ledger.add(prepared[name](chosen[name]))
                output.print(terminal_race(race, empty.machine))
                output.print(f"Run {run + 1} of {given.runs}, {_minutes(start)} so far")
        finally:
            if ledger.measured().workloads:
                ledger.everything().write(folder)
                if given.publish:
                    document.renew(ledger.everything())
    output.print(terminal_speedups(ledger.measured()))
    place = terminal.printable(str(folder))
    output.print(f"\nWrote bench.json, bench.md and bench.svg in {place} ({_minutes(start)})")
    return ledger.measured()


def _arena(given: argparse.Namespace) -> Arena:
    rounds, enough = given.rounds, math.inf
    if rounds is None:
        rounds, enough = QUICK_ROUNDS if given.quick else ROUNDS, ENOUGH_SECONDS
    return Arena(given.threads, given.device, rounds, enough_seconds=enough, profile=given.profile)


def _minutes(start: float) -> str:
    return f"{(time.monotonic() - start) / 60:.1f} minutes"


def _script(name: str) -> ModuleType:
    if name not in WORKLOADS:
        hint = did_you_mean(name, WORKLOADS) or f": choose from {', '.join(WORKLOADS)}"
        raise InputError(f"no workload is called {name!r}{hint}")
    return importlib.import_module(f"benchmarks.{name}")


def _chosen(name: str, script: ModuleType, only: list[str], quick: bool) -> list[Contestant]:
    words = parse_only(WORKLOADS[name], script.CONTESTANTS) if quick and not only else only
    return choose(script.CONTESTANTS, words)


def _prepare(name: str, script: ModuleType, arena: Arena, options: Options) -> Start:
    try:
        return script.prepare(arena, options)
    except InputError as error:  # such as a model that cannot be downloaded: the rest go on
        return partial(_failed, name, str(error))


def _failed(name: str, cause: str, contestants: list[Contestant]) -> Race:
    entries = [
        Entry(name=x.name, label=x.label, kind=x.kind, status="failed", detail=cause)
        for x in contestants
    ]
    return Race(name=name, title=name, error_measure="none", tolerance=0, entries=entries)


def _command(given: argparse.Namespace) -> str:
    """The options that bear on the figures, without the paths of this machine."""
    words = ["python", "-m", "benchmarks", *given.workloads]
    words += [f"--{flag}" for flag in ("quick", "profile", "publish") if getattr(given, flag)]
    values = {
        "--only": ",".join(given.only or []),
        "--threads": given.threads,
        "--device": given.device if given.device != "cpu" else None,
        "--rounds": given.rounds,
        "--runs": given.runs,
        "--data": given.data and given.data.resolve().name,
    }
    return shlex.join(words + [str(x) for pair in values.items() if pair[1] for x in pair])
