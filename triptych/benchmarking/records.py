"""What a run measured, which is also the format of its JSON. See docs/benchmarks.md."""

import statistics
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, computed_field

from triptych.benchmarking.contest import Kind

FORMAT_VERSION = 1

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
    """Found only in files from version 0.1. It is kept with them, and never shown."""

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


class Run(Record):
    """All the races of one run."""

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
