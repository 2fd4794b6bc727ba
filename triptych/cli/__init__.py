"""The command line. Each module in `commands` is one command: the function of the same name."""

import functools
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn

import typer

from triptych.cli import commands
from triptych.output.terminal import printable
from triptych_specs.errors import InputError

BAD_INPUT = 2
BROKEN_PIPE = 141  # as a shell reports it


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0 if all is fine, 1 if a disagreement was found and 2 on bad input."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack some characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _app()(arguments, prog_name="triptych", standalone_mode=False)
    except (InputError, OSError) as error:
        _refuse(str(error))
    except typer.TyperException as error:
        _refuse(error.format_message())
    sys.exit(status or 0)


def _app() -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="One Transformer, written three times and proven to be the same.")(_options)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        app.command()(_ending_on_broken_pipe(getattr(module, found.name)))
    return app


def _ending_on_broken_pipe(command: Callable[..., None]) -> Callable[..., None]:
    """After `| head`, typer would exit with 1, which here means a disagreement."""

    @functools.wraps(command)
    def wrapped(**options: object) -> None:
        try:
            command(**options)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the last flush
            raise typer.Exit(BROKEN_PIPE) from None

    return wrapped


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"triptych {version('triptych')}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version.")


def _options(version: Annotated[bool, _VERSION] = False) -> None:
    pass


def _refuse(message: str) -> NoReturn:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(BAD_INPUT)
