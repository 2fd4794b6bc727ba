"""`python -m benchmarks`: run the workloads, print each one's table, and save all."""

import argparse
import importlib
import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from benchmarks import WORKLOADS
from benchmarks.sentences import MODEL_WRITTEN, Sentences, read_sentences
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant, choose, parse_only
from triptych.benchmarking.machine import start_results
from triptych.benchmarking.records import Entry, Race
from triptych.benchmarking.results import Results, make_folder
from triptych.benchmarking.tables import describe_machine, terminal_race
from triptych.output import terminal
from triptych_specs.errors import InputError, did_you_mean

ROUNDS, QUICK_ROUNDS = 3, 1


@dataclass(frozen=True)
class Options:
    quick: bool = False  # smaller sizes
    sentences: Sentences = MODEL_WRITTEN


def main(*workloads: str, arguments: list[str] | None = None) -> NoReturn:
    """Exit with 1 if an output was wrong and 2 on bad input."""
    given = _parser().parse_args([*workloads, *(sys.argv[1:] if arguments is None else arguments)])
    try:
        results = _run(given)
    except InputError as error:
        print(f"error: {terminal.printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    sys.exit(0 if results.ok else 1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/benchmarks.md.")
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(WORKLOADS)}")
    add("--quick", action="store_true", help="small sizes and few contestants")
    add("--only", action="append", metavar="NAMES", help="such as torch-tuned,peer")
    add("--threads", type=int, help="cores to use (default: all)")
    add("--device", default="cpu", help="cpu or cuda")
    add("--rounds", type=int, help=f"turns for each contestant (default: {ROUNDS})")
    add("--data", type=Path, metavar="FOLDER", help="sentences from NAME.en[.gz] and NAME.de[.gz]")
    add("--out", type=Path, default="results", metavar="FOLDER", help="default: results")
    return parser


def _run(given: argparse.Namespace) -> Results:
    scripts = {name: _script(name) for name in given.workloads or WORKLOADS}
    only = parse_only(given.only, [x for script in scripts.values() for x in script.CONTESTANTS])
    chosen = {name: _chosen(name, script, only, given.quick) for name, script in scripts.items()}
    options = Options(given.quick, read_sentences(given.data) if given.data else MODEL_WRITTEN)
    rounds = (QUICK_ROUNDS if given.quick else ROUNDS) if given.rounds is None else given.rounds
    arena = Arena(given.threads, given.device, rounds)
    folder, output, start = make_folder(given.out), terminal.console(), time.monotonic()

    with arena:
        with terminal.progress() as arena.progress:
            everyone = [one for contestants in chosen.values() for one in contestants]
            results = start_results(arena, everyone, _command(given))
        output.print("\n".join(describe_machine(results.machine)))
        for name, script in scripts.items():
            if not chosen[name]:
                continue
            with terminal.progress() as arena.progress:
                arena.progress(f"{name}: preparing the weights and the reference")
                race = _race(name, script, arena, chosen[name], options)
            output.print(terminal_race(race, results.machine))
            results.workloads.append(race)
            results.save(folder)  # so that an interrupted run keeps what it has measured
    place, minutes = terminal.printable(str(folder)), (time.monotonic() - start) / 60
    output.print(f"\nWrote bench.json, bench.md and bench.svg in {place} ({minutes:.1f} minutes)")
    return results


def _script(name: str) -> ModuleType:
    if name not in WORKLOADS:
        hint = did_you_mean(name, WORKLOADS) or f": choose from {', '.join(WORKLOADS)}"
        raise InputError(f"no workload is called {name!r}{hint}")
    return importlib.import_module(f"benchmarks.{name}")


def _chosen(name: str, script: ModuleType, only: list[str], quick: bool) -> list[Contestant]:
    words = parse_only(WORKLOADS[name], script.CONTESTANTS) if quick and not only else only
    return choose(script.CONTESTANTS, words)


def _race(
    name: str, script: ModuleType, arena: Arena, contestants: list[Contestant], options: Options
) -> Race:
    try:
        race: Race = script.run(arena, contestants, options)
    except InputError as error:  # such as a model that cannot be downloaded: the rest go on
        entries = [
            Entry(name=x.name, label=x.label, kind=x.kind, status="failed", detail=str(error))
            for x in contestants
        ]
        return Race(name=name, title=name, error_measure="none", tolerance=0, entries=entries)
    return race


def _command(given: argparse.Namespace) -> str:
    """The options that bear on the figures, without the paths of this machine."""
    words = ["python", "-m", "benchmarks", *given.workloads, *["--quick"] * given.quick]
    values = {
        "--only": ",".join(given.only or []),
        "--threads": given.threads,
        "--device": given.device if given.device != "cpu" else None,
        "--rounds": given.rounds,
        "--data": given.data and given.data.resolve().name,
    }
    return shlex.join(words + [str(x) for pair in values.items() if pair[1] for x in pair])
