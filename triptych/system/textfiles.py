"""Text files, a line at a time."""

import importlib
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from triptych_specs.errors import InputError

LONGEST_LINE = 100_000_000  # bytes

_UNPACKERS = {".gz": "gzip", ".bz2": "bz2"}  # imported on use: a Python may be built without one


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, which is unpacked if its name ends in .gz or .bz2."""
    unpacker = importlib.import_module(_UNPACKERS.get(path.suffix.lower(), "io"))
    try:
        with unpacker.open(path, "rb") as file:
            yield from decode_lines(file, str(path))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None


def decode_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """Only a newline ends a line, so that a stray CR cannot put two files of pairs out of step."""
    for number, raw in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), b""), start=1):
        if len(raw) > LONGEST_LINE:
            raise InputError(f"{name}: line {number} is over the limit of {LONGEST_LINE:,} bytes")
        try:
            line = raw.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            place = f"line {number}, byte {error.start + 1}"
            raise InputError(f"{name} is not UTF-8 at {place}: save it as UTF-8") from None
        if "\0" in line:
            raise InputError(f"{name} is not UTF-8 text: line {number} has a NUL byte")
        if number == 1 and "\r" in line and not raw.endswith(b"\n"):
            raise InputError(f"{name} has carriage returns and no newline: save it with LF or CRLF")
        yield line
