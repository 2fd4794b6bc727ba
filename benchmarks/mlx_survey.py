"""mlx-lm's models against transformers', each shrunk from transformers' default config.

Run it as `python -m benchmarks.mlx_survey`. It takes every architecture that both libraries have,
less those that `diff` was tuned on. A difference is a finding about one of the two libraries.
"""

import pkgutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import triptych
from benchmarks.ports import shrunk
from triptych.verify.diff.result import Difference


def in_both() -> list[str]:
    import mlx_lm.models
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    ported = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    return sorted(ported & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - shrunk.ARCHITECTURES.keys())


def tried(name: str, parent: Path) -> tuple[str, Difference | BaseException]:
    outcome = "not shrunk"
    try:
        folder = shrunk.shrunk(name, parent)
        outcome = "mlx-lm does not load it"
        model, step = shrunk.in_mlx(folder)
        outcome = "a side does not run"
        result = triptych.diff(folder, model, step=step, frameworks=("transformers", "mlx"))
    except (Exception, SystemExit) as error:  # a hundred loaders, which raise what they like
        return outcome, error
    return "agrees" if result.ok else "differs", result


def main(
    architectures: Annotated[list[str] | None, typer.Argument(help="[default: all]")] = None,
    details: Annotated[bool, typer.Option(help="Print each whole answer.")] = False,
) -> None:
    counts: Counter[str] = Counter()
    for name in architectures or in_both():
        with tempfile.TemporaryDirectory() as parent:
            outcome, found = tried(name, Path(parent))
        counts[outcome] += 1
        if isinstance(found, BaseException):
            print(f"{name}: {outcome}. {found!r:.200}", flush=True)
        else:
            print(f"{name}: {outcome}. {found if details else found.verdict}", flush=True)
    for outcome, count in counts.most_common():
        print(f"{outcome}: {count} of {counts.total()}")


if __name__ == "__main__":
    typer.run(main)
