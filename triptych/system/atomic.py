"""Writing files so that a reader finds the old or the new, even if the writer is killed.

No call swaps several files at once, but one call swaps a link. So each file that is to change first
becomes a link to `CURRENT/name`, where CURRENT leads to a hidden folder of the old files.
Making it lead to the new files changes them all. Then each link becomes a plain file again.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from triptych_specs.errors import InputError

_SCRATCH = re.compile(r"\.triptych-[0-9a-f]{12}")
_CURRENT = ".triptych-current"
_CHANGING = ".changing"  # in CURRENT: the names of the files that come, go or are replaced


@contextmanager
def writing_files(folder: Path, key: str, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a hidden folder to fill. Its files go to `folder` at once, when all are safely on disk.

    A folder that exists stays itself, with its permissions and its other files, less the `obsolete`
    ones. `key` is the file that readers recognise the folder by.
    """
    with _naming(folder):
        exists = folder.is_dir()
        if folder.exists() and not exists:
            raise InputError(f"{folder} exists and is not a folder")
        target = folder.resolve()
        scratch = scratch_in(target if exists else target.parent)
        new = scratch / "new"
        try:
            new.mkdir(parents=True)
            yield new
            for name in files_in(new):
                _finish(new / name, target / name)
            if exists:
                _settle(target)  # an earlier writer may have been killed
                _exchange(new, target, sorted({*files_in(new), *obsolete}, key=key.__eq__))
            else:
                _flush_folder(new)
                new.rename(target)
                _flush_folder(target.parent)
        finally:
            if exists:
                _settle(target)
            shutil.rmtree(scratch, ignore_errors=True)


def current_file(folder: Path, name: str) -> Path:
    """Where a file is to be read, even if the last writer of its folder was killed."""
    return folder / _CURRENT / name if name in _changing(folder) else folder / name


def files_in(folder: Path) -> list[str]:
    """The names of the files at any depth, without the hidden ones."""
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    visible = (name for name in names.union(_changing(folder)) if "/." not in f"/{name}")
    return sorted(name for name in visible if current_file(folder, name).is_file())


def replace_file(path: Path, content: bytes) -> None:
    """Give a file new content, so that a reader finds the old or the new and never a part."""
    with replacing_file(path) as new:
        new.write_bytes(content)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which takes the place of `path` once it is whole."""
    with _naming(path), _taking_the_place_of(path) as new:
        yield new
        _finish(new, path)


def scratch_in(folder: Path) -> Path:
    """A hidden name that nobody else uses."""
    return folder / f".triptych-{uuid.uuid4().hex[:12]}"


def remove_scratch(folder: Path) -> None:
    """What a killed writer left. No other may be at work in the folder."""
    _settle(folder)
    for path in list(folder.iterdir()):
        if _SCRATCH.fullmatch(path.name):
            _remove(path)


def _exchange(new: Path, folder: Path, names: list[str]) -> None:
    old, switch, current = new.with_name("old"), new.with_name("switch"), folder / _CURRENT
    old.mkdir()
    for version in (old, new):
        replace_file(version / _CHANGING, "\n".join(names).encode())
        _flush_folder(version)
    try:
        current.symlink_to(switch.relative_to(folder), target_is_directory=True)
    except OSError:  # Windows seldom allows links. There, `current_file` alone finds the new files.
        new.rename(current)
        (folder / names[-1]).unlink(missing_ok=True)  # so that no other program reads a mixture
        return
    for name in names:
        if (folder / name).is_file():
            (old / name).parent.mkdir(parents=True, exist_ok=True)
            _duplicate(folder / name, old / name)
    _link(switch, old)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _link(folder / name, current / name)
    _flush_folder(folder)
    _link(switch, new)
    _flush_folder(new.parent)


def _settle(folder: Path) -> None:
    """End an exchange, with the files that CURRENT holds."""
    current = folder / _CURRENT
    if not os.path.lexists(current):
        return
    for name in _changing(folder):
        path = folder / name
        if (current / name).is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            with _taking_the_place_of(path) as plain:
                _duplicate(current / name, plain)
        else:
            path.unlink(missing_ok=True)
            with suppress(OSError):  # it stops at the first folder that is not empty
                os.removedirs(path.parent)
    _flush_folder(folder)
    versions = current.resolve().parent
    _remove(current.replace(scratch_in(folder)))
    if versions.parent == folder and _SCRATCH.fullmatch(versions.name):
        _remove(versions)


def _changing(folder: Path) -> list[str]:
    """A folder may come from anyone, so no name leads out of it."""
    with suppress(OSError, ValueError):
        names = (folder / _CURRENT / _CHANGING).read_text(encoding="utf-8").splitlines()
        return [x for x in names if (folder / x).parent.resolve().is_relative_to(folder.resolve())]
    return []


def _link(path: Path, target: Path) -> None:
    with _taking_the_place_of(path) as link:
        link.symlink_to(os.path.relpath(target, path.parent), target.is_dir())


def _duplicate(file: Path, copy: Path) -> None:
    try:
        copy.hardlink_to(file.resolve())  # which takes neither time nor space
    except OSError:
        shutil.copy(file, copy)
        _finish(copy, file)


@contextmanager
def _taking_the_place_of(path: Path) -> Iterator[Path]:
    new = scratch_in(path.parent)
    try:
        yield new
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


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
