"""`triptych diff`."""

from pathlib import Path
from typing import Annotated

import typer

from triptych.cli.options import Json, emit

_SIDE = "A MODEL, FILE.py:NAME for a model or a function, or a capture's file."


def diff(
    original: Annotated[str, typer.Argument(metavar="ORIGINAL", help=_SIDE)],
    port: Annotated[str, typer.Argument(metavar="PORT", help="The same kinds.")],
    text: Annotated[str | None, typer.Option(help="Text, which both sides get as ids.")] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Arrays, as np.savez writes them.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Whose tokenizer reads --text, if no side is a MODEL."),
    ] = None,
    frameworks: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="The arrays that each side takes: torch, jax or numpy."),
    ] = None,
    outputs: Annotated[
        str | None,
        typer.Option(
            metavar="A,B=C",
            help="Compare only these. B=C pairs the original's B with the port's C.",
        ),
    ] = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Also compare the backward pass.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run any two models on the same input, and find the line where they part."""
    from triptych.system.terminal import progress
    from triptych.verify.diff.api import diff_on
    from triptych.verify.diff.command_inputs import command_inputs, is_code
    from triptych.verify.user_models.crashes import in_a_command
    from triptych.verify.user_models.importing import imported

    names = [original, port]
    given = command_inputs(names, text, inputs, tokenizer)
    kinds = None if frameworks is None else frameworks.replace(",", " ").split()
    items = [] if outputs is None else [item.strip().split("=", 1) for item in outputs.split(",")]
    chosen = {item[0]: item[-1] for item in items} or None
    with in_a_command(), imported(*filter(is_code, names)) as found, progress() as report:
        mine, theirs = (found.pop(0) if is_code(name) else name for name in names)
        result = diff_on(mine, theirs, given, kinds, chosen, gradients, report)
    emit(result, as_json)
    raise typer.Exit(0 if result.ok else 1)
