"""`triptych show`."""

from typing import Annotated

import typer

from triptych.cli.options import Json, emit

_HELP = "Such as attention, rope, gqa, moe, mla or kv-cache. Leave it out for a list of all."


def show(
    concept: Annotated[str | None, typer.Argument(metavar="[CONCEPT]", help=_HELP)] = None,
    as_json: Json = False,
) -> None:
    """Print one concept in PyTorch, Flax and NumPy, side by side."""
    from triptych import page

    emit(page.show(concept), as_json)
