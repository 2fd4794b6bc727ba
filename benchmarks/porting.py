"""How often `triptych.diff` names the right line, and whether it ever accuses a correct port.

Run it as `python -m benchmarks.porting`.
"""

from collections import Counter
from typing import Annotated

import typer

import triptych
from benchmarks.ports.faults import FAULTS, planted
from benchmarks.ports.originals import original


def main(
    ports: Annotated[list[str] | None, typer.Argument(help="[default: all]")] = None,
    seed: int = 0,
    dtype: Annotated[str, typer.Option(help="Of the faulty ports.")] = "float32",
    show: Annotated[str | None, typer.Option(help="Try this fault alone, in full.")] = None,
) -> None:
    counts: Counter[str] = Counter()
    for port in ports or FAULTS:
        model, weights, inputs = original(port.partition("_")[0], seed)
        recorded = triptych.capture(model, *inputs)
        for honest in () if show else ("float32", "bfloat16", "float16"):
            result = triptych.diff(recorded, planted(port)[0].build(weights, honest), *inputs)
            counts["correct and passed" if result.ok else "correct and ACCUSED"] += 1
            print(f"{port}, correct in {honest}: {repr(result).splitlines()[0]}")
        for name, fault in FAULTS[port].items():
            if show not in (None, name):
                continue
            module, lines = planted(port, fault)
            result = triptych.diff(recorded, module.build(weights, dtype), *inputs)
            at = result.first.port if result.first else None
            is_hit = at is not None and at.file.startswith("planted") and at.line in lines
            outcome = "not noticed" if result.ok else "right line" if is_hit else "WRONG LINE"
            counts[outcome] += 1
            kinds = [p.kind for p in result.patterns] + [
                w.kind for w in result.weights if w.suspect
            ]
            print(f"{port}, {name}: {outcome} {kinds}", at.source if at and not is_hit else "")
            if show:
                print(result)
    print(", ".join(f"{outcome}: {count}" for outcome, count in sorted(counts.items())))


if __name__ == "__main__":
    typer.run(main)
