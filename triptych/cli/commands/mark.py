"""`triptych mark`."""

from typing import Annotated

import typer

from triptych.cli.options import Json, emit


def mark(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="What `exercises` wrote.")],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[EXERCISE]...", help="Only these, such as softmax."),
    ] = None,
    time_limit: Annotated[int, typer.Option(help="Seconds that one call may take.")] = 20,
    as_json: Json = False,
) -> None:
    """Mark your answers to the exercises, and say what is wrong without giving the answer."""
    import triptych
    from triptych.system.terminal import progress

    with progress() as report:
        report("Running your answers")
        marks = triptych.mark(folder, *names or [], time_limit=time_limit)
    emit(marks, as_json)
    raise typer.Exit(0 if marks.ok else 1)
