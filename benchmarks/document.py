"""`python -m benchmarks.document [RESULTS]`: put a run's figures into docs/benchmarks.md."""

import argparse
from pathlib import Path

from triptych.benchmarking import Results, load_results
from triptych.benchmarking.tables import markdown
from triptych.system.atomic import replace_file
from triptych_specs.errors import InputError

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
RESULTS = Path(__file__).with_name("results")

_START = "<!-- From here to the next comment is written by `python -m benchmarks.document`. -->"
_END = "<!-- End of the generated part. -->"


def with_figures(page: str, results: Results) -> str:
    """The page, with what lies between its two markers replaced."""
    before, start, rest = page.partition(_START)
    _, end, after = rest.partition(_END)
    if not (start and end):
        raise InputError(f"the page must hold {_START} and then {_END}")
    return f"{before}{start}\n\n{markdown(results)}\n\n{end}{after}"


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
