"""Where a checkpoint's files are kept."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from triptych.system.config_files import read_table
from triptych_specs.errors import InputError


class Files(ABC):
    name: str

    @abstractmethod
    def find(self, filename: str, download: bool = True) -> Path | None:
        """The file on this machine, or None if the checkpoint has no such file at hand."""

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise InputError(f"{self.name} has no {filename}")
        return path

    def json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        return None if path is None else read_table(path)


class Folder(Files):
    def __init__(self, path: Path) -> None:
        # A training run's folder names its last whole checkpoint.
        latest = path / "latest"
        if latest.is_file() and not (path / "config.json").exists():
            path = path / latest.read_text(encoding="utf-8", errors="replace").strip()
        self.path, self.name = path, str(path)

    def find(self, filename: str, download: bool = True) -> Path | None:
        path = self.path / filename
        if path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a link to a file that is gone")
        return path if path.is_file() else None
