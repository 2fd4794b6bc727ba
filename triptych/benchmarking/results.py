"""What `bench` returns, and its files."""

import io
import itertools
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from rich.console import RenderableType

from triptych.benchmarking.plots import plot_results
from triptych.benchmarking.ratios import ratio
from triptych.benchmarking.records import FORMAT_VERSION, Run
from triptych.benchmarking.tables import markdown, terminal
from triptych.benchmarking.verdict import verdict
from triptych.system.atomic import writing_files
from triptych.system.config_files import read_table
from triptych.system.display import Displayable
from triptych.system.terminal import to_json
from triptych_specs.errors import InputError

_FILES = ("bench.json", "bench.md", "bench.svg")


class Results(Run, Displayable):
    """A run, which prints as tables."""

    def to_dict(self) -> dict[str, Any]:
        """What was measured, and the figures that follow from it."""
        table: dict[str, Any] = self.model_dump(mode="json") | {"ok": self.ok}
        for race, race_table in zip(self.workloads, table["workloads"], strict=True):
            race_table["verdict"], fastest = verdict(race), race.fastest()
            for entry, entry_table in zip(race.entries, race_table["entries"], strict=True):
                slower = ratio(entry, fastest) if fastest and entry.seconds else None
                entry_table |= {
                    "ratio": slower and slower.value,
                    "ratio_by_run": slower.by_run if slower else [],
                    "flops_per_second": race.rate(entry),
                    "tokens_per_second": entry.per_second(race.tokens),
                    "share_of_matmul": self.machine.share(race.rate(entry)),
                }
        return table

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write bench.json, bench.md and bench.svg. An earlier run's move to `earlier/`."""
        folder = make_folder(folder)
        self.write(folder, keeps_earlier=True)

    def write(self, folder: Path, keeps_earlier: bool = False) -> None:
        plot = io.StringIO()
        plot_results(self).savefig(plot, format="svg", metadata={"Date": None})
        texts = {"json": to_json(self.to_dict(), 1), "md": markdown(self), "svg": plot.getvalue()}
        with writing_files(folder, "bench.json") as new:
            for suffix, text in texts.items():
                (new / f"bench.{suffix}").write_bytes(f"{text.rstrip()}\n".encode())
            if keeps_earlier:
                keep_earlier(folder)

    def __rich__(self) -> RenderableType:
        return terminal(self)

    __str__ = __repr__ = Displayable.__repr__


def make_folder(folder: str | os.PathLike[str]) -> Path:
    """Call it before a run too, so that a bad path does not cost the measurements."""
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write in {folder}")
    taken = [name for name in _FILES if (folder / name).exists()]
    if taken and not _holds_results(folder / "bench.json"):
        raise InputError(
            f"{folder / taken[0]} would be lost, and is not from Triptych's benchmarks: "
            "move it, or choose another folder"
        )
    return folder


def keep_earlier(folder: Path) -> None:
    """Copy the folder's results, if it has any, to a new folder named for when they were saved."""
    if not (folder / "bench.json").exists():
        return
    saved = time.strftime("%Y-%m-%d-%H%M%S", time.gmtime((folder / "bench.json").stat().st_mtime))
    names = (f"{saved}-{n}" if n > 1 else saved for n in itertools.count(1))
    kept = next(path for name in names if not (path := folder / "earlier" / name).exists())
    with writing_files(kept, "bench.json") as new:
        for name in _FILES:
            if (folder / name).exists():
                shutil.copy2(folder / name, new)


def _holds_results(path: Path) -> bool:
    with suppress(InputError):
        return {"format_version", "machine", "workloads"} <= read_table(path).keys()
    return False


def load_results(path: str | os.PathLike[str]) -> Results:
    """Read and validate a bench.json, or the one in a folder."""
    path = Path(path).expanduser()
    path = path / "bench.json" if path.is_dir() else path
    table = read_table(path) if path.suffix.lower() == ".json" else {}
    if "workloads" not in table or "format_version" not in table:
        raise InputError(f"{path} does not hold benchmark results, as a bench.json does")
    if (version := table["format_version"]) != FORMAT_VERSION or isinstance(version, bool):
        raise InputError(
            f"{path} has format_version {version!r}, but this Triptych reads {FORMAT_VERSION}"
        )
    try:
        return Results.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InputError(f"{path}: {place}: {problem['msg']}") from None
