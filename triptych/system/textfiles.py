"""Text files, a line at a time."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from triptych_specs.errors import InputError


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, which may be gzipped if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield from decode_lines(file, str(path))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None


def decode_lines(lines: Iterable[bytes], name: str) -> Iterator[str]:
    """Only a newline ends a line. A BOM and the CR of a CRLF are dropped."""
    for number, line in enumerate(lines, start=1):
        if number == 1 and not line.endswith(b"\n") and b"\r" in line.rstrip(b"\r"):
            raise InputError(f"{name} has carriage returns and no newline: save it with LF or CRLF")
        if b"\0" in line:
            raise InputError(
                f"{name} is not UTF-8 text: line {number} has a NUL byte, as UTF-16 has"
            )
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            place = f"line {number}, byte {error.start + 1}"
            raise InputError(f"{name} is not UTF-8 at {place}: save it as UTF-8") from None
