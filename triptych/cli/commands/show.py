"""`triptych show`."""

from typing import Annotated

import typer

from triptych.cli.options import Json, emit

_HELP = "masks, positions, attention, feed-forward, layers, model, counting or cache."


def show(
    concept: Annotated[str, typer.Argument(metavar="CONCEPT", help=_HELP)], as_json: Json = False
) -> None:
    """Print one concept in PyTorch, Flax and NumPy, side by side."""
    from triptych import reporting

    emit(reporting.show(concept), as_json)
