"""The command line. Each module in `commands` is one command: the function of the same name."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from shared.errors import InputError
from triptych.cli import commands
from triptych.terminal import printable

BAD_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0 if all is fine, 1 if a disagreement was found and 2 on bad input."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        status = _app()(arguments, prog_name="triptych", standalone_mode=False)
    except InputError as error:
        _refuse(str(error))
    except typer.TyperException as error:
        _refuse(error.format_message())
    sys.exit(status or 0)


def _app() -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="One Transformer, written three times and proven to be the same.")(_nothing)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        app.command()(getattr(module, found.name))
    return app


def _nothing() -> None:
    pass


def _refuse(message: str) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(BAD_INPUT)
