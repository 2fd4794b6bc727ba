"""`triptych export`."""

from typing import Annotated

import typer

from triptych.cli.options import Json, Model, Overrides, emit
from triptych.system.config_files import parse_overrides


def export(
    model: Model,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A model, folder or tokenizer.json to take it from."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier export.")
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write a model as a Hugging Face folder."""
    from triptych.models import export as exporting

    fields = parse_overrides(overrides or [])
    result = exporting.export(
        model, out, tokenizer=tokenizer, overwrite=overwrite, overrides=fields
    )
    emit(result, as_json)
