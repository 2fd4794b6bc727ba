"""Ctrl-C and SIGTERM, put off until the step that is running has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Terminated(SystemExit):
    """SIGTERM still ends the program, only later."""


@dataclass
class Received:
    number: int = 0  # of the signal; 0 until one comes


@contextmanager
def deferred_signals() -> Iterator[Received]:
    """Note the signals that the program does not handle itself. A second Ctrl-C does not wait."""
    received = Received()

    def defer(number: int, _: object) -> None:
        received.number = number
        if number == signal.SIGINT:  # not SIGTERM, which `timeout` sends twice
            signal.signal(number, _USUAL[number])

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number, usual in _USUAL.items():
                if signal.getsignal(number) is usual:
                    stack.callback(signal.signal, number, signal.signal(number, defer))
        yield received


def stop(number: int) -> NoReturn:
    """Do what the signal would have done."""
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)
