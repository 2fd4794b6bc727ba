"""Running somebody else's code, so that its failures and its printing cannot pass for ours."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TextIO, cast

import numpy as np

from triptych.system.terminal import printable
from triptych.verify.user_models.state import PROCESS_LOCK
from triptych_specs.errors import InputError

_OURS = (str(Path(__file__).parents[2]) + os.sep, contextlib.__file__, "<frozen importlib")


class Crash(InputError):
    """Their code raised or exited. Its exception is this one's `__cause__`."""

    def their_traceback(self) -> str:
        assert self.__cause__ is not None
        report = traceback.TracebackException.from_exception(self.__cause__)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_OURS)]
        return "\n".join(map(printable, "".join(report.format()).split("\n")))


class _ThreadOutput:
    """Standard output that is redirected for one thread, so that the others lose nothing."""

    def __init__(self, own: TextIO, others: TextIO) -> None:
        self._own, self._others, self._thread = own, others, threading.get_ident()

    def __getattr__(self, name: str) -> object:
        return getattr(self._own if threading.get_ident() == self._thread else self._others, name)


@contextlib.contextmanager
def their_code(what: str, echo: bool = False) -> Iterator[None]:
    """Turn any failure into `Crash`. What is printed is dropped, or sent to standard error."""
    try:
        with PROCESS_LOCK, np.errstate():
            output = _ThreadOutput(sys.stderr if echo else _sink(), others=sys.stdout)
            with contextlib.redirect_stdout(cast(TextIO, output)):
                yield
    except Crash:
        raise
    except SystemExit as error:
        raise Crash(f"{what} called exit({error.code!r})") from error
    except Exception as error:
        message = str(error).partition("\n")[0]
        raise Crash(f"{what} raised {type(error).__name__}: {message}") from error


@contextlib.contextmanager
def in_a_command() -> Iterator[None]:
    """Keep their output off standard output, and show their traceback if they crash."""
    saved = os.dup(1)  # native code and child processes write past `sys.stdout`
    os.dup2(2, 1)
    try:
        yield
    except Crash as crash:
        print(crash.their_traceback(), end="", file=sys.stderr)
        raise
    finally:
        if sys.__stdout__ is not None:
            sys.__stdout__.flush()
        os.dup2(saved, 1)
        os.close(saved)


@cache
def _null_descriptor() -> int:
    return os.open(os.devnull, os.O_WRONLY)


def _sink() -> TextIO:
    """A real file that leads nowhere. Their code may keep it, reconfigure it or close it."""
    return open(_null_descriptor(), "w", encoding="utf-8", closefd=False)
