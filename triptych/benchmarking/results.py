"""What a run measured, which is also the format of its JSON. See docs/benchmarks.md."""

import io
import os
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, computed_field
from rich.console import RenderableType

from triptych.benchmarking.contest import Kind
from triptych.output.display import Displayable
from triptych.output.terminal import to_json
from triptych.system.atomic import writing_files
from triptych.system.config_files import read_table
from triptych_specs.errors import InputError

FORMAT_VERSION = 1
_FILES = ("bench.json", "bench.md", "bench.svg")

Status = Literal["ok", "wrong", "failed", "not installed", "too slow"]
Count = Annotated[int, Field(ge=0, lt=2**80)]


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Entry(Record):
    """One contestant in one race. Only one whose status is "ok" has `seconds`."""

    name: str
    label: str
    kind: Kind
    status: Status = "ok"
    detail: str = ""  # why the status is not "ok"
    error: float | None = None
    first_call_seconds: PositiveFloat | None = None
    seconds: list[PositiveFloat] = []  # every timed call after the first
    import_bytes: Count | None = None  # resident once its libraries are imported
    peak_bytes: Count | None = None  # from the process's start to the end of the first call
    call_bytes: Count | None = None  # what the first call added to the built model
    length: Count | None = None  # of the input, in a race that varies it
    profile: dict[str, float] = {}  # the functions that take most of a call, and their shares

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median_seconds(self) -> float | None:
        return statistics.median(self.seconds) if self.seconds else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def quartile_seconds(self) -> tuple[float, float] | None:
        if len(self.seconds) < 2:
            return None
        lower, _, upper = statistics.quantiles(self.seconds, method="inclusive")
        return lower, upper

    def per_second(self, amount: int | None) -> float | None:
        return amount / self.median_seconds if amount and self.median_seconds else None


class Target(Record):
    """`met` is None where a contestant that the target needs gave no figure."""

    goal: str
    measured: str
    met: bool | None


class Race(Record):
    """One workload's entries. `measure` says which of their figures it is about."""

    name: str
    title: str
    measure: Literal["time", "peak memory", "memory by length"] = "time"
    error_measure: str
    tolerance: float
    useful_flops: Count | None = None
    tokens: Count | None = None
    entries: list[Entry]
    targets: list[Target] = []

    def timed(self, kind: Kind | None = None) -> list[Entry]:
        """The entries that have a time, fastest first."""
        timed = [entry for entry in self.entries if entry.seconds and kind in (None, entry.kind)]
        return sorted(timed, key=lambda entry: entry.median_seconds or 0)

    def rate(self, entry: Entry) -> float | None:
        """Useful FLOP/s."""
        return entry.per_second(self.useful_flops)


class Machine(Record):
    cpu: str
    cores: Count
    threads: Count
    memory_bytes: Count
    system: str
    device: str
    gpu: str | None = None
    blas: str  # NumPy's library, and the kernel that it chose
    versions: dict[str, str]
    matmul_flops_per_second: dict[str, PositiveFloat]  # by library, in float32

    @property
    def best_rate(self) -> float | None:
        return max(self.matmul_flops_per_second.values(), default=None)

    def share(self, rate: float | None) -> float | None:
        """A rate as a share of the best matrix product's."""
        return rate / self.best_rate if rate and self.best_rate else None


class Results(Displayable, Record):
    """What `bench` returns."""

    format_version: int = FORMAT_VERSION
    date: str
    command: str = ""
    machine: Machine
    workloads: list[Race]

    @property
    def ok(self) -> bool:
        """Whether every output that was given agreed with the reference."""
        return all(entry.status != "wrong" for race in self.workloads for entry in race.entries)

    def to_dict(self) -> dict[str, Any]:
        table: dict[str, Any] = self.model_dump(mode="json") | {"ok": self.ok}
        for race, race_table in zip(self.workloads, table["workloads"], strict=True):
            for entry, entry_table in zip(race.entries, race_table["entries"], strict=True):
                entry_table["flops_per_second"] = race.rate(entry)
                entry_table["tokens_per_second"] = entry.per_second(race.tokens)
                entry_table["share_of_matmul"] = self.machine.share(race.rate(entry))
        return table

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write bench.json, bench.md and bench.svg, in place of any from an earlier run."""
        from triptych.benchmarking.plots import plot_results
        from triptych.benchmarking.tables import markdown

        folder, plot = make_folder(folder), io.StringIO()
        plot_results(self).savefig(plot, format="svg", metadata={"Date": None})
        texts = {"json": to_json(self.to_dict(), 1), "md": markdown(self), "svg": plot.getvalue()}
        with writing_files(folder, "bench.json") as new:
            for suffix, text in texts.items():
                (new / f"bench.{suffix}").write_bytes(f"{text.rstrip()}\n".encode())

    def __rich__(self) -> RenderableType:
        from triptych.benchmarking.tables import terminal

        return terminal(self)

    __str__ = Displayable.__repr__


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
