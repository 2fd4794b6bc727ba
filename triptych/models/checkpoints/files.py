"""Where a checkpoint's files are kept."""

from abc import ABC, abstractmethod
from pathlib import Path

from triptych.system.atomic import current_file
from triptych.system.config_files import Table, read_table, reading
from triptych_specs.errors import InputError


class Files(ABC):
    name: str

    @abstractmethod
    def find(self, filename: str, download: bool = True) -> Path | None:
        """The file on this machine, or None if the checkpoint has no such file at hand."""

    @abstractmethod
    def names_in(self, subfolder: str) -> list[str]:
        """The names, for `find`, of the files below a subfolder."""

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise InputError(f"{self.name} has no {filename}")
        return path

    def json(self, filename: str) -> Table | None:
        path = self.find(filename)
        return None if path is None else read_table(path)

    def contents(self, *filenames: str) -> dict[str, bytes]:
        """Of those that are there."""
        contents = {}
        for name in filenames:
            if path := self.find(name):
                with reading(path):
                    contents[name] = path.read_bytes()
        return contents


class Folder(Files):
    def __init__(self, path: Path) -> None:
        # A training run's folder names its last whole checkpoint.
        latest = path / "latest"
        if latest.is_file() and not (path / "config.json").exists():
            path = path / latest.read_text(encoding="utf-8", errors="replace").strip()
        self.path, self.name = path, str(path)

    def find(self, filename: str, download: bool = True) -> Path | None:
        path = current_file(self.path, filename)
        if path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a link to a file that is gone")
        return path if path.is_file() else None

    def names_in(self, subfolder: str) -> list[str]:
        paths = (self.path / subfolder).rglob("[!.]*")
        return sorted(path.relative_to(self.path).as_posix() for path in paths if path.is_file())


def is_inside(name: object) -> bool:
    """Whether a name that a checkpoint gives is that of a file in its own folder."""
    return isinstance(name, str) and not Path(name).anchor and ".." not in Path(name).parts
