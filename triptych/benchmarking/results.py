"""What `bench` returns, and its files."""

import io
import itertools
import os
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from rich.console import RenderableType

from triptych.benchmarking.changes import Changes
from triptych.benchmarking.plots import plot_results
from triptych.benchmarking.ratios import ratio
from triptych.benchmarking.records import FORMAT_VERSION, Run
from triptych.benchmarking.sweeps import crossovers, grouped
from triptych.benchmarking.tables import markdown, sections, terminal
from triptych.benchmarking.verdict import leader, verdict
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
        table["crossovers"] = [asdict(x) for races in grouped(self) for x in crossovers(races)]
        for race, race_table in zip(self.workloads, table["workloads"], strict=True):
            race_table |= {"verdict": " ".join(verdict(race)), "leader": leader(race)}
            fastest, best_rate = race.fastest(), (race.machine or self.machine).best_rate
            for entry, entry_table in zip(race.entries, race_table["entries"], strict=True):
                slower = ratio(entry, fastest) if fastest and entry.seconds else None
                rate = entry.per_second(race.useful_flops)
                entry_table |= {
                    "ratio": slower and slower.value,
                    "ratio_interval": slower.interval if slower and entry is not fastest else None,
                    "ratio_by_run": slower.by_run if slower else [],
                    "throughput": race.throughput(entry),
                    "flops_per_second": rate,
                    "tokens_per_second": entry.per_second(race.tokens),
                    "share_of_matmul": rate / best_rate if rate and best_rate else None,
                }
        return table

    def compare(self, earlier: Run) -> Changes:
        """How each contestant's speed has changed since an earlier run of the same work."""
        return Changes(earlier, self)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write bench.json, bench.md and bench.svg. An earlier run's move to `earlier/`."""
        self.write(make_folder(folder), keeps_earlier=True)

    def write(self, folder: Path, keeps_earlier: bool = False) -> None:
        plot = io.StringIO()
        plot_results(self).savefig(plot, format="svg", metadata={"Date": None})
        texts = to_json(self.to_dict(), 1), markdown(sections(self, whole=True)), plot.getvalue()
        with writing_files(folder, "bench.json") as new:
            for name, text in zip(_FILES, texts, strict=True):
                (new / name).write_bytes(f"{text.rstrip()}\n".encode())
            if keeps_earlier:
                keep_earlier(folder)

    def __rich__(self) -> RenderableType:
        return terminal(sections(self))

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
    if taken and not holds_results(folder):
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


def holds_results(path: Path) -> bool:
    with suppress(InputError):
        return {"format_version", "machine", "workloads"} <= read_table(_json_in(path)).keys()
    return False


def _json_in(path: Path) -> Path:
    path = path.expanduser()
    return path / "bench.json" if path.is_dir() else path


def load_results(path: str | os.PathLike[str]) -> Results:
    """Read and validate a bench.json, or the one in a folder."""
    path = _json_in(Path(path))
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
