"""The command line. Each module in `commands` is one command: the function of the same name."""

import atexit
import functools
import gc
import importlib
import io
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, NoReturn

import typer

from triptych.cli import commands
from triptych.system.hardware import PREALLOCATE, thread_limits
from triptych.system.terminal import printable
from triptych_specs.errors import InputError

BAD_INPUT = 2
BROKEN_PIPE = 141  # as a shell reports it

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory", re.IGNORECASE)  # PyTorch, XLA


def run() -> NoReturn:
    """The program, which has its process to itself."""
    # The frameworks make many objects that live to the end. Searching them for garbage, as
    # they are imported and again at exit, would slow down a short command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    main()


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit with 0 if all is fine, 1 if a disagreement was found and 2 on bad input."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack some characters
        sys.stdout.reconfigure(errors="backslashreplace")
    for name, value in {PREALLOCATE: "false", **thread_limits()}.items():
        os.environ.setdefault(name, value)  # before the libraries that read them are imported
    try:
        status = _app()(arguments, prog_name="triptych", standalone_mode=False)
    except (InputError, OSError) as error:
        _refuse(str(error))
    except typer.TyperException as error:
        _refuse(error.format_message())
    except (MemoryError, RuntimeError) as error:  # estimates are rough, and do not cover a GPU
        if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        _refuse("there is not enough memory: use a smaller model, batch or length")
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
