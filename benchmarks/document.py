"""`python -m benchmarks.document [RESULTS]`: put a run's figures into docs/benchmarks.md."""

import argparse
from pathlib import Path

from triptych.benchmarking import Results, load_results
from triptych.benchmarking.ratios import format_seconds, median, ratio
from triptych.benchmarking.tables import Section, describe_machine, markdown
from triptych.benchmarking.verdict import leader, rivals
from triptych.models.running.backends import LABELS
from triptych.system.atomic import replace_file
from triptych_specs.errors import InputError

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
RESULTS = Path(__file__).with_name("results")

_START = "<!-- From here to the next comment is written by `python -m benchmarks.document`. -->"
_END = "<!-- End of the generated part. -->"


def frameworks(results: Results) -> Section:
    """Each framework's best: the fastest one's time, and how many times as long the others take."""
    section = Section("Which framework")
    for race in results.workloads:
        best = rivals(race)
        if len(ours := [best[x] for x in LABELS.values() if x in best]) < 2:
            continue
        first, row = min(ours, key=median), {"workload": race.title}
        row["fastest"] = leader(race) or "too close"
        for x in ours:
            row[x.side] = format_seconds(median(x)) if x is first else str(ratio(x, first))
        row["peak, MB"] = "/".join(f"{x.peak_bytes / 1e6:.0f}" for x in ours if x.peak_bytes)
        starts = (x.first_result_seconds for x in ours)
        row["first result, s"] = "/".join(f"{seconds:.1f}" for seconds in starts if seconds)
        section.rows.append(row)
    return section


def speedups(results: Results) -> Section:
    """Each tuned model against every peer, and against itself as written."""
    section = Section("How many times as fast the tuned models are")
    for race in results.workloads:
        timed, title = {entry.name: entry for entry in race.timed()}, race.title
        others = {peer.label: dict.fromkeys(LABELS, peer) for peer in race.timed("peer")}
        others["itself, as written"] = {
            x: timed[n] for x in LABELS if (n := f"{x}-written") in timed
        }
        for label, against in others.items():
            tuned = {impl: timed[name] for impl in against if (name := f"{impl}-tuned") in timed}
            if cells := {LABELS[x]: str(ratio(against[x], own)) for x, own in tuned.items()}:
                section.rows.append({"workload": title, "against": label, **cells})
                title = ""
    return section


def with_figures(page: str, results: Results) -> str:
    """The page, with what lies between its two markers replaced."""
    before, start, rest = page.partition(_START)
    _, end, after = rest.partition(_END)
    if not (start and end):
        raise InputError(f"the page must hold {_START} and then {_END}")
    machines = [results.machine, *(race.machine for race in results.workloads if race.machine)]
    facts = dict.fromkeys(line for machine in machines for line in describe_machine(machine)[:2])
    about = Section("", notes=[f"Run on {results.date[:10]} with {results.command}", *facts])
    figures = markdown([about, frameworks(results), speedups(results)])
    return f"{before}{start}\n\n{figures}\n\n{end}{after}"


def renew(results: Results) -> None:
    replace_file(PAGE, with_figures(PAGE.read_text("utf-8"), results).encode())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.document", description=__doc__)
    parser.add_argument("results", nargs="?", default=RESULTS, help="default: benchmarks/results")
    try:
        results = load_results(given := parser.parse_args().results)
        if given == RESULTS:
            results.write(RESULTS)  # a run that was killed has renewed only the JSON
        renew(results)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
