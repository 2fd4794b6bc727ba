"""Writing to a terminal. Users' text stays text: it is never markup or a control sequence."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from triptych_specs.scalars import python_value

Progress = Callable[[str], None]  # told what is about to be done

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text on one line, with control characters spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # for the command line to handle; rich would exit with 1


def console(stderr: bool = False, **options: Any) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False, **options)


def table(*headers: str, left: int = 1) -> Table:
    """A table whose first `left` columns are words and whose others are figures."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        result.add_column(header, justify="left" if index < left else "right", overflow="fold")
    return result


def heading(title: str) -> Text:
    return Text(f"\n{title}", style="bold")


def quiet(_: str) -> None:
    """The `Progress` that shows nothing."""


@contextmanager
def progress() -> Iterator[Progress]:
    """Progress on standard error: a spinner on a terminal, a line per stage elsewhere."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        yield lambda stage: errors.print(printable(stage), soft_wrap=True)
        return
    with errors.status("") as status:
        yield lambda stage: status.update(Text(printable(stage)))


class ProgressBar:
    """A bar on standard error, if that is a terminal, which makes way for what is printed."""

    def __init__(self, total: int | None) -> None:
        from rich import progress as bars

        errors = console(stderr=True)
        self._bar = bars.Progress(
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            console=errors,
            transient=True,
            redirect_stdout=False,  # rich would send it to the bar's own stream
            disable=not errors.is_terminal or (total is None and sys.stdin.isatty()),
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    @contextmanager
    def advancing(self) -> Iterator[None]:
        """Count one item, whose output is printed inside."""
        in_the_way = sys.stdout.isatty()
        if in_the_way:
            self._bar.stop()
        yield
        self._bar.advance(self._task)
        if in_the_way:
            self._bar.start()


def format_bytes(count: float) -> str:
    """In decimal units: 1 GB is 10^9 bytes."""
    return format_scaled(count, "B")


def format_scaled(value: float, unit: str) -> str:
    if value > 1e300:  # a whole number may be too large for a float
        return f"{Decimal(value):.2e} {unit}"
    for prefix in ("", "k", "M", "G", "T", "P", "E"):
        if abs(value) < 999.5 or prefix == "E":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}"


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    value = python_value(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
