"""`triptych.diff` on ports that were written elsewhere, with the inputs that it chooses itself.

Run it as `python -m benchmarks.porting_elsewhere`.
"""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import triptych
from benchmarks.ports import shrunk


def faithful(folder: Path) -> Iterator[tuple[str, str, str]]:
    for dtype in ("float32", "bfloat16"):
        result = triptych.diff(folder, shrunk.in_transformers(folder, dtype=dtype))
        yield f"transformers in {dtype}", "passed" if result.ok else "FAILED", result.verdict
    model, step = shrunk.in_mlx(folder)
    result = triptych.diff(folder, model, step=step)
    yield ("mlx-lm", "passed", result.verdict) if result.ok else ("mlx-lm", "FAILED", str(result))


def altered(folder: Path) -> Iterator[tuple[str, str, str]]:
    right = shrunk.in_transformers(folder)
    for name, table in shrunk.alterations(shrunk.table_of(folder)):
        port = shrunk.in_transformers(folder, table)
        if port and shrunk.computes_otherwise(right, port):
            result = triptych.diff(folder, port)
            yield "altered", "PASSED" if result.ok else "failed", f"{name}: {result.verdict}"


def placed(folder: Path) -> Iterator[tuple[str, str, str]]:
    if not triptych.diff(folder, shrunk.in_mlx(folder)[0]).ok:
        return
    for name, table in shrunk.alterations(shrunk.table_of(folder)):
        for place in (place for key, place in shrunk.PLACES.items() if re.search(key, name)):
            result = triptych.diff(folder, shrunk.in_mlx(folder, table)[0])
            at = result.first.port if result.first else None
            named = f"{at.module}: {at.source}" if at else ""
            outcome = "right place" if re.search(place, named) else "WRONG PLACE"
            yield "mlx-lm, altered", "passed" if result.ok else outcome, f"{name}: {named}"


def main(
    architectures: Annotated[list[str] | None, typer.Argument(help="Any model_type.")] = None,
    parts: Annotated[str, typer.Option(help="Which to run.")] = "faithful,altered,placed",
) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    for name in architectures or shrunk.ARCHITECTURES:
        with tempfile.TemporaryDirectory() as temporary:
            folder = shrunk.shrunk(name, Path(temporary))
            for part in (x for x in (faithful, altered, placed) if x.__name__ in parts):
                for kind, outcome, detail in part(folder):
                    counts[kind, outcome] += 1
                    print(f"{name}, {kind}: {outcome}. {detail}", flush=True)
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind}, {outcome}: {count}")


if __name__ == "__main__":
    typer.run(main)
