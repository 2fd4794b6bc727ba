"""Writing files so that none is ever half written, and none goes before its successor is whole."""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from triptych_specs.errors import InputError

_SCRATCH = re.compile(r"\.triptych-[0-9a-f]{12}")


@contextmanager
def writing_files(folder: Path, key: str, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a hidden folder to fill. Its files go to `folder` once all are safely on disk.

    A new folder appears in one step. One that exists stays itself, with its permissions and its
    other files, less the `obsolete` ones. Readers look for the file `key`, so that leaves first
    and arrives last: they never find old and new files together.
    """
    with _naming(folder):
        exists = folder.is_dir()
        if folder.exists() and not exists:
            raise InputError(f"{folder} exists and is not a folder")
        target = folder.resolve()
        new = scratch_in(target if exists else target.parent)
        try:
            new.mkdir(parents=True)
            yield new
            for file in new.iterdir():
                _finish(file, target / file.name)
            if exists:
                _exchange(new, target, key, obsolete)
            else:
                _flush_folder(new)
                new.rename(target)
            _flush_folder(new.parent)
        finally:
            shutil.rmtree(new, ignore_errors=True)


def replace_file(path: Path, content: bytes) -> None:
    """Give a file new content, so that a reader finds the old or the new and never a part."""
    with replacing_file(path) as new:
        new.write_bytes(content)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which takes the place of `path` once it is whole."""
    new = scratch_in(path.parent)
    with _naming(path):
        try:
            yield new
            _finish(new, path)
            new.replace(path)
        finally:
            new.unlink(missing_ok=True)


def scratch_in(folder: Path) -> Path:
    """A hidden name that nobody else uses."""
    return folder / f".triptych-{uuid.uuid4().hex[:12]}"


def remove_scratch(folder: Path) -> None:
    """What a killed writer left. No other may be at work in the folder."""
    for path in list(folder.iterdir()):
        if _SCRATCH.fullmatch(path.name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _exchange(new: Path, folder: Path, key: str, obsolete: Iterable[str]) -> None:
    """No call swaps several files at once. If one move fails, those before it are undone."""
    arriving = sorted((file.name for file in new.iterdir()), key=key.__eq__)
    leaving = dict.fromkeys([*arriving[::-1], *obsolete])
    old = scratch_in(folder)
    moves = [(folder / name, old / name) for name in leaving if (folder / name).is_file()]
    moves += [(new / name, folder / name) for name in arriving]
    old.mkdir()
    with ExitStack() as undo:
        undo.callback(old.rmdir)
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()
    _flush_folder(folder)
    shutil.rmtree(old, ignore_errors=True)


def _finish(file: Path, predecessor: Path) -> None:
    with file.open("r+b") as opened:  # Windows syncs only a file that is open for writing
        os.fsync(opened.fileno())
    if predecessor.is_file():
        shutil.copymode(predecessor, file)


def _flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
