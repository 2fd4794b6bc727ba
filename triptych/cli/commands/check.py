import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from triptych.cli.options import MODEL_HELP, Json, Overrides, Seed, emit


def check(
    port: Annotated[
        str,
        typer.Argument(
            metavar="FILE.py:FUNCTION", help="Called as FUNCTION(config, weights, src, tgt)."
        ),
    ],
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)] = "tiny",
    overrides: Overrides = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Find out whether your own Transformer is right, and if it is not, why."""
    from triptych.checking.functions import check, imported
    from triptych.checking.port import PortCrash
    from triptych.loading.sources import load_config
    from triptych.output.terminal import progress
    from triptych.system.config_files import parse_overrides

    config = load_config(model, **parse_overrides(overrides or []))
    try:
        with _output_kept_clean(), imported(port) as forward, progress() as report:
            result = check(forward, config, seed=seed, progress=report)
    except PortCrash as crash:
        print(crash.their_traceback(), end="", file=sys.stderr)
        raise
    emit(result, as_json)
    raise typer.Exit(0 if result.ok else 1)


@contextlib.contextmanager
def _output_kept_clean() -> Iterator[None]:
    """Native code and child processes write past `sys.stdout`, to the file descriptor."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        if sys.__stdout__ is not None:
            sys.__stdout__.flush()
        os.dup2(saved, 1)
        os.close(saved)
