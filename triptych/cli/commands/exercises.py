"""`triptych exercises`."""

import shlex
from typing import Annotated

import typer

from triptych.cli.options import Json


def exercises(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Where your answers are to be.")],
    framework: Annotated[
        str | None, typer.Option(help="numpy, torch or jax. By default the folder's, or numpy.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the blanks of the exercises, from softmax to a cached decoder. Your work is kept."""
    import triptych
    from triptych.system.terminal import printable, to_json

    written = triptych.exercises(folder, framework)
    if as_json:
        print(to_json({"written": [*map(str, written)]}, indent=2))
        return
    count = sum(file.suffix == ".py" for file in written)
    print(printable(f"Wrote {count} blank{'s' * (count != 1)} in {folder}, and replaced nothing."))
    print(printable(f"Fill them in, in order, and run: triptych mark {shlex.quote(folder)}"))
