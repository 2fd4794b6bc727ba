"""`python -m benchmarks`: run the workloads, print each one's table, and save all."""

import argparse
import itertools
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from benchmarks import document
from benchmarks.ledger import Ledger
from benchmarks.sentences import MODEL_WRITTEN, read_sentences
from benchmarks.workloads import BENCHMARKS, MEMORY, PUBLISHED, TIMES, Options
from triptych.benchmarking import tables
from triptych.benchmarking.arena import Arena
from triptych.benchmarking.contest import Contestant, Workload, choose, parse_only
from triptych.benchmarking.machine import start_results
from triptych.benchmarking.ratios import FEWEST_ROUNDS
from triptych.benchmarking.records import Race
from triptych.benchmarking.results import Results, load_results, make_folder
from triptych.system import terminal
from triptych_specs.errors import InputError, did_you_mean, require_at_least


def main(arguments: list[str] | None = None) -> NoReturn:
    """Exit with 1 if an output was wrong and 2 on bad input."""
    try:
        results = _run(_settled(_parser().parse_args(arguments)))
    except InputError as error:
        print(f"error: {terminal.printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    sys.exit(0 if results.ok else 1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/benchmarks.md.")
    add = parser.add_argument
    names = f"default: {', '.join(TIMES)}; also {', '.join(MEMORY)}"
    add("workloads", nargs="*", metavar="WORKLOAD", help=names)
    add("--quick", action="store_true", help="small sizes and few contestants")
    add("--only", action="append", metavar="NAMES", help="such as torch-tuned,peer")
    add("--threads", type=int, help="cores to use (default: all)")
    add("--device", default="cpu", help="cpu or cuda")
    add("--rounds", type=int, help=f"turns for everybody (default: {FEWEST_ROUNDS})")
    add("--runs", type=int, default=1, help="how often to run everything, in new processes")
    add("--profile", action="store_true", help="add profiles, and the machine's limits")
    add("--data", type=Path, metavar="FOLDER", help="sentences from NAME.en[.gz] and NAME.de[.gz]")
    add("--out", type=Path, metavar="FOLDER", help="default: results")
    add("--merge", action="store_true", help="keep the folder's other workloads")
    add("--publish", action="store_true", help="renew benchmarks/results and docs/benchmarks.md")
    return parser


def _settled(given: argparse.Namespace) -> argparse.Namespace:
    """With the defaults that depend on other options."""
    require_at_least(1, runs=given.runs, rounds=given.rounds)
    for name in given.workloads:
        if name not in BENCHMARKS:
            hint = did_you_mean(name, BENCHMARKS) or f": choose from {', '.join(BENCHMARKS)}"
            raise InputError(f"no workload is called {name!r}{hint}")
    given.command = _command(given)
    if given.publish:
        if given.quick or given.out:
            raise InputError("--publish takes no --quick or --out")
        given.out, given.merge = document.RESULTS, given.merge or bool(given.workloads)
    given.rounds = given.rounds or (1 if given.quick else FEWEST_ROUNDS)
    return given


def _chosen(given: argparse.Namespace) -> dict[str, list[Contestant]]:
    names = given.workloads or (PUBLISHED if given.publish else TIMES)
    everyone = {name: BENCHMARKS[name].contestants for name in names}
    if only := parse_only(given.only, itertools.chain(*everyone.values())):
        return {name: choose(lineup, only) for name, lineup in everyone.items()}
    if names is PUBLISHED:
        return {name: choose(x, parse_only(PUBLISHED[name], x)) for name, x in everyone.items()}
    return {name: [x[0], x[-1]] if given.quick else x for name, x in everyone.items()}


def _run(given: argparse.Namespace) -> Results:
    chosen = {name: lineup for name, lineup in _chosen(given).items() if lineup}
    sentences = read_sentences(given.data) if given.data else MODEL_WRITTEN
    arena = Arena(given.threads, given.device, given.rounds, profile=given.profile)
    folder, output, start = (
        make_folder(given.out or "results"),
        terminal.console(),
        time.monotonic(),
    )
    stored = load_results(folder) if given.merge and (folder / "bench.json").exists() else None

    with arena:
        empty = start_results(arena, given.command)
        empty.machine.versions |= _commit()
        ledger = Ledger(folder, empty, stored)
        output.print("\n".join(tables.describe_machine(empty.machine)))
        try:
            for race in _races(
                arena, chosen, Options(arena.scratch, given.quick, sentences), given.runs
            ):
                output.print(tables.terminal(tables.sections_of([ledger.add(race)], empty.machine)))
                output.print(f"{(time.monotonic() - start) / 60:.1f} minutes so far")
        finally:
            if ledger.measured().workloads:
                ledger.everything().write(folder)
                if given.publish:
                    document.renew(ledger.everything())
    output.print(tables.terminal([document.speedups(ledger.measured())]))
    output.print(f"\nWrote bench.json, bench.md and bench.svg in {terminal.printable(str(folder))}")
    return ledger.measured()


def _races(
    arena: Arena, chosen: dict[str, list[Contestant]], options: Options, runs: int
) -> Iterator[Race]:
    """Every workload has its first run before any has its second, to spread them in time."""
    prepared: dict[str, list[Workload]] = {}
    for run, (name, contestants) in itertools.product(range(runs), chosen.items()):
        arena.profile &= not run
        if not run:
            try:
                prepared[name] = list(BENCHMARKS[name].prepare(options))
            except InputError as error:  # such as a model that cannot be downloaded
                entries = [x.entry(status="failed", detail=str(error)) for x in contestants]
                yield Race(name=name, title=name, error_measure="", tolerance=0, entries=entries)
        for workload in () if run and name in MEMORY else prepared.get(name, ()):
            workload.race.name = name
            with terminal.progress() as arena.progress:
                race = arena.race(workload, contestants)
            yield race


def _commit() -> dict[str, str]:
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
    with suppress(OSError, subprocess.CalledProcessError):
        return {
            "commit": subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
        }
    return {}


def _command(given: argparse.Namespace) -> str:
    """The options that bear on the figures, without the paths of this machine."""
    words = ["python", "-m", "benchmarks", *given.workloads]
    words += [f"--{flag}" for flag in ("quick", "profile", "publish") if getattr(given, flag)]
    values = {
        "--only": ",".join(given.only or []),
        "--threads": given.threads,
        "--device": given.device if given.device != "cpu" else None,
        "--rounds": given.rounds,
        "--runs": given.runs if given.runs > 1 else None,
        "--data": given.data and given.data.resolve().name,
    }
    return shlex.join(words + [str(x) for pair in values.items() if pair[1] for x in pair])
