"""Writing a folder or a file so that it is either whole or absent, whenever the process dies."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triptych_specs.errors import InputError


@contextmanager
def atomic_folder(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden folder to fill, which becomes `path` once it is safely on disk.

    No call swaps two folders portably. So to overwrite, the old one is first renamed to
    `NAME.replaced-…`, and deleted only when the new one is in place.
    """
    path = path.resolve()
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} exists and is not a folder")
    occupied = path.is_dir() and any(path.iterdir())
    if occupied and not overwrite:
        raise InputError(f"{path} exists and is not empty: choose another folder, or overwrite it")
    unique = uuid.uuid4().hex[:8]
    partial = path.with_name(f".{path.name}.partial-{unique}")
    replaced = path.with_name(f"{path.name}.replaced-{unique}")
    try:
        partial.mkdir(parents=True)
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _flush(written)
        if path.exists():
            path.rename(replaced)
        partial.rename(path)
        _flush(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def replace_text(path: Path, text: str) -> None:
    """Give a file new content, so that a reader finds the old or the new and never a part."""
    partial = path.with_name(f".{path.name}")
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
