"""Text files, a line at a time."""

import importlib
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from triptych_specs.errors import InputError

LONGEST_LINE = 100_000_000  # bytes

_UNPACKERS = {".gz": "gzip", ".bz2": "bz2"}  # imported on use: a Python may be built without one
_NOT_TEXT = {
    rb"\x1f\x8b": "is compressed with gzip: unpack it (a file of lines may be named .gz instead)",
    rb"BZh\d1AY&SY": "is compressed with bzip2: unpack it (a file of lines may be named .bz2)",
    rb"\xfd7zXZ": "is compressed with xz: unpack it",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd: unpack it",
    rb"PK\x03\x04": "is a zip archive, as an .xlsx or .docx file is: give plain text",
    rb"(?s).{257}ustar[\0 ]{1,2}[\0\d]": "is a tar archive: unpack it",
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "is UTF-32: save it as UTF-8",
    rb"\xff\xfe|\xfe\xff|([^\0]\0){2}|(\0[^\0]){2}": "is UTF-16: save it as UTF-8",
}


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, which is unpacked if its name ends in .gz or .bz2."""
    unpacker = importlib.import_module(_UNPACKERS.get(path.suffix.lower(), "io"))
    try:
        with unpacker.open(path, "rb") as file:
            yield from decode_lines(file, str(path))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None


def decode_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """Only a newline ends a line. A BOM and the CR of a CRLF are dropped."""
    for number, line in enumerate(_lines(file, name), start=1):
        if len(line) > LONGEST_LINE:
            raise InputError(f"{name}: line {number} is over the limit of {LONGEST_LINE:,} bytes")
        if b"\0" in line:
            raise InputError(f"{name} is not UTF-8 text: line {number} has a NUL byte")
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            place = f"line {number}, byte {error.start + 1}"
            raise InputError(f"{name} is not UTF-8 at {place}: save it as UTF-8") from None


def refuse_other_formats(start: bytes, name: str) -> None:
    """Say what a file is, if its first bytes show that it is not UTF-8 text."""
    for signature, problem in _NOT_TEXT.items():
        if re.match(signature, start):
            raise InputError(f"{name} is not UTF-8 text, but {problem}")


def _lines(file: IO[bytes], name: str) -> Iterator[bytes]:
    """The raw lines, once the first has shown that newlines are what separates them."""
    lines = iter(partial(file.readline, LONGEST_LINE + 1), b"")
    if (first := next(lines, None)) is None:
        return
    refuse_other_formats(first, name)
    ahead = [first]
    if b"\r" in first.rstrip(b"\r\n") and b"\0" not in first:
        # A stray CR is text, unless this line is all that there is.
        for line in lines:
            ahead.append(line)
            if line.strip():
                break
        else:
            raise InputError(
                f"{name} has carriage returns and no newline between its lines: "
                "save it with LF or CRLF"
            )
    yield from ahead
    yield from lines
