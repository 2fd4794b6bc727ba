"""`triptych shrink`."""

from typing import Annotated

import typer

from triptych.cli.options import Json, Model, Seed, emit


def shrink(
    model: Model,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    seed: Seed = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a folder that shrink wrote.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a small random checkpoint with a large model's settings, to test a port on."""
    from triptych.models import shrink as shrinking

    emit(shrinking.shrink(model, out, seed=seed, overwrite=overwrite), as_json)
